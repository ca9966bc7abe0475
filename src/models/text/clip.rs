//! CLIP's text encoder.

use candle_core::Result;
use rollflow_kernels::{Activation, Attention, Rows, Tensor};
use serde::Deserialize;

use super::activation::HiddenAct;
use crate::checkpoint::{self, Class, MAX_FEATURES, MAX_LAYERS};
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
        let heads = self.num_attention_heads;
        check_fields!(self, MAX_LAYERS: num_hidden_layers, num_attention_heads);
        check_fields!(self, MAX_FEATURES: vocab_size, hidden_size, projection_dim,
            max_position_embeddings, intermediate_size);
        let is_even = self.hidden_size.is_multiple_of(heads);
        require!(is_even, "hidden_size does not divide into {heads} heads (num_attention_heads)");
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
    token_embedding: Embedding,
    position_embedding: Embedding,
    layers: Vec<Layer>,
    final_norm: Norm,
    projection: Option<Linear>,
}

pub struct ClipOutput {
    /// The hidden states before the last layer, `[tokens, hidden_size]`.
    pub penultimate: Tensor,
    /// The EOS token's final hidden state as one row, projected if the model has a projection.
    pub pooled: Tensor,
}

impl Clip {
    pub fn with_projection(scope: &Scope, config: &Config) -> Self {
        let model = Self::new(scope, config);
        let Config { hidden_size, projection_dim, .. } = *config;
        let projection =
            Linear::without_bias(scope.at("text_projection"), hidden_size, projection_dim);
        Self { projection: Some(projection), ..model }
    }

    pub fn new(scope: &Scope, config: &Config) -> Self {
        let model = scope.at("text_model");
        let hidden_size = config.hidden_size;
        let embedding =
            |name, rows| Embedding::new(model.at("embeddings").at(name), rows, hidden_size);
        let eps = config.layer_norm_eps;
        let layer_config = LayerConfig {
            hidden_size,
            intermediate_size: config.intermediate_size,
            num_heads: config.num_attention_heads,
            activation: config.hidden_act.into(),
            eps,
            is_causal: true,
        };
        let layer = |index| Layer::new(&model.at("encoder.layers").at(index), layer_config);
        Self {
            config: config.clone(),
            token_embedding: embedding("token_embedding", config.vocab_size),
            position_embedding: embedding("position_embedding", config.max_position_embeddings),
            layers: (0..config.num_hidden_layers).map(layer).collect(),
            final_norm: Norm::layer(model.at("final_layer_norm"), hidden_size, eps),
            projection: None,
        }
    }

    pub fn forward(&self, ctx: ForwardContext, ids: &[u32]) -> Result<ClipOutput> {
        let tokens = self.token_embedding.lookup(ctx, ids.iter().copied())?;
        let mut x =
            ctx.kernels.add(&tokens, &self.position_embedding.lookup(ctx, 0..ids.len() as u32)?)?;
        let mut penultimate = x.clone();
        for layer in &self.layers {
            penultimate = x;
            x = layer.forward(ctx, &penultimate)?;
        }
        let end = self.final_norm.forward(ctx, &x.narrow(0, self.eos_position(ids), 1)?)?;
        let projected = self.projection.as_ref().map(|linear| linear.forward(ctx, &end));
        let pooled = projected.unwrap_or(Ok(end))?;
        Ok(ClipOutput { penultimate, pooled })
    }

    pub fn pooled(&self, ctx: ForwardContext, ids: &[u32]) -> Result<Tensor> {
        // CLIP is causal, so what follows the EOS token cannot reach it.
        Ok(self.forward(ctx, &ids[..=self.eos_position(ids)])?.pooled)
    }

    /// Published configurations give `eos_token_id` as 2, which is wrong: it is the largest id.
    fn eos_position(&self, ids: &[u32]) -> usize {
        let end = match self.config.eos_token_id {
            2 => ids.iter().copied().max(),
            end => Some(end),
        };
        ids.iter().position(|&id| Some(id) == end).unwrap_or(0)
    }
}

#[derive(Clone, Copy)]
pub struct LayerConfig {
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_heads: usize,
    pub activation: Activation,
    pub eps: f32,
    pub is_causal: bool,
}

/// The vision encoder has the same layers.
pub struct Layer {
    config: LayerConfig,
    layer_norm1: Norm,
    self_attn: SelfAttention,
    layer_norm2: Norm,
    fc1: Linear,
    fc2: Linear,
}

impl Layer {
    pub fn new(scope: &Scope, config: LayerConfig) -> Self {
        let LayerConfig { hidden_size, eps, .. } = config;
        let [q_proj, k_proj, v_proj, o_proj] = ["q_proj", "k_proj", "v_proj", "out_proj"]
            .map(|name| Linear::new(scope.at("self_attn").at(name), hidden_size, hidden_size));
        Self {
            config,
            layer_norm1: Norm::layer(scope.at("layer_norm1"), hidden_size, eps),
            self_attn: SelfAttention { q_proj, k_proj, v_proj, o_proj },
            layer_norm2: Norm::layer(scope.at("layer_norm2"), hidden_size, eps),
            fc1: Linear::new(scope.at("mlp.fc1"), hidden_size, config.intermediate_size),
            fc2: Linear::new(scope.at("mlp.fc2"), config.intermediate_size, hidden_size),
        }
    }

    pub fn forward(&self, ctx: ForwardContext, x: &Tensor) -> Result<Tensor> {
        let LayerConfig { hidden_size, num_heads, activation, is_causal, .. } = self.config;
        let op =
            Attention { causal: is_causal, ..Attention::new(num_heads, hidden_size / num_heads) };
        let x = self.self_attn.forward_add(ctx, &self.layer_norm1.forward(ctx, x)?, x, op)?;
        let hidden =
            self.fc1.activated(ctx, &self.layer_norm2.forward(ctx, &x)?, activation, None)?;
        self.fc2.forward_add(ctx, &hidden, Rows::each(&x), None)
    }
}
