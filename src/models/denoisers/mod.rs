//! Denoisers, and the batches that they take.
//!
//! A denoiser works in stages, so that nothing is computed twice: `prepare` for each prompt,
//! `modulation` for each prompt and timestep, then `embed`, `blocks` and `head` for each latent.

mod adaln;
pub mod flux;
pub mod flux2;
mod joint;
pub mod mmdit;
mod patches;
pub mod qwen_image;
pub mod qwen_image21;
mod tokens;
pub mod wan;
pub mod z_image;

use std::collections::BTreeMap;

use candle_core::Result;
use rollflow_kernels::{ComputeDtype, Tensor};

use crate::layers::ForwardContext;
pub use tokens::{Tokens, concat_if_present};

/// One prompt's conditions, by name. They are f32 and on the host, whatever the device.
pub type Conditions = BTreeMap<&'static str, Tensor>;

/// All but `prepare` and `timestep_features` may be captured as graphs, so they neither upload nor
/// download.
pub trait Denoiser: Send + Sync {
    fn prepare(&self, ctx: ForwardContext, input: PromptInput) -> Result<PreparedPrompt>;

    /// The sinusoids of a timestep from 0 to 1000 and of any embedded guidance, on the host.
    fn timestep_features(&self, timestep: f32, guidance: Option<f32>) -> Result<Tensor>;

    /// Returns, for each row, the shifts, scales and gates of every AdaLN side by side.
    fn modulation(&self, ctx: ForwardContext, condition: TimestepCondition) -> Result<Tensor>;

    fn embed(&self, ctx: ForwardContext, batch: &[Sample]) -> Result<Tokens>;

    /// Takes the image's tokens through the transformer blocks.
    fn blocks(&self, ctx: ForwardContext, input: BlockInput) -> Result<()>;

    /// Returns each sample's velocity, in f32.
    fn head(
        &self,
        ctx: ForwardContext,
        batch: &[Sample],
        image: &mut Tokens,
    ) -> Result<Vec<Tensor>>;

    /// A cheap tensor whose change between steps TeaCache uses to predict the change in the output.
    fn teacache_input(&self, ctx: ForwardContext, sample: Sample) -> Result<Tensor>;

    /// The columns of the modulation that TeaCache's "ret" mode reads instead, if it has that mode.
    fn time_projection(&self) -> Option<std::ops::Range<usize>> {
        None
    }
}

pub struct PromptInput<'a> {
    pub conditions: &'a Conditions,
    /// The latents of the input images, on the host.
    pub ref_images: &'a [Tensor],
    pub latent_shape: &'a [usize],
    /// For transformer blocks that see only the prompt.
    pub compute_dtype: ComputeDtype,
}

impl PromptInput<'_> {
    /// The height and width in patches of the latent, and then of each input image.
    fn grids(&self, patch: usize) -> impl Iterator<Item = (usize, usize)> {
        let images = self.ref_images.iter().map(Tensor::dims);
        [self.latent_shape].into_iter().chain(images).map(move |shape| patches::grid(shape, patch))
    }

    /// The rows of `embeds` that the `mask` condition does not hide.
    fn unmasked_rows(&self) -> Result<Vec<u32>> {
        let mask = self.conditions["mask"].to_vec1::<f32>()?;
        Ok((0..).zip(mask).filter(|(_, flag)| *flag != 0.0).map(|(row, _)| row).collect())
    }
}

pub struct BlockInput<'a> {
    pub batch: &'a [Sample<'a>],
    pub image: &'a mut Tokens,
    pub text: Tokens,
    /// The blocks that skip-layer guidance leaves out.
    pub skipped: &'a [usize],
}

