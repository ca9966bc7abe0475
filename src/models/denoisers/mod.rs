//! Denoisers, and the batches that they take.

pub mod mmdit;
mod tokens;

use candle_core::Tensor;

/// What a denoiser keeps of a prompt: all that depends on it alone.
pub struct Prompt {
    /// `[tokens, width]`.
    text: Tensor,
    /// How many identical tokens the last row of `text` stands for.
    last_repeats: usize,
    /// `[1, width]`.
    pooled: Tensor,
}

/// One evaluation of a denoiser. Those in a batch may differ in every field, size included.
#[derive(Clone, Copy)]
pub struct Evaluation<'a> {
    pub latent: &'a Tensor,
    pub prompt: &'a Prompt,
    /// On the scale of 0 to 1000.
    pub timestep: f32,
}
