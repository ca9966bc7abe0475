//! The encoder of T5 v1.1, and of umT5.

use candle_core::Result;
use rollflow_kernels::{Activation, Attention, Rows, Tensor};
use serde::Deserialize;

use super::activation::HiddenAct;
use crate::checkpoint::{self, Class, MAX_FEATURES, MAX_LAYERS};
use crate::error::{from_json, require};
use crate::layers::{Embedding, ForwardContext, Linear, Norm, SelfAttention};
use crate::weights::Scope;

pub const CLASS: Class = Class {
    name: "T5EncoderModel",
    base: Some(&Class::TRANSFORMERS_MODEL),
    shapes: r#"{
        "vocab_size": 32128, "d_model": 512, "d_kv": 64, "d_ff": 2048, "num_layers": 6,
        "num_heads": 8, "relative_attention_num_buckets": 32
    }"#,
    settings: r#"{
        "relative_attention_max_distance": 128, "layer_norm_epsilon": 1e-6,
        "feed_forward_proj": "relu", "dense_act_fn": null, "is_gated_act": null
    }"#,
    only: r#"{"is_decoder": false, "is_causal": false}"#,
    aliases: &[
        ("hidden_size", "d_model"),
        ("head_dim", "d_kv"),
        ("num_hidden_layers", "num_layers"),
        ("num_attention_heads", "num_heads"),
    ],
    ..Class::EMPTY
};

pub const UMT5: Class = Class {
    name: "UMT5EncoderModel",
    base: Some(&CLASS),
    shapes: r#"{"vocab_size": 250112, "d_ff": 1024, "num_layers": 8, "num_heads": 6}"#,
    settings: r#"{"feed_forward_proj": "gated-gelu"}"#,
    ..CLASS
};

#[derive(Clone, Deserialize)]
pub struct Config {
    #[serde(rename = "_class_name")]
    class: String,
    pub vocab_size: usize,
    pub d_model: usize,
    d_kv: usize,
    d_ff: usize,
    num_layers: usize,
    num_heads: usize,
    relative_attention_num_buckets: usize,
    relative_attention_max_distance: usize,
    layer_norm_epsilon: f32,
    feed_forward_proj: String,
    /// These two follow from `feed_forward_proj`, but win over it.
    dense_act_fn: Option<HiddenAct>,
    is_gated_act: Option<bool>,
}

impl Config {
    fn activation(&self) -> crate::Result<Activation> {
        let implied = match self.feed_forward_proj.as_str() {
            "gated-gelu" => "gelu_new",
            other => other.trim_start_matches("gated-"),
        };
        let name = self.dense_act_fn.map_or_else(|| from_json(implied.into()), Ok);
        name.map(HiddenAct::into).map_err(|error| error.within("feed_forward_proj"))
    }
}

impl checkpoint::Config for Config {
    fn check(&self) -> crate::Result<()> {
        check_fields!(self, MAX_LAYERS: num_layers, num_heads, d_kv);
        check_fields!(self, MAX_FEATURES: vocab_size, d_model, d_ff);
        let buckets = self.relative_attention_num_buckets;
        let is_in_range = (4..=MAX_LAYERS).contains(&buckets);
        require!(is_in_range, "relative_attention_num_buckets is {buckets}");
        require!(
            self.relative_attention_max_distance > buckets / 4,
            "relative_attention_max_distance must be above a quarter of relative_attention_num_buckets"
        );
        require!(self.layer_norm_epsilon >= 0.0, "layer_norm_epsilon must be 0 or more");
        require!(
            self.is_gated_act.unwrap_or(self.feed_forward_proj.starts_with("gated-")),
            "feed_forward_proj and is_gated_act describe an MLP with no gate, which is not supported"
        );
        self.activation().map(drop)
    }
}

pub fn published_name(stored: &str) -> Option<String> {
    match stored {
        "encoder.embed_tokens.weight" => Some("shared.weight".to_owned()),
        _ if stored.starts_with("decoder.") || stored.starts_with("lm_head.") => None,
        _ => Some(stored.to_owned()),
    }
}

pub struct T5 {
    config: Config,
    shared: Embedding,
    /// umT5 has one in each block. In T5 all blocks use the first block's.
    relative_bias: Vec<Embedding>,
    blocks: Vec<Block>,
    final_norm: Norm,
}

impl T5 {
    pub fn new(scope: &Scope, config: &Config) -> Self {
        let blocks = scope.at("encoder.block");
        let num_biases = if config.class == UMT5.name { config.num_layers } else { 1 };
        let relative_bias = |index| {
            let scope = blocks.at(index).at("layer.0.SelfAttention.relative_attention_bias");
            Embedding::new(scope, config.relative_attention_num_buckets, config.num_heads)
        };
        let block = |index| Block::new(&blocks.at(index), config);
        let eps = config.layer_norm_epsilon;
        Self {
            config: config.clone(),
            shared: Embedding::new(scope.at("shared"), config.vocab_size, config.d_model),
            relative_bias: (0..num_biases).map(relative_bias).collect(),
            blocks: (0..config.num_layers).map(block).collect(),
            final_norm: Norm::rms(scope.at("encoder.final_layer_norm"), config.d_model, eps),
        }
    }

