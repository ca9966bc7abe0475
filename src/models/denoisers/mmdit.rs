//! SD3's MMDiT (Esser et al., 2024), with SD3.5's QK norm and second attention.

use candle_core::Result;
use rollflow_kernels::{Rows, Tensor};
use serde::Deserialize;

use super::adaln::{AdaLn, AdaLnLayers, MlpEmbedder, TIMESTEP_DIM};
use super::joint::{AttentionConfig, JointBlock, Mlp, QkvProj, StreamLayers};
use super::patches::{self, Order};
use super::{BlockInput, Denoiser, PreparedPrompt, PromptInput, Sample, TimestepCondition};
use super::{Tokens, dedup_trailing_rows};
use crate::checkpoint::{self, Class, MAX_FEATURES, MAX_LAYERS};
use crate::error::require;
use crate::layers::{Embedding, ForwardContext, Linear, timestep_embedding};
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
        check_fields!(self, MAX_LAYERS: sample_size, patch_size, in_channels, num_layers,
            pos_embed_max_size, attention_head_dim, num_attention_heads);
        check_fields!(self, MAX_FEATURES: joint_attention_dim, pooled_projection_dim);
        let is_divisible = self.sample_size.is_multiple_of(self.patch_size);
        require!(is_divisible, "patch_size does not divide sample_size");
        require!(
            self.caption_projection_dim == self.hidden_size(),
            "caption_projection_dim must be num_attention_heads times attention_head_dim"
        );
        let keeps_channels = self.out_channels.is_none_or(|channels| channels == self.in_channels);
        require!(keeps_channels, "out_channels must equal in_channels");
        Ok(())
    }
}

pub struct Mmdit {
    config: Config,
    patch_embed: Linear,
    pos_embed: Embedding,
    time_embedder: MlpEmbedder,
    pooled_embedder: MlpEmbedder,
    context_embedder: Linear,
    blocks: Vec<JointBlock>,
    adaln_layers: AdaLnLayers,
    norm_out: AdaLn,
    proj_out: Linear,
}

impl Mmdit {
    pub fn new(scope: &Scope, config: &Config) -> Self {
        let Config { patch_size, in_channels, .. } = *config;
        let dim = config.hidden_size();
        let text_dim = config.joint_attention_dim;
        let embedder =
            |name, inputs| MlpEmbedder::new(&scope.at("time_text_embed").at(name), inputs, dim);
        let mut adaln_layers = AdaLnLayers::new(dim, true);
        let block = |index| {
            block(&scope.at("transformer_blocks").at(index), config, index, &mut adaln_layers)
        };
        let patch_scope = scope.at("pos_embed.proj");
        let pos_shape = [1, config.pos_embed_max_size.pow(2), dim];
        Self {
            config: config.clone(),
            patch_embed: Linear::from_conv(patch_scope, in_channels, dim, patch_size),
            pos_embed: Embedding::named(scope.at("pos_embed"), "pos_embed", &pos_shape),
            time_embedder: embedder("timestep_embedder", TIMESTEP_DIM),
            pooled_embedder: embedder("text_embedder", config.pooled_projection_dim),
            context_embedder: Linear::new(scope.at("context_embedder"), text_dim, dim),
            blocks: (0..config.num_layers).map(block).collect(),
            norm_out: adaln_layers.continuous(scope.at("norm_out.linear")),
            adaln_layers,
            proj_out: Linear::new(scope.at("proj_out"), dim, patch_size.pow(2) * in_channels),
        }
    }
}

