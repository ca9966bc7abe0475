//! WAN's transformer (Wan Team, 2025): self-attention over all of a video's patches, then
//! cross-attention to the text, which no block changes. WAN 2.1's image to video also attends to
//! CLIP's view of the image.

use candle_core::Result;
use rollflow_kernels::{Activation, Attention, Span, Stream, Tensor};
use serde::Deserialize;

use super::adaln::{AdaLn, EPS, MlpEmbedder};
use super::joint::Mlp;
use super::patches::{self, Order};
use super::{BlockInput, Denoiser, PreparedPrompt, PromptInput, Sample, TimestepCondition};
use super::{Tokens, dedup_trailing_rows, text_bucket};
use crate::checkpoint::{self, Class, MAX_FEATURES, MAX_LAYERS};
use crate::error::require;
use crate::layers::{ForwardContext, Linear, Norm, Rope, Vector, timestep_embedding};
use crate::weights::Scope;

pub const PATCH: usize = 2;

/// A shift, a scale and a gate for attention, and the same for the MLP.
const BLOCK_VECTORS: usize = 6;

pub const CLASS: Class = Class {
    name: "WanTransformer3DModel",
    base: Some(&Class::DIFFUSERS_MODEL),
    shapes: r#"{
        "num_attention_heads": 40, "attention_head_dim": 128, "in_channels": 16,
        "out_channels": 16, "text_dim": 4096, "freq_dim": 256, "ffn_dim": 13824, "num_layers": 40,
        "image_dim": null, "added_kv_proj_dim": null
    }"#,
    settings: r#"{"rope_max_seq_len": 1024, "pos_embed_seq_len": null}"#,
    only: r#"{"patch_size": [1, 2, 2], "cross_attn_norm": true, "eps": 1e-6}"#,
    ..Class::EMPTY
};

#[derive(Clone, Deserialize)]
pub struct Config {
    pub in_channels: usize,
    pub out_channels: usize,
    pub num_layers: usize,
    pub text_dim: usize,
    pub ffn_dim: usize,
    pub rope_max_seq_len: usize,
    attention_head_dim: usize,
    pub num_attention_heads: usize,
    freq_dim: usize,
    pub image_dim: Option<usize>,
    pos_embed_seq_len: Option<usize>,
    added_kv_proj_dim: Option<usize>,
}

impl Config {
    pub fn hidden_size(&self) -> usize {
        self.num_attention_heads * self.attention_head_dim
    }
}

impl checkpoint::Config for Config {
    fn check(&self) -> crate::Result<()> {
        check_fields!(self, MAX_LAYERS: in_channels, out_channels, num_layers, attention_head_dim,
            num_attention_heads, freq_dim);
        check_fields!(self, MAX_FEATURES: text_dim, ffn_dim, rope_max_seq_len);
        require!(
            self.attention_head_dim.is_multiple_of(2) && self.freq_dim.is_multiple_of(2),
            "attention_head_dim and freq_dim must be even"
        );
        checkpoint::check_sizes(MAX_FEATURES, &[("image_dim", self.image_dim.unwrap_or(1))])?;
        require!(
            self.added_kv_proj_dim == self.image_dim.map(|_| self.hidden_size()),
            "added_kv_proj_dim must be the hidden size if image_dim is set, and else null"
        );
        require!(
            self.image_dim.and(self.pos_embed_seq_len).is_none(),
            "pos_embed_seq_len is set, as in the model for a first and a last frame, which is not supported"
        );
        Ok(())
    }
}

pub fn published_name(stored: &str) -> Option<String> {
    (!stored.contains(".norm_added_q.")).then(|| stored.to_owned())
}

pub struct Wan {
    config: Config,
    patch_embedding: Linear,
    rope: Rope,
    time_embedder: MlpEmbedder,
    time_proj: Linear,
    text_embedder: MlpEmbedder,
    image_embedder: Option<ImageEmbedder>,
    blocks: Vec<Block>,
    scale_shift_table: Vector,
    proj_out: Linear,
}

struct Block {
    /// Added to the projected time, which all blocks share.
    scale_shift_table: Vector,
    attn1: WanAttention,
    norm2: Norm,
    attn2: WanAttention,
    /// The second cross-attention, over CLIP's tokens, has the first's queries.
    image_kv: Option<KvProj>,
    ffn: Mlp,
}

struct ImageEmbedder {
    norm1: Norm,
    ff: MlpEmbedder,
    norm2: Norm,
}

