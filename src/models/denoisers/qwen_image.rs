//! Qwen-Image's transformer (Wu et al., 2025): joint blocks only, with the image centred on the
//! origin and the text running along the diagonal beyond its corner. The images of an edit are more
//! tokens beside the latent's.

use candle_core::Result;
use rollflow_kernels::Tensor;
use serde::Deserialize;

use super::adaln::{AdaLn, AdaLnLayers, EPS, MlpEmbedder, TIMESTEP_DIM};
use super::joint::{AttentionConfig, JointBlock, Mlp, StreamLayers};
use super::patches::{self, Order};
use super::{BlockInput, Denoiser, PreparedPrompt, PromptInput, Sample, TimestepCondition};
use super::{Tokens, bucket_padding, check_axes};
use crate::checkpoint::{self, Class, MAX_FEATURES, MAX_LAYERS};
use crate::error::require;
use crate::layers::{ForwardContext, Linear, Norm, Rope, timestep_embedding};
use crate::weights::Scope;

pub const CLASS: Class = Class {
    name: "QwenImageTransformer2DModel",
    base: Some(&Class::DIFFUSERS_MODEL),
    shapes: r#"{
        "in_channels": 64, "out_channels": 16, "num_layers": 60, "attention_head_dim": 128,
        "num_attention_heads": 24, "joint_attention_dim": 3584
    }"#,
    settings: r#"{"patch_size": 2, "axes_dims_rope": [16, 56, 56], "zero_cond_t": false}"#,
    only: r#"{
        "patch_size": 2, "guidance_embeds": false, "use_additional_t_cond": false,
        "use_layer3d_rope": false
    }"#,
    ..Class::EMPTY
};

#[derive(Clone, Deserialize)]
pub struct Config {
    pub out_channels: usize,
    pub patch_size: usize,
    pub num_layers: usize,
    pub joint_attention_dim: usize,
    in_channels: usize,
    attention_head_dim: usize,
    pub num_attention_heads: usize,
    axes_dims_rope: [usize; 3],
    /// Whether input images take the modulation of timestep 0, as in Qwen-Image-Edit-2511.
    pub zero_cond_t: bool,
}

impl Config {
    pub fn hidden_size(&self) -> usize {
        self.num_attention_heads * self.attention_head_dim
    }
}

impl checkpoint::Config for Config {
    fn check(&self) -> crate::Result<()> {
        check_fields!(self, MAX_LAYERS: out_channels, num_layers, attention_head_dim,
            num_attention_heads);
        check_fields!(self, MAX_FEATURES: joint_attention_dim);
        let is_patch = self.in_channels == self.out_channels * self.patch_size.pow(2);
        require!(is_patch, "in_channels must be a patch of out_channels");
        check_axes(&self.axes_dims_rope, self.attention_head_dim)
    }
}

/// ComfyUI's files of Qwen-Image-Edit-2511 have an empty tensor in place of `zero_cond_t`.
pub fn name_without_marker(stored: &str) -> Option<String> {
    (stored != "__index_timestep_zero__").then(|| stored.to_owned())
}

pub struct QwenImage {
    patch_size: usize,
    zero_cond_t: bool,
    img_in: Linear,
    rope: Rope,
    time_embedder: MlpEmbedder,
    txt_norm: Norm,
    txt_in: Linear,
    blocks: Vec<JointBlock>,
    adaln_layers: AdaLnLayers,
    norm_out: AdaLn,
    proj_out: Linear,
}

