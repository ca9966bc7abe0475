//! FLUX.2's transformer: FLUX.1's two kinds of block, with SwiGLU, no biases, and modulations that
//! all blocks of a kind share. Reference pictures are more tokens beside the latent's.

use candle_core::Result;
use rollflow_kernels::Activation;
use rollflow_kernels::Tensor;
use serde::Deserialize;

use super::flux::rounded_timestep_features;
use super::joint::{Block, HeadNorm, Heads, Mlp, Shape, swiglu};
use super::patches::{self, Order};
use super::steering::{Embedder, Modulations, Steering, for_moments};
use super::{Conditions, Denoiser, PreparedPrompt, Sample, TimestepCondition, Tokens, check_axes};
use crate::checkpoint::{self, Class, MAX_FEATURES, MAX_LAYERS, check_sizes};
use crate::error::require;
use crate::layers::{ForwardContext, Linear, Rotary};
use crate::weights::Scope;

/// How far apart the latent and each reference are on the first rotary axis.
const REFERENCE_SPACING: usize = 10;

/// Of FLUX.2 only Klein is supported, which has no embedded guidance.
pub const CLASS: Class = Class {
    name: "Flux2Transformer2DModel",
    base: Some(&Class::DIFFUSERS_MODEL),
    shapes: r#"{
        "in_channels": 128, "num_layers": 8, "num_single_layers": 48, "attention_head_dim": 128,
        "num_attention_heads": 48, "joint_attention_dim": 15360,
        "timestep_guidance_channels": 256, "mlp_ratio": 3.0
    }"#,
    settings: r#"{
        "out_channels": null, "axes_dims_rope": [32, 32, 32, 32], "rope_theta": 2000,
        "guidance_embeds": true
    }"#,
    only: r#"{"patch_size": 1, "eps": 1e-6, "guidance_embeds": false}"#,
    ..Class::EMPTY
};

#[derive(Clone, Deserialize)]
pub struct Config {
    pub in_channels: usize,
    pub joint_attention_dim: usize,
    num_layers: usize,
    num_single_layers: usize,
    out_channels: Option<usize>,
    attention_head_dim: usize,
    pub num_attention_heads: usize,
    timestep_guidance_channels: usize,
    mlp_ratio: f64,
    axes_dims_rope: [usize; 4],
    rope_theta: f64,
}

impl Config {
    pub fn hidden_size(&self) -> usize {
        self.num_attention_heads * self.attention_head_dim
    }

    fn hidden(&self) -> usize {
        (self.hidden_size() as f64 * self.mlp_ratio) as usize
    }
}

impl checkpoint::Config for Config {
    fn check(&self) -> crate::Result<()> {
        let counts = [
            ("in_channels", self.in_channels),
            ("num_layers", self.num_layers),
            ("num_single_layers", self.num_single_layers),
            ("attention_head_dim", self.attention_head_dim),
            ("num_attention_heads", self.num_attention_heads),
            ("timestep_guidance_channels", self.timestep_guidance_channels),
        ];
        check_sizes(MAX_LAYERS, &counts)?;
        check_sizes(
            MAX_FEATURES,
            &[
                ("joint_attention_dim", self.joint_attention_dim),
                ("the MLP's width, by mlp_ratio,", self.hidden()),
            ],
        )?;
        require!(
            self.out_channels.is_none_or(|own| own == self.in_channels),
            "out_channels must equal in_channels"
        );
        require!(
            self.timestep_guidance_channels.is_multiple_of(2),
            "timestep_guidance_channels must be even"
        );
        require!(self.rope_theta > 0.0, "rope_theta must be above 0");
        check_axes(&self.axes_dims_rope, self.attention_head_dim)
    }
}

pub struct Flux2 {
    patches: Linear,
    rotary: Rotary,
    time_features: usize,
    time: Embedder,
    text: Linear,
    joint_blocks: Vec<Block>,
    single_blocks: Vec<SingleBlock>,
    single_steering: Steering,
    shape: Shape,
    modulations: Modulations,
    head_steering: Steering,
    head: Linear,
}

struct SingleBlock {
    /// Queries, keys, values and both halves of the MLP.
    all: Linear,
    query_norm: HeadNorm,
    key_norm: HeadNorm,
    out: Linear,
}

impl Flux2 {
    pub fn new(scope: &Scope, config: &Config) -> Self {
        let (heads, head_width) = (config.num_attention_heads, config.attention_head_dim);
        let (width, hidden) = (config.hidden_size(), config.hidden());
        let shape = Shape { heads, head_width, has_bias: false, has_qk_norm: true };
        let mut modulations = Modulations::new(width, false);
        let [image_steering, text_steering] = ["img", "txt"].map(|stream| {
            modulations.gated(scope.at(format!("double_stream_modulation_{stream}.linear")), 2)
        });
        let joint_block = |index| {
            let scope = scope.at("transformer_blocks").at(index);
            let [image, text] =
                ["ff", "ff_context"].map(|name| Mlp::swiglu(&scope.at(name), width, hidden));
            Block::new(
                &scope,
                shape,
                (image_steering.clone(), image),
                (text_steering.clone(), Some(text)),
            )
        };
        let single_block = |index| {
            let scope = scope.at("single_transformer_blocks").at(index).at("attn");
            SingleBlock {
                all: Linear::without_bias(
                    scope.at("to_qkv_mlp_proj"),
                    width,
                    3 * width + 2 * hidden,
                ),
                query_norm: HeadNorm::new(scope.at("norm_q"), shape),
                key_norm: HeadNorm::new(scope.at("norm_k"), shape),
                out: Linear::without_bias(scope.at("to_out"), width + hidden, width),
            }
        };
        let time_features = config.timestep_guidance_channels;
        Self {
            patches: Linear::without_bias(scope.at("x_embedder"), config.in_channels, width),
            rotary: Rotary::new(&config.axes_dims_rope, config.rope_theta),
            time_features,
            time: Embedder::with(
                &scope.at("time_guidance_embed.timestep_embedder"),
                time_features,
                width,
                false,
                Activation::Silu,
            ),
            text: Linear::without_bias(
                scope.at("context_embedder"),
                config.joint_attention_dim,
                width,
            ),
            joint_blocks: (0..config.num_layers).map(joint_block).collect(),
            single_blocks: (0..config.num_single_layers).map(single_block).collect(),
            single_steering: modulations.gated(scope.at("single_stream_modulation.linear"), 1)[0],
            shape,
            head_steering: modulations.closing(scope.at("norm_out.linear")),
            modulations,
            head: Linear::without_bias(scope.at("proj_out"), width, config.in_channels),
        }
    }
}