impl ImageEmbedder {
    fn new(scope: &Scope, inputs: usize, dim: usize) -> Self {
        const EPS: f32 = 1e-5;
        let up = Linear::new(scope.at("ff.net.0.proj"), inputs, inputs);
        let down = Linear::new(scope.at("ff.net.2"), inputs, dim);
        Self {
            norm1: Norm::layer(scope.at("norm1").in_f32(), inputs, EPS),
            ff: MlpEmbedder::from_layers(up, Activation::Gelu, down),
            norm2: Norm::layer(scope.at("norm2").in_f32(), dim, EPS),
        }
    }

    fn forward(&self, ctx: ForwardContext, x: &Tensor) -> Result<Tensor> {
        self.norm2.forward(ctx, &self.ff.forward(ctx, &self.norm1.forward(ctx, x)?)?)
    }
}

/// An attention layer's weights. The QK norms span all heads together (`rms_norm_across_heads`).
struct WanAttention {
    to_q: Linear,
    norm_q: Norm,
    kv: KvProj,
    to_out: Linear,
}

impl WanAttention {
    fn new(scope: &Scope, dim: usize) -> Self {
        Self {
            to_q: Linear::new(scope.at("to_q"), dim, dim),
            norm_q: Norm::rms(scope.at("norm_q"), dim, EPS),
            kv: KvProj::new(scope, ["to_k", "to_v", "norm_k"], dim),
            to_out: Linear::new(scope.at("to_out.0"), dim, dim),
        }
    }

    fn queries(&self, ctx: ForwardContext, x: &Tensor, rope: Option<&Tensor>) -> Result<Tensor> {
        self.norm_q.with_rope(ctx, &self.to_q.forward(ctx, x)?, rope)
    }
}

struct KvProj {
    to_k: Linear,
    to_v: Linear,
    norm_k: Norm,
}

impl KvProj {
    fn new(scope: &Scope, [key, value, norm]: [&str; 3], dim: usize) -> Self {
        let [to_k, to_v] = [key, value].map(|name| Linear::new(scope.at(name), dim, dim));
        Self { to_k, to_v, norm_k: Norm::rms(scope.at(norm), dim, EPS) }
    }

    fn forward(
        &self,
        ctx: ForwardContext,
        x: &Tensor,
        rope: Option<&Tensor>,
    ) -> Result<[Tensor; 2]> {
        let key = self.norm_k.with_rope(ctx, &self.to_k.forward(ctx, x)?, rope)?;
        Ok([key, self.to_v.forward(ctx, x)?])
    }
}

/// The keys and values that all blocks' cross-attentions read, side by side.
struct CrossAttentionInput {
    keys_and_values: Tensor,
    /// Each sample's rows: of the text, and then of any image.
    sources: Vec<Vec<Span>>,
}

impl Wan {
    pub fn new(scope: &Scope, config: &Config) -> Self {
        let dim = config.hidden_size();
        let table = |scope: &Scope, vectors| {
            Vector::new(&scope.in_f32(), "scale_shift_table", &[1, vectors, dim])
        };
        let block = |index| {
            let scope = scope.at("blocks").at(index);
            Block {
                scale_shift_table: table(&scope, BLOCK_VECTORS),
                attn1: WanAttention::new(&scope.at("attn1"), dim),
                norm2: Norm::layer(scope.at("norm2").in_f32(), dim, EPS),
                attn2: WanAttention::new(&scope.at("attn2"), dim),
                image_kv: config.image_dim.map(|_| {
                    KvProj::new(
                        &scope.at("attn2"),
                        ["add_k_proj", "add_v_proj", "norm_added_k"],
                        dim,
                    )
                }),
                ffn: Mlp::gelu(&scope.at("ffn"), dim, config.ffn_dim),
            }
        };
        let embedder = |name| scope.at("condition_embedder").at(name);
        let time_scope = embedder("time_embedder").in_f32();
        let patch_shape = [dim, config.in_channels, 1, PATCH, PATCH];
        let spatial = 2 * (config.attention_head_dim / 6);
        let axes_dims = [config.attention_head_dim - 2 * spatial, spatial, spatial];
        Self {
            config: config.clone(),
            patch_embedding: Linear::with_shape(scope.at("patch_embedding"), &patch_shape),
            rope: Rope::new(&axes_dims, 10_000.0),
            time_embedder: MlpEmbedder::new(&time_scope, config.freq_dim, dim),
            time_proj: Linear::new(embedder("time_proj"), dim, BLOCK_VECTORS * dim),
            text_embedder: MlpEmbedder::new(&embedder("text_embedder"), config.text_dim, dim)
                .with_activation(Activation::GeluTanh),
            image_embedder: config
                .image_dim
                .map(|inputs| ImageEmbedder::new(&embedder("image_embedder"), inputs, dim)),
            blocks: (0..config.num_layers).map(block).collect(),
            scale_shift_table: table(scope, 2),
            proj_out: Linear::new(scope.at("proj_out"), dim, PATCH * PATCH * config.out_channels),
        }
    }