impl QwenImage {
    pub fn new(scope: &Scope, config: &Config) -> Self {
        let dim = config.hidden_size();
        let attn = AttentionConfig::new(config.num_attention_heads, config.attention_head_dim);
        let mut adaln_layers = AdaLnLayers::new(dim, true);
        let block = |index| {
            let scope = scope.at("transformer_blocks").at(index);
            let mut stream = |modulation, mlp| StreamLayers {
                adaln: adaln_layers.gated(scope.at(modulation), 2),
                mlp: Mlp::gelu(&scope.at(mlp), dim, 4 * dim),
            };
            let image = stream("img_mod.1", "img_mlp");
            let mut block = JointBlock::new(&scope, attn, image, stream("txt_mod.1", "txt_mlp"));
            // The last block has weights for its text too, but nothing reads their output.
            block.text_out_and_mlp.take_if(|_| index + 1 == config.num_layers);
            block
        };
        let time_scope = scope.at("time_text_embed.timestep_embedder");
        Self {
            patch_size: config.patch_size,
            zero_cond_t: config.zero_cond_t,
            img_in: Linear::new(scope.at("img_in"), config.in_channels, dim),
            rope: Rope::with_f32_angles(&config.axes_dims_rope, 10_000.0),
            time_embedder: MlpEmbedder::new(&time_scope, TIMESTEP_DIM, dim),
            txt_norm: Norm::rms(scope.at("txt_norm"), config.joint_attention_dim, EPS),
            txt_in: Linear::new(scope.at("txt_in"), config.joint_attention_dim, dim),
            blocks: (0..config.num_layers).map(block).collect(),
            norm_out: adaln_layers.continuous(scope.at("norm_out.linear")),
            adaln_layers,
            proj_out: Linear::new(scope.at("proj_out"), dim, config.in_channels),
        }
    }
}

impl Denoiser for QwenImage {
    /// Masked rows are left out here. Copies of the last row pad to a bucket, and attention skips them.
    fn prepare(&self, ctx: ForwardContext, input: PromptInput) -> Result<PreparedPrompt> {
        let mut kept = input.unmasked_rows()?;
        let (padding, text_padding) = bucket_padding(ctx, kept.len())?;
        kept.resize(kept.len() + padding, kept.last().copied().unwrap_or(0));
        let text =
            self.txt_norm.forward(ctx, &ctx.kernels.gather(&input.conditions["embeds"], &kept)?)?;

        let grids = || input.grids(self.patch_size);
        let image_positions = grids().zip(0..).flat_map(|(grid, index)| {
            patches::centred_positions(grid).map(move |(y, x)| [index, y, x])
        });
        let corner = grids().map(|(height, width)| height.max(width) / 2).max().unwrap_or(0);
        let text_positions = kept.iter().map(|&row| [corner as isize + row as isize; 3]);
        Ok(PreparedPrompt {
            ref_images: patches::patchify_all(ctx, input.ref_images, self.patch_size)?,
            text_rope: Some(self.rope.cos_sin(ctx, text_positions)?),
            image_rope: Some(self.rope.cos_sin(ctx, image_positions)?),
            text_padding,
            ..PreparedPrompt::new(self.txt_in.forward(ctx, &text)?)
        })
    }

    fn timestep_features(&self, timestep: f32, _: Option<f32>) -> Result<Tensor> {
        let features = |timestep: f32| timestep_embedding(timestep / 1000.0, 1000.0, TIMESTEP_DIM);
        match self.zero_cond_t {
            true => Tensor::cat(&[features(timestep)?, features(0.0)?], 0),
            false => features(timestep),
        }
    }

    fn modulation(&self, ctx: ForwardContext, condition: TimestepCondition) -> Result<Tensor> {
        self.adaln_layers.forward(ctx, &self.time_embedder.forward(ctx, condition.time)?, None)
    }

    fn embed(&self, ctx: ForwardContext, batch: &[Sample]) -> Result<Tokens> {
        let rows = |sample: &Sample| patches::with_images(ctx, sample, self.patch_size, 0);
        let mut image = Tokens::from_images(ctx, batch, rows)?.project(ctx, &self.img_in)?;
        for (index, sample) in batch.iter().enumerate().filter(|_| self.zero_cond_t) {
            let (height, width) = patches::grid(sample.latent.dims(), self.patch_size);
            image.mark_clean(index, height * width..image.spans[index].rows.len());
        }
        Ok(image)
    }

    fn blocks(&self, ctx: ForwardContext, input: BlockInput) -> Result<()> {
        let BlockInput { image, mut text, .. } = input;
        self.blocks.iter().try_for_each(|block| block.forward(ctx, image, &mut text))
    }

    fn head(
        &self,
        ctx: ForwardContext,
        batch: &[Sample],
        image: &mut Tokens,
    ) -> Result<Vec<Tensor>> {
        let rows = self.norm_out.project(ctx, image, &self.proj_out)?;
        patches::unpatchify(ctx, &rows, batch, image, self.patch_size, Order::ChannelsFirst)
    }

    fn teacache_input(&self, ctx: ForwardContext, sample: Sample) -> Result<Tensor> {
        self.blocks[0].image_adaln[0].norm(ctx, &mut self.embed(ctx, &[sample])?)
    }
}
