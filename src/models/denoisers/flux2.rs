//! FLUX.2's transformer: FLUX.1's two kinds of block, with SwiGLU, no biases, and modulations that
//! all blocks of a kind share. Reference images are more tokens beside the latent's.

use candle_core::Result;
use rollflow_kernels::Tensor;
use serde::Deserialize;

use super::adaln::{AdaLn, AdaLnLayers, MlpEmbedder};
use super::flux::TimeEmbedder;
use super::joint::{AttentionConfig, JointBlock, Mlp, Projected, StreamLayers};
use super::patches::{self, Order};
use super::{BlockInput, Denoiser, PreparedPrompt, PromptInput, Sample, TimestepCondition};
use super::{Tokens, check_axes};
use crate::checkpoint::{self, Class, MAX_FEATURES, MAX_LAYERS, check_sizes};
use crate::error::require;
use crate::layers::{ForwardContext, Linear, QkNormWeights, Rope};
use crate::weights::Scope;

/// How far apart the latent and each reference are on the first RoPE axis.
const REFERENCE_SPACING: usize = 10;

pub const CLASS: Class = Class {
    name: "Flux2Transformer2DModel",
    base: Some(&Class::DIFFUSERS_MODEL),
    shapes: r#"{
        "in_channels": 128, "num_layers": 8, "num_single_layers": 48, "attention_head_dim": 128,
        "num_attention_heads": 48, "joint_attention_dim": 15360,
        "timestep_guidance_channels": 256, "mlp_ratio": 3.0, "guidance_embeds": true
    }"#,
    settings: r#"{"out_channels": null, "axes_dims_rope": [32, 32, 32, 32], "rope_theta": 2000}"#,
    only: r#"{"patch_size": 1, "eps": 1e-6}"#,
    ..Class::EMPTY
};

#[derive(Clone, Deserialize)]
pub struct Config {
    pub in_channels: usize,
    pub joint_attention_dim: usize,
    pub guidance_embeds: bool,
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

    fn mlp_dim(&self) -> usize {
        (self.hidden_size() as f64 * self.mlp_ratio) as usize
    }
}

impl checkpoint::Config for Config {
    fn check(&self) -> crate::Result<()> {
        check_fields!(self, MAX_LAYERS: in_channels, num_layers, num_single_layers,
            attention_head_dim, num_attention_heads, timestep_guidance_channels);
        check_fields!(self, MAX_FEATURES: joint_attention_dim);
        check_sizes(MAX_FEATURES, &[("the MLP's width, by mlp_ratio,", self.mlp_dim())])?;
        let keeps_channels = self.out_channels.is_none_or(|channels| channels == self.in_channels);
        require!(keeps_channels, "out_channels must equal in_channels");
        let is_even = self.timestep_guidance_channels.is_multiple_of(2);
        require!(is_even, "timestep_guidance_channels must be even");
        require!(self.rope_theta > 0.0, "rope_theta must be above 0");
        check_axes(&self.axes_dims_rope, self.attention_head_dim)
    }
}

pub struct Flux2 {
    x_embedder: Linear,
    rope: Rope,
    time_embedder: TimeEmbedder,
    context_embedder: Linear,
    joint_blocks: Vec<JointBlock>,
    single_blocks: Vec<SingleBlock>,
    single_adaln: AdaLn,
    adaln_layers: AdaLnLayers,
    norm_out: AdaLn,
    proj_out: Linear,
}

struct SingleBlock {
    /// Queries, keys, values and both halves of the MLP.
    to_qkv_mlp_proj: Linear,
    attn: AttentionConfig,
    qk_norm: Option<QkNormWeights>,
    to_out: Linear,
}

impl Flux2 {
    pub fn new(scope: &Scope, config: &Config) -> Self {
        let dim = config.hidden_size();
        let mlp_dim = config.mlp_dim();
        let attn = AttentionConfig::new(config.num_attention_heads, config.attention_head_dim);
        let attn = AttentionConfig { has_bias: false, ..attn };
        let mut adaln_layers = AdaLnLayers::new(dim, false);
        let [image_adaln, text_adaln] = ["img", "txt"].map(|stream| {
            adaln_layers.gated(scope.at(format!("double_stream_modulation_{stream}.linear")), 2)
        });
        let joint_block = |index| {
            let scope = scope.at("transformer_blocks").at(index);
            let stream = |adaln: &[AdaLn], mlp| StreamLayers {
                adaln: adaln.to_vec(),
                mlp: Mlp::swiglu(&scope.at(mlp), dim, mlp_dim),
            };
            let image = stream(&image_adaln, "ff");
            JointBlock::new(&scope, attn, image, stream(&text_adaln, "ff_context"))
        };
        let single_block = |index| {
            let scope = scope.at("single_transformer_blocks").at(index).at("attn");
            let fused_dim = 3 * dim + 2 * mlp_dim;
            SingleBlock {
                to_qkv_mlp_proj: Linear::without_bias(scope.at("to_qkv_mlp_proj"), dim, fused_dim),
                attn,
                qk_norm: attn.qk_norm(scope.at("norm_q"), scope.at("norm_k")),
                to_out: Linear::without_bias(scope.at("to_out"), dim + mlp_dim, dim),
            }
        };
        let linear = |name, inputs, outputs| Linear::without_bias(scope.at(name), inputs, outputs);
        let timestep_dim = config.timestep_guidance_channels;
        let embedder = |name| {
            let scope = scope.at("time_guidance_embed").at(name);
            MlpEmbedder::maybe_biased(false, &scope, timestep_dim, dim)
        };
        Self {
            x_embedder: linear("x_embedder", config.in_channels, dim),
            rope: Rope::new(&config.axes_dims_rope, config.rope_theta),
            time_embedder: TimeEmbedder {
                timestep: embedder("timestep_embedder"),
                guidance: config.guidance_embeds.then(|| embedder("guidance_embedder")),
                dim: timestep_dim,
            },
            context_embedder: linear("context_embedder", config.joint_attention_dim, dim),
            joint_blocks: (0..config.num_layers).map(joint_block).collect(),
            single_blocks: (0..config.num_single_layers).map(single_block).collect(),
            single_adaln: adaln_layers.gated(scope.at("single_stream_modulation.linear"), 1)[0],
            norm_out: adaln_layers.continuous(scope.at("norm_out.linear")),
            adaln_layers,
            proj_out: linear("proj_out", dim, config.in_channels),
        }
    }
}

