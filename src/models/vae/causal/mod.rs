//! The causal 3-D VAE of WAN 2.1, WAN 2.2 and Qwen-Image.
//!
//! Frames flow through one at a time, and each convolution remembers only the two before. So a long
//! clip takes no more working memory than a short one.

mod blocks;
mod config;
mod resampling;

use candle_core::Result;
use rollflow_kernels::Tensor;

use super::{Autoencoder, Frames, Normalisation, over_pixels, posterior_mode};
use crate::layers::{Conv, ForwardContext, Linear};
use crate::weights::Scope;
use blocks::{Earlier, Middle, NormedConv, Resnet};
pub use config::{Config, QWEN_IMAGE, WAN};
use resampling::{Falling, Memory, Rising};

pub struct CausalVae {
    config: Config,
    /// Whether latents have an axis of frames. Qwen-Image's have none.
    is_video: bool,
    normalisation: Normalisation,
    encoder: Half<Falling>,
    quant: Linear,
    post_quant: Linear,
    decoder: Half<Rising>,
}

struct Half<Level> {
    input: Conv,
    middle: Middle,
    levels: Vec<Level>,
    output: NormedConv,
}

/// What one clip's passage through a half remembers.
#[derive(Default)]
struct Passage {
    input: Earlier,
    middle: [[Earlier; 2]; 2],
    levels: Vec<Memory>,
    output: Earlier,
}

impl Passage {
    fn new(levels: usize, frames: usize) -> Self {
        // A single frame has no successor, so nothing of it is kept.
        let earlier = || Earlier::new(frames > 1);
        let levels = (0..levels).map(|_| Memory::new(earlier())).collect();
        Self {
            input: earlier(),
            middle: [(); 2].map(|()| [earlier(), earlier()]),
            levels,
            output: earlier(),
        }
    }
}

impl CausalVae {
    pub fn new(scope: &Scope, config: &Config, is_video: bool) -> Self {
        let (latent, pixel) = (config.z_dim, 3 * config.patch().pow(2));
        let pointwise = |name, width| Linear::shaped(scope.at(name), &[width, width, 1, 1, 1]);
        let (encoder, decoder) = (scope.at("encoder"), scope.at("decoder"));
        let deepest = config.dim_mult[config.dim_mult.len() - 1];
        let (encoder_width, decoder_width) =
            (deepest * config.base_dim, deepest * config.decoder_base());
        Self {
            config: config.clone(),
            is_video,
            normalisation: Normalisation {
                scales: config.latents_std.clone(),
                shifts: config.latents_mean.clone(),
            },
            encoder: Half {
                input: Conv::causal(encoder.at("conv_in"), pixel, config.base_dim),
                levels: Falling::levels(&encoder.at("down_blocks"), config),
                middle: Middle::new(&encoder.at("mid_block"), encoder_width),
                output: NormedConv::new(
                    &encoder,
                    ["norm_out", "conv_out"],
                    encoder_width,
                    2 * latent,
                ),
            },
            quant: pointwise("quant_conv", 2 * latent),
            post_quant: pointwise("post_quant_conv", latent),
            decoder: Half {
                input: Conv::causal(decoder.at("conv_in"), latent, decoder_width),
                middle: Middle::new(&decoder.at("mid_block"), decoder_width),
                levels: Rising::levels(&decoder.at("up_blocks"), config),
                output: NormedConv::new(
                    &decoder,
                    ["norm_out", "conv_out"],
                    config.decoder_base(),
                    pixel,
                ),
            },
        }
    }

    /// Takes a frame in. Once in every few, a latent frame comes out.
    fn encode_frame(
        &self,
        ctx: ForwardContext,
        frame: &Tensor,
        passage: &mut Passage,
    ) -> Result<Option<Tensor>> {
        let mut x = passage.input.convolve(ctx, &self.encoder.input, frame.clone(), None)?;
        for (level, memory) in self.encoder.levels.iter().zip(&mut passage.levels) {
            let Some(next) = level.forward(ctx, x, memory)? else { return Ok(None) };
            x = next;
        }
        x = self.encoder.middle.forward(ctx, x, &mut passage.middle)?;
        x = self.encoder.output.forward(ctx, x, &mut passage.output)?;
        posterior_mode(ctx, &over_pixels(&x, |pixels| self.quant.forward(ctx, pixels))?).map(Some)
    }
}

struct Decoding<'a> {
    vae: &'a CausalVae,
    ctx: ForwardContext<'a>,
    passage: Passage,
    /// Frames with the number of levels that they have been through, the next last. Those that have
    /// no number are the latent's own.
    waiting: Vec<(Option<usize>, Tensor)>,
}

