//! FLUX.1's transformer: joint blocks, then blocks in which text and image share their weights and
//! attention runs beside the MLP.

use candle_core::Result;
use rollflow_kernels::Activation;
use rollflow_kernels::Tensor;
use serde::Deserialize;

use super::joint::{Block, Mlp, Qkv, Shape};
use super::patches::{self, Order};
use super::steering::{Embedder, Modulations, Steering, TIME_FEATURES, for_moments};
use super::{
    Conditions, Denoiser, PreparedPrompt, Sample, TimestepCondition, Tokens, check_axes, collapsed,
    text_bucket,
};
use crate::checkpoint::{self, Class, MAX_FEATURES, MAX_LAYERS, check_sizes};
use crate::error::require;
use crate::layers::{ForwardContext, Linear, Rotary, sinusoids};
use crate::weights::Scope;

pub const PATCH: usize = 2;

pub const CLASS: Class = Class {
    name: "FluxTransformer2DModel",
    base: Some(&Class::DIFFUSERS_MODEL),
    shapes: r#"{
        "in_channels": 64, "num_layers": 19, "num_single_layers": 38, "attention_head_dim": 128,
        "num_attention_heads": 24, "joint_attention_dim": 4096, "pooled_projection_dim": 768,
        "guidance_embeds": false
    }"#,
    settings: r#"{"out_channels": null, "axes_dims_rope": [16, 56, 56]}"#,
    only: r#"{"patch_size": 1}"#,
    ..Class::EMPTY
};

#[derive(Clone, Deserialize)]
pub struct Config {
    pub in_channels: usize,
    pub num_layers: usize,
    pub num_single_layers: usize,
    pub joint_attention_dim: usize,
    pub pooled_projection_dim: usize,
    pub guidance_embeds: bool,
    out_channels: Option<usize>,
    attention_head_dim: usize,
    pub num_attention_heads: usize,
    axes_dims_rope: [usize; 3],
}

impl Config {
    pub fn hidden_size(&self) -> usize {
        self.num_attention_heads * self.attention_head_dim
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
        ];
        check_sizes(MAX_LAYERS, &counts)?;
        let widths = [
            ("joint_attention_dim", self.joint_attention_dim),
            ("pooled_projection_dim", self.pooled_projection_dim),
        ];
        check_sizes(MAX_FEATURES, &widths)?;
        let is_plain = self.out_channels.is_none_or(|own| own == self.in_channels);
        require!(
            is_plain,
            "out_channels differs from in_channels, as in a control or fill model, which is not supported"
        );
        check_axes(&self.axes_dims_rope, self.attention_head_dim)
    }
}

pub struct Flux {
    patches: Linear,
    rotary: Rotary,
    time: Embedder,
    guidance: Option<Embedder>,
    pooled: Embedder,
    text: Linear,
    joint_blocks: Vec<Block>,
    single_blocks: Vec<SingleBlock>,
    shape: Shape,
    modulations: Modulations,
    head_steering: Steering,
    head: Linear,
}

struct SingleBlock {
    steering: Steering,
    qkv: Qkv,
    up: Linear,
    out: Linear,
}

impl Flux {
    pub fn new(scope: &Scope, config: &Config) -> Self {
        let (heads, head_width, width) =
            (config.num_attention_heads, config.attention_head_dim, config.hidden_size());
        let shape = Shape { heads, head_width, has_bias: true, has_qk_norm: true };
        let mut modulations = Modulations::new(width, true);
        let joint_block = |index| {
            let scope = scope.at("transformer_blocks").at(index);
            let [image, text] = [("norm1.linear", "ff"), ("norm1_context.linear", "ff_context")]
                .map(|(steering, mlp)| {
                    (
                        modulations.gated(scope.at(steering), 2),
                        Mlp::gelu(&scope.at(mlp), width, 4 * width),
                    )
                });
            Block::new(&scope, shape, image, (text.0, Some(text.1)))
        };
        let joint_blocks = (0..config.num_layers).map(joint_block).collect();
        let single_block = |index| {
            let scope = scope.at("single_transformer_blocks").at(index);
            SingleBlock {
                steering: modulations.gated(scope.at("norm.linear"), 1)[0],
                qkv: Qkv::new(&scope.at("attn"), shape),
                up: Linear::new(scope.at("proj_mlp"), width, 4 * width),
                out: Linear::new(scope.at("proj_out"), 5 * width, width),
            }
        };
        let embedder =
            |name, inputs| Embedder::new(&scope.at("time_text_embed").at(name), inputs, width);
        Self {
            patches: Linear::new(scope.at("x_embedder"), config.in_channels, width),
            rotary: Rotary::new(&config.axes_dims_rope, 10_000.0),
            time: embedder("timestep_embedder", TIME_FEATURES),
            guidance: config.guidance_embeds.then(|| embedder("guidance_embedder", TIME_FEATURES)),
            pooled: embedder("text_embedder", config.pooled_projection_dim),
            text: Linear::new(scope.at("context_embedder"), config.joint_attention_dim, width),
            joint_blocks,
            single_blocks: (0..config.num_single_layers).map(single_block).collect(),
            shape,
            head_steering: modulations.closing(scope.at("norm_out.linear")),
            modulations,
            head: Linear::new(scope.at("proj_out"), width, config.in_channels),
        }
    }
}

