//! Text encoders.

pub mod clip;
pub mod t5;
