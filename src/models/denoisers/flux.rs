//! FLUX.1's transformer: joint blocks, then blocks in which text and image share their weights and
//! attention runs beside the MLP. Kontext's image is more tokens beside the latent's, and Fill's is
//! more channels of each.

use candle_core::Result;
use rollflow_kernels::{Activation, Tensor};
use serde::Deserialize;

use super::adaln::{AdaLn, AdaLnLayers, MlpEmbedder, TIMESTEP_DIM};
use super::joint::{AttentionConfig, JointBlock, Mlp, QkvProj, StreamLayers};
use super::patches::{self, Order};
use super::{BlockInput, Denoiser, PreparedPrompt, PromptInput, Sample, TimestepCondition};
use super::{Tokens, check_axes, dedup_trailing_rows, text_bucket};
use crate::checkpoint::{self, Class, MAX_FEATURES, MAX_LAYERS};
use crate::layers::{ForwardContext, Linear, Rope, timestep_embedding};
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

    pub fn out_channels(&self) -> usize {
        self.out_channels.unwrap_or(self.in_channels)
    }
}

impl checkpoint::Config for Config {
    fn check(&self) -> crate::Result<()> {
        check_fields!(self, MAX_LAYERS: in_channels, num_layers, num_single_layers,
            attention_head_dim, num_attention_heads);
        check_fields!(self, MAX_FEATURES: joint_attention_dim, pooled_projection_dim);
        checkpoint::check_sizes(MAX_LAYERS, &[("out_channels", self.out_channels())])?;
        check_axes(&self.axes_dims_rope, self.attention_head_dim)
    }
}

pub struct Flux {
    has_image_channels: bool,
    x_embedder: Linear,
    rope: Rope,
    time_embedder: TimeEmbedder,
    pooled_embedder: MlpEmbedder,
    context_embedder: Linear,
    joint_blocks: Vec<JointBlock>,
    single_blocks: Vec<SingleBlock>,
    adaln_layers: AdaLnLayers,
    norm_out: AdaLn,
    proj_out: Linear,
}

struct SingleBlock {
    adaln: AdaLn,
    qkv: QkvProj,
    attn: AttentionConfig,
    proj_mlp: Linear,
    proj_out: Linear,
}

impl Flux {
    pub fn new(scope: &Scope, config: &Config) -> Self {
        let dim = config.hidden_size();
        let text_dim = config.joint_attention_dim;
        let attn = AttentionConfig::new(config.num_attention_heads, config.attention_head_dim);
        let mut adaln_layers = AdaLnLayers::new(dim, true);
        let joint_block = |index| {
            let scope = scope.at("transformer_blocks").at(index);
            let mut stream = |norm, mlp| StreamLayers {
                adaln: adaln_layers.gated(scope.at(norm), 2),
                mlp: Mlp::gelu(&scope.at(mlp), dim, 4 * dim),
            };
            let image = stream("norm1.linear", "ff");
            JointBlock::new(&scope, attn, image, stream("norm1_context.linear", "ff_context"))
        };
        let joint_blocks = (0..config.num_layers).map(joint_block).collect();
        let single_block = |index| {
            let scope = scope.at("single_transformer_blocks").at(index);
            SingleBlock {
                adaln: adaln_layers.gated(scope.at("norm.linear"), 1)[0],
                qkv: QkvProj::new(&scope.at("attn"), attn),
                attn,
                proj_mlp: Linear::new(scope.at("proj_mlp"), dim, 4 * dim),
                proj_out: Linear::new(scope.at("proj_out"), 5 * dim, dim),
            }
        };
        let embedder =
            |name, inputs| MlpEmbedder::new(&scope.at("time_text_embed").at(name), inputs, dim);
        Self {
            has_image_channels: config.in_channels > config.out_channels(),
            x_embedder: Linear::new(scope.at("x_embedder"), config.in_channels, dim),
            rope: Rope::new(&config.axes_dims_rope, 10_000.0),
            time_embedder: TimeEmbedder {
                timestep: embedder("timestep_embedder", TIMESTEP_DIM),
                guidance: config
                    .guidance_embeds
                    .then(|| embedder("guidance_embedder", TIMESTEP_DIM)),
                dim: TIMESTEP_DIM,
            },
            pooled_embedder: embedder("text_embedder", config.pooled_projection_dim),
            context_embedder: Linear::new(scope.at("context_embedder"), text_dim, dim),
            joint_blocks,
            single_blocks: (0..config.num_single_layers).map(single_block).collect(),
            norm_out: adaln_layers.continuous(scope.at("norm_out.linear")),
            adaln_layers,
            proj_out: Linear::new(scope.at("proj_out"), dim, config.out_channels()),
        }
    }
}

