//! The sizes that a model can make, and the memory that they take.

use super::{Pipeline, TOKENS_PER_IMAGE_ROW};
use crate::error::{Result, require};

#[derive(Clone, Copy)]
pub struct Geometry {
    /// Latent channels.
    pub channels: usize,
    /// Pixels along the side of a latent position.
    pub vae_scale_factor: usize,
    /// Latent positions along the side of a token.
    pub patch_size: usize,
    /// Widths and heights are multiples of this.
    pub size_multiple: usize,
    pub max_tokens_per_axis: usize,
    /// 3, or 4 with alpha.
    pub pixel_channels: usize,
    /// Frames in each latent frame after the first. Only a video model has it.
    pub frames_per_latent: Option<usize>,
}

impl Geometry {
    /// For an image model with RoPE, whose only limit is the size of diffusers' position tables.
    pub(super) fn image(channels: usize, vae_scale_factor: usize, patch_size: usize) -> Self {
        Self {
            channels,
            vae_scale_factor,
            patch_size,
            size_multiple: vae_scale_factor * patch_size,
            max_tokens_per_axis: 4096,
            pixel_channels: 3,
            frames_per_latent: None,
        }
    }

    /// Pixels along the side of a token.
    fn token_side(&self) -> usize {
        self.vae_scale_factor * self.patch_size
    }

    pub fn max_side(&self) -> usize {
        self.token_side() * self.max_tokens_per_axis
    }

    pub fn nearest_side(&self, side: usize) -> usize {
        let multiple = self.size_multiple;
        (side.clamp(multiple, self.max_side()) + multiple / 2) / multiple * multiple
    }

    /// The valid frame counts just below and just above `frames`.
    pub fn nearest_frames(&self, frames: usize) -> [usize; 2] {
        let Some(stride) = self.frames_per_latent else { return [1; 2] };
        let rest = frames.saturating_sub(1).min(stride * (self.max_tokens_per_axis - 1));
        [rest / stride, rest.div_ceil(stride)].map(|count| count * stride + 1)
    }

    /// The shape of one sample's latent, or an error if the model cannot make that size.
    pub fn latent_shape(&self, width: usize, height: usize, frames: usize) -> Result<Vec<usize>> {
        let mut shape = vec![self.channels];
        if let Some(stride) = self.frames_per_latent {
            let [fewer, more] = self.nearest_frames(frames);
            let nearest = if fewer == more {
                format!("is {more}")
            } else {
                format!("are {fewer} and {more}")
            };
            require!(
                field = "frames",
                frames == fewer,
                "this model cannot make {frames} frames, only 1 more than a multiple of {stride}; the nearest {nearest}"
            );
            shape.push((frames - 1) / stride + 1);
        } else {
            require!(
                field = "frames",
                frames == 1,
                "this model makes still images, so frames must be 1, not {frames}"
            );
        }
        let [near_width, near_height] = [width, height].map(|side| self.nearest_side(side));
        require!(
            field = if near_width == width { "height" } else { "width" },
            near_width == width && near_height == height,
            "this model cannot make {width}x{height}: sides are multiples of {} up to {}; \
             the nearest size is {near_width}x{near_height}",
            self.size_multiple,
            self.max_side()
        );
        shape.extend([height / self.vae_scale_factor, width / self.vae_scale_factor]);
        Ok(shape)
    }

    /// The width, height and frames that a batch of latents of this shape decodes to.
    pub fn size_of(&self, batch_shape: &[usize]) -> Result<[usize; 3]> {
        let axes = if self.frames_per_latent.is_some() { "frames, height" } else { "height" };
        let rank = 4 + usize::from(self.frames_per_latent.is_some());
        require!(
            batch_shape.len() == rank
                && batch_shape[1] == self.channels
                && !batch_shape.contains(&0),
            "the shape is {batch_shape:?}, but this model's is [samples, {}, {axes}, width]",
            self.channels
        );
        let [width, height] = [1, 2].map(|back| batch_shape[rank - back] * self.vae_scale_factor);
        let frames = self.frames_per_latent.map_or(1, |stride| (batch_shape[2] - 1) * stride + 1);
        self.latent_shape(width, height, frames).map(|_| [width, height, frames])
    }

