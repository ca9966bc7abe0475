//! WAN's transformer (Wan Team, 2025): attention among all of a clip's patches, then across to the
//! text, which no block changes.

use candle_core::Result;
use rollflow_kernels::Tensor;
use rollflow_kernels::{Activation, Attention, Rows, Stream};
use serde::Deserialize;

use super::joint::{Heads, Mlp};
use super::patches::{self, Order};
use super::steering::{EPS, Embedder, Steering, for_moments};
use super::{
    Conditions, Denoiser, PreparedPrompt, Sample, TimestepCondition, Tokens, collapsed, text_bucket,
};
use crate::checkpoint::{self, Class, MAX_FEATURES, MAX_LAYERS, check_sizes};
use crate::error::require;
use crate::layers::{ForwardContext, Linear, Norm, Rotary, Vector, sinusoids};
use crate::weights::Scope;

pub const PATCH: usize = 2;

/// A shift, a scale and a gate for attention, and the same for the MLP.
const BLOCK_VECTORS: usize = 6;

pub const CLASS: Class = Class {
    name: "WanTransformer3DModel",
    base: Some(&Class::DIFFUSERS_MODEL),
    shapes: r#"{
        "num_attention_heads": 40, "attention_head_dim": 128, "in_channels": 16,
        "out_channels": 16, "text_dim": 4096, "freq_dim": 256, "ffn_dim": 13824, "num_layers": 40
    }"#,
    settings: r#"{"rope_max_seq_len": 1024, "image_dim": null, "added_kv_proj_dim": null}"#,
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
    image_dim: Option<usize>,
    added_kv_proj_dim: Option<usize>,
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
            ("out_channels", self.out_channels),
            ("num_layers", self.num_layers),
            ("attention_head_dim", self.attention_head_dim),
            ("num_attention_heads", self.num_attention_heads),
            ("freq_dim", self.freq_dim),
        ];
        check_sizes(MAX_LAYERS, &counts)?;
        let widths = [
            ("text_dim", self.text_dim),
            ("ffn_dim", self.ffn_dim),
            ("rope_max_seq_len", self.rope_max_seq_len),
        ];
        check_sizes(MAX_FEATURES, &widths)?;
        require!(
            self.attention_head_dim.is_multiple_of(2) && self.freq_dim.is_multiple_of(2),
            "attention_head_dim and freq_dim must be even"
        );
        require!(
            self.image_dim.or(self.added_kv_proj_dim).is_none(),
            "image_dim or added_kv_proj_dim is set, as in WAN 2.1's image to video, which is not supported; WAN 2.2's is"
        );
        Ok(())
    }
}

pub fn published_name(stored: &str) -> Option<String> {
    (!stored.contains(".norm_added_q.")).then(|| stored.to_owned())
}

pub struct Wan {
    config: Config,
    patches: Linear,
    rotary: Rotary,
    time: Embedder,
    time_projection: Linear,
    text: Embedder,
    blocks: Vec<Block>,
    head_table: Vector,
    head: Linear,
}

struct Block {
    /// Added to the projected time, which all blocks share.
    table: Vector,
    within: Projections,
    across_norm: Norm,
    across: Projections,
    mlp: Mlp,
}

/// Its norms span all heads together.
struct Projections {
    query: Linear,
    key: Linear,
    value: Linear,
    out: Linear,
    query_norm: Norm,
    key_norm: Norm,
}

impl Projections {
    fn new(scope: &Scope, width: usize) -> Self {
        let [query, key, value, out] = ["to_q", "to_k", "to_v", "to_out.0"]
            .map(|name| Linear::new(scope.at(name), width, width));
        let [query_norm, key_norm] =
            ["norm_q", "norm_k"].map(|name| Norm::rms(scope.at(name), width, EPS));
        Self { query, key, value, out, query_norm, key_norm }
    }

    fn queries(&self, ctx: ForwardContext, x: &Tensor, turns: Option<&Tensor>) -> Result<Tensor> {
        self.query_norm.in_parts(ctx, &self.query.forward(ctx, x)?, 1, turns)
    }

    fn keys_and_values(
        &self,
        ctx: ForwardContext,
        x: &Tensor,
        turns: Option<&Tensor>,
    ) -> Result<[Tensor; 2]> {
        Ok([
            self.key_norm.in_parts(ctx, &self.key.forward(ctx, x)?, 1, turns)?,
            self.value.forward(ctx, x)?,
        ])
    }
}

