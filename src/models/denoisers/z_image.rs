//! Z-Image's transformer (Z-Image Team, 2025): a few blocks refine the image and the text apart, and
//! the rest see them as one stream. Each sub-layer has a norm after it as well as before.

use candle_core::Result;
use rollflow_kernels::{Activation, Tensor};
use serde::Deserialize;

use super::adaln::{AdaLn, MlpEmbedder, TIMESTEP_DIM, TanhGated};
use super::joint::{AttentionConfig, QkvProj};
use super::patches::{self, Order};
use super::{BlockInput, Denoiser, PreparedPrompt, PromptInput, Sample, TimestepCondition};
use super::{Tokens, check_axes};
use crate::checkpoint::{self, Class, MAX_FEATURES, MAX_LAYERS};
use crate::error::require;
use crate::layers::{ForwardContext, Linear, Norm, Rope, Vector, timestep_embedding};
use crate::weights::Scope;

pub const PATCH: usize = 2;

/// The image and the text are each padded to a multiple of this, with tokens that are attended to.
const SEQUENCE_MULTIPLE: usize = 32;

const TIME_MLP_DIM: usize = 1024;
const MAX_TIME_DIM: usize = 256;

pub const CLASS: Class = Class {
    name: "ZImageTransformer2DModel",
    base: Some(&Class::DIFFUSERS_MODEL),
    shapes: r#"{
        "in_channels": 16, "dim": 3840, "n_layers": 30, "n_refiner_layers": 2, "n_heads": 30,
        "cap_feat_dim": 2560
    }"#,
    settings: r#"{
        "norm_eps": 1e-5, "rope_theta": 256, "axes_dims": [32, 48, 48], "axes_lens": [1024, 512, 512]
    }"#,
    only: r#"{
        "all_patch_size": [2], "all_f_patch_size": [1], "qk_norm": true, "siglip_feat_dim": null,
        "t_scale": 1000
    }"#,
    ..Class::EMPTY
};

#[derive(Clone, Deserialize)]
pub struct Config {
    pub in_channels: usize,
    pub dim: usize,
    pub n_heads: usize,
    pub cap_feat_dim: usize,
    /// How many positions diffusers has on each axis of RoPE.
    pub axes_lens: [usize; 3],
    n_layers: usize,
    n_refiner_layers: usize,
    norm_eps: f32,
    rope_theta: f64,
    axes_dims: [usize; 3],
}

impl Config {
    fn time_dim(&self) -> usize {
        self.dim.min(MAX_TIME_DIM)
    }
}

impl checkpoint::Config for Config {
    fn check(&self) -> crate::Result<()> {
        check_fields!(self, MAX_LAYERS: in_channels, n_layers, n_refiner_layers, n_heads);
        check_fields!(self, MAX_FEATURES: dim, cap_feat_dim);
        require!(self.dim.is_multiple_of(self.n_heads), "n_heads does not divide dim");
        require!(self.norm_eps >= 0.0, "norm_eps must be 0 or more");
        require!(self.rope_theta > 0.0, "rope_theta must be above 0");
        for length in self.axes_lens {
            checkpoint::check_sizes(MAX_FEATURES, &[("axes_lens", length)])?;
        }
        check_axes(&self.axes_dims, self.dim / self.n_heads).map_err(|_| {
            crate::error::invalid!("axes_dims must be even and add up to dim / n_heads")
        })
    }
}

/// Some single files have a norm that nothing uses.
pub fn published_name(stored: &str) -> Option<String> {
    (stored != "norm_final.weight").then(|| stored.to_owned())
}

pub struct ZImage {
    x_embedder: Linear,
    x_pad_token: Vector,
    cap_norm: Norm,
    cap_embedder: Linear,
    cap_pad_token: Vector,
    rope: Rope,
    t_embedder: MlpEmbedder,
    noise_refiner: Vec<Block>,
    context_refiner: Vec<Block>,
    layers: Vec<Block>,
    head_modulation: Linear,
    proj_out: Linear,
}

struct Block {
    /// The layer that makes the two sub-layers' modulations, and where they are. The text's blocks
    /// have none.
    modulation: Option<(Linear, [AdaLn; 2])>,
    /// Before attention, and before the MLP.
    input_norms: [Norm; 2],
    output_norms: [Norm; 2],
    attn: AttentionConfig,
    qkv: QkvProj,
    to_out: Linear,
    w1: Linear,
    w2: Linear,
    w3: Linear,
}