    /// Returns `[tokens, d_model]`. There is no mask: padding is attended to like any other token.
    pub fn forward(&self, ctx: ForwardContext, ids: &[u32]) -> Result<Tensor> {
        let max_distance = ids.len() as isize - 1;
        let buckets = (-max_distance..=max_distance).map(|distance| self.bucket(distance));
        let bias = |embedding: &Embedding| {
            ctx.kernels.activations(&embedding.lookup(ctx, buckets.clone())?.t()?)
        };
        let biases = self.relative_bias.iter().map(bias).collect::<Result<Vec<_>>>()?;
        let scaled = Attention::new(self.config.num_heads, self.config.d_kv);
        let mut x = self.shared.lookup(ctx, ids.iter().copied())?;
        for (block, bias) in self.blocks.iter().zip(biases.iter().cycle()) {
            let op = Attention { scale: 1.0, relative_bias: Some(bias), ..scaled };
            x = block.forward(ctx, &x, op)?;
        }
        self.final_norm.forward(ctx, &x)
    }

    /// Each direction has half the buckets: one each for near distances, then ever wider ones.
    fn bucket(&self, relative_position: isize) -> u32 {
        let per_side = self.config.relative_attention_num_buckets / 2;
        let max_exact = per_side / 2;
        let distance = relative_position.unsigned_abs();
        let log_ratio = |distance: usize| libm::logf(distance as f32 / max_exact as f32);
        let bucket = if distance < max_exact {
            distance
        } else {
            let fraction =
                log_ratio(distance) / log_ratio(self.config.relative_attention_max_distance);
            max_exact
                + ((fraction * (per_side - max_exact) as f32) as usize)
                    .min(per_side - max_exact - 1)
        };
        (bucket + if relative_position > 0 { per_side } else { 0 }) as u32
    }
}

struct Block {
    attention_norm: Norm,
    attention: SelfAttention,
    mlp_norm: Norm,
    wi_0: Linear,
    wi_1: Linear,
    wo: Linear,
    activation: Activation,
}

impl Block {
    fn new(scope: &Scope, config: &Config) -> Self {
        let Config { d_model, layer_norm_epsilon: eps, .. } = *config;
        let inner_dim = config.num_heads * config.d_kv;
        let attention = scope.at("layer.0.SelfAttention");
        let mlp = scope.at("layer.1.DenseReluDense");
        let [q_proj, k_proj, v_proj] = ["q", "k", "v"]
            .map(|name| Linear::without_bias(attention.at(name), d_model, inner_dim));
        let o_proj = Linear::without_bias(attention.at("o"), inner_dim, d_model);
        Self {
            attention_norm: Norm::rms(scope.at("layer.0.layer_norm"), d_model, eps),
            attention: SelfAttention { q_proj, k_proj, v_proj, o_proj },
            mlp_norm: Norm::rms(scope.at("layer.1.layer_norm"), d_model, eps),
            wi_0: Linear::without_bias(mlp.at("wi_0"), d_model, config.d_ff),
            wi_1: Linear::without_bias(mlp.at("wi_1"), d_model, config.d_ff),
            wo: Linear::without_bias(mlp.at("wo"), config.d_ff, d_model),
            activation: config.activation().expect("a configuration has been checked"),
        }
    }

    fn forward(&self, ctx: ForwardContext, x: &Tensor, attention: Attention) -> Result<Tensor> {
        let x =
            self.attention.forward_add(ctx, &self.attention_norm.forward(ctx, x)?, x, attention)?;
        let normed = self.mlp_norm.forward(ctx, &x)?;
        let wi_1 = self.wi_1.forward(ctx, &normed)?;
        let hidden = self.wi_0.activated(ctx, &normed, self.activation, Some(Rows::each(&wi_1)))?;
        self.wo.forward_add(ctx, &hidden, Rows::each(&x), None)
    }
}

#[cfg(test)]
mod tests {
    use rollflow_kernels::{Isa, Kernels};

    use super::*;
    use crate::progress::SILENT;
    use crate::testing;
    use crate::weights::{Component, LoadOptions, Plan, WeightLoader};

    #[test]
    fn real_weights_give_the_states_of_transformers() {
        let Some((_folder, checkpoint)) = testing::flan_t5() else { return };
        let config = checkpoint.config_of("t5/config.json", &CLASS).unwrap();
        let mut plan = Plan::default();
        let component = Component::transformers("t5", &CLASS, published_name);
        let model = plan.component(component, |scope| T5::new(scope, &config));
        let kernels = &Kernels::Fast(Isa::best());
        let placement = LoadOptions {
            kernels,
            dtype: None,
            quantization: None,
            location: &|_, _| crate::weights::Location::Cpu,
        };
        let sources = WeightLoader::open(&plan, &checkpoint).unwrap();
        let weights = sources.load(kernels, &sources.catalog(placement).unwrap(), SILENT).unwrap();
        let ctx = ForwardContext::new(kernels, &weights);

        let record = testing::tensors("flan-t5-small.safetensors");
        let ids: Vec<u32> =
            record["ids"].to_dtype(candle_core::DType::U32).unwrap().to_vec1().unwrap();
        let states = model
            .forward(ctx, &ids)
            .unwrap()
            .map_host(|states| states.index_select(record["rows"].host()?, 0))
            .unwrap();
        testing::assert_close(&states, &record["states"], 1e-5);
    }
}
