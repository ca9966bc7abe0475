//! Text encoders, and the decoder that language models share with them.

pub(super) mod activation;
pub mod clip;
pub mod decoder;
pub mod t5;