    /// Whether the input image comes as more channels of every patch, rather than as the first frame.
    fn has_image_channels(&self) -> bool {
        self.config.in_channels > self.config.out_channels
    }
}

impl Block {
    fn forward(
        &self,
        ctx: ForwardContext,
        index: usize,
        image: &mut Tokens,
        cross: &CrossAttentionInput,
        attention: Attention,
    ) -> Result<()> {
        let adaln = |sub_layer: usize| AdaLn::starting_at(BLOCK_VECTORS * index + 3 * sub_layer);
        let attended = {
            let x = adaln(0).norm(ctx, image)?;
            let ctx = image.context(ctx);
            let [key, value] = self.attn1.kv.forward(ctx, &x, image.rope.as_ref())?;
            let query = self.attn1.queries(ctx, &x, image.rope.as_ref())?;
            drop(x);
            ctx.attention(&[Stream::new([&query, &key, &value], &image.spans)], attention)?
        };
        adaln(0).add(ctx, image, &self.attn1.to_out, &attended[0])?;

        let attended = {
            let normed = image.normed(ctx, &self.norm2, None)?;
            let ctx = image.context(ctx);
            let dim = normed.dim(1)?;
            let query = self.attn2.queries(ctx, &normed, None)?;
            drop(normed);
            let attend = |spans: &[Span]| -> Result<Tensor> {
                let stream = Stream {
                    query: Some(&query),
                    key: &cross.keys_and_values.narrow(1, 2 * index * dim, dim)?,
                    value: &cross.keys_and_values.narrow(1, (2 * index + 1) * dim, dim)?,
                    spans,
                };
                let op = Attention { queries: Some(&image.spans), ..attention };
                Ok(ctx.attention(&[stream], op)?.swap_remove(0))
            };
            let add = |sum, spans: &Vec<Span>| ctx.kernels.add(&sum, &attend(spans)?);
            cross.sources[1..].iter().try_fold(attend(&cross.sources[0])?, add)?
        };
        image.add(ctx, &self.attn2.to_out, &attended, None)?;
        drop(attended);
        self.ffn.forward(ctx, image, adaln(1))
    }
}

impl Denoiser for Wan {
    /// The prepared text is every block's cross-attention keys and values, side by side. Those of
    /// CLIP's tokens come first.
    fn prepare(&self, ctx: ForwardContext, input: PromptInput) -> Result<PreparedPrompt> {
        let (text, last_repeats) =
            dedup_trailing_rows(ctx, &input.conditions["embeds"], text_bucket(ctx))?;
        let text = self.text_embedder.forward(ctx, &text)?;
        let side_by_side = |layers: Vec<&KvProj>, x: &Tensor| {
            let parts = layers.iter().map(|layer| layer.forward(ctx, x, None));
            ctx.kernels.concat(parts.collect::<Result<Vec<_>>>()?.as_flattened(), 1)
        };
        let mut rows =
            side_by_side(self.blocks.iter().map(|block| &block.attn2.kv).collect(), &text)?;
        let mut vision_rows = 0;
        if let Some(embedder) = &self.image_embedder {
            let image =
                embedder.forward(ctx, &ctx.kernels.upload(&input.conditions["image_embeds"])?)?;
            let layers = self.blocks.iter().flat_map(|block| &block.image_kv).collect();
            vision_rows = image.dim(0)?;
            rows = ctx.kernels.concat(&[side_by_side(layers, &image)?, rows], 0)?;
        }
        let positions = (0..input.latent_shape[1] as isize).flat_map(|frame| {
            patches::positions(patches::grid(input.latent_shape, PATCH))
                .map(move |(y, x)| [frame, y, x])
        });
        Ok(PreparedPrompt {
            last_repeats,
            vision_rows,
            ref_images: patches::patchify_all(ctx, input.ref_images, PATCH)?,
            image_rope: Some(self.rope.cos_sin(ctx, positions)?),
            ..PreparedPrompt::new(rows)
        })
    }