impl Wan {
    pub fn new(scope: &Scope, config: &Config) -> Self {
        let (width, embedder) = (config.hidden_size(), scope.at("condition_embedder"));
        let block = |index| {
            let scope = scope.at("blocks").at(index);
            Block {
                table: Vector::new(
                    &scope.in_f32(),
                    "scale_shift_table",
                    &[1, BLOCK_VECTORS, width],
                ),
                within: Projections::new(&scope.at("attn1"), width),
                across_norm: Norm::layer(scope.at("norm2").in_f32(), width, EPS),
                across: Projections::new(&scope.at("attn2"), width),
                mlp: Mlp::gelu(&scope.at("ffn"), width, config.ffn_dim),
            }
        };
        let spatial = 2 * (config.attention_head_dim / 6);
        Self {
            config: config.clone(),
            patches: Linear::shaped(
                scope.at("patch_embedding"),
                &[width, config.in_channels, 1, PATCH, PATCH],
            ),
            rotary: Rotary::new(
                &[config.attention_head_dim - 2 * spatial, spatial, spatial],
                10_000.0,
            ),
            time: Embedder::new(&embedder.at("time_embedder").in_f32(), config.freq_dim, width),
            time_projection: Linear::new(embedder.at("time_proj"), width, BLOCK_VECTORS * width),
            text: Embedder::with(
                &embedder.at("text_embedder"),
                config.text_dim,
                width,
                true,
                Activation::GeluTanh,
            ),
            blocks: (0..config.num_layers).map(block).collect(),
            head_table: Vector::new(&scope.in_f32(), "scale_shift_table", &[1, 2, width]),
            head: Linear::new(scope.at("proj_out"), width, PATCH * PATCH * config.out_channels),
        }
    }

    /// Whether a picture comes as more channels of every patch, rather than as the first frame.
    fn has_picture_channels(&self) -> bool {
        self.config.in_channels > self.config.out_channels
    }
}

impl Block {
    /// `text` has this block's keys and values at `2 · number` widths and the next.
    fn forward(
        &self,
        ctx: ForwardContext,
        number: usize,
        image: &mut Tokens,
        text: &Tokens,
        attention: Attention,
    ) -> Result<()> {
        let steering =
            |sub_layer: usize| Steering::starting_at(BLOCK_VECTORS * number + 3 * sub_layer);
        let heads = {
            let (ctx, x, turns) =
                (image.ctx(ctx), steering(0).norm(ctx, image)?, image.turns.as_ref());
            let [key, value] = self.within.keys_and_values(ctx, &x, turns)?;
            Heads { query: Some(self.within.queries(ctx, &x, turns)?), key, value }
        };
        let mixed = heads.attend(ctx, image, attention)?;
        steering(0).add(ctx, image, &self.within.out, &mixed)?;

        image.hidden = {
            let (ctx, width) = (image.ctx(ctx), image.hidden.dim(1)?);
            let stream = Stream {
                query: Some(&self.across.queries(
                    ctx,
                    &self.across_norm.forward(ctx, &image.hidden)?,
                    None,
                )?),
                key: &text.hidden.narrow(1, 2 * number * width, width)?,
                value: &text.hidden.narrow(1, (2 * number + 1) * width, width)?,
                spans: &text.spans,
            };
            let mixed =
                ctx.attention(&[stream], Attention { queries: Some(&image.spans), ..attention })?;
            self.across.out.added_to(ctx, &mixed[0], Rows::each(&image.hidden), None)?
        };
        self.mlp.forward(ctx, image, steering(1))
    }
}

impl Denoiser for Wan {
    /// What is kept of the text is every block's keys and values, side by side.
    fn prepare(
        &self,
        ctx: ForwardContext,
        conditions: &Conditions,
        pictures: &[Tensor],
        latent_shape: &[usize],
    ) -> Result<PreparedPrompt> {
        let (text, last_repeats) = collapsed(ctx, &conditions["embeds"], text_bucket(ctx))?;
        let text = self.text.forward(ctx, &text)?;
        let parts = self.blocks.iter().map(|block| block.across.keys_and_values(ctx, &text, None));
        let parts = parts.collect::<Result<Vec<_>>>()?;
        let places = (0..latent_shape[1] as isize).flat_map(|frame| {
            patches::places(patches::grid(latent_shape, PATCH)).map(move |(y, x)| [frame, y, x])
        });
        Ok(PreparedPrompt {
            last_repeats,
            pictures: pictures
                .first()
                .map(|picture| patches::cut(ctx, picture, PATCH))
                .transpose()?,
            image_turns: Some(self.rotary.turns(ctx, places)?),
            ..PreparedPrompt::new(ctx.kernels.concat(parts.as_flattened(), 1)?)
        })
    }

