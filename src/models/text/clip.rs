//! CLIP's text encoder.

use candle_core::Result;
use rollflow_kernels::Tensor;
use rollflow_kernels::{Attention, Rows};
use serde::Deserialize;

use super::activation::HiddenAct;
use crate::checkpoint::{self, Class, MAX_FEATURES, MAX_LAYERS, check_sizes};
use crate::error::require;
use crate::layers::{Embedding, ForwardContext, Linear, Norm, SelfAttention};
use crate::weights::Scope;

pub const TEXT_MODEL: Class = Class {
    name: "CLIPTextModel",
    base: Some(&Class::TRANSFORMERS_MODEL),
    shapes: r#"{
        "vocab_size": 49408, "hidden_size": 512, "intermediate_size": 2048, "projection_dim": 512,
        "num_hidden_layers": 12, "max_position_embeddings": 77
    }"#,
    settings: r#"{
        "num_attention_heads": 8, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5,
        "eos_token_id": 49407
    }"#,
    nested_in: Some("text_config"),
    ..Class::EMPTY
};

pub const WITH_PROJECTION: Class = Class { name: "CLIPTextModelWithProjection", ..TEXT_MODEL };

#[derive(Clone, Deserialize)]
pub struct Config {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub projection_dim: usize,
    pub max_position_embeddings: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    hidden_act: HiddenAct,
    layer_norm_eps: f32,
    eos_token_id: u32,
}

impl checkpoint::Config for Config {
    fn check(&self) -> crate::Result<()> {
        let (layers, heads) = (self.num_hidden_layers, self.num_attention_heads);
        check_sizes(MAX_LAYERS, &[("num_hidden_layers", layers), ("num_attention_heads", heads)])?;
        let widths = [
            ("vocab_size", self.vocab_size),
            ("hidden_size", self.hidden_size),
            ("projection_dim", self.projection_dim),
            ("max_position_embeddings", self.max_position_embeddings),
            ("intermediate_size", self.intermediate_size),
        ];
        check_sizes(MAX_FEATURES, &widths)?;
        require!(
            self.hidden_size.is_multiple_of(heads),
            "hidden_size does not divide into {heads} heads (num_attention_heads)"
        );
        require!(self.layer_norm_eps >= 0.0, "layer_norm_eps must be 0 or more");
        Ok(())
    }
}

pub fn published_name(stored: &str) -> Option<String> {
    let name = stored.strip_prefix("text_model.").unwrap_or(stored);
    match name {
        "embeddings.position_ids" => None,
        "text_projection.weight" => Some(name.to_owned()),
        _ => Some(format!("text_model.{name}")),
    }
}

pub struct Clip {
    config: Config,
    tokens: Embedding,
    positions: Embedding,
    layers: Vec<Layer>,
    final_norm: Norm,
    projection: Option<Linear>,
}

pub struct Encoded {
    /// The states before the last layer, `[tokens, hidden_size]`.
    pub penultimate: Tensor,
    /// The end token's final state as one row, projected if the model has a projection.
    pub pooled: Tensor,
}

impl Clip {
    pub fn with_projection(scope: &Scope, config: &Config) -> Self {
        let model = Self::new(scope, config);
        let projection = Linear::without_bias(
            scope.at("text_projection"),
            config.hidden_size,
            config.projection_dim,
        );
        Self { projection: Some(projection), ..model }
    }

    pub fn new(scope: &Scope, config: &Config) -> Self {
        let (model, width) = (scope.at("text_model"), config.hidden_size);
        let layer = |index| Layer::new(&model.at("encoder.layers").at(index), config);
        Self {
            config: config.clone(),
            tokens: Embedding::new(
                model.at("embeddings.token_embedding"),
                config.vocab_size,
                width,
            ),
            positions: Embedding::new(
                model.at("embeddings.position_embedding"),
                config.max_position_embeddings,
                width,
            ),
            layers: (0..config.num_hidden_layers).map(layer).collect(),
            final_norm: Norm::layer(model.at("final_layer_norm"), width, config.layer_norm_eps),
            projection: None,
        }
    }

    pub fn forward(&self, ctx: ForwardContext, ids: &[u32]) -> Result<Encoded> {
        let tokens = self.tokens.lookup(ctx, ids.iter().copied())?;
        let mut x = ctx.kernels.add(&tokens, &self.positions.lookup(ctx, 0..ids.len() as u32)?)?;
        let mut penultimate = x.clone();
        for layer in &self.layers {
            penultimate = x;
            x = layer.forward(ctx, &penultimate, &self.config)?;
        }
        let end = self.final_norm.forward(ctx, &x.narrow(0, self.end_position(ids), 1)?)?;
        let pooled =
            self.projection.as_ref().map_or(Ok(end.clone()), |own| own.forward(ctx, &end))?;
        Ok(Encoded { penultimate, pooled })
    }

    pub fn pooled(&self, ctx: ForwardContext, ids: &[u32]) -> Result<Tensor> {
        // CLIP is causal, so what follows the end token cannot reach it.
        Ok(self.forward(ctx, &ids[..=self.end_position(ids)])?.pooled)
    }

    /// Published configurations give the end token as 2, which is wrong: it is the largest id.
    fn end_position(&self, ids: &[u32]) -> usize {
        let end = match self.config.eos_token_id {
            2 => ids.iter().copied().max(),
            end => Some(end),
        };
        ids.iter().position(|&id| Some(id) == end).unwrap_or(0)
    }
}

struct Layer {
    attention_norm: Norm,
    attention: SelfAttention,
    mlp_norm: Norm,
    up: Linear,
    down: Linear,
}

impl Layer {
    fn new(scope: &Scope, config: &Config) -> Self {
        let (width, eps) = (config.hidden_size, config.layer_norm_eps);
        let [query, key, value, output] = ["q_proj", "k_proj", "v_proj", "out_proj"]
            .map(|name| Linear::new(scope.at("self_attn").at(name), width, width));
        Self {
            attention_norm: Norm::layer(scope.at("layer_norm1"), width, eps),
            attention: SelfAttention { query, key, value, output },
            mlp_norm: Norm::layer(scope.at("layer_norm2"), width, eps),
            up: Linear::new(scope.at("mlp.fc1"), width, config.intermediate_size),
            down: Linear::new(scope.at("mlp.fc2"), config.intermediate_size, width),
        }
    }

    fn forward(&self, ctx: ForwardContext, x: &Tensor, config: &Config) -> Result<Tensor> {
        let heads = config.num_attention_heads;
        let causal =
            Attention { causal: true, ..Attention::new(heads, config.hidden_size / heads) };
        let activation = config.hidden_act.into();
        let x = self.attention.added_to(ctx, &self.attention_norm.forward(ctx, x)?, x, causal)?;
        let hidden = self.up.activated(ctx, &self.mlp_norm.forward(ctx, &x)?, activation, None)?;
        self.down.added_to(ctx, &hidden, Rows::each(&x), None)
    }
}