fn block(
    scope: &Scope,
    config: &Config,
    index: usize,
    adaln_layers: &mut AdaLnLayers,
) -> JointBlock {
    let dim = config.hidden_size();
    let attn = AttentionConfig::new(config.num_attention_heads, config.attention_head_dim);
    let attn = AttentionConfig { has_qk_norm: config.qk_norm.is_some(), ..attn };
    let is_dual = config.dual_attention_layers.contains(&index);
    let mlp = |name| Mlp::gelu(&scope.at(name), dim, 4 * dim);
    let adaln = adaln_layers.gated(scope.at("norm1.linear"), if is_dual { 3 } else { 2 });
    let image = StreamLayers { adaln, mlp: mlp("ff") };
    let text_norm = scope.at("norm1_context.linear");
    let text = if index + 1 == config.num_layers {
        StreamLayers { adaln: vec![adaln_layers.continuous(text_norm)], mlp: None }
    } else {
        StreamLayers { adaln: adaln_layers.gated(text_norm, 2), mlp: Some(mlp("ff_context")) }
    };
    let mut block = JointBlock::new(scope, attn, image, text);
    let attn2 = scope.at("attn2");
    block.attn2 =
        is_dual.then(|| (QkvProj::new(&attn2, attn), attn.projection(attn2.at("to_out.0"))));
    block
}

impl Denoiser for Mmdit {
    fn prepare(&self, ctx: ForwardContext, input: PromptInput) -> Result<PreparedPrompt> {
        let (text, last_repeats) = dedup_trailing_rows(ctx, &input.conditions["embeds"], 1)?;
        let pooled = ctx.kernels.upload(&input.conditions["pooled"].unsqueeze(0)?)?;
        let pooled = Some(self.pooled_embedder.forward(ctx, &pooled)?);
        let text = self.context_embedder.forward(ctx, &text)?;
        Ok(PreparedPrompt { last_repeats, pooled, ..PreparedPrompt::new(text) })
    }

    fn timestep_features(&self, timestep: f32, _: Option<f32>) -> Result<Tensor> {
        timestep_embedding(timestep, 1.0, TIMESTEP_DIM)
    }

    fn modulation(&self, ctx: ForwardContext, condition: TimestepCondition) -> Result<Tensor> {
        let time = self.time_embedder.forward(ctx, condition.time)?;
        self.adaln_layers.forward(ctx, &time, condition.pooled)
    }

    fn embed(&self, ctx: ForwardContext, batch: &[Sample]) -> Result<Tokens> {
        let Config { patch_size, pos_embed_max_size: size, .. } = self.config;
        // An image takes a centre crop of the position embedding.
        let crop = |sample: &Sample| {
            let (height, width) = patches::grid(sample.latent.dims(), patch_size);
            let centred = |length: usize| (size - length) / 2..(size - length) / 2 + length;
            self.pos_embed.crop(ctx, size, centred(height), centred(width))
        };
        let positions: Vec<_> = batch.iter().map(crop).collect::<Result<_>>()?;
        let positions = ctx.kernels.concat(&positions, 0)?;
        let patchify = |sample: &Sample| patches::patchify(ctx, sample.latent, patch_size);
        let mut image = Tokens::from_images(ctx, batch, patchify)?;
        let patches = image.hidden(ctx)?;
        let residual = Rows::each(&positions);
        image.set_hidden(self.patch_embed.forward_add(
            image.context(ctx),
            &patches,
            residual,
            None,
        )?);
        Ok(image)
    }

    fn blocks(&self, ctx: ForwardContext, input: BlockInput) -> Result<()> {
        let BlockInput { image, mut text, skipped, .. } = input;
        let mut blocks =
            self.blocks.iter().enumerate().filter(|(index, _)| !skipped.contains(index));
        blocks.try_for_each(|(_, block)| block.forward(ctx, image, &mut text))
    }

    fn head(
        &self,
        ctx: ForwardContext,
        batch: &[Sample],
        image: &mut Tokens,
    ) -> Result<Vec<Tensor>> {
        let rows = self.norm_out.project(ctx, image, &self.proj_out)?;
        patches::unpatchify(ctx, &rows, batch, image, self.config.patch_size, Order::ChannelsLast)
    }

    fn teacache_input(&self, ctx: ForwardContext, sample: Sample) -> Result<Tensor> {
        self.blocks[0].image_adaln[0].norm(ctx, &mut self.embed(ctx, &[sample])?)
    }
}
