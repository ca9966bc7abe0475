//! Text encoders.

pub mod clip;
pub mod decoder;
pub mod t5;
