//! Qwen-Image-2.1's transformer: one stream, which is causal between its parts and ends with the
//! latent. The prefix, which is the text with any input images, is modulated at timestep 0. So its
//! keys and values are computed once, and a step runs only the latent's tokens.

use std::ops::Range;

use candle_core::{Result, bail};
use rollflow_kernels::{Activation, Attention, Modulation, Qkv, Rows, Span, Stream, Tensor};
use serde::Deserialize;

use super::adaln::{AdaLn, EPS, MlpEmbedder, TIMESTEP_DIM, TanhGated};
use super::joint::{AttentionConfig, QkvProj};
use super::patches::{self, Order};
use super::{BlockInput, Denoiser, PreparedPrompt, PromptInput, Sample, TimestepCondition};
use super::{Tokens, bucket_padding, check_axes};
use crate::checkpoint::{self, Class, MAX_FEATURES, MAX_LAYERS};
use crate::error::require;
use crate::layers::{ForwardContext, Linear, Norm, Rope, Vector, timestep_embedding};
use crate::weights::Scope;

/// How many of an input image's tokens take the place of one of the text encoder's.
pub const TOKENS_PER_IMAGE_ROW: usize = 4;

/// All blocks share the modulations of attention and of the MLP.
const LAYOUT: TanhGated = TanhGated { sub_layers: 2 };

pub const CLASS: Class = Class {
    name: "QwenImage21Transformer2DModel",
    base: Some(&Class::DIFFUSERS_MODEL),
    shapes: r#"{
        "in_channels": 64, "num_layers": 32, "attention_head_dim": 128, "num_attention_heads": 32,
        "context_in_dim": 4096, "mlp_ratio": 3
    }"#,
    settings: r#"{"out_channels": 64, "axes_dims_rope": [16, 56, 56]}"#,
    only: r#"{"patch_size": 1, "eps": 1e-6, "causal_condition": true}"#,
    ..Class::EMPTY
};

#[derive(Clone, Deserialize)]
pub struct Config {
    pub in_channels: usize,
    pub num_layers: usize,
    pub num_attention_heads: usize,
    pub context_in_dim: usize,
    pub mlp_ratio: usize,
    attention_head_dim: usize,
    out_channels: Option<usize>,
    axes_dims_rope: [usize; 3],
}

impl Config {
    pub fn hidden_size(&self) -> usize {
        self.num_attention_heads * self.attention_head_dim
    }
}

impl checkpoint::Config for Config {
    fn check(&self) -> crate::Result<()> {
        check_fields!(self, MAX_LAYERS: in_channels, num_layers, attention_head_dim,
            num_attention_heads, mlp_ratio);
        check_fields!(self, MAX_FEATURES: context_in_dim);
        let keeps_channels = self.out_channels.is_none_or(|channels| channels == self.in_channels);
        require!(keeps_channels, "out_channels must equal in_channels");
        check_axes(&self.axes_dims_rope, self.attention_head_dim)
    }
}

pub struct QwenImage21 {
    img_in: Linear,
    /// The text's RMS norm scales by 1 plus this.
    text_norm_weight: Vector,
    txt_in: MlpEmbedder,
    rope: Rope,
    time_embedder: MlpEmbedder,
    modulation: Linear,
    attn: AttentionConfig,
    blocks: Vec<Block>,
    head_modulation: Linear,
    proj_out: Linear,
}

struct Block {
    qkv: QkvProj,
    to_out: Linear,
    gate_layer: Linear,
    proj: Linear,
    out: Linear,
}

/// A run of text in the prefix, which is causal, or an image, whose tokens all see each other.
struct Segment {
    rows: Range<usize>,
    is_text: bool,
}

/// The prefix before the blocks.
#[derive(Default)]
struct Prefix {
    parts: Vec<Tensor>,
    segments: Vec<Segment>,
    positions: Vec<[isize; 3]>,
    /// Where the next part starts on the first axis of RoPE.
    next_position: isize,
}

impl Prefix {
    /// An image has a `grid`.
    fn push(&mut self, hidden: Tensor, grid: Option<(usize, usize)>) -> Result<()> {
        let (first_row, start) = (self.positions.len(), self.next_position);
        if let Some(grid) = grid {
            self.positions.extend(patches::centred_positions(grid).map(|(y, x)| [start, y, x]));
            self.next_position += grid.0.max(grid.1) as isize;
        } else {
            self.next_position += hidden.dim(0)? as isize;
            self.positions.extend((start..self.next_position).map(|position| [position; 3]));
        }
        self.segments
            .push(Segment { rows: first_row..self.positions.len(), is_text: grid.is_none() });
        self.parts.push(hidden);
        Ok(())
    }
}

impl Block {
    /// The rest of the block, once attention has run.
    fn finish(&self, ctx: ForwardContext, tokens: &mut Tokens, attended: Tensor) -> Result<()> {
        let [attention, mlp]: [AdaLn; 2] = [0, 1].map(|index| LAYOUT.sub_layer(index));
        attention.add(ctx, tokens, &self.to_out, &attended)?;
        drop(attended);
        let x = mlp.norm(ctx, tokens)?;
        let hidden =
            self.gate_layer.gated(tokens.context(ctx), &x, Activation::Silu, &self.proj)?;
        drop(x);
        mlp.add(ctx, tokens, &self.out, &hidden)
    }
}

