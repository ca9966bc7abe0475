//! A decoder's `config.json`.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::rope;
use crate::checkpoint::{self, MAX_FEATURES, MAX_LAYERS, check_sizes};
use crate::error::{from_json, require};
use crate::layers::Rope;
use crate::models::text::activation::HiddenAct;

/// The keys with a default here are those that only some classes have.
#[derive(Clone, Deserialize)]
pub struct Config {
    #[serde(rename = "_class_name")]
    architecture: Architecture,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub max_position_embeddings: usize,
    pub tie_word_embeddings: bool,
    pub(super) intermediate_size: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    pub(super) rms_norm_eps: f32,
    pub(super) hidden_act: HiddenAct,
    #[serde(default)]
    pub(super) attention_bias: bool,
    #[serde(default)]
    pub(super) mlp_bias: bool,
    #[serde(default)]
    pub(super) num_experts: usize,
    #[serde(default)]
    pub(super) num_experts_per_tok: usize,
    #[serde(default)]
    pub(super) moe_intermediate_size: usize,
    #[serde(default)]
    pub(super) norm_topk_prob: bool,
    decoder_sparse_step: Option<usize>,
    mlp_only_layers: Option<Vec<usize>>,
    use_sliding_window: Option<bool>,
    sliding_window: Option<usize>,
    max_window_layers: Option<usize>,
    layer_types: Option<Vec<String>>,
    rope_theta: Value,
    rope_scaling: Option<Map<String, Value>>,
    rope_parameters: Option<Map<String, Value>>,
    original_max_position_embeddings: Option<usize>,
    partial_rotary_factor: Value,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
enum Architecture {
    #[serde(rename = "LlamaForCausalLM")]
    Llama,
    #[serde(rename = "Mistral3ForConditionalGeneration")]
    Mistral,
    #[serde(rename = "Qwen2ForCausalLM")]
    Qwen2,
    #[serde(rename = "Qwen2_5_VLForConditionalGeneration")]
    Qwen2Vl,
    #[serde(rename = "Qwen3ForCausalLM", alias = "Qwen3Model")]
    Qwen3,
    #[serde(rename = "Qwen3VLForConditionalGeneration")]
    Qwen3Vl,
    #[serde(rename = "Qwen3MoeForCausalLM")]
    Qwen3Moe,
}

impl Config {
    pub fn head_dim(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    pub fn num_kv_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub(super) fn has_qkv_bias(&self) -> bool {
        self.attention_bias
            || matches!(self.architecture, Architecture::Qwen2 | Architecture::Qwen2Vl)
    }

    pub(super) fn has_qk_norm(&self) -> bool {
        matches!(
            self.architecture,
            Architecture::Qwen3 | Architecture::Qwen3Vl | Architecture::Qwen3Moe
        )
    }

    pub(super) fn has_experts(&self, layer: usize) -> bool {
        let is_dense = self.mlp_only_layers.iter().flatten().any(|&dense| dense == layer);
        self.num_experts > 0
            && !is_dense
            && (layer + 1).is_multiple_of(self.decoder_sparse_step.unwrap_or(1))
    }

    /// The key that holds RoPE's settings, and those. The older key replaces the newer one whole.
    fn rope_settings(&self) -> (&'static str, Map<String, Value>) {
        let older = self.rope_scaling.as_ref().filter(|settings| !settings.is_empty());
        let key = if older.is_some() { "rope_scaling" } else { "rope_parameters" };
        (key, older.or(self.rope_parameters.as_ref()).cloned().unwrap_or_default())
    }

    /// Also returns the context length that the RoPE supports.
    pub fn rope(&self) -> crate::Result<(Rope, usize)> {
        let (key, mut settings) = self.rope_settings();
        settings.entry("rope_theta").or_insert(self.rope_theta.clone());
        settings.entry("partial_rotary_factor").or_insert(self.partial_rotary_factor.clone());
        if let Some(original) = self.original_max_position_embeddings {
            settings.insert("original_max_position_embeddings".to_owned(), original.into());
        }
        // Sections that do not fit the head are refused even where no image would use them.
        self.mrope_axes()?;
        rope::build(settings, self.head_dim(), self.max_position_embeddings)
            .map_err(|error| error.within(key))
    }

    /// The axis that turns each of a head's pairs: 0 for time, 1 for an image's rows, 2 for its columns.
    pub fn mrope_axes(&self) -> crate::Result<Vec<usize>> {
        let pairs = self.head_dim() / 2;
        let default = match self.architecture {
            Architecture::Qwen2Vl => json!([16, 24, 24]),
            Architecture::Qwen3Vl => json!([24, 20, 20]),
            _ => return Ok(vec![0; pairs]),
        };
        let sections = self.rope_settings().1.remove("mrope_section").unwrap_or(default);
        let sections = from_json::<[u16; 3]>(sections).unwrap_or_default().map(usize::from);
        require!(
            sections.iter().sum::<usize>() == pairs,
            "the mrope_section of rope_parameters or rope_scaling must be three numbers that add \
             up to half of head_dim, or of hidden_size / num_attention_heads"
        );
        let in_turn = |pair: usize| if pair < 3 * sections[pair % 3] { pair % 3 } else { 0 };
        Ok(match self.architecture {
            Architecture::Qwen3Vl => (0..pairs).map(in_turn).collect(),
            _ => (0..3).flat_map(|axis| vec![axis; sections[axis]]).collect(),
        })
    }

    /// Whether positions past `max_position_embeddings` would change the RoPE of earlier ones.
    pub fn has_dynamic_rope(&self) -> bool {
        let given = [&self.rope_scaling, &self.rope_parameters].into_iter().flatten();
        given.flat_map(Map::values).any(|value| value == "dynamic")
    }

    /// A window that no sequence outgrows, or that no layer uses, changes nothing.
    fn check_windows(&self) -> crate::Result<()> {
        let unsupported = self.layer_types.iter().flatten().find(|kind| *kind != "full_attention");
        require!(
            unsupported.is_none(),
            "layer_types has {unsupported:?}; only full_attention is supported"
        );
        let is_on = self.use_sliding_window == Some(true);
        let has_layers = self.layer_types.is_none()
            && self.max_window_layers.is_none_or(|first| first < self.num_hidden_layers);
        let is_used = match self.architecture {
            // transformers' cache takes it from any model.
            Architecture::Llama | Architecture::Mistral => true,
            Architecture::Qwen3Moe => is_on,
            _ => is_on && has_layers,
        };
        let context = self.rope()?.1;
        require!(
            !is_used || self.sliding_window.is_none_or(|window| window >= context),
            "a sliding_window shorter than the context (use_sliding_window) is not supported"
        );
        Ok(())
    }
}

impl checkpoint::Config for Config {
    fn check(&self) -> crate::Result<()> {
        let heads = self.num_attention_heads;
        let kv_heads = self.num_kv_heads();
        check_fields!(self, MAX_LAYERS: num_hidden_layers, num_attention_heads);
        check_sizes(MAX_LAYERS, &[("num_key_value_heads", kv_heads)])?;
        check_fields!(self, MAX_FEATURES: vocab_size, hidden_size, intermediate_size);
        let head = match self.head_dim {
            Some(_) => "head_dim",
            None => "hidden_size / num_attention_heads",
        };
        check_sizes(MAX_LAYERS, &[(head, self.head_dim())])?;
        require!(self.head_dim().is_multiple_of(2), "{head} must be even");
        require!(
            heads.is_multiple_of(kv_heads),
            "num_key_value_heads is {kv_heads}, which does not divide num_attention_heads, {heads}"
        );
        require!(self.rms_norm_eps >= 0.0, "rms_norm_eps must be 0 or more");
        if self.num_experts > 0 {
            check_fields!(self, MAX_LAYERS: num_experts);
            check_fields!(self, MAX_FEATURES: moe_intermediate_size);
            let is_in_range = (1..=self.num_experts).contains(&self.num_experts_per_tok);
            require!(is_in_range, "num_experts_per_tok must be from 1 to num_experts");
            require!(self.decoder_sparse_step != Some(0), "decoder_sparse_step must be at least 1");
            require!(self.hidden_act == HiddenAct::Silu, "hidden_act must be silu for experts");
        }
        self.check_windows()
    }
}