impl SingleBlock {
    fn forward(&self, ctx: ForwardContext, tokens: &mut Tokens, shape: Shape) -> Result<()> {
        let both = {
            let x = self.steering.norm(ctx, tokens)?;
            let mixed =
                self.qkv.forward(ctx, tokens, &x, true)?.attend(ctx, tokens, shape.attention())?;
            let hidden = self.up.activated(tokens.ctx(ctx), &x, Activation::GeluTanh, None)?;
            ctx.kernels.concat(&[mixed, hidden], 1)?
        };
        self.steering.add(ctx, tokens, &self.out, &both)
    }
}

/// The pipelines divide a timestep by 1000 and the models multiply it again, which rounds it.
pub(super) fn rounded_timestep_features(timestep: f32, width: usize) -> Result<Tensor> {
    sinusoids(timestep / 1000.0 * 1000.0, 1.0, width)
}

impl Denoiser for Flux {
    fn prepare(
        &self,
        ctx: ForwardContext,
        conditions: &Conditions,
        _: &[Tensor],
        latent_shape: &[usize],
    ) -> Result<PreparedPrompt> {
        let (text, last_repeats) = collapsed(ctx, &conditions["embeds"], text_bucket(ctx))?;
        let pooled = ctx.kernels.upload(&conditions["pooled"].unsqueeze(0)?)?;
        let places = patches::places(patches::grid(latent_shape, PATCH));
        Ok(PreparedPrompt {
            last_repeats,
            pooled: Some(self.pooled.forward(ctx, &pooled)?),
            text_turns: Some(self.rotary.turns(ctx, vec![[0; 3]; text.dim(0)?])?),
            image_turns: Some(self.rotary.turns(ctx, places.map(|(y, x)| [0, y, x]))?),
            ..PreparedPrompt::new(self.text.forward(ctx, &text)?)
        })
    }

    fn timestep_features(&self, timestep: f32, guidance: Option<f32>) -> Result<Tensor> {
        let guidance = sinusoids(guidance.unwrap_or(0.0) * 1000.0, 1.0, TIME_FEATURES)?;
        Tensor::cat(&[rounded_timestep_features(timestep, TIME_FEATURES)?, guidance], 1)
    }

    fn modulation(
        &self,
        ctx: ForwardContext,
        moments: &[TimestepCondition],
    ) -> Result<Vec<Tensor>> {
        for_moments(ctx, moments, |ctx, TimestepCondition { time, pooled }| {
            let features = time.chunk(2, 1)?;
            let mut time = self.time.forward(ctx, &features[0])?;
            if let Some(guidance) = &self.guidance {
                time = ctx.kernels.add(&time, &guidance.forward(ctx, &features[1])?)?;
            }
            self.modulations.forward(ctx, &time, pooled)
        })
    }

    fn embed(&self, ctx: ForwardContext, batch: &[Sample]) -> Result<Tokens> {
        let parts = batch.iter().map(|sample| patches::cut(ctx, sample.latent, PATCH));
        Tokens::of_images(ctx, batch, &parts.collect::<Result<Vec<_>>>()?)?
            .through(ctx, &self.patches)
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
        self.single_blocks
            .iter()
            .try_for_each(|block| block.forward(ctx, &mut both, self.shape))?;
        image.leave(ctx, &both)
    }

    fn head(&self, ctx: ForwardContext, batch: &[Sample], image: &Tokens) -> Result<Vec<Tensor>> {
        let rows = self.head.forward(image.ctx(ctx), &self.head_steering.norm(ctx, image)?)?;
        patches::join(ctx, &rows, batch, image, PATCH, Order::ChannelsFirst)
    }

    fn teacache_input(&self, ctx: ForwardContext, sample: Sample) -> Result<Tensor> {
        self.joint_blocks[0].image_steering[0].norm(ctx, &self.embed(ctx, &[sample])?)
    }
}