impl QwenImage21 {
    pub fn new(scope: &Scope, config: &Config) -> Self {
        let dim = config.hidden_size();
        let mlp_dim = config.mlp_ratio * dim;
        let attn = AttentionConfig::new(config.num_attention_heads, config.attention_head_dim);
        let attn = AttentionConfig { has_bias: false, ..attn };
        let block = |index| {
            let scope = scope.at("transformer_blocks").at(index);
            let mlp = scope.at("img_mlp");
            Block {
                qkv: QkvProj::new(&scope.at("attn"), attn),
                to_out: attn.projection(scope.at("attn.to_out.0")),
                gate_layer: Linear::without_bias(mlp.at("gate_layer"), dim, mlp_dim),
                proj: Linear::without_bias(mlp.at("proj"), dim, mlp_dim),
                out: Linear::without_bias(mlp.at("out"), mlp_dim, dim),
            }
        };
        let linear = |name, inputs, outputs| Linear::without_bias(scope.at(name), inputs, outputs);
        let time_scope = scope.at("time_text_embed.timestep_embedder");
        let text_dim = config.context_in_dim;
        Self {
            img_in: linear("img_in", config.in_channels, dim),
            text_norm_weight: Vector::new(&scope.at("txt_in.text_norm"), "weight", &[text_dim]),
            txt_in: MlpEmbedder::from_layers(
                linear("txt_in.in_layer", text_dim, dim),
                Activation::GeluTanh,
                linear("txt_in.out_layer", dim, dim),
            ),
            rope: Rope::with_f32_angles(&config.axes_dims_rope, 10_000.0),
            time_embedder: MlpEmbedder::maybe_biased(false, &time_scope, TIMESTEP_DIM, dim),
            modulation: linear("modulation.1", dim, 4 * dim),
            attn,
            blocks: (0..config.num_layers).map(block).collect(),
            head_modulation: linear("norm_out.linear", dim, dim),
            proj_out: linear("proj_out", dim, config.in_channels),
        }
    }

    fn embed_text(&self, ctx: ForwardContext, embeds: &Tensor, rows: &[u32]) -> Result<Tensor> {
        let x = ctx.kernels.gather(embeds, rows)?;
        let scale = ctx.kernels.activations(&self.text_norm_weight.broadcast(ctx, rows.len())?)?;
        let shift = ctx.kernels.zeros(x.dims())?;
        let modulation = Modulation { shift: Rows::each(&shift), scale: Rows::each(&scale) };
        let normed = Norm::rms_without_affine(EPS).modulated(ctx, &x, None, Some(modulation))?;
        self.txt_in.forward(ctx, &normed.output)
    }

    /// The text, with each input image's latent in place of the rows that `image_mask` marks.
    fn embed_prefix(&self, ctx: ForwardContext, input: &PromptInput) -> Result<Prefix> {
        let image_mask = input.conditions["image_mask"].to_vec1::<f32>()?;
        let is_text = |row: &&u32| image_mask[**row as usize] == 0.0;
        let mut images = input.ref_images.iter();
        let mut prefix = Prefix::default();
        let unmasked = input.unmasked_rows()?;
        let mut rest = &unmasked[..];
        while !rest.is_empty() {
            let mut length = rest.iter().take_while(is_text).count();
            if length > 0 {
                prefix.push(
                    self.embed_text(ctx, &input.conditions["embeds"], &rest[..length])?,
                    None,
                )?;
            } else {
                let Some(image) = images.next() else { bail!("image_mask marks too many rows") };
                let hidden = self.img_in.forward(ctx, &patches::patchify(ctx, image, 1)?)?;
                length = hidden.dim(0)?.div_ceil(TOKENS_PER_IMAGE_ROW).min(rest.len());
                prefix.push(hidden, Some(patches::grid(image.dims(), 1)))?;
            }
            rest = &rest[length..];
        }
        Ok(prefix)
    }

    /// In this rank's heads, after the QK norm and RoPE.
    fn project(
        &self,
        ctx: ForwardContext,
        block: &Block,
        tokens: &mut Tokens,
        with_queries: bool,
    ) -> Result<Qkv> {
        let projected = block.qkv.modulated(ctx, tokens, LAYOUT.sub_layer(0), with_queries)?;
        Ok(self.attn.normalise(ctx, vec![projected], false)?.swap_remove(0))
    }

