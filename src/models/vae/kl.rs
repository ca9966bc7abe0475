//! diffusers' `AutoencoderKL`, and FLUX.2's, whose latents are batch-normalised patches.

use candle_core::Result;
use rollflow_kernels::{Attention, Tensor};
use serde::Deserialize;

use super::{Autoencoder, Frames, LatentNorm, per_pixel, posterior_mode};
use crate::checkpoint::{self, Class, MAX_FEATURES, MAX_LAYERS, check_sizes};
use crate::error::require;
use crate::layers::{Conv, ForwardContext, GroupNorm, Linear, SelfAttention, Vector};
use crate::weights::Scope;

const EPS: f32 = 1e-6;

const COMMON: Class = Class {
    base: Some(&Class::DIFFUSERS_MODEL),
    shapes: r#"{"use_quant_conv": true, "use_post_quant_conv": true, "mid_block_add_attention": true}"#,
    settings: r#"{"norm_num_groups": 32}"#,
    only: r#"{"in_channels": 3, "out_channels": 3, "act_fn": "silu"}"#,
    ..Class::EMPTY
};

pub const CLASS: Class = Class {
    name: "AutoencoderKL",
    base: Some(&COMMON),
    shapes: r#"{"latent_channels": 4, "block_out_channels": [64], "layers_per_block": 1}"#,
    settings: r#"{
        "down_block_types": ["DownEncoderBlock2D"], "up_block_types": ["UpDecoderBlock2D"],
        "scaling_factor": 0.18215, "shift_factor": null
    }"#,
    ..Class::EMPTY
};

pub const FLUX2: Class = Class {
    name: "AutoencoderKLFlux2",
    base: Some(&COMMON),
    shapes: r#"{
        "latent_channels": 32, "block_out_channels": [128, 256, 512, 512],
        "decoder_block_out_channels": null, "layers_per_block": 2
    }"#,
    settings: r#"{
        "down_block_types": [
            "DownEncoderBlock2D", "DownEncoderBlock2D", "DownEncoderBlock2D", "DownEncoderBlock2D"
        ],
        "up_block_types": [
            "UpDecoderBlock2D", "UpDecoderBlock2D", "UpDecoderBlock2D", "UpDecoderBlock2D"
        ],
        "batch_norm_eps": 1e-4, "patch_size": [2, 2]
    }"#,
    only: r#"{"patch_size": [2, 2]}"#,
    ..Class::EMPTY
};

#[derive(Clone, Deserialize)]
pub struct Config {
    latent_channels: usize,
    decoder_block_out_channels: Option<Vec<usize>>,
    /// FLUX.2's has these two in place of a scale and a shift.
    patch_size: Option<[usize; 2]>,
    batch_norm_eps: Option<f32>,
    block_out_channels: Vec<usize>,
    layers_per_block: usize,
    norm_num_groups: usize,
    scaling_factor: Option<f32>,
    shift_factor: Option<f32>,
    down_block_types: Vec<String>,
    up_block_types: Vec<String>,
    use_quant_conv: bool,
    use_post_quant_conv: bool,
    mid_block_add_attention: bool,
}

impl Config {
    /// Pixels along the side of one latent position.
    pub fn scale_factor_spatial(&self) -> usize {
        self.patch() << (self.block_out_channels.len() - 1)
    }

    /// The channels of the denoiser's latent.
    pub fn channels(&self) -> usize {
        self.latent_channels * self.patch().pow(2)
    }

    fn patch(&self) -> usize {
        self.patch_size.map_or(1, |[patch, _]| patch)
    }

    fn decoder_channels(&self) -> &[usize] {
        self.decoder_block_out_channels.as_ref().unwrap_or(&self.block_out_channels)
    }
}

impl checkpoint::Config for Config {
    fn check(&self) -> crate::Result<()> {
        check_sizes(8, &[("the length of block_out_channels", self.block_out_channels.len())])?;
        check_fields!(self, MAX_LAYERS: latent_channels, layers_per_block, norm_num_groups);
        require!(
            self.decoder_channels().len() == self.block_out_channels.len(),
            "decoder_block_out_channels has another length than block_out_channels"
        );
        for &channels in self.block_out_channels.iter().chain(self.decoder_channels()) {
            check_sizes(MAX_FEATURES, &[("block_out_channels", channels)])?;
            require!(
                channels.is_multiple_of(self.norm_num_groups),
                "norm_num_groups does not divide {channels}, of block_out_channels"
            );
        }
        let (key, scale) = match self.patch_size {
            Some(_) => ("batch_norm_eps", self.batch_norm_eps),
            None => ("scaling_factor", self.scaling_factor),
        };
        require!(scale.is_some_and(|scale| scale > 0.0), "{key} must be positive");
        // SD3's and FLUX.1's pipelines cannot do without it.
        let has_shift = self.patch_size.is_some() || self.shift_factor.is_some();
        require!(has_shift, "shift_factor is not set");
        let levels = self.block_out_channels.len();
        for (key, types, supported) in [
            ("down_block_types", &self.down_block_types, "DownEncoderBlock2D"),
            ("up_block_types", &self.up_block_types, "UpDecoderBlock2D"),
        ] {
            require!(
                types.len() == levels && types.iter().all(|kind| kind == supported),
                "{key} must have a {supported} for each of the {levels} block_out_channels"
            );
        }
        Ok(())
    }
}