impl Block {
    fn new(scope: &Scope, config: &Config, adaln: Option<[AdaLn; 2]>) -> Self {
        let dim = config.dim;
        let mlp_dim = (dim as f64 / 3.0 * 8.0) as usize;
        let attn = AttentionConfig::new(config.n_heads, dim / config.n_heads);
        let attn = AttentionConfig { has_bias: false, qk_norm_eps: 1e-5, ..attn };
        let norm = |name| Norm::rms(scope.at(name), dim, config.norm_eps);
        let modulation = || Linear::new(scope.at("adaLN_modulation.0"), config.time_dim(), 4 * dim);
        let mlp = scope.at("feed_forward");
        Self {
            modulation: adaln.map(|adaln| (modulation(), adaln)),
            input_norms: ["attention_norm1", "ffn_norm1"].map(norm),
            output_norms: ["attention_norm2", "ffn_norm2"].map(norm),
            attn,
            qkv: QkvProj::new(&scope.at("attention"), attn),
            to_out: attn.projection(scope.at("attention.to_out.0")),
            w1: Linear::without_bias(mlp.at("w1"), dim, mlp_dim),
            w3: Linear::without_bias(mlp.at("w3"), dim, mlp_dim),
            w2: Linear::without_bias(mlp.at("w2"), mlp_dim, dim),
        }
    }

    fn adaln(&self, sub_layer: usize) -> Option<AdaLn> {
        self.modulation.as_ref().map(|(_, adaln)| adaln[sub_layer])
    }

    fn input(&self, ctx: ForwardContext, tokens: &mut Tokens, sub_layer: usize) -> Result<Tensor> {
        let norm = &self.input_norms[sub_layer];
        match self.adaln(sub_layer) {
            Some(adaln) => adaln.modulate(ctx, tokens, norm),
            None => tokens.normed(ctx, norm, None),
        }
    }

    fn add(
        &self,
        ctx: ForwardContext,
        tokens: &mut Tokens,
        sub_layer: usize,
        output: Tensor,
    ) -> Result<()> {
        let gate = self.adaln(sub_layer).map(|adaln| tokens.modulation(adaln.gate)).transpose()?;
        tokens.add_values(ctx, self.output_norms[sub_layer].forward(ctx, &output)?, gate)
    }

    fn forward(&self, ctx: ForwardContext, tokens: &mut Tokens) -> Result<()> {
        let output = {
            let x = self.input(ctx, tokens, 0)?;
            let attended = self.attn.attend(ctx, vec![self.qkv.forward(ctx, tokens, &x, true)?])?;
            self.to_out.forward(tokens.context(ctx), &attended[0])?
        };
        self.add(ctx, tokens, 0, output)?;
        let output = {
            let x = self.input(ctx, tokens, 1)?;
            let ctx = tokens.context(ctx);
            self.w2.forward(ctx, &self.w1.gated(ctx, &x, Activation::Silu, &self.w3)?)?
        };
        self.add(ctx, tokens, 1, output)
    }
}

impl ZImage {
    pub fn new(scope: &Scope, config: &Config) -> Self {
        let Config { dim, n_refiner_layers, n_layers, cap_feat_dim, .. } = *config;
        let patch_dim = PATCH * PATCH * config.in_channels;
        let layout = TanhGated { sub_layers: 2 * (n_refiner_layers + n_layers) };
        // `first` is the number of modulated blocks before these.
        let blocks = |name, count: usize, first: Option<usize>| {
            let block = |index| {
                let adaln = |first| [0, 1].map(|half| layout.sub_layer(2 * (first + index) + half));
                Block::new(&scope.at(name).at(index), config, first.map(adaln))
            };
            (0..count).map(block).collect()
        };
        let head = scope.at("all_final_layer.2-1");
        Self {
            x_embedder: Linear::new(scope.at("all_x_embedder.2-1"), patch_dim, dim),
            x_pad_token: Vector::new(scope, "x_pad_token", &[1, dim]),
            cap_norm: Norm::rms(scope.at("cap_embedder.0"), cap_feat_dim, config.norm_eps),
            cap_embedder: Linear::new(scope.at("cap_embedder.1"), cap_feat_dim, dim),
            cap_pad_token: Vector::new(scope, "cap_pad_token", &[1, dim]),
            rope: Rope::new(&config.axes_dims, config.rope_theta),
            t_embedder: MlpEmbedder::from_layers(
                Linear::new(scope.at("t_embedder.mlp.0"), TIMESTEP_DIM, TIME_MLP_DIM),
                Activation::Silu,
                Linear::new(scope.at("t_embedder.mlp.2"), TIME_MLP_DIM, config.time_dim()),
            ),
            context_refiner: blocks("context_refiner", n_refiner_layers, None),
            noise_refiner: blocks("noise_refiner", n_refiner_layers, Some(0)),
            layers: blocks("layers", n_layers, Some(n_refiner_layers)),
            head_modulation: Linear::new(head.at("adaLN_modulation.1"), config.time_dim(), dim),
            proj_out: Linear::new(head.at("linear"), dim, patch_dim),
        }
    }
}