/// Everything that depends only on a prompt, its input images and the latent size, not on the step.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct PreparedPrompt<T = Tensor> {
    /// A row for each token.
    pub text: T,
    /// How many identical tokens the last row of `text` stands for.
    pub last_repeats: usize,
    /// How many of the first rows of `text` are a vision encoder's, which WAN 2.1 attends to apart.
    pub vision_rows: usize,
    /// `[1, hidden_size]`.
    pub pooled: Option<T>,
    /// The input images' latents, with a row for each patch.
    pub ref_images: Option<T>,
    /// RoPE's cosines and sines, with a row for each token.
    pub text_rope: Option<T>,
    pub image_rope: Option<T>,
    /// How many of the last rows of `text` are only [padding](rollflow_kernels::Attention::padding).
    pub text_padding: Option<T>,
}

impl PreparedPrompt {
    fn new(text: Tensor) -> Self {
        Self {
            text,
            last_repeats: 1,
            vision_rows: 0,
            pooled: None,
            ref_images: None,
            text_rope: None,
            image_rope: None,
            text_padding: None,
        }
    }
}

impl<T> PreparedPrompt<T> {
    pub fn map<U>(&self, convert: &mut dyn FnMut(&T) -> U) -> PreparedPrompt<U> {
        PreparedPrompt {
            text: convert(&self.text),
            last_repeats: self.last_repeats,
            vision_rows: self.vision_rows,
            pooled: self.pooled.as_ref().map(&mut *convert),
            ref_images: self.ref_images.as_ref().map(&mut *convert),
            text_rope: self.text_rope.as_ref().map(&mut *convert),
            image_rope: self.image_rope.as_ref().map(&mut *convert),
            text_padding: self.text_padding.as_ref().map(&mut *convert),
        }
    }
}

/// What AdaLN is conditioned on: a timestep's features, and the pooled prompt if there is one.
pub struct TimestepCondition<'a> {
    pub time: &'a Tensor,
    pub pooled: Option<&'a Tensor>,
}

/// One latent to denoise. Samples in a batch may differ in every field, size included.
#[derive(Clone, Copy)]
pub struct Sample<'a> {
    pub latent: &'a Tensor,
    pub prompt: &'a PreparedPrompt,
    /// Every layer's modulation.
    pub modulation: &'a Tensor,
}

/// Each shape needs its own CUDA graph, so on a GPU prompts are padded to a multiple of this. Changing
/// it changes results, since cuBLASLt's summation order depends on the number of rows.
fn text_bucket(ctx: ForwardContext) -> usize {
    if ctx.kernels.is_gpu() { 64 } else { 1 }
}

/// How many rows bring `tokens` to a whole bucket, and that number as attention takes it on a GPU.
fn bucket_padding(ctx: ForwardContext, tokens: usize) -> Result<(usize, Option<Tensor>)> {
    let rows = tokens.next_multiple_of(text_bucket(ctx)) - tokens;
    let count = Tensor::from_vec(vec![rows as u32], (1, 1))?;
    Ok((rows, ctx.kernels.is_gpu().then(|| ctx.kernels.upload_unrounded(&count)).transpose()?))
}

/// Where text has no positions, equal rows stay equal through every block. So a trailing run of them,
/// such as zero padding, is carried as one row. Returns the rows, whose number is a
/// `multiple` if there are enough, and how many tokens the last one stands for.
fn dedup_trailing_rows(
    ctx: ForwardContext,
    text: &Tensor,
    multiple: usize,
) -> Result<(Tensor, usize)> {
    let rows = text.to_vec2::<f32>()?;
    let run = rows.iter().rev().take_while(|&row| Some(row) == rows.last()).count();
    let kept = (rows.len() + 1 - run).next_multiple_of(multiple).min(rows.len());
    Ok((ctx.kernels.upload(&text.narrow(0, 0, kept)?)?, rows.len() + 1 - kept))
}

/// Checks `axes_dims_rope` against the head dimension.
fn check_axes(axes: &[usize], head_dim: usize) -> crate::Result<()> {
    let total = axes.iter().fold(0, |total: usize, &axis| total.saturating_add(axis));
    crate::error::require!(
        total == head_dim && axes.iter().all(|axis| axis.is_multiple_of(2)),
        "axes_dims_rope must be even numbers that add up to attention_head_dim"
    );
    Ok(())
}
