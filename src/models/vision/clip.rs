//! CLIP's vision encoder, up to its second last layer, which is what WAN 2.1 reads.

use candle_core::Result;
use rollflow_kernels::Tensor;
use serde::Deserialize;

use super::{ImageFeatures, VisionModel, patch_rows};
use crate::checkpoint::{self, Class, MAX_FEATURES, MAX_LAYERS};
use crate::error::require;
use crate::layers::{Embedding, ForwardContext, Linear, Norm, Vector};
use crate::models::text::activation::HiddenAct;
use crate::models::text::clip::{Layer, LayerConfig};
use crate::weights::Scope;

pub const CLASS: Class = Class {
    name: "CLIPVisionModel",
    base: Some(&Class::TRANSFORMERS_MODEL),
    shapes: r#"{
        "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "image_size": 224,
        "patch_size": 32
    }"#,
    settings: r#"{"num_attention_heads": 12, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}"#,
    only: r#"{"num_channels": 3}"#,
    nested_in: Some("vision_config"),
    ..Class::EMPTY
};

pub const WITH_PROJECTION: Class = Class { name: "CLIPVisionModelWithProjection", ..CLASS };

#[derive(Clone, Deserialize)]
pub struct Config {
    pub hidden_size: usize,
    pub image_size: usize,
    patch_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    hidden_act: HiddenAct,
    layer_norm_eps: f32,
}

impl Config {
    /// One for each patch, after the class token.
    pub fn num_tokens(&self) -> usize {
        1 + (self.image_size / self.patch_size).pow(2)
    }
}

impl checkpoint::Config for Config {
    fn check(&self) -> crate::Result<()> {
        check_fields!(self, MAX_LAYERS: num_hidden_layers, num_attention_heads, image_size,
            patch_size);
        check_fields!(self, MAX_FEATURES: hidden_size, intermediate_size);
        let is_even = self.hidden_size.is_multiple_of(self.num_attention_heads);
        require!(is_even, "num_attention_heads does not divide hidden_size");
        let is_tiled = self.image_size.is_multiple_of(self.patch_size);
        require!(is_tiled, "patch_size does not divide image_size");
        require!(self.layer_norm_eps >= 0.0, "layer_norm_eps must be 0 or more");
        Ok(())
    }
}

pub fn published_name(stored: &str) -> Option<String> {
    const UNUSED: [&str; 3] = ["post_layernorm.", "visual_projection.", "embeddings.position_ids"];
    let name = stored.strip_prefix("vision_model.").unwrap_or(stored);
    (!UNUSED.iter().any(|start| name.starts_with(start))).then(|| format!("vision_model.{name}"))
}

pub struct ClipVision {
    patch_size: usize,
    class_embedding: Vector,
    patch_embedding: Linear,
    position_embedding: Embedding,
    pre_norm: Norm,
    layers: Vec<Layer>,
}

impl ClipVision {
    pub fn new(scope: &Scope, config: &Config) -> Self {
        let Config { hidden_size, patch_size, layer_norm_eps: eps, .. } = *config;
        let model = scope.at("vision_model");
        let embeddings = model.at("embeddings");
        let layer_config = LayerConfig {
            hidden_size,
            intermediate_size: config.intermediate_size,
            num_heads: config.num_attention_heads,
            activation: config.hidden_act.into(),
            eps,
            is_causal: false,
        };
        let layer = |index| Layer::new(&model.at("encoder.layers").at(index), layer_config);
        let patch_shape = [hidden_size, 3, patch_size, patch_size];
        let positions = embeddings.at("position_embedding");
        Self {
            patch_size,
            class_embedding: Vector::new(&embeddings, "class_embedding", &[hidden_size]),
            patch_embedding: Linear::shaped_without_bias(
                embeddings.at("patch_embedding"),
                &patch_shape,
            ),
            position_embedding: Embedding::new(positions, config.num_tokens(), hidden_size),
            // So spelled in the published files.
            pre_norm: Norm::layer(model.at("pre_layrnorm"), hidden_size, eps),
            layers: (0..config.num_hidden_layers).map(layer).collect(),
        }
    }
}

impl VisionModel for ClipVision {
    fn forward(&self, ctx: ForwardContext, image: &Tensor) -> Result<ImageFeatures> {
        let kernels = ctx.kernels;
        let patches = kernels.upload(&patch_rows(image, self.patch_size)?)?;
        let class_token = kernels.activations(&self.class_embedding.broadcast(ctx, 1)?)?;
        let tokens =
            kernels.concat(&[class_token, self.patch_embedding.forward(ctx, &patches)?], 0)?;
        let positions = self.position_embedding.lookup(ctx, 0..tokens.dim(0)? as u32)?;
        let mut x = self.pre_norm.forward(ctx, &kernels.add(&tokens, &positions)?)?;
        for layer in &self.layers[..self.layers.len() - 1] {
            x = layer.forward(ctx, &x)?;
        }
        let side = image.dim(0)? / self.patch_size;
        Ok(ImageFeatures { levels: vec![ctx.to_host(&x)?], grid: (side, side) })
    }
}