    /// The second row is for the patches of a given first frame, which have no noise.
    fn timestep_features(&self, timestep: f32, _: Option<f32>) -> Result<Tensor> {
        let features = |timestep| sinusoids(timestep, 1.0, self.config.freq_dim);
        Tensor::cat(&[features(timestep)?, features(0.0)?], 0)
    }

    /// Each block's vectors, then the head's two, then the embedded time itself.
    fn modulation(
        &self,
        ctx: ForwardContext,
        moments: &[TimestepCondition],
    ) -> Result<Vec<Tensor>> {
        for_moments(ctx, moments, |ctx, moment| {
            // As in diffusers, the embedded time is rounded, and its sums with the tables are not.
            let kernels = ctx.kernels;
            let time = kernels.activations(&self.time.forward(ctx, moment.time)?)?;
            let shared =
                self.time_projection.forward(ctx, &kernels.activate(&time, Activation::Silu)?)?;
            let twice = kernels.concat(&[&time, &time], 1)?;
            let sums = self
                .blocks
                .iter()
                .map(|block| (&block.table, &shared))
                .chain([(&self.head_table, &twice)]);
            let sums = sums.map(|(table, x)| kernels.add(&table.repeated(ctx, x.dim(0)?)?, x));
            kernels.concat(&sums.chain([Ok(time.clone())]).collect::<Result<Vec<_>>>()?, 1)
        })
    }

    fn embed(&self, ctx: ForwardContext, batch: &[Sample]) -> Result<Tokens> {
        let part = |sample: &Sample| {
            let own = patches::cut(ctx, sample.latent, PATCH)?;
            let Some(picture) = &sample.prompt.pictures else { return Ok(own) };
            let (given, all) = (picture.dim(0)?, own.dim(0)?);
            match self.has_picture_channels() {
                true => ctx.kernels.concat(&[&own, picture], 1),
                false if given == all => Ok(picture.clone()),
                false => ctx.kernels.concat(&[picture, &own.narrow(0, given, all - given)?], 0),
            }
        };
        let parts = batch.iter().map(part).collect::<Result<Vec<_>>>()?;
        let mut image = Tokens::of_images(ctx, batch, &parts)?.through(ctx, &self.patches)?;
        for (sample, span) in
            batch.iter().zip(&image.spans).filter(|_| !self.has_picture_channels())
        {
            let given = sample.prompt.pictures.as_ref().map_or(Ok(0), |picture| picture.dim(0))?;
            image.contexts[span.rows.start..][..given].iter_mut().for_each(|row| *row += 1);
        }
        Ok(image)
    }

    fn blocks(
        &self,
        ctx: ForwardContext,
        batch: &[Sample],
        image: &mut Tokens,
        _: &[usize],
    ) -> Result<()> {
        let text = image.prompts(ctx, batch)?;
        let attention =
            Attention::new(self.config.num_attention_heads, self.config.attention_head_dim);
        self.blocks
            .iter()
            .enumerate()
            .try_for_each(|(number, block)| block.forward(ctx, number, image, &text, attention))
    }

    fn head(&self, ctx: ForwardContext, batch: &[Sample], image: &Tokens) -> Result<Vec<Tensor>> {
        let x = Steering::starting_at(BLOCK_VECTORS * self.blocks.len()).norm(ctx, image)?;
        patches::join(
            ctx,
            &self.head.forward(image.ctx(ctx), &x)?,
            batch,
            image,
            PATCH,
            Order::ChannelsLast,
        )
    }

    fn teacache_input(&self, ctx: ForwardContext, sample: Sample) -> Result<Tensor> {
        let width = self.config.hidden_size();
        ctx.kernels.activations(&sample.modulation.narrow(0, 0, 1)?.narrow(
            1,
            sample.modulation.dim(1)? - width,
            width,
        )?)
    }
}
