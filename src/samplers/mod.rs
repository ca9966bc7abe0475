//! Schedules, step rules and noise: pure functions, with no model in sight.

pub mod noise;
pub mod rules;
pub mod schedule;
pub mod scheduler;
