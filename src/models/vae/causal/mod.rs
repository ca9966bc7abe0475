//! The causal 3-D VAE of WAN 2.1, WAN 2.2 and Qwen-Image, and Qwen-Image-2.1's, which has its
//! layout with 2-D filters.
//!
//! Frames flow through one at a time, and each convolution caches only the two before. So a long
//! video takes no more working memory than a short one.

mod blocks;
mod config;
mod resampling;

use std::ops::Range;

use candle_core::Result;
use rollflow_kernels::Tensor;

use super::{Autoencoder, Frames, LatentNorm, per_pixel, posterior_mode};
use crate::layers::{Conv, ForwardContext, Linear};
use crate::weights::Scope;
use blocks::{Filters, FrameCache, MidBlock, NormedConv, Resnet};
pub use config::{Config, QWEN_IMAGE, QWEN_IMAGE_21, WAN};
use resampling::{BlockCache, DownBlock, UpBlock};

/// Qwen-Image-2.1's files have convolutions in time, which one frame never meets.
pub fn planar_name(stored: &str) -> Option<String> {
    (!stored.contains(".time_conv.")).then(|| stored.to_owned())
}

pub struct CausalVae {
    config: Config,
    /// Whether latents have an axis of frames. Qwen-Image's have none.
    is_video: bool,
    latent_norm: LatentNorm,
    encoder: Coder<DownBlock>,
    quant_conv: Linear,
    post_quant_conv: Linear,
    decoder: Coder<UpBlock>,
}

/// The encoder or the decoder.
struct Coder<Block> {
    conv_in: Conv,
    mid_block: MidBlock,
    blocks: Vec<Block>,
    conv_out: NormedConv,
}

/// The cached frames of one video in the encoder or the decoder (diffusers' `feat_cache`).
#[derive(Default)]
struct CoderCache {
    conv_in: FrameCache,
    mid_block: [[FrameCache; 2]; 2],
    blocks: Vec<BlockCache>,
    conv_out: FrameCache,
}

impl CoderCache {
    fn new(blocks: usize, frames: usize) -> Self {
        // A single frame has no successor, so nothing of it is kept.
        let cache = || FrameCache::new(frames > 1);
        let blocks = (0..blocks).map(|_| BlockCache::new(cache())).collect();
        Self {
            conv_in: cache(),
            mid_block: [(); 2].map(|()| [cache(), cache()]),
            blocks,
            conv_out: cache(),
        }
    }
}

impl CausalVae {
    pub fn new(scope: &Scope, config: &Config, is_video: bool) -> Self {
        let latent = config.z_dim;
        let filters = config.filters();
        let pixel = config.pixel_channels() * config.patch().pow(2);
        let pointwise = |name, dim| filters.pointwise(scope.at(name), dim, dim);
        let conv_out = |scope, inputs, outputs| {
            NormedConv::new(scope, ["norm_out", "conv_out"], filters, inputs, outputs)
        };
        let [encoder, decoder] = ["encoder", "decoder"].map(|name| scope.at(name));
        let deepest = config.dim_mult[config.dim_mult.len() - 1];
        let encoder_dim = deepest * config.base_dim;
        let decoder_dim = deepest * config.decoder_base();
        Self {
            config: config.clone(),
            is_video,
            latent_norm: LatentNorm {
                scales: config.latents_std.clone(),
                shifts: config.latents_mean.clone(),
            },
            encoder: Coder {
                conv_in: filters.conv(encoder.at("conv_in"), pixel, config.base_dim),
                blocks: DownBlock::blocks(&encoder.at("down_blocks"), config),
                mid_block: MidBlock::new(&encoder.at("mid_block"), filters, encoder_dim),
                conv_out: conv_out(&encoder, encoder_dim, 2 * latent),
            },
            quant_conv: pointwise("quant_conv", 2 * latent),
            post_quant_conv: pointwise("post_quant_conv", latent),
            decoder: Coder {
                conv_in: filters.conv(decoder.at("conv_in"), latent, decoder_dim),
                mid_block: MidBlock::new(&decoder.at("mid_block"), filters, decoder_dim),
                blocks: UpBlock::blocks(&decoder.at("up_blocks"), config),
                conv_out: conv_out(&decoder, config.decoder_base(), pixel),
            },
        }
    }

    /// Encodes one frame. Returns a latent frame if this frame completes one.
    fn encode_frame(
        &self,
        ctx: ForwardContext,
        frame: &Tensor,
        cache: &mut CoderCache,
    ) -> Result<Option<Tensor>> {
        let mut x = cache.conv_in.convolve(ctx, &self.encoder.conv_in, frame.clone(), None)?;
        for (block, block_cache) in self.encoder.blocks.iter().zip(&mut cache.blocks) {
            let Some(next) = block.forward(ctx, x, block_cache)? else { return Ok(None) };
            x = next;
        }
        x = self.encoder.mid_block.forward(ctx, x, &mut cache.mid_block)?;
        x = self.encoder.conv_out.forward(ctx, x, &mut cache.conv_out)?;
        posterior_mode(ctx, &per_pixel(&x, |pixels| self.quant_conv.forward(ctx, pixels))?)
            .map(Some)
    }
}