/// `x` and as many rows of `pad_token` as it needs.
fn padded(ctx: ForwardContext, x: Tensor, pad_token: &Vector) -> Result<Tensor> {
    match x.dim(0)?.next_multiple_of(SEQUENCE_MULTIPLE) - x.dim(0)? {
        0 => Ok(x),
        rows => {
            ctx.kernels.concat(&[x, ctx.kernels.activations(&pad_token.broadcast(ctx, rows)?)?], 0)
        }
    }
}

impl Denoiser for ZImage {
    /// The prepared text has been through its own blocks.
    fn prepare(&self, ctx: ForwardContext, input: PromptInput) -> Result<PreparedPrompt> {
        let embeds = ctx.kernels.gather(&input.conditions["embeds"], &input.unmasked_rows()?)?;
        let text = self.cap_embedder.forward(ctx, &self.cap_norm.forward(ctx, &embeds)?)?;
        let text = padded(ctx, text, &self.cap_pad_token)?;
        let length = text.dim(0)? as isize;
        let text_rope = self.rope.cos_sin(ctx, (1..=length).map(|position| [position, 0, 0]))?;
        let mut text = Tokens::of_prompt(text, text_rope.clone(), ctx.kernels.zeros(&[1, 1])?)?;
        for block in &self.context_refiner {
            block.forward(ctx.with_compute_dtype(input.compute_dtype), &mut text)?;
        }

        let grid = patches::grid(input.latent_shape, PATCH);
        let mut positions =
            Vec::from_iter(patches::positions(grid).map(|(y, x)| [length + 1, y, x]));
        positions.resize(positions.len().next_multiple_of(SEQUENCE_MULTIPLE), [0; 3]);
        Ok(PreparedPrompt {
            text_rope: Some(text_rope),
            image_rope: Some(self.rope.cos_sin(ctx, positions)?),
            ..PreparedPrompt::new(text.hidden(ctx)?)
        })
    }

    /// The model's time runs from 0 at noise to 1000 at the image.
    fn timestep_features(&self, timestep: f32, _: Option<f32>) -> Result<Tensor> {
        timestep_embedding((1000.0 - timestep) / 1000.0 * 1000.0, 1.0, TIMESTEP_DIM)
    }

    fn modulation(&self, ctx: ForwardContext, condition: TimestepCondition) -> Result<Tensor> {
        let time = self.t_embedder.forward(ctx, condition.time)?;
        let layers =
            self.noise_refiner.iter().chain(&self.layers).flat_map(|block| &block.modulation);
        let parts =
            layers.map(|(layer, _)| layer.forward(ctx, &time)).collect::<Result<Vec<_>>>()?;
        let head =
            self.head_modulation.forward(ctx, &ctx.kernels.activate(&time, Activation::Silu)?)?;
        TanhGated::join(ctx, head, ctx.kernels.concat(&parts, 1)?)
    }

    fn embed(&self, ctx: ForwardContext, batch: &[Sample]) -> Result<Tokens> {
        let rows =
            |sample: &Sample| patches::patchify_in(Order::ChannelsLast, ctx, sample.latent, PATCH);
        let image = Tokens::from_images(ctx, batch, rows)?.project(ctx, &self.x_embedder)?;
        let parts = image.per_sample(ctx)?.into_iter().map(|x| padded(ctx, x, &self.x_pad_token));
        Tokens::from_parts(ctx, batch, &parts.collect::<Result<Vec<_>>>()?)
    }

    fn blocks(&self, ctx: ForwardContext, input: BlockInput) -> Result<()> {
        let BlockInput { image, text, .. } = input;
        self.noise_refiner.iter().try_for_each(|block| block.forward(ctx, image))?;
        let mut both = Tokens::concat(ctx, &[image, &text])?;
        self.layers.iter().try_for_each(|block| block.forward(ctx, &mut both))?;
        image.split_from(ctx, &both)
    }

    /// With its time reversed, the model predicts minus the velocity.
    fn head(
        &self,
        ctx: ForwardContext,
        batch: &[Sample],
        image: &mut Tokens,
    ) -> Result<Vec<Tensor>> {
        let rows = TanhGated::HEAD.project(ctx, image, &self.proj_out)?;
        let rows = ctx.kernels.affine(&rows, -1.0, -0.0)?;
        patches::unpatchify(ctx, &rows, batch, image, PATCH, Order::ChannelsLast)
    }

    fn teacache_input(&self, ctx: ForwardContext, sample: Sample) -> Result<Tensor> {
        self.noise_refiner[0].input(ctx, &mut self.embed(ctx, &[sample])?, 0)
    }
}
