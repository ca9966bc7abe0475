//! A decoder's `config.json`.

use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::rope;
use crate::checkpoint::{self, MOST_FEATURES, MOST_LAYERS, check_sizes};
use crate::error::require;
use crate::layers::Rotary;

#[derive(Clone, Deserialize)]
pub struct Config {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub max_position_embeddings: Option<usize>,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    pub(super) model_type: Kind,
    pub(super) intermediate_size: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    pub(super) rms_norm_eps: f32,
    hidden_act: String,
    #[serde(default)]
    pub(super) attention_bias: bool,
    #[serde(default)]
    pub(super) mlp_bias: bool,
    #[serde(default, alias = "num_local_experts")]
    pub(super) num_experts: usize,
    #[serde(default)]
    pub(super) num_experts_per_tok: usize,
    #[serde(default)]
    pub(super) moe_intermediate_size: usize,
    #[serde(default)]
    pub(super) norm_topk_prob: bool,
    decoder_sparse_step: Option<usize>,
    mlp_only_layers: Option<Vec<usize>>,
    #[serde(default)]
    quantization_config: Value,
    #[serde(default)]
    use_sliding_window: bool,
    rope_theta: Option<f64>,
    #[serde(default)]
    rope_scaling: Value,
    #[serde(default)]
    rope_parameters: Value,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Kind {
    Llama,
    /// With biases on queries, keys and values.
    #[serde(alias = "qwen2_5_vl", alias = "qwen2_5_vl_text")]
    Qwen2,
    /// With a norm on each head of queries and keys.
    #[serde(alias = "qwen3_moe")]
    Qwen3,
}

/// A `config.json`, in which a multimodal model may nest its decoder's.
pub struct File(pub Config);

impl<'de> Deserialize<'de> for File {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        let mut fields = serde_json::Map::deserialize(deserializer)?;
        if let Some(Value::Object(nested)) = fields.remove("text_config") {
            fields.extend(nested);
        }
        crate::error::from_json(fields.into()).map(Self).map_err(serde::de::Error::custom)
    }
}

impl Config {
    pub fn head_width(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    pub fn key_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub(super) fn has_experts(&self, layer: usize) -> bool {
        let is_dense = self.mlp_only_layers.iter().flatten().any(|&own| own == layer);
        self.num_experts > 0
            && !is_dense
            && (layer + 1).is_multiple_of(self.decoder_sparse_step.unwrap_or(1))
    }

    /// Also returns how many positions it is good for.
    pub fn rotary(&self) -> crate::Result<(Rotary, usize)> {
        let given =
            [&self.rope_parameters, &self.rope_scaling].into_iter().filter_map(Value::as_object);
        let mut settings: serde_json::Map<_, _> = given.flat_map(Clone::clone).collect();
        settings.entry("rope_theta").or_insert(self.rope_theta.unwrap_or(1e4).into());
        rope::build(
            settings.into(),
            self.head_width(),
            self.max_position_embeddings.unwrap_or(2048),
        )
    }
}

impl checkpoint::Config for File {
    fn check(&self) -> crate::Result<()> {
        let Self(own) = self;
        let (heads, key_heads) = (own.num_attention_heads, own.key_heads());
        let counts = [
            ("num_hidden_layers", own.num_hidden_layers),
            ("num_attention_heads", heads),
            ("num_key_value_heads", key_heads),
        ];
        check_sizes(MOST_LAYERS, &counts)?;
        check_sizes(MOST_LAYERS, &[("head_dim", own.head_width())])?;
        let widths = [
            ("vocab_size", own.vocab_size),
            ("hidden_size", own.hidden_size),
            ("intermediate_size", own.intermediate_size),
        ];
        check_sizes(MOST_FEATURES, &widths)?;
        require!(
            heads.is_multiple_of(key_heads),
            "num_key_value_heads does not divide {heads} heads"
        );
        require!(own.head_width().is_multiple_of(2), "head_dim must be even");
        require!(
            own.hidden_act == "silu",
            "hidden_act `{}` is not supported, only `silu`",
            own.hidden_act
        );
        require!(!own.use_sliding_window, "use_sliding_window is not supported");
        require!(own.quantization_config.is_null(), "quantization is not supported");
        if own.num_experts > 0 {
            check_sizes(MOST_LAYERS, &[("num_experts", own.num_experts)])?;
            check_sizes(own.num_experts, &[("num_experts_per_tok", own.num_experts_per_tok)])?;
            check_sizes(MOST_FEATURES, &[("moe_intermediate_size", own.moe_intermediate_size)])?;
        }
        own.rotary().map(drop)
    }
}
