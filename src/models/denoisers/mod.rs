//! Denoisers, and the batches that they take.
//!
//! A denoiser works in three stages, so that nothing is computed twice: `prepare` for each prompt,
//! `steer` for each prompt and timestep, and `forward` for each latent.

pub mod mmdit;
mod steering;
mod tokens;

use candle_core::Tensor;

/// What a denoiser keeps of a prompt: all that depends on it alone.
pub struct Prompt {
    /// `[tokens, width]`.
    pub text: Tensor,
    /// How many identical tokens the last row of `text` stands for.
    pub last_repeats: usize,
    /// `[1, width]`.
    pub pooled: Tensor,
}

/// A prompt at a timestep.
pub struct Moment<'a> {
    pub pooled: &'a Tensor,
    /// The timestep's features, as one row.
    pub time: &'a Tensor,
}

/// One latent to denoise. Those in a batch may differ in every field, size included.
#[derive(Clone, Copy)]
pub struct Sample<'a> {
    pub latent: &'a Tensor,
    pub text: &'a Tensor,
    pub last_repeats: usize,
    /// Every layer's modulation, as one row. Samples that share this tensor share their text too.
    pub steering: &'a Tensor,
}
