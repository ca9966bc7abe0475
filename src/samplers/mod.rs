//! Sigma schedules, solvers, SDE steps and noise, as pure functions.

pub mod noise;
pub mod rules;
pub mod schedule;
pub mod scheduler;