    /// Each segment attends to itself and to all before it.
    fn attend_within_prefix(
        &self,
        ctx: ForwardContext,
        qkv: &Qkv,
        segments: &[Segment],
    ) -> Result<Tensor> {
        let attend = |Segment { rows, is_text }: &Segment| {
            let [earlier, current] = [0..rows.start, rows.clone()].map(|rows| [Span::from(rows)]);
            let streams = [
                Stream { query: None, spans: &earlier, ..qkv.stream() },
                Stream { spans: &current, ..qkv.stream() },
            ];
            let op = Attention { causal: *is_text, ..self.attn.op() };
            Ok(ctx
                .attention_on_local_heads(&streams[usize::from(rows.start == 0)..], op)?
                .swap_remove(0))
        };
        ctx.kernels.concat(&segments.iter().map(attend).collect::<Result<Vec<_>>>()?, 0)
    }
}

impl Denoiser for QwenImage21 {
    /// The prepared text is every block's keys and values of the prefix, side by side.
    fn prepare(&self, ctx: ForwardContext, input: PromptInput) -> Result<PreparedPrompt> {
        let kernels = ctx.kernels;
        let Prefix { parts, segments, positions, next_position } =
            self.embed_prefix(ctx, &input)?;
        let (padding, text_padding) = bucket_padding(ctx, positions.len())?;
        let time = &kernels.upload_unrounded(&self.timestep_features(0.0, None)?)?;
        let modulation = self.modulation(ctx, TimestepCondition { time, pooled: None })?;
        let rope = self.rope.cos_sin(ctx, positions)?;
        let mut tokens = Tokens::of_prompt(kernels.concat(&parts, 0)?, rope, modulation)?;
        drop(parts);

        let ctx = ctx.with_compute_dtype(input.compute_dtype);
        let mut keys_and_values = Vec::new();
        for (index, block) in self.blocks.iter().enumerate() {
            // Nothing reads the prefix's output from the last block.
            let has_output = index + 1 < self.blocks.len();
            let qkv = self.project(ctx, block, &mut tokens, has_output)?;
            if has_output {
                block.finish(ctx, &mut tokens, self.attend_within_prefix(ctx, &qkv, &segments)?)?;
            }
            for shard in [qkv.key, qkv.value] {
                keys_and_values.push(ctx.all_heads(&shard)?);
            }
        }
        let mut text = kernels.concat(&keys_and_values, 1)?;
        drop(keys_and_values);
        if padding > 0 {
            text = kernels.concat(&[&text, &kernels.zeros(&[padding, text.dim(1)?])?], 0)?;
        }
        let grid = patches::grid(input.latent_shape, 1);
        let positions = patches::centred_positions(grid).map(|(y, x)| [next_position, y, x]);
        Ok(PreparedPrompt {
            image_rope: Some(self.rope.cos_sin(ctx, positions)?),
            text_padding,
            ..PreparedPrompt::new(text)
        })
    }

    fn timestep_features(&self, timestep: f32, _: Option<f32>) -> Result<Tensor> {
        timestep_embedding(timestep / 1000.0 * 1000.0, 1.0, TIMESTEP_DIM)
    }

    fn modulation(&self, ctx: ForwardContext, condition: TimestepCondition) -> Result<Tensor> {
        let time = self.time_embedder.forward(ctx, condition.time)?;
        let time = ctx.kernels.activate(&time, Activation::Silu)?;
        let head = self.head_modulation.forward(ctx, &time)?;
        TanhGated::join(ctx, head, self.modulation.forward(ctx, &time)?)
    }

    fn embed(&self, ctx: ForwardContext, batch: &[Sample]) -> Result<Tokens> {
        let rows = |sample: &Sample| patches::patchify(ctx, sample.latent, 1);
        Tokens::from_images(ctx, batch, rows)?.project(ctx, &self.img_in)
    }

    fn blocks(&self, ctx: ForwardContext, input: BlockInput) -> Result<()> {
        let BlockInput { image, text: prefix, .. } = input;
        let dim = self.attn.hidden_size();
        let keys_and_values = prefix.hidden(ctx)?;
        let cached = |index: usize| {
            ctx.local_heads(&keys_and_values.narrow(1, index * dim, dim)?, self.attn.num_heads)
        };
        let op = Attention { padding: prefix.padding.as_ref(), ..self.attn.op() };
        for (index, block) in self.blocks.iter().enumerate() {
            let attended = {
                let qkv = self.project(ctx, block, image, true)?;
                let [key, value] = [&cached(2 * index)?, &cached(2 * index + 1)?];
                let earlier = Stream { query: None, key, value, spans: &prefix.spans };
                ctx.attention_on_local_heads(&[qkv.stream(), earlier], op)?.swap_remove(0)
            };
            block.finish(ctx, image, attended)?;
        }
        Ok(())
    }

    fn head(
        &self,
        ctx: ForwardContext,
        batch: &[Sample],
        image: &mut Tokens,
    ) -> Result<Vec<Tensor>> {
        let rows = TanhGated::HEAD.project(ctx, image, &self.proj_out)?;
        patches::unpatchify(ctx, &rows, batch, image, 1, Order::ChannelsFirst)
    }

    fn teacache_input(&self, ctx: ForwardContext, sample: Sample) -> Result<Tensor> {
        LAYOUT.sub_layer(0).norm(ctx, &mut self.embed(ctx, &[sample])?)
    }
}
