//! SD3's MMDiT (Esser et al., 2024), with SD3.5's QK norm and second attention.

use candle_core::Result;
use rollflow_kernels::Rows;
use rollflow_kernels::Tensor;
use serde::Deserialize;

use super::joint::{Block, Mlp, Qkv, Shape};
use super::patches::{self, Order};
use super::steering::{Embedder, Modulations, Steering, TIME_FEATURES, for_moments};
use super::{Conditions, Denoiser, PreparedPrompt, Sample, TimestepCondition, Tokens, collapsed};
use crate::checkpoint::{self, Class, MAX_FEATURES, MAX_LAYERS, check_sizes};
use crate::error::require;
use crate::layers::{Embedding, ForwardContext, Linear, sinusoids};
use crate::weights::Scope;

pub const CLASS: Class = Class {
    name: "SD3Transformer2DModel",
    base: Some(&Class::DIFFUSERS_MODEL),
    shapes: r#"{
        "patch_size": 2, "in_channels": 16, "num_layers": 18, "attention_head_dim": 64,
        "num_attention_heads": 18, "joint_attention_dim": 4096, "pooled_projection_dim": 2048,
        "pos_embed_max_size": 96, "dual_attention_layers": [], "qk_norm": null
    }"#,
    settings: r#"{"sample_size": 128, "caption_projection_dim": 1152, "out_channels": 16}"#,
    ..Class::EMPTY
};

#[derive(Clone, Deserialize)]
pub struct Config {
    pub sample_size: usize,
    pub patch_size: usize,
    pub in_channels: usize,
    pub num_layers: usize,
    pub joint_attention_dim: usize,
    pub pooled_projection_dim: usize,
    pub pos_embed_max_size: usize,
    attention_head_dim: usize,
    pub num_attention_heads: usize,
    caption_projection_dim: usize,
    out_channels: Option<usize>,
    dual_attention_layers: Vec<usize>,
    qk_norm: Option<QkNorm>,
}

#[derive(Clone, Copy, Deserialize)]
enum QkNorm {
    #[serde(rename = "rms_norm")]
    Rms,
}

impl Config {
    pub fn hidden_size(&self) -> usize {
        self.num_attention_heads * self.attention_head_dim
    }
}

impl checkpoint::Config for Config {
    fn check(&self) -> crate::Result<()> {
        let counts = [
            ("sample_size", self.sample_size),
            ("patch_size", self.patch_size),
            ("in_channels", self.in_channels),
            ("num_layers", self.num_layers),
            ("pos_embed_max_size", self.pos_embed_max_size),
            ("attention_head_dim", self.attention_head_dim),
            ("num_attention_heads", self.num_attention_heads),
        ];
        check_sizes(MAX_LAYERS, &counts)?;
        let (text, pooled) = (self.joint_attention_dim, self.pooled_projection_dim);
        check_sizes(
            MAX_FEATURES,
            &[("joint_attention_dim", text), ("pooled_projection_dim", pooled)],
        )?;
        require!(
            self.sample_size.is_multiple_of(self.patch_size),
            "patch_size does not divide sample_size"
        );
        require!(
            self.caption_projection_dim == self.hidden_size(),
            "caption_projection_dim must be num_attention_heads times attention_head_dim"
        );
        require!(
            self.out_channels.is_none_or(|channels| channels == self.in_channels),
            "out_channels must equal in_channels"
        );
        Ok(())
    }
}

pub struct Mmdit {
    config: Config,
    patches: Linear,
    positions: Embedding,
    time: Embedder,
    pooled: Embedder,
    text: Linear,
    blocks: Vec<Block>,
    modulations: Modulations,
    head_steering: Steering,
    head: Linear,
}

impl Mmdit {
    pub fn new(scope: &Scope, config: &Config) -> Self {
        let (width, patch, channels) =
            (config.hidden_size(), config.patch_size, config.in_channels);
        let mut modulations = Modulations::new(width, true);
        let block = |index| {
            block(&scope.at("transformer_blocks").at(index), config, index, &mut modulations)
        };
        Self {
            config: config.clone(),
            patches: Linear::over_patches(scope.at("pos_embed.proj"), channels, width, patch),
            positions: Embedding::named(
                scope.at("pos_embed"),
                "pos_embed",
                &[1, config.pos_embed_max_size.pow(2), width],
            ),
            time: Embedder::new(
                &scope.at("time_text_embed.timestep_embedder"),
                TIME_FEATURES,
                width,
            ),
            pooled: Embedder::new(
                &scope.at("time_text_embed.text_embedder"),
                config.pooled_projection_dim,
                width,
            ),
            text: Linear::new(scope.at("context_embedder"), config.joint_attention_dim, width),
            blocks: (0..config.num_layers).map(block).collect(),
            head_steering: modulations.closing(scope.at("norm_out.linear")),
            modulations,
            head: Linear::new(scope.at("proj_out"), width, patch * patch * channels),
        }
    }
}