struct Decoding<'a> {
    vae: &'a CausalVae,
    ctx: ForwardContext<'a>,
    cache: CoderCache,
    /// A stack of frames, each with the number of up blocks that it has been through. `None` marks
    /// a latent frame that has not entered the decoder.
    pending: Vec<(Option<usize>, Tensor)>,
}

impl Decoding<'_> {
    fn next_frame(&mut self) -> Result<Option<Tensor>> {
        let Self { vae, ctx, cache, pending } = self;
        let ctx = *ctx;
        let decoder = &vae.decoder;
        while let Some((done, x)) = pending.pop() {
            match done {
                None => {
                    let x = per_pixel(&ctx.kernels.upload(&x)?, |pixels| {
                        vae.post_quant_conv.forward(ctx, pixels)
                    })?;
                    let x = cache.conv_in.convolve(ctx, &decoder.conv_in, x, None)?;
                    pending
                        .push((Some(0), decoder.mid_block.forward(ctx, x, &mut cache.mid_block)?));
                }
                Some(done) if done < decoder.blocks.len() => {
                    let frames = decoder.blocks[done].forward(ctx, x, &mut cache.blocks[done])?;
                    pending.extend(frames.into_iter().rev().map(|frame| (Some(done + 1), frame)));
                }
                Some(_) => {
                    let patches = decoder.conv_out.forward(ctx, x, &mut cache.conv_out)?;
                    let (height, width, _) = patches.dims3()?;
                    let patch = vae.config.patch();
                    // Within a patch, columns come before rows.
                    let split = patches
                        .reshape((height, width, (), patch, patch))?
                        .permute((0, 4, 1, 3, 2))?;
                    let frame = ctx.kernels.activations(&split)?;
                    return frame.reshape((height * patch, width * patch, ())).map(Some);
                }
            }
        }
        Ok(None)
    }
}

impl Autoencoder for CausalVae {
    fn decode<'a>(&'a self, ctx: ForwardContext<'a>, latent: &Tensor) -> Result<Frames<'a>> {
        let latent = if self.is_video { latent.clone() } else { latent.unsqueeze(1)? };
        let raw = self.latent_norm.denormalize(&latent)?.permute((1, 2, 3, 0))?;
        let pending = (0..raw.dim(0)?).rev().map(|frame| Ok((None, raw.get(frame)?)));
        let pending = pending.collect::<Result<Vec<_>>>()?;
        let cache = CoderCache::new(self.decoder.blocks.len(), pending.len());
        let mut decoding = Decoding { vae: self, ctx, cache, pending };
        Ok(Box::new(std::iter::from_fn(move || decoding.next_frame().transpose())))
    }

    fn encode(&self, ctx: ForwardContext, image: &Tensor, frames: usize) -> Result<Tensor> {
        let (height, width, _) = image.dims3()?;
        let patch = self.config.patch();
        let split = image.reshape((height / patch, patch, width / patch, patch, ()))?;
        let first = split.permute((0, 2, 4, 3, 1))?.flatten_from(2)?;
        let first = ctx.kernels.upload(&first)?;
        let grey = ctx.kernels.zeros(first.dims())?;
        let mut cache = CoderCache::new(self.encoder.blocks.len(), frames);
        let mut raw = Vec::new();
        for frame in 0..frames {
            let frame = if frame == 0 { &first } else { &grey };
            raw.extend(self.encode_frame(ctx, frame, &mut cache)?);
        }
        let raw = raw.iter().map(|frame| frame.unsqueeze(1)).collect::<Result<Vec<_>>>()?;
        let latent = self.latent_norm.normalize(&Tensor::cat(&raw, 1)?)?;
        if self.is_video { Ok(latent) } else { latent.squeeze(1) }
    }

    /// A few full-resolution frames and the largest Winograd-transformed filter. A video adds two
    /// cached frames for each convolution, and the coarser blocks together cache as much again.
    fn working_bytes(&self, pixels: f64, frames: usize, on_gpu: bool) -> f64 {
        let config = &self.config;
        let cached = if frames > 1 { 8 * (config.num_res_blocks + 1) + 2 } else { 0 };
        let finest = config.decoder_base() as f64 * pixels / config.patch().pow(2) as f64;
        let widest = (config.decoder_base() * config.dim_mult[config.dim_mult.len() - 1]) as f64;
        match on_gpu {
            true => 2.0 * (cached + 9) as f64 * finest,
            false => 4.0 * ((cached + 6) as f64 * finest + 3.0 * 36.0 * widest * widest),
        }
    }
}

/// An up or down block's residual blocks, which have these indices in `scope`.
fn resnets(
    scope: &Scope,
    filters: Filters,
    indices: Range<usize>,
    inputs: usize,
    outputs: usize,
) -> Vec<Resnet> {
    let inputs = |index| if index == indices.start { inputs } else { outputs };
    indices
        .clone()
        .map(|index| Resnet::new(&scope.at(index), filters, inputs(index), outputs))
        .collect()
}
