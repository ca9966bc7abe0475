//! SD3's MMDiT (Esser et al., 2024), with SD3.5's QK norm and second attention.
//!
//! Image and text tokens pass through separate weights and meet only in attention.

use candle_core::{DType, Result, Tensor};
use rollflow_kernels::{Activation, Attention, Rows, Span, Stream};
use serde::Deserialize;

use super::steering::{Modulations, Steering};
use super::tokens::{Contexts, Tokens};
use super::{Moment, Prompt, Sample};
use crate::checkpoint::{self, MOST_FEATURES, MOST_LAYERS, check_sizes};
use crate::error::require;
use crate::layers::{Embedding, Linear, Norm, Pass, sinusoids};
use crate::weights::Scope;

const EPS: f32 = 1e-6;
const TIME_FEATURES: usize = 256;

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
    num_attention_heads: usize,
    #[serde(default)]
    dual_attention_layers: Vec<usize>,
    qk_norm: Option<QkNorm>,
}

#[derive(Clone, Copy, Deserialize)]
enum QkNorm {
    #[serde(rename = "rms_norm")]
    Rms,
}

impl Config {
    pub fn width(&self) -> usize {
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
        check_sizes(MOST_LAYERS, &counts)?;
        let (text, pooled) = (self.joint_attention_dim, self.pooled_projection_dim);
        check_sizes(
            MOST_FEATURES,
            &[("joint_attention_dim", text), ("pooled_projection_dim", pooled)],
        )?;
        require!(
            self.sample_size.is_multiple_of(self.patch_size),
            "patch_size does not divide sample_size"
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

/// A batch between blocks.
struct Hidden {
    image: Tokens,
    text: Tokens,
}

impl Mmdit {
    pub fn new(scope: &Scope, config: &Config) -> Self {
        let (width, patch, channels) = (config.width(), config.patch_size, config.in_channels);
        let mut modulations = Modulations::new(width);
        let block = |index| {
            Block::new(&scope.at("transformer_blocks").at(index), config, index, &mut modulations)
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

    /// Takes `[tokens, joint_attention_dim]` and `[pooled_projection_dim]`, on the host.
    ///
    /// Text has no positions here, so equal rows stay equal through every block. A closing run of
    /// them, such as the zeros that stand in for an absent T5, is carried as one row.
    pub fn prepare(&self, pass: Pass, text: &Tensor, pooled: &Tensor) -> Result<Prompt> {
        let rows = text.to_vec2::<f32>()?;
        let last_repeats = rows.iter().rev().take_while(|&row| Some(row) == rows.last()).count();
        let text = text.narrow(0, 0, rows.len() + 1 - last_repeats)?;
        Ok(Prompt {
            text: self.text.forward(pass, &pass.kernels.upload(&text)?)?,
            last_repeats,
            pooled: self.pooled.forward(pass, &pass.kernels.upload(&pooled.unsqueeze(0)?)?)?,
        })
    }

    pub fn time_features(timestep: f32) -> Result<Tensor> {
        sinusoids(timestep, TIME_FEATURES)
    }

    /// Returns each moment's modulations.
    pub fn steer(&self, pass: Pass, moments: &[Moment]) -> Result<Vec<Tensor>> {
        let spans: Vec<Span> = (0..moments.len()).map(|row| Span::from(row..row + 1)).collect();
        let pass = pass.over(&spans);
        let (times, pooled): (Vec<_>, Vec<_>) =
            moments.iter().map(|moment| (moment.time, moment.pooled)).unzip();
        let time = self.time.forward(pass, &pass.kernels.concat(&times, 0)?)?;
        let sum = pass.kernels.add(&time, &pass.kernels.concat(&pooled, 0)?)?;
        let table =
            self.modulations.forward(pass, &pass.kernels.activate(&sum, Activation::Silu)?)?;
        (0..moments.len()).map(|row| table.narrow(0, row, 1)).collect()
    }

    /// Predicts each latent's velocity, leaving out the blocks in `skipped`.
    pub fn forward(&self, pass: Pass, batch: &[Sample], skipped: &[usize]) -> Result<Vec<Tensor>> {
        let mut hidden = self.embed(pass, batch)?;
        let attention =
            Attention::new(self.config.num_attention_heads, self.config.attention_head_dim);
        for (_, block) in
            self.blocks.iter().enumerate().filter(|(index, _)| !skipped.contains(index))
        {
            block.forward(pass, &mut hidden, attention)?;
        }
        self.head(pass, &hidden.image, batch)
    }

    fn embed(&self, pass: Pass, batch: &[Sample]) -> Result<Hidden> {
        let (side, table) = (self.config.patch_size, self.config.pos_embed_max_size);
        let (mut patches, mut positions) = (Vec::new(), Vec::new());
        for sample in batch {
            let (down, across) = self.grid(sample.latent)?;
            let split =
                sample.latent.reshape((self.config.in_channels, down, side, across, side))?;
            let joined = pass.kernels.activations(&split.permute((1, 3, 0, 2, 4))?)?;
            patches.push(joined.reshape((down * across, ()))?);
            // A picture takes the centre of the position table.
            let centred = |length: usize| (table - length) / 2..(table - length) / 2 + length;
            positions.push(self.positions.window(pass, table, centred(down), centred(across))?);
        }
        let (joined, positions) =
            (pass.kernels.concat(&patches, 0)?, pass.kernels.concat(&positions, 0)?);
        let (contexts, lengths) =
            (Contexts::new(pass, batch)?, patches.iter().map(|own| own.dims()[0]));
        let mut image = Tokens::per_sample(positions, lengths, &contexts);
        image.values =
            self.patches.added_to(image.pass(pass), &joined, Rows::each(&image.values), None)?;
        Ok(Hidden { image, text: Tokens::of_prompts(pass, &contexts)? })
    }

    fn head(&self, pass: Pass, image: &Tokens, batch: &[Sample]) -> Result<Vec<Tensor>> {
        let patches =
            self.head.forward(image.pass(pass), &self.head_steering.norm(pass, image)?)?;
        let side = self.config.patch_size;
        let unpatch = |(sample, span): (&Sample, &Span)| {
            let (down, across) = self.grid(sample.latent)?;
            let own = patches.narrow(0, span.rows.start, span.rows.len())?;
            let split = own.reshape((down, across, side, side, self.config.in_channels))?;
            let velocity = pass.kernels.floats(&split.permute((4, 0, 2, 1, 3))?, DType::F32)?;
            velocity.reshape(sample.latent.shape())
        };
        batch.iter().zip(&image.spans).map(unpatch).collect()
    }

    fn grid(&self, latent: &Tensor) -> Result<(usize, usize)> {
        let (_, height, width) = latent.dims3()?;
        Ok((height / self.config.patch_size, width / self.config.patch_size))
    }
}

struct Embedder {
    first: Linear,
    second: Linear,
}

impl Embedder {
    fn new(scope: &Scope, inputs: usize, width: usize) -> Self {
        Self {
            first: Linear::new(scope.at("linear_1"), inputs, width),
            second: Linear::new(scope.at("linear_2"), width, width),
        }
    }

    fn forward(&self, pass: Pass, x: &Tensor) -> Result<Tensor> {
        self.second.forward(pass, &self.first.activated(pass, x, Activation::Silu, None)?)
    }
}

struct Block {
    /// By sub-layer: attention, MLP, second attention.
    image_steering: Vec<Steering>,
    text_steering: Vec<Steering>,
    image_qkv: Qkv,
    text_qkv: Qkv,
    image_out: Linear,
    image_mlp: Mlp,
    /// SD3.5-medium's attention among image tokens alone.
    second_attention: Option<(Qkv, Linear)>,
    /// The last block has neither: nothing reads its text.
    text_out_and_mlp: Option<(Linear, Mlp)>,
}

impl Block {
    fn new(scope: &Scope, config: &Config, index: usize, modulations: &mut Modulations) -> Self {
        const IMAGE: [&str; 5] = ["to_q", "to_k", "to_v", "norm_q", "norm_k"];
        const TEXT: [&str; 5] =
            ["add_q_proj", "add_k_proj", "add_v_proj", "norm_added_q", "norm_added_k"];
        let width = config.width();
        let linear = |name| Linear::new(scope.at(name), width, width);
        let (is_dual, is_last) =
            (config.dual_attention_layers.contains(&index), index + 1 == config.num_layers);
        Self {
            image_steering: modulations
                .gated(scope.at("norm1.linear"), if is_dual { 3 } else { 2 }),
            text_steering: match scope.at("norm1_context.linear") {
                scope if is_last => vec![modulations.closing(scope)],
                scope => modulations.gated(scope, 2),
            },
            image_qkv: Qkv::new(&scope.at("attn"), IMAGE, config),
            text_qkv: Qkv::new(&scope.at("attn"), TEXT, config),
            image_out: linear("attn.to_out.0"),
            image_mlp: Mlp::new(&scope.at("ff"), width),
            second_attention: is_dual
                .then(|| (Qkv::new(&scope.at("attn2"), IMAGE, config), linear("attn2.to_out.0"))),
            text_out_and_mlp: (!is_last)
                .then(|| (linear("attn.to_add_out"), Mlp::new(&scope.at("ff_context"), width))),
        }
    }

    fn forward(&self, pass: Pass, hidden: &mut Hidden, attention: Attention) -> Result<()> {
        let (Hidden { image, text }, Self { image_steering, text_steering, .. }) = (hidden, self);
        let mixed = {
            let image_heads = self.image_qkv.forward(pass, image, image_steering[0], true)?;
            let is_read = self.text_out_and_mlp.is_some();
            let text_heads = self.text_qkv.forward(pass, text, text_steering[0], is_read)?;
            pass.kernels
                .attention(&[image_heads.stream(image), text_heads.stream(text)], attention)?
        };
        if let Some((text_out, text_mlp)) = &self.text_out_and_mlp {
            text.unshare(pass)?;
            text_steering[0].add(pass, text, text_out, &mixed[1])?;
            text_mlp.forward(pass, text, text_steering[1])?;
        }

        // Both attentions read the block's input, so the second runs before the first is added.
        if let Some((qkv, out)) = &self.second_attention {
            let heads = qkv.forward(pass, image, image_steering[2], true)?;
            let mixed = pass.kernels.attention(&[heads.stream(image)], attention)?;
            image_steering[2].add(pass, image, out, &mixed[0])?;
        }
        image_steering[0].add(pass, image, &self.image_out, &mixed[0])?;
        self.image_mlp.forward(pass, image, image_steering[1])
    }
}

struct Qkv {
    query: Linear,
    key: Linear,
    value: Linear,
    query_norm: Option<Norm>,
    key_norm: Option<Norm>,
    heads: usize,
}

struct Heads {
    query: Option<Tensor>,
    key: Tensor,
    value: Tensor,
}

impl Qkv {
    fn new(
        scope: &Scope,
        [query, key, value, query_norm, key_norm]: [&str; 5],
        config: &Config,
    ) -> Self {
        let linear = |name| Linear::new(scope.at(name), config.width(), config.width());
        let norm = |name| {
            config
                .qk_norm
                .map(|QkNorm::Rms| Norm::rms(scope.at(name), config.attention_head_dim, EPS))
        };
        Self {
            query: linear(query),
            key: linear(key),
            value: linear(value),
            query_norm: norm(query_norm),
            key_norm: norm(key_norm),
            heads: config.num_attention_heads,
        }
    }

    fn forward(
        &self,
        pass: Pass,
        tokens: &Tokens,
        steering: Steering,
        with_queries: bool,
    ) -> Result<Heads> {
        let (pass, x) = (tokens.pass(pass), &steering.norm(pass, tokens)?);
        let project = |linear: &Linear, norm: &Option<Norm>| match norm {
            Some(norm) => norm.per_head(pass, &linear.forward(pass, x)?, self.heads),
            None => linear.forward(pass, x),
        };
        Ok(Heads {
            query: with_queries.then(|| project(&self.query, &self.query_norm)).transpose()?,
            key: project(&self.key, &self.key_norm)?,
            value: self.value.forward(pass, x)?,
        })
    }
}

impl Heads {
    fn stream<'a>(&'a self, tokens: &'a Tokens) -> Stream<'a> {
        Stream {
            query: self.query.as_ref(),
            key: &self.key,
            value: &self.value,
            spans: &tokens.spans,
        }
    }
}

struct Mlp {
    up: Linear,
    down: Linear,
}

impl Mlp {
    fn new(scope: &Scope, width: usize) -> Self {
        Self {
            up: Linear::new(scope.at("net.0.proj"), width, 4 * width),
            down: Linear::new(scope.at("net.2"), 4 * width, width),
        }
    }

    fn forward(&self, pass: Pass, tokens: &mut Tokens, steering: Steering) -> Result<()> {
        let hidden = self.up.activated(
            tokens.pass(pass),
            &steering.norm(pass, tokens)?,
            Activation::GeluTanh,
            None,
        )?;
        steering.add(pass, tokens, &self.down, &hidden)
    }
}