impl SingleBlock {
    fn forward(&self, ctx: ForwardContext, tokens: &mut Tokens) -> Result<()> {
        let both = {
            let x = self.adaln.norm(ctx, tokens)?;
            let qkv = self.qkv.forward(ctx, tokens, &x, true)?;
            let attended = self.attn.attend(ctx, vec![qkv])?.swap_remove(0);
            let mlp =
                self.proj_mlp.activated(tokens.context(ctx), &x, Activation::GeluTanh, None)?;
            ctx.kernels.concat(&[attended, mlp], 1)?
        };
        self.adaln.add(ctx, tokens, &self.proj_out, &both)
    }
}

/// The embedders of the timestep and of any distilled guidance, which FLUX.2 has too.
pub(super) struct TimeEmbedder {
    pub timestep: MlpEmbedder,
    pub guidance: Option<MlpEmbedder>,
    /// The number of sinusoids of each.
    pub dim: usize,
}

impl TimeEmbedder {
    pub fn features(&self, timestep: f32, guidance: Option<f32>) -> Result<Tensor> {
        // The pipelines divide a timestep by 1000 and the models multiply it again, which rounds it.
        let timestep = timestep_embedding(timestep / 1000.0 * 1000.0, 1.0, self.dim)?;
        let guidance = timestep_embedding(guidance.unwrap_or(0.0) * 1000.0, 1.0, self.dim)?;
        Tensor::cat(&[timestep, guidance], 1)
    }

    pub fn forward(&self, ctx: ForwardContext, features: &Tensor) -> Result<Tensor> {
        let features = features.chunk(2, 1)?;
        let time = self.timestep.forward(ctx, &features[0])?;
        let Some(guidance) = &self.guidance else { return Ok(time) };
        ctx.kernels.add(&time, &guidance.forward(ctx, &features[1])?)
    }
}

impl Denoiser for Flux {
    fn prepare(&self, ctx: ForwardContext, input: PromptInput) -> Result<PreparedPrompt> {
        let (text, last_repeats) =
            dedup_trailing_rows(ctx, &input.conditions["embeds"], text_bucket(ctx))?;
        let pooled = ctx.kernels.upload(&input.conditions["pooled"].unsqueeze(0)?)?;
        let grids = input.grids(PATCH).take(if self.has_image_channels { 1 } else { usize::MAX });
        let positions = grids
            .zip(0..)
            .flat_map(|(grid, index)| patches::positions(grid).map(move |(y, x)| [index, y, x]));
        Ok(PreparedPrompt {
            last_repeats,
            pooled: Some(self.pooled_embedder.forward(ctx, &pooled)?),
            text_rope: Some(self.rope.cos_sin(ctx, vec![[0; 3]; text.dim(0)?])?),
            image_rope: Some(self.rope.cos_sin(ctx, positions)?),
            ref_images: patches::patchify_all(ctx, input.ref_images, PATCH)?,
            ..PreparedPrompt::new(self.context_embedder.forward(ctx, &text)?)
        })
    }

    fn timestep_features(&self, timestep: f32, guidance: Option<f32>) -> Result<Tensor> {
        self.time_embedder.features(timestep, guidance)
    }

    fn modulation(&self, ctx: ForwardContext, condition: TimestepCondition) -> Result<Tensor> {
        let time = self.time_embedder.forward(ctx, condition.time)?;
        self.adaln_layers.forward(ctx, &time, condition.pooled)
    }

    fn embed(&self, ctx: ForwardContext, batch: &[Sample]) -> Result<Tokens> {
        let axis = usize::from(self.has_image_channels);
        let rows = |sample: &Sample| patches::with_images(ctx, sample, PATCH, axis);
        Tokens::from_images(ctx, batch, rows)?.project(ctx, &self.x_embedder)
    }

    fn blocks(&self, ctx: ForwardContext, input: BlockInput) -> Result<()> {
        let BlockInput { image, mut text, .. } = input;
        self.joint_blocks.iter().try_for_each(|block| block.forward(ctx, image, &mut text))?;
        let mut both = Tokens::concat(ctx, &[image, &text])?;
        self.single_blocks.iter().try_for_each(|block| block.forward(ctx, &mut both))?;
        image.split_from(ctx, &both)
    }

    fn head(
        &self,
        ctx: ForwardContext,
        batch: &[Sample],
        image: &mut Tokens,
    ) -> Result<Vec<Tensor>> {
        let rows = self.norm_out.project(ctx, image, &self.proj_out)?;
        patches::unpatchify(ctx, &rows, batch, image, PATCH, Order::ChannelsFirst)
    }

    fn teacache_input(&self, ctx: ForwardContext, sample: Sample) -> Result<Tensor> {
        self.joint_blocks[0].image_adaln[0].norm(ctx, &mut self.embed(ctx, &[sample])?)
    }
}
