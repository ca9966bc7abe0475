//! The decoder of diffusers' `AutoencoderKL`.

use candle_core::{Result, Tensor};
use rollflow_kernels::Attention;
use serde::Deserialize;

use crate::checkpoint::{self, MOST_FEATURES, MOST_LAYERS, check_sizes};
use crate::error::require;
use crate::layers::{Conv, GroupNorm, Linear, Pass, SelfAttention};
use crate::weights::Scope;

const EPS: f32 = 1e-6;

#[derive(Clone, Deserialize)]
pub struct Config {
    pub latent_channels: usize,
    block_out_channels: Vec<usize>,
    layers_per_block: usize,
    norm_num_groups: usize,
    scaling_factor: f64,
    shift_factor: Option<f64>,
    act_fn: String,
    up_block_types: Vec<String>,
    #[serde(default = "yes")]
    use_post_quant_conv: bool,
    #[serde(default = "yes")]
    mid_block_add_attention: bool,
}

fn yes() -> bool {
    true
}

impl Config {
    /// Pixels along the side of one latent position.
    pub fn upscale(&self) -> usize {
        1 << (self.block_out_channels.len() - 1)
    }

    /// The most memory that decoding takes: three full-size activations and one transformed filter
    /// in f32, or on a GPU four activations in bf16.
    pub fn working_bytes(&self, pixels: f64, on_gpu: bool) -> f64 {
        let finest = self.block_out_channels.iter().take(2).max().copied().unwrap_or(0) as f64;
        let widest = self.block_out_channels.iter().max().copied().unwrap_or(0) as f64;
        if on_gpu {
            2.0 * 4.0 * finest * pixels
        } else {
            4.0 * (3.0 * finest * pixels + 36.0 * widest * widest)
        }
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
        check_sizes(MOST_LAYERS, &counts)?;
        for &channels in &self.block_out_channels {
            check_sizes(MOST_FEATURES, &[("block_out_channels", channels)])?;
            require!(
                channels.is_multiple_of(self.norm_num_groups),
                "norm_num_groups does not divide {channels}"
            );
        }
        require!(self.scaling_factor > 0.0, "scaling_factor must be positive");
        require!(self.act_fn == "silu", "act_fn `{}` is not supported, only `silu`", self.act_fn);
        let odd = self.up_block_types.iter().find(|kind| *kind != "UpDecoderBlock2D");
        require!(odd.is_none(), "up_block_types has {odd:?}; only UpDecoderBlock2D is supported");
        Ok(())
    }
}

pub fn published_name(stored: &str) -> Option<String> {
    let encodes = stored.starts_with("encoder.") || stored.starts_with("quant_conv.");
    (!encodes).then(|| stored.to_owned())
}

pub struct Decoder {
    config: Config,
    post_quant: Option<Linear>,
    input: Conv,
    middle: [Resnet; 2],
    attention: Option<(GroupNorm, SelfAttention)>,
    levels: Vec<Level>,
    output_norm: GroupNorm,
    output: Conv,
}

struct Level {
    resnets: Vec<Resnet>,
    upsampler: Option<Conv>,
}

impl Decoder {
    pub fn new(root: &Scope, config: &Config) -> Self {
        let (scope, groups, latent) =
            (root.at("decoder"), config.norm_num_groups, config.latent_channels);
        let widths: Vec<usize> = config.block_out_channels.iter().rev().copied().collect();
        let (first, last) = (widths[0], widths[widths.len() - 1]);
        let level = |index: usize| {
            let (scope, width) = (scope.at("up_blocks").at(index), widths[index]);
            let resnet = |layer| {
                let inputs = if layer == 0 { widths[index.saturating_sub(1)] } else { width };
                Resnet::new(&scope.at("resnets").at(layer), groups, inputs, width)
            };
            Level {
                resnets: (0..=config.layers_per_block).map(resnet).collect(),
                upsampler: (index + 1 < widths.len())
                    .then(|| Conv::new(scope.at("upsamplers.0.conv"), width, width)),
            }
        };
        let attention = || {
            let scope = scope.at("mid_block.attentions.0");
            let [query, key, value, output] = ["to_q", "to_k", "to_v", "to_out.0"]
                .map(|name| Linear::new(scope.at(name), first, first));
            (
                GroupNorm::new(scope.at("group_norm"), groups, first, EPS),
                SelfAttention { query, key, value, output },
            )
        };
        Self {
            config: config.clone(),
            post_quant: config
                .use_post_quant_conv
                .then(|| Linear::over_patches(root.at("post_quant_conv"), latent, latent, 1)),
            input: Conv::new(scope.at("conv_in"), latent, first),
            middle: [0, 1].map(|index| {
                Resnet::new(&scope.at("mid_block.resnets").at(index), groups, first, first)
            }),
            attention: config.mid_block_add_attention.then(attention),
            levels: (0..widths.len()).map(level).collect(),
            output_norm: GroupNorm::new(scope.at("conv_norm_out"), groups, last, EPS),
            output: Conv::new(scope.at("conv_out"), last, 3),
        }
    }

    /// Turns a denoiser's latent, `[channels, h, w]`, into `[height, width, 3]` near ±1.
    pub fn forward(&self, pass: Pass, latent: &Tensor) -> Result<Tensor> {
        let (scale, shift) = (self.config.scaling_factor.recip(), self.config.shift_factor);
        let latent = latent.permute((1, 2, 0))?;
        let mut x = pass.kernels.affine(&latent, scale as f32, shift.unwrap_or(0.0) as f32)?;
        if let Some(post_quant) = &self.post_quant {
            x = over_pixels(&x, |pixels| post_quant.forward(pass, pixels))?;
        }
        x = self.middle[0].forward(pass, self.input.forward(pass, &x)?)?;
        if let Some((norm, attention)) = &self.attention {
            let one_head = Attention::new(1, x.dim(2)?);
            x = over_pixels(&x, |pixels| {
                attention.added_to(pass, &norm.forward(pass, pixels)?, pixels, one_head)
            })?;
        }
        x = self.middle[1].forward(pass, x)?;
        for level in &self.levels {
            x = level.resnets.iter().try_fold(x, |x, resnet| resnet.forward(pass, x))?;
            if let Some(upsampler) = &level.upsampler {
                x = upsampler.upsampled(pass, &x)?;
            }
        }
        self.output.after_norm(pass, &x, &self.output_norm, None)
    }
}

/// Applies a layer that takes rows to a picture's pixels.
fn over_pixels(picture: &Tensor, layer: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let (height, width, _) = picture.dims3()?;
    layer(&picture.flatten_to(1)?)?.reshape((height, width, ()))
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
    fn forward(&self, pass: Pass, mut x: Tensor) -> Result<Tensor> {
        let hidden = self.first.1.after_norm(pass, &x, &self.first.0, None)?;
        if let Some(shortcut) = &self.shortcut {
            x = over_pixels(&x, |pixels| shortcut.forward(pass, pixels))?;
        }
        self.second.1.after_norm(pass, &hidden, &self.second.0, Some(&x))
    }
}