    /// The second row is for the patches of a given first frame, which have no noise.
    fn timestep_features(&self, timestep: f32, _: Option<f32>) -> Result<Tensor> {
        let features = |timestep| timestep_embedding(timestep, 1.0, self.config.freq_dim);
        Tensor::cat(&[features(timestep)?, features(0.0)?], 0)
    }

    /// Each block's vectors, then the head's two, then for TeaCache the projected and the embedded time.
    fn modulation(&self, ctx: ForwardContext, condition: TimestepCondition) -> Result<Tensor> {
        // As in diffusers, the embedded time is rounded, and its sums with `scale_shift_table`
        // are not.
        let kernels = ctx.kernels;
        let time = kernels.activations(&self.time_embedder.forward(ctx, condition.time)?)?;
        let shared = self.time_proj.forward(ctx, &kernels.activate(&time, Activation::Silu)?)?;
        let twice = kernels.concat(&[&time, &time], 1)?;
        let blocks = self.blocks.iter().map(|block| (&block.scale_shift_table, &shared));
        let sums = blocks.chain([(&self.scale_shift_table, &twice)]);
        let sums = sums.map(|(table, x)| kernels.add(&table.broadcast(ctx, x.dim(0)?)?, x));
        kernels.concat(
            &sums.chain([Ok(shared.clone()), Ok(time.clone())]).collect::<Result<Vec<_>>>()?,
            1,
        )
    }

    fn embed(&self, ctx: ForwardContext, batch: &[Sample]) -> Result<Tokens> {
        let part = |sample: &Sample| {
            let latent = patches::patchify(ctx, sample.latent, PATCH)?;
            let Some(ref_image) = &sample.prompt.ref_images else { return Ok(latent) };
            let given = ref_image.dim(0)?;
            let total = latent.dim(0)?;
            match self.has_image_channels() {
                true => ctx.kernels.concat(&[&latent, ref_image], 1),
                false if given == total => Ok(ref_image.clone()),
                false => {
                    ctx.kernels.concat(&[ref_image, &latent.narrow(0, given, total - given)?], 0)
                }
            }
        };
        let mut image =
            Tokens::from_images(ctx, batch, part)?.project(ctx, &self.patch_embedding)?;
        if !self.has_image_channels() {
            for (index, sample) in batch.iter().enumerate() {
                let given = sample.prompt.ref_images.as_ref().map_or(Ok(0), |x| x.dim(0))?;
                image.mark_clean(index, 0..given);
            }
        }
        Ok(image)
    }

    fn blocks(&self, ctx: ForwardContext, input: BlockInput) -> Result<()> {
        let BlockInput { batch, image, text, .. } = input;
        let split = text.spans.iter().zip(batch).map(|(span, sample)| {
            let middle = span.rows.start + sample.prompt.vision_rows;
            (Span { rows: middle..span.rows.end, ..*span }, Span::from(span.rows.start..middle))
        });
        let (text_spans, image_spans): (Vec<_>, Vec<_>) = split.unzip();
        let mut sources = vec![text_spans];
        sources.extend(self.image_embedder.is_some().then_some(image_spans));
        let cross = CrossAttentionInput { keys_and_values: text.hidden(ctx)?, sources };
        let attention =
            Attention::new(self.config.num_attention_heads, self.config.attention_head_dim);
        let mut blocks = self.blocks.iter().enumerate();
        blocks.try_for_each(|(index, block)| block.forward(ctx, index, image, &cross, attention))
    }

    fn head(
        &self,
        ctx: ForwardContext,
        batch: &[Sample],
        image: &mut Tokens,
    ) -> Result<Vec<Tensor>> {
        let norm_out = AdaLn::starting_at(BLOCK_VECTORS * self.blocks.len());
        let rows = norm_out.project(ctx, image, &self.proj_out)?;
        patches::unpatchify(ctx, &rows, batch, image, PATCH, Order::ChannelsLast)
    }

    fn teacache_input(&self, ctx: ForwardContext, sample: Sample) -> Result<Tensor> {
        let dim = self.config.hidden_size();
        let row = sample.modulation.narrow(0, 0, 1)?;
        ctx.kernels.activations(&row.narrow(1, row.dim(1)? - dim, dim)?)
    }

    fn time_projection(&self) -> Option<std::ops::Range<usize>> {
        let dim = self.config.hidden_size();
        let start = (BLOCK_VECTORS * self.blocks.len() + 2) * dim;
        Some(start..start + BLOCK_VECTORS * dim)
    }
}