fn block(scope: &Scope, config: &Config, index: usize, modulations: &mut Modulations) -> Block {
    let (heads, head_width, width) =
        (config.num_attention_heads, config.attention_head_dim, config.hidden_size());
    let shape = Shape { heads, head_width, has_bias: true, has_qk_norm: config.qk_norm.is_some() };
    let (is_dual, mlp) = (config.dual_attention_layers.contains(&index), |name| {
        Mlp::gelu(&scope.at(name), width, 4 * width)
    });
    let image =
        (modulations.gated(scope.at("norm1.linear"), if is_dual { 3 } else { 2 }), mlp("ff"));
    let text = match scope.at("norm1_context.linear") {
        scope if index + 1 == config.num_layers => (vec![modulations.closing(scope)], None),
        scope => (modulations.gated(scope, 2), Some(mlp("ff_context"))),
    };
    let mut block = Block::new(scope, shape, image, text);
    block.second_attention = is_dual
        .then(|| (Qkv::new(&scope.at("attn2"), shape), shape.square(scope.at("attn2.to_out.0"))));
    block
}

impl Denoiser for Mmdit {
    fn prepare(
        &self,
        ctx: ForwardContext,
        conditions: &Conditions,
        _: &[Tensor],
        _: &[usize],
    ) -> Result<PreparedPrompt> {
        let (text, last_repeats) = collapsed(ctx, &conditions["embeds"], 1)?;
        let pooled =
            self.pooled.forward(ctx, &ctx.kernels.upload(&conditions["pooled"].unsqueeze(0)?)?)?;
        Ok(PreparedPrompt {
            last_repeats,
            pooled: Some(pooled),
            ..PreparedPrompt::new(self.text.forward(ctx, &text)?)
        })
    }

    fn timestep_features(&self, timestep: f32, _: Option<f32>) -> Result<Tensor> {
        sinusoids(timestep, 1.0, TIME_FEATURES)
    }

    fn modulation(
        &self,
        ctx: ForwardContext,
        moments: &[TimestepCondition],
    ) -> Result<Vec<Tensor>> {
        for_moments(ctx, moments, |ctx, TimestepCondition { time, pooled }| {
            self.modulations.forward(ctx, &self.time.forward(ctx, time)?, pooled)
        })
    }

    fn embed(&self, ctx: ForwardContext, batch: &[Sample]) -> Result<Tokens> {
        let (side, table) = (self.config.patch_size, self.config.pos_embed_max_size);
        let (mut parts, mut positions) = (Vec::new(), Vec::new());
        for sample in batch {
            let (down, across) = patches::grid(sample.latent.dims(), side);
            parts.push(patches::cut(ctx, sample.latent, side)?);
            // A picture takes the centre of the position table.
            let centred = |length: usize| (table - length) / 2..(table - length) / 2 + length;
            positions.push(self.positions.window(ctx, table, centred(down), centred(across))?);
        }
        let (mut image, positions) =
            (Tokens::of_images(ctx, batch, &parts)?, ctx.kernels.concat(&positions, 0)?);
        image.hidden =
            self.patches.added_to(image.ctx(ctx), &image.hidden, Rows::each(&positions), None)?;
        Ok(image)
    }

    fn blocks(
        &self,
        ctx: ForwardContext,
        batch: &[Sample],
        image: &mut Tokens,
        skipped: &[usize],
    ) -> Result<()> {
        let mut text = image.prompts(ctx, batch)?;
        let mut blocks =
            self.blocks.iter().enumerate().filter(|(index, _)| !skipped.contains(index));
        blocks.try_for_each(|(_, block)| block.forward(ctx, image, &mut text))
    }

    fn head(&self, ctx: ForwardContext, batch: &[Sample], image: &Tokens) -> Result<Vec<Tensor>> {
        let rows = self.head.forward(image.ctx(ctx), &self.head_steering.norm(ctx, image)?)?;
        patches::join(ctx, &rows, batch, image, self.config.patch_size, Order::ChannelsLast)
    }

    fn teacache_input(&self, ctx: ForwardContext, sample: Sample) -> Result<Tensor> {
        self.blocks[0].image_steering[0].norm(ctx, &self.embed(ctx, &[sample])?)
    }
}