    pub fn num_tokens(&self, latent_shape: &[usize]) -> usize {
        latent_shape[1..].iter().fold(1, |count: usize, &axis| count.saturating_mul(axis))
            / self.patch_size.pow(2)
    }
}

/// A denoiser's activations, counted in elements.
#[derive(Clone, Copy)]
pub struct Footprint {
    pub hidden_size: usize,
    /// Inside a block: a token's hidden state, its normed copy, its attention output and its MLP.
    pub per_token: usize,
    /// What a prepared prompt keeps between steps.
    pub per_prompt_token: usize,
    /// Whether reference images are a part of the prepared prompt, and not of each step's tokens.
    pub caches_references: bool,
}

impl Footprint {
    /// `per_token` is `multiple` times `hidden_size`.
    pub(super) fn new(hidden_size: usize, multiple: usize) -> Self {
        Self {
            hidden_size,
            per_token: multiple * hidden_size,
            per_prompt_token: hidden_size,
            caches_references: false,
        }
    }
}

/// A pass with a larger prepared prompt runs without a CUDA graph, which would keep a copy of it and
/// fill that at every step. Such a pass is too long for its launches to matter.
pub const MAX_GRAPH_PROMPT_BYTES: usize = 1 << 30;

/// Working memory in bytes, for planning batches and for refusing what cannot fit.
pub struct MemoryCost {
    /// A running sample's latent, its solver's history and up to three predictions.
    pub latent: f64,
    /// A sample's image tokens between two blocks.
    pub hidden_states: f64,
    pub prompt: f64,
    /// One sample's forward pass through the denoiser.
    pub forward: f64,
    /// A CUDA graph's copies of one sample's prompt, latent and velocity.
    pub graph: f64,
    pub vae: f64,
}

impl Pipeline {
    /// `references` has each reference image's tokens.
    pub fn cost(
        &self,
        latent_shape: &[usize],
        text_tokens: usize,
        references: &[usize],
        on_gpu: bool,
    ) -> MemoryCost {
        /// For each token, with a `head_dim` of 128.
        const ROPE_BYTES: f64 = 4.0 * 128.0;
        let Self { geometry, footprint, .. } = self;
        let element_bytes = if on_gpu { 2.0 } else { 4.0 };
        let reference_tokens: usize = references.iter().sum();
        let image = geometry.num_tokens(latent_shape) as f64 + reference_tokens as f64;
        let cached = if footprint.caches_references { reference_tokens } else { 0 };
        // Cached references take the place of their rows in the prompt.
        let text = text_tokens.saturating_sub(cached / TOKENS_PER_IMAGE_ROW) as f64;
        let cached = cached as f64;
        let positions: f64 = latent_shape.iter().rev().take(2).map(|&side| side as f64).product();
        let pixels = (positions * geometry.vae_scale_factor.pow(2) as f64)
            .max((references.iter().max().unwrap_or(&0) * geometry.token_side().pow(2)) as f64);
        let frames = if latent_shape.len() > 3 { latent_shape[1] } else { 1 };
        let latent = 4.0 * latent_shape[0] as f64 * frames as f64 * positions;
        let kept_bytes = element_bytes * footprint.per_prompt_token as f64;
        let prompt = kept_bytes * (text + cached) + ROPE_BYTES * image;
        MemoryCost {
            latent: 6.0 * latent,
            hidden_states: element_bytes * (image - cached) * footprint.hidden_size as f64,
            prompt,
            // Preparing a prompt, and joining a pass's prompts, each hold a second copy.
            forward: element_bytes * footprint.per_token as f64 * (image + text)
                + kept_bytes * cached,
            graph: if on_gpu {
                prompt.min(MAX_GRAPH_PROMPT_BYTES as f64) + 2.0 * latent
            } else {
                0.0
            },
            vae: self.vae.as_ref().map_or(0.0, |vae| vae.working_bytes(pixels, frames, on_gpu)),
        }
    }
}
