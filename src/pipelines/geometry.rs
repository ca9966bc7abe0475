//! The sizes that a model can make, and the memory that they take.

use super::Pipeline;
use crate::error::{Result, require};

#[derive(Clone, Copy)]
pub struct Geometry {
    pub channels: usize,
    /// Pixels along the side of a latent position.
    pub vae_scale_factor: usize,
    /// Latent positions along the side of a token.
    pub patch_size: usize,
    /// Tokens along any axis.
    pub max_tokens_per_axis: usize,
    /// Frames in each latent frame after the first. Absent for a model of still pictures.
    pub frames_per_latent: Option<usize>,
}

impl Geometry {
    /// For a model with rotary positions, which have no end but that of their makers' tables.
    pub(super) fn still(channels: usize, vae_scale_factor: usize, patch_size: usize) -> Self {
        Self {
            channels,
            vae_scale_factor,
            patch_size,
            max_tokens_per_axis: 4096,
            frames_per_latent: None,
        }
    }

    /// What sides are multiples of.
    pub fn size_multiple(&self) -> usize {
        self.vae_scale_factor * self.patch_size
    }

    pub fn nearest_side(&self, side: usize) -> usize {
        let multiple = self.size_multiple();
        (side.clamp(multiple, multiple * self.max_tokens_per_axis) + multiple / 2) / multiple
            * multiple
    }

    /// The counts that it can make on either side of `frames`.
    pub fn nearest_frames(&self, frames: usize) -> [usize; 2] {
        let Some(stride) = self.frames_per_latent else { return [1; 2] };
        let rest = frames.saturating_sub(1).min(stride * (self.max_tokens_per_axis - 1));
        [rest / stride, rest.div_ceil(stride)].map(|count| count * stride + 1)
    }

    /// The shape of one sample's latent, or why the size cannot be made.
    pub fn latent_shape(&self, width: usize, height: usize, frames: usize) -> Result<Vec<usize>> {
        let [fewer, more] = self.nearest_frames(frames);
        match self.frames_per_latent {
            None => require!(
                frames == 1,
                "this model makes still pictures, so frames must be 1, not {frames}"
            ),
            Some(stride) => {
                let nearest = if fewer == more {
                    format!("is {more}")
                } else {
                    format!("are {fewer} and {more}")
                };
                require!(
                    frames == fewer,
                    "this model cannot make {frames} frames, only 1 more than a multiple of {stride}; the nearest {nearest}"
                );
            }
        }
        let (near_width, near_height) = (self.nearest_side(width), self.nearest_side(height));
        require!(
            (near_width, near_height) == (width, height),
            "this model cannot make {width}x{height}: sides are multiples of {} up to {}; \
             the nearest size is {near_width}x{near_height}",
            self.size_multiple(),
            self.size_multiple() * self.max_tokens_per_axis
        );
        let time = self.frames_per_latent.map(|stride| (frames - 1) / stride + 1);
        Ok([
            &[self.channels],
            time.as_slice(),
            &[height / self.vae_scale_factor, width / self.vae_scale_factor],
        ]
        .concat())
    }

    pub fn num_tokens(&self, latent_shape: &[usize]) -> usize {
        latent_shape[1..].iter().fold(1, |count: usize, &axis| count.saturating_mul(axis))
            / self.patch_size.pow(2)
    }
}

/// A denoiser's activations, counted in values.
#[derive(Clone, Copy)]
pub struct Footprint {
    pub width: usize,
    /// For each token in a block.
    pub in_block: usize,
    /// For each token of a prompt that has been prepared.
    pub in_prompt: usize,
}

impl Footprint {
    /// `widths` counts a token's state, its normed copy, its attention output and its MLP.
    pub(super) fn new(width: usize, widths: usize) -> Self {
        Self { width, in_block: widths * width, in_prompt: width }
    }
}

/// Working memory in bytes, for planning batches and for refusing what cannot fit.
pub struct MemoryCost {
    /// Of a sample in flight: its latent, its history and up to three predictions.
    pub latent: f64,
    /// Of a sample's TeaCache, for each guidance branch.
    pub teacache: f64,
    pub prompt: f64,
    pub forward: f64,
    pub vae: f64,
}

impl Pipeline {
    /// `shown` counts the tokens of reference pictures.
    pub fn cost(
        &self,
        latent_shape: &[usize],
        text_tokens: usize,
        shown: usize,
        on_gpu: bool,
    ) -> MemoryCost {
        /// The bytes of a token's rotary position, for the usual head.
        const TURNS: f64 = 4.0 * 128.0;
        let (geometry, own, value) =
            (self.geometry, self.footprint, if on_gpu { 2.0 } else { 4.0 });
        let (image, text) =
            (geometry.num_tokens(latent_shape) as f64 + shown as f64, text_tokens as f64);
        let positions: f64 = latent_shape.iter().rev().take(2).map(|&side| side as f64).product();
        let pixels = (positions * geometry.vae_scale_factor.pow(2) as f64)
            .max((shown * geometry.size_multiple().pow(2)) as f64);
        let frames = if latent_shape.len() > 3 { latent_shape[1] } else { 1 };
        let latent = 4.0 * latent_shape[0] as f64 * frames as f64 * positions;
        let prompt = value * text * own.in_prompt as f64 + TURNS * image;
        // A graph has its own copies of the prompt, the latent and the velocity.
        let graph = if on_gpu { prompt + 2.0 * latent } else { 0.0 };
        MemoryCost {
            latent: 6.0 * latent,
            teacache: value * 3.0 * image * own.width as f64,
            prompt,
            forward: value * own.in_block as f64 * (image + text) + graph,
            vae: self.vae.as_ref().map_or(0.0, |vae| vae.working_bytes(pixels, frames, on_gpu)),
        }
    }
}