pub fn published_name(stored: &str) -> Option<String> {
    (stored != "bn.num_batches_tracked").then(|| stored.to_owned())
}

pub struct AutoencoderKl {
    config: Config,
    encoder: Coder,
    quant_conv: Option<Linear>,
    /// The running mean and variance.
    batch_norm: Option<[Vector; 2]>,
    post_quant_conv: Option<Linear>,
    decoder: Coder,
}

/// The encoder or the decoder, which have the same parts.
struct Coder {
    conv_in: Conv,
    mid_block: [Resnet; 2],
    attention: Option<(GroupNorm, SelfAttention)>,
    blocks: Vec<Block>,
    norm_out: GroupNorm,
    conv_out: Conv,
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Down,
    Up,
}

struct Block {
    resnets: Vec<Resnet>,
    resampler: Option<Conv>,
}

impl AutoencoderKl {
    pub fn new(scope: &Scope, config: &Config) -> Self {
        let latent = config.latent_channels;
        let pointwise = |name, dim| Linear::from_conv(scope.at(name), dim, dim, 1);
        let statistic = |name| Vector::new(&scope.at("bn"), name, &[config.channels()]);
        Self {
            config: config.clone(),
            encoder: Coder::new(&scope.at("encoder"), config, Direction::Down),
            quant_conv: config.use_quant_conv.then(|| pointwise("quant_conv", 2 * latent)),
            batch_norm: config
                .batch_norm_eps
                .map(|_| ["running_mean", "running_var"].map(statistic)),
            post_quant_conv: config
                .use_post_quant_conv
                .then(|| pointwise("post_quant_conv", latent)),
            decoder: Coder::new(&scope.at("decoder"), config, Direction::Up),
        }
    }

    fn latent_norm(&self, ctx: ForwardContext) -> Result<LatentNorm> {
        let config = &self.config;
        let Some(([mean, variance], eps)) = self.batch_norm.as_ref().zip(config.batch_norm_eps)
        else {
            let scales = vec![config.scaling_factor.unwrap_or(1.0).recip(); config.channels()];
            let shifts = vec![config.shift_factor.unwrap_or(0.0); config.channels()];
            return Ok(LatentNorm { scales, shifts });
        };
        let scales =
            variance.to_host(ctx)?.iter().map(|variance| (variance + eps).sqrt()).collect();
        Ok(LatentNorm { scales, shifts: mean.to_host(ctx)? })
    }
}

impl Autoencoder for AutoencoderKl {
    fn decode<'a>(&'a self, ctx: ForwardContext<'a>, latent: &Tensor) -> Result<Frames<'a>> {
        let (_, height, width) = latent.dims3()?;
        let patch = self.config.patch();
        let raw = self.latent_norm(ctx)?.denormalize(latent)?;
        let raw = raw.reshape(((), patch, patch, height, width))?;
        let raw = raw.permute((3, 1, 4, 2, 0))?.reshape((height * patch, width * patch, ()))?;
        let mut x = ctx.kernels.upload(&raw)?;
        if let Some(post_quant_conv) = &self.post_quant_conv {
            x = per_pixel(&x, |pixels| post_quant_conv.forward(ctx, pixels))?;
        }
        let decoder = &self.decoder;
        x = decoder.mid_block(ctx, decoder.conv_in.forward(ctx, &x)?)?;
        x = decoder.blocks(ctx, x, |conv, ctx, x| conv.upsample(ctx, x, None))?;
        let image = decoder.conv_out.forward_normed(ctx, &x, &decoder.norm_out, None);
        Ok(Box::new(std::iter::once(image)))
    }

    fn encode(&self, ctx: ForwardContext, image: &Tensor, _: usize) -> Result<Tensor> {
        let encoder = &self.encoder;
        let mut x = encoder.conv_in.forward(ctx, &ctx.kernels.upload(image)?)?;
        x = encoder.mid_block(ctx, encoder.blocks(ctx, x, Conv::downsample)?)?;
        x = encoder.conv_out.forward_normed(ctx, &x, &encoder.norm_out, None)?;
        if let Some(quant_conv) = &self.quant_conv {
            x = per_pixel(&x, |pixels| quant_conv.forward(ctx, pixels))?;
        }
        let (height, width, _) = x.dims3()?;
        let patch = self.config.patch();
        let raw =
            posterior_mode(ctx, &x)?.reshape(((), height / patch, patch, width / patch, patch))?;
        self.latent_norm(ctx)?.normalize(&raw.permute((0, 2, 4, 1, 3))?.flatten_to(2)?)
    }

