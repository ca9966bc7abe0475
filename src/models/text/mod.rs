//! Text encoders, and the decoder that language models share with them.

pub mod clip;
pub mod decoder;
pub mod t5;