impl Decoding<'_> {
    fn next_frame(&mut self) -> Result<Option<Tensor>> {
        let Self { vae, ctx, passage, waiting } = self;
        let (ctx, decoder) = (*ctx, &vae.decoder);
        while let Some((done, x)) = waiting.pop() {
            match done {
                None => {
                    let x = over_pixels(&ctx.kernels.upload(&x)?, |pixels| {
                        vae.post_quant.forward(ctx, pixels)
                    })?;
                    let x = passage.input.convolve(ctx, &decoder.input, x, None)?;
                    waiting.push((Some(0), decoder.middle.forward(ctx, x, &mut passage.middle)?));
                }
                Some(done) if done < decoder.levels.len() => {
                    let frames = decoder.levels[done].forward(ctx, x, &mut passage.levels[done])?;
                    waiting.extend(frames.into_iter().rev().map(|frame| (Some(done + 1), frame)));
                }
                Some(_) => {
                    let patches = decoder.output.forward(ctx, x, &mut passage.output)?;
                    let ((height, width, _), side) = (patches.dims3()?, vae.config.patch());
                    // Within a patch, columns come before rows.
                    let split = patches
                        .reshape((height, width, 3, side, side))?
                        .permute((0, 4, 1, 3, 2))?;
                    return ctx
                        .kernels
                        .activations(&split)?
                        .reshape((height * side, width * side, 3))
                        .map(Some);
                }
            }
        }
        Ok(None)
    }
}

impl Autoencoder for CausalVae {
    fn decode<'a>(&'a self, ctx: ForwardContext<'a>, latent: &Tensor) -> Result<Frames<'a>> {
        let latent = if self.is_video { latent.clone() } else { latent.unsqueeze(1)? };
        let raw = self.normalisation.to_raw(&latent)?.permute((1, 2, 3, 0))?;
        let waiting = (0..raw.dim(0)?)
            .rev()
            .map(|frame| Ok((None, raw.get(frame)?)))
            .collect::<Result<Vec<_>>>()?;
        let passage = Passage::new(self.decoder.levels.len(), waiting.len());
        let mut decoding = Decoding { vae: self, ctx, passage, waiting };
        Ok(Box::new(std::iter::from_fn(move || decoding.next_frame().transpose())))
    }

    fn encode(&self, ctx: ForwardContext, picture: &Tensor, frames: usize) -> Result<Tensor> {
        let ((height, width, _), side) = (picture.dims3()?, self.config.patch());
        let split = picture.reshape((height / side, side, width / side, side, 3))?;
        let first = split.permute((0, 2, 4, 3, 1))?.flatten_from(2)?;
        let (first, grey) = (ctx.kernels.upload(&first)?, ctx.kernels.zeros(first.dims())?);
        let (mut passage, mut raw) = (Passage::new(self.encoder.levels.len(), frames), Vec::new());
        for frame in 0..frames {
            raw.extend(self.encode_frame(
                ctx,
                if frame == 0 { &first } else { &grey },
                &mut passage,
            )?);
        }
        let raw = raw.iter().map(|frame| frame.unsqueeze(1)).collect::<Result<Vec<_>>>()?;
        let latent = self.normalisation.to_latent(&Tensor::cat(&raw, 1)?)?;
        if self.is_video { Ok(latent) } else { latent.squeeze(1) }
    }

    /// A few frames at the finest level and the largest transformed filter. A clip adds two frames for
    /// each convolution, of which the coarser levels together hold as much again.
    fn working_bytes(&self, pixels: f64, frames: usize, on_gpu: bool) -> f64 {
        let config = &self.config;
        let remembered = if frames > 1 { 8 * (config.num_res_blocks + 1) + 2 } else { 0 };
        let finest = config.decoder_base() as f64 * pixels / config.patch().pow(2) as f64;
        let widest = (config.decoder_base() * config.dim_mult[config.dim_mult.len() - 1]) as f64;
        match on_gpu {
            true => 2.0 * (remembered + 9) as f64 * finest,
            false => 4.0 * ((remembered + 6) as f64 * finest + 3.0 * 36.0 * widest * widest),
        }
    }
}

/// A level's residual blocks, which `scope` numbers from `first`.
fn resnets(
    scope: &Scope,
    first: usize,
    count: usize,
    inputs: usize,
    outputs: usize,
) -> Vec<Resnet> {
    (0..count)
        .map(|at| {
            Resnet::new(&scope.at(first + at), if at == 0 { inputs } else { outputs }, outputs)
        })
        .collect()
}