impl SingleBlock {
    fn forward(
        &self,
        ctx: ForwardContext,
        tokens: &mut Tokens,
        steering: Steering,
        shape: Shape,
    ) -> Result<()> {
        let both = {
            let all = self.all.forward(tokens.ctx(ctx), &steering.norm(ctx, tokens)?)?;
            let part =
                |number: usize| all.narrow(1, number * shape.hidden_size(), shape.hidden_size());
            let heads = Heads {
                query: Some(self.query_norm.forward(ctx, part(0)?, tokens)?),
                key: self.key_norm.forward(ctx, part(1)?, tokens)?,
                value: part(2)?,
            };
            let mixed = heads.attend(ctx, tokens, shape.attention())?;
            let hidden = swiglu(
                ctx,
                &all.narrow(1, 3 * shape.hidden_size(), all.dim(1)? - 3 * shape.hidden_size())?,
            )?;
            drop(all);
            ctx.kernels.concat(&[mixed, hidden], 1)?
        };
        steering.add(ctx, tokens, &self.out, &both)
    }
}

impl Denoiser for Flux2 {
    fn prepare(
        &self,
        ctx: ForwardContext,
        conditions: &Conditions,
        pictures: &[Tensor],
        latent_shape: &[usize],
    ) -> Result<PreparedPrompt> {
        let text = ctx.kernels.upload(&conditions["embeds"])?;
        let shapes = [latent_shape].into_iter().chain(pictures.iter().map(Tensor::dims));
        let places = shapes.zip((0..).step_by(REFERENCE_SPACING)).flat_map(|(shape, number)| {
            patches::places(patches::grid(shape, 1)).map(move |(y, x)| [number, y, x, 0])
        });
        let references = pictures
            .iter()
            .map(|picture| patches::cut(ctx, picture, 1))
            .collect::<Result<Vec<_>>>()?;
        Ok(PreparedPrompt {
            pictures: (!pictures.is_empty())
                .then(|| ctx.kernels.concat(&references, 0))
                .transpose()?,
            text_turns: Some(
                self.rotary.turns(ctx, (0..text.dim(0)? as isize).map(|at| [0, 0, 0, at]))?,
            ),
            image_turns: Some(self.rotary.turns(ctx, places)?),
            ..PreparedPrompt::new(self.text.forward(ctx, &text)?)
        })
    }

    fn timestep_features(&self, timestep: f32, _: Option<f32>) -> Result<Tensor> {
        rounded_timestep_features(timestep, self.time_features)
    }

    fn modulation(
        &self,
        ctx: ForwardContext,
        moments: &[TimestepCondition],
    ) -> Result<Vec<Tensor>> {
        for_moments(ctx, moments, |ctx, moment| {
            self.modulations.forward(ctx, &self.time.forward(ctx, moment.time)?, None)
        })
    }

    fn embed(&self, ctx: ForwardContext, batch: &[Sample]) -> Result<Tokens> {
        let part = |sample: &Sample| {
            let own = patches::cut(ctx, sample.latent, 1)?;
            ctx.kernels
                .concat(&[&own].into_iter().chain(&sample.prompt.pictures).collect::<Vec<_>>(), 0)
        };
        let parts = batch.iter().map(part).collect::<Result<Vec<_>>>()?;
        Tokens::of_images(ctx, batch, &parts)?.through(ctx, &self.patches)
    }

    fn blocks(
        &self,
        ctx: ForwardContext,
        batch: &[Sample],
        image: &mut Tokens,
        _: &[usize],
    ) -> Result<()> {
        let mut text = image.prompts(ctx, batch)?;
        self.joint_blocks.iter().try_for_each(|block| block.forward(ctx, image, &mut text))?;
        let mut both = Tokens::join(ctx, &[image, &text])?;
        for block in &self.single_blocks {
            block.forward(ctx, &mut both, self.single_steering, self.shape)?;
        }
        image.leave(ctx, &both)
    }

    fn head(&self, ctx: ForwardContext, batch: &[Sample], image: &Tokens) -> Result<Vec<Tensor>> {
        let rows = self.head.forward(image.ctx(ctx), &self.head_steering.norm(ctx, image)?)?;
        patches::join(ctx, &rows, batch, image, 1, Order::ChannelsFirst)
    }

    fn teacache_input(&self, ctx: ForwardContext, sample: Sample) -> Result<Tensor> {
        self.joint_blocks[0].image_steering[0].norm(ctx, &self.embed(ctx, &[sample])?)
    }
}
