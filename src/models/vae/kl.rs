//! diffusers' `AutoencoderKL`, and FLUX.2's, whose latents are batch-normalised patches.

use candle_core::Result;
use rollflow_kernels::Attention;
use rollflow_kernels::Tensor;
use serde::Deserialize;

use super::{Autoencoder, Frames, Normalisation, over_pixels, posterior_mode};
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

    /// Of the denoiser's latent.
    pub fn channels(&self) -> usize {
        self.latent_channels * self.patch().pow(2)
    }

    fn patch(&self) -> usize {
        self.patch_size.map_or(1, |[side, _]| side)
    }

    fn decoder_widths(&self) -> &[usize] {
        self.decoder_block_out_channels.as_ref().unwrap_or(&self.block_out_channels)
    }
}

impl checkpoint::Config for Config {
    fn check(&self) -> crate::Result<()> {
        check_sizes(8, &[("the length of block_out_channels", self.block_out_channels.len())])?;
        let counts = [
            ("latent_channels", self.latent_channels),
            ("layers_per_block", self.layers_per_block),
            ("norm_num_groups", self.norm_num_groups),
        ];
        check_sizes(MAX_LAYERS, &counts)?;
        require!(
            self.decoder_widths().len() == self.block_out_channels.len(),
            "decoder_block_out_channels has another length than block_out_channels"
        );
        for &channels in self.block_out_channels.iter().chain(self.decoder_widths()) {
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
        require!(
            self.patch_size.is_some() || self.shift_factor.is_some(),
            "shift_factor is not set"
        );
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
    encoder: Half,
    quant: Option<Linear>,
    /// The running mean and variance.
    batch_norm: Option<[Vector; 2]>,
    post_quant: Option<Linear>,
    decoder: Half,
}

/// The encoder or the decoder, which have the same parts.
struct Half {
    input: Conv,
    middle: [Resnet; 2],
    attention: Option<(GroupNorm, SelfAttention)>,
    levels: Vec<Level>,
    output_norm: GroupNorm,
    output: Conv,
}

struct Level {
    resnets: Vec<Resnet>,
    resampler: Option<Conv>,
}

impl AutoencoderKl {
    pub fn new(scope: &Scope, config: &Config) -> Self {
        let (latent, layers) = (config.latent_channels, config.layers_per_block);
        let pointwise = |name, width| Linear::over_patches(scope.at(name), width, width, 1);
        let rising: Vec<usize> = config.decoder_widths().iter().rev().copied().collect();
        let statistic = |name| Vector::new(&scope.at("bn"), name, &[config.channels()]);
        Self {
            config: config.clone(),
            encoder: Half::new(
                &scope.at("encoder"),
                config,
                "down",
                &config.block_out_channels,
                layers,
                [3, 2 * latent],
            ),
            quant: config.use_quant_conv.then(|| pointwise("quant_conv", 2 * latent)),
            batch_norm: config
                .batch_norm_eps
                .map(|_| ["running_mean", "running_var"].map(statistic)),
            post_quant: config.use_post_quant_conv.then(|| pointwise("post_quant_conv", latent)),
            decoder: Half::new(
                &scope.at("decoder"),
                config,
                "up",
                &rising,
                layers + 1,
                [latent, 3],
            ),
        }
    }

    fn normalisation(&self, ctx: ForwardContext) -> Result<Normalisation> {
        let (config, channels) = (&self.config, self.config.channels());
        let Some(([mean, variance], eps)) = self.batch_norm.as_ref().zip(config.batch_norm_eps)
        else {
            let (scale, shift) =
                (config.scaling_factor.unwrap_or(1.0), config.shift_factor.unwrap_or(0.0));
            return Ok(Normalisation {
                scales: vec![scale.recip(); channels],
                shifts: vec![shift; channels],
            });
        };
        let scales =
            variance.on_host(ctx)?.iter().map(|variance| (variance + eps).sqrt()).collect();
        Ok(Normalisation { scales, shifts: mean.on_host(ctx)? })
    }
}

impl Autoencoder for AutoencoderKl {
    fn decode<'a>(&'a self, ctx: ForwardContext<'a>, latent: &Tensor) -> Result<Frames<'a>> {
        let ((_, height, width), side) = (latent.dims3()?, self.config.patch());
        let raw =
            self.normalisation(ctx)?.to_raw(latent)?.reshape(((), side, side, height, width))?;
        let raw = raw.permute((3, 1, 4, 2, 0))?.reshape((height * side, width * side, ()))?;
        let mut x = ctx.kernels.upload(&raw)?;
        if let Some(post_quant) = &self.post_quant {
            x = over_pixels(&x, |pixels| post_quant.forward(ctx, pixels))?;
        }
        let own = &self.decoder;
        x = own.middle(ctx, own.input.forward(ctx, &x)?)?;
        x = own.levels(ctx, x, |conv, ctx, x| conv.upsampled(ctx, x, None))?;
        Ok(Box::new(std::iter::once(own.output.after_norm(ctx, &x, &own.output_norm, None))))
    }

    fn encode(&self, ctx: ForwardContext, picture: &Tensor, _: usize) -> Result<Tensor> {
        let own = &self.encoder;
        let mut x = own.input.forward(ctx, &ctx.kernels.upload(picture)?)?;
        x = own.middle(ctx, own.levels(ctx, x, Conv::downsampled)?)?;
        x = own.output.after_norm(ctx, &x, &own.output_norm, None)?;
        if let Some(quant) = &self.quant {
            x = over_pixels(&x, |pixels| quant.forward(ctx, pixels))?;
        }
        let ((height, width, _), side) = (x.dims3()?, self.config.patch());
        let raw =
            posterior_mode(ctx, &x)?.reshape(((), height / side, side, width / side, side))?;
        self.normalisation(ctx)?.to_latent(&raw.permute((0, 2, 4, 1, 3))?.flatten_to(2)?)
    }

    /// Three full-size activations and one transformed filter in f32, or on a GPU four in bf16.
    fn working_bytes(&self, pixels: f64, _: usize, on_gpu: bool) -> f64 {
        let widths = self.config.decoder_widths();
        let [finest, widest] = [2, widths.len()]
            .map(|count| widths.iter().take(count).max().copied().unwrap_or(0) as f64);
        if on_gpu {
            2.0 * 4.0 * finest * pixels
        } else {
            4.0 * (3.0 * finest * pixels + 36.0 * widest * widest)
        }
    }
}

impl Half {
    /// `way` is `down` or `up`, and `widths` are the levels' in the order that they run.
    fn new(
        scope: &Scope,
        config: &Config,
        way: &str,
        widths: &[usize],
        layers: usize,
        [inputs, outputs]: [usize; 2],
    ) -> Self {
        let (groups, first, last) = (config.norm_num_groups, widths[0], widths[widths.len() - 1]);
        let coarsest = if way == "up" { first } else { last };
        let level = |index: usize| {
            let (scope, width) = (scope.at(format!("{way}_blocks")).at(index), widths[index]);
            let resnet = |layer| {
                let inputs = if layer == 0 { widths[index.saturating_sub(1)] } else { width };
                Resnet::new(&scope.at("resnets").at(layer), groups, inputs, width)
            };
            Level {
                resnets: (0..layers).map(resnet).collect(),
                resampler: (index + 1 < widths.len())
                    .then(|| Conv::new(scope.at(format!("{way}samplers.0.conv")), width, width)),
            }
        };
        let attention = || {
            let scope = scope.at("mid_block.attentions.0");
            let [query, key, value, output] = ["to_q", "to_k", "to_v", "to_out.0"]
                .map(|name| Linear::new(scope.at(name), coarsest, coarsest));
            (
                GroupNorm::new(scope.at("group_norm"), groups, coarsest, EPS),
                SelfAttention { query, key, value, output },
            )
        };
        Self {
            input: Conv::new(scope.at("conv_in"), inputs, first),
            middle: [0, 1].map(|index| {
                Resnet::new(&scope.at("mid_block.resnets").at(index), groups, coarsest, coarsest)
            }),
            attention: config.mid_block_add_attention.then(attention),
            levels: (0..widths.len()).map(level).collect(),
            output_norm: GroupNorm::new(scope.at("conv_norm_out"), groups, last, EPS),
            output: Conv::new(scope.at("conv_out"), last, outputs),
        }
    }

    fn middle(&self, ctx: ForwardContext, x: Tensor) -> Result<Tensor> {
        let mut x = self.middle[0].forward(ctx, x)?;
        if let Some((norm, attention)) = &self.attention {
            let one_head = Attention::new(1, x.dim(2)?);
            x = over_pixels(&x, |pixels| {
                attention.added_to(ctx, &norm.forward(ctx, pixels)?, pixels, one_head)
            })?;
        }
        self.middle[1].forward(ctx, x)
    }

    fn levels(
        &self,
        ctx: ForwardContext,
        mut x: Tensor,
        resample: fn(&Conv, ForwardContext, &Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        for level in &self.levels {
            x = level.resnets.iter().try_fold(x, |x, resnet| resnet.forward(ctx, x))?;
            if let Some(conv) = &level.resampler {
                x = resample(conv, ctx, &x)?;
            }
        }
        Ok(x)
    }
}

struct Resnet {
    first: (GroupNorm, Conv),
    second: (GroupNorm, Conv),
    shortcut: Option<Linear>,
}

impl Resnet {
    fn new(scope: &Scope, groups: usize, inputs: usize, outputs: usize) -> Self {
        let stage = |norm, conv, inputs| {
            (
                GroupNorm::new(scope.at(norm), groups, inputs, EPS),
                Conv::new(scope.at(conv), inputs, outputs),
            )
        };
        Self {
            first: stage("norm1", "conv1", inputs),
            second: stage("norm2", "conv2", outputs),
            shortcut: (inputs != outputs)
                .then(|| Linear::over_patches(scope.at("conv_shortcut"), inputs, outputs, 1)),
        }
    }

    /// Takes `x` by value so that a wide input is freed before the output is allocated.
    fn forward(&self, ctx: ForwardContext, mut x: Tensor) -> Result<Tensor> {
        let hidden = self.first.1.after_norm(ctx, &x, &self.first.0, None)?;
        if let Some(shortcut) = &self.shortcut {
            x = over_pixels(&x, |pixels| shortcut.forward(ctx, pixels))?;
        }
        self.second.1.after_norm(ctx, &hidden, &self.second.0, Some(&x))
    }
}