impl SingleBlock {
    fn forward(&self, ctx: ForwardContext, tokens: &mut Tokens, adaln: AdaLn) -> Result<()> {
        let dim = self.attn.hidden_size();
        let both = {
            let fused = adaln.project(ctx, tokens, &self.to_qkv_mlp_proj)?;
            let chunk = |index: usize| {
                ctx.local_heads(&fused.narrow(1, index * dim, dim)?, self.attn.num_heads)
            };
            let qkv = Projected {
                query: Some(chunk(0)?),
                key: chunk(1)?,
                value: chunk(2)?,
                qk_norm: self.qk_norm.as_ref(),
                tokens,
            };
            let attended = self.attn.attend(ctx, vec![qkv])?.swap_remove(0);
            let mlp = fused.narrow(1, 3 * dim, fused.dim(1)? - 3 * dim)?;
            drop(fused);
            ctx.kernels.concat_swiglu(&attended, mlp)?
        };
        adaln.add(ctx, tokens, &self.to_out, &both)
    }
}

impl Denoiser for Flux2 {
    fn prepare(&self, ctx: ForwardContext, input: PromptInput) -> Result<PreparedPrompt> {
        let text = ctx.kernels.upload(&input.conditions["embeds"])?;
        let offsets = (0..).step_by(REFERENCE_SPACING);
        let positions = input.grids(1).zip(offsets).flat_map(|(grid, offset)| {
            patches::positions(grid).map(move |(y, x)| [offset, y, x, 0])
        });
        let text_positions = (0..text.dim(0)? as isize).map(|index| [0, 0, 0, index]);
        Ok(PreparedPrompt {
            ref_images: patches::patchify_all(ctx, input.ref_images, 1)?,
            text_rope: Some(self.rope.cos_sin(ctx, text_positions)?),
            image_rope: Some(self.rope.cos_sin(ctx, positions)?),
            ..PreparedPrompt::new(self.context_embedder.forward(ctx, &text)?)
        })
    }

    fn timestep_features(&self, timestep: f32, guidance: Option<f32>) -> Result<Tensor> {
        self.time_embedder.features(timestep, guidance)
    }

    fn modulation(&self, ctx: ForwardContext, condition: TimestepCondition) -> Result<Tensor> {
        self.adaln_layers.forward(ctx, &self.time_embedder.forward(ctx, condition.time)?, None)
    }

    fn embed(&self, ctx: ForwardContext, batch: &[Sample]) -> Result<Tokens> {
        let rows = |sample: &Sample| patches::with_images(ctx, sample, 1, 0);
        Tokens::from_images(ctx, batch, rows)?.project(ctx, &self.x_embedder)
    }

    fn blocks(&self, ctx: ForwardContext, input: BlockInput) -> Result<()> {
        let BlockInput { image, mut text, .. } = input;
        self.joint_blocks.iter().try_for_each(|block| block.forward(ctx, image, &mut text))?;
        let mut both = Tokens::concat(ctx, &[image, &text])?;
        for block in &self.single_blocks {
            block.forward(ctx, &mut both, self.single_adaln)?;
        }
        image.split_from(ctx, &both)
    }

    fn head(
        &self,
        ctx: ForwardContext,
        batch: &[Sample],
        image: &mut Tokens,
    ) -> Result<Vec<Tensor>> {
        let rows = self.norm_out.project(ctx, image, &self.proj_out)?;
        patches::unpatchify(ctx, &rows, batch, image, 1, Order::ChannelsFirst)
    }

    fn teacache_input(&self, ctx: ForwardContext, sample: Sample) -> Result<Tensor> {
        self.joint_blocks[0].image_adaln[0].norm(ctx, &mut self.embed(ctx, &[sample])?)
    }
}