    /// Three full-size activations and one Winograd-transformed filter in f32, or on a GPU four in
    /// bf16.
    fn working_bytes(&self, pixels: f64, _: usize, on_gpu: bool) -> f64 {
        let block_channels = self.config.decoder_channels();
        let [finest, widest] = [2, block_channels.len()]
            .map(|count| block_channels.iter().take(count).max().copied().unwrap_or(0) as f64);
        if on_gpu {
            2.0 * 4.0 * finest * pixels
        } else {
            4.0 * (3.0 * finest * pixels + 36.0 * widest * widest)
        }
    }
}

impl Coder {
    fn new(scope: &Scope, config: &Config, direction: Direction) -> Self {
        let Config { latent_channels, layers_per_block, norm_num_groups: groups, .. } = *config;
        let is_decoder = direction == Direction::Up;
        let prefix = if is_decoder { "up" } else { "down" };
        let layers = layers_per_block + usize::from(is_decoder);
        let [inputs, outputs] =
            if is_decoder { [latent_channels, 3] } else { [3, 2 * latent_channels] };
        // Each block's channels, in the order that the blocks run.
        let block_channels = match direction {
            Direction::Down => config.block_out_channels.clone(),
            Direction::Up => config.decoder_channels().iter().rev().copied().collect(),
        };
        let last = block_channels[block_channels.len() - 1];
        let mid_channels = if is_decoder { block_channels[0] } else { last };
        let block = |index: usize| {
            let scope = scope.at(format!("{prefix}_blocks")).at(index);
            let channels = block_channels[index];
            let resnet = |layer| {
                let inputs =
                    if layer == 0 { block_channels[index.saturating_sub(1)] } else { channels };
                Resnet::new(&scope.at("resnets").at(layer), groups, inputs, channels)
            };
            Block {
                resnets: (0..layers).map(resnet).collect(),
                resampler: (index + 1 < block_channels.len()).then(|| {
                    Conv::new(scope.at(format!("{prefix}samplers.0.conv")), channels, channels)
                }),
            }
        };
        let attention = || {
            let scope = scope.at("mid_block.attentions.0");
            let [q_proj, k_proj, v_proj, o_proj] = ["to_q", "to_k", "to_v", "to_out.0"]
                .map(|name| Linear::new(scope.at(name), mid_channels, mid_channels));
            let norm = GroupNorm::new(scope.at("group_norm"), groups, mid_channels, EPS);
            (norm, SelfAttention { q_proj, k_proj, v_proj, o_proj })
        };
        Self {
            conv_in: Conv::new(scope.at("conv_in"), inputs, block_channels[0]),
            mid_block: ["mid_block.resnets.0", "mid_block.resnets.1"]
                .map(|name| Resnet::new(&scope.at(name), groups, mid_channels, mid_channels)),
            attention: config.mid_block_add_attention.then(attention),
            blocks: (0..block_channels.len()).map(block).collect(),
            norm_out: GroupNorm::new(scope.at("conv_norm_out"), groups, last, EPS),
            conv_out: Conv::new(scope.at("conv_out"), last, outputs),
        }
    }

    fn mid_block(&self, ctx: ForwardContext, x: Tensor) -> Result<Tensor> {
        let mut x = self.mid_block[0].forward(ctx, x)?;
        if let Some((norm, attention)) = &self.attention {
            let one_head = Attention::new(1, x.dim(2)?);
            x = per_pixel(&x, |pixels| {
                attention.forward_add(ctx, &norm.forward(ctx, pixels)?, pixels, one_head)
            })?;
        }
        self.mid_block[1].forward(ctx, x)
    }

    fn blocks(
        &self,
        ctx: ForwardContext,
        mut x: Tensor,
        resample: fn(&Conv, ForwardContext, &Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        for block in &self.blocks {
            x = block.resnets.iter().try_fold(x, |x, resnet| resnet.forward(ctx, x))?;
            if let Some(conv) = &block.resampler {
                x = resample(conv, ctx, &x)?;
            }
        }
        Ok(x)
    }
}

struct Resnet {
    norm1: GroupNorm,
    conv1: Conv,
    norm2: GroupNorm,
    conv2: Conv,
    shortcut: Option<Linear>,
}

impl Resnet {
    fn new(scope: &Scope, groups: usize, inputs: usize, outputs: usize) -> Self {
        Self {
            norm1: GroupNorm::new(scope.at("norm1"), groups, inputs, EPS),
            conv1: Conv::new(scope.at("conv1"), inputs, outputs),
            norm2: GroupNorm::new(scope.at("norm2"), groups, outputs, EPS),
            conv2: Conv::new(scope.at("conv2"), outputs, outputs),
            shortcut: (inputs != outputs)
                .then(|| Linear::from_conv(scope.at("conv_shortcut"), inputs, outputs, 1)),
        }
    }

    /// Takes `x` by value so that a wide input is freed before the output is allocated.
    fn forward(&self, ctx: ForwardContext, mut x: Tensor) -> Result<Tensor> {
        let hidden = self.conv1.forward_normed(ctx, &x, &self.norm1, None)?;
        if let Some(shortcut) = &self.shortcut {
            x = per_pixel(&x, |pixels| shortcut.forward(ctx, pixels))?;
        }
        self.conv2.forward_normed(ctx, &hidden, &self.norm2, Some(&x))
    }
}
