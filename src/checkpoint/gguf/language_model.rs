//! The files that transformers would keep beside a language model, from its GGUF's metadata.

use std::collections::BTreeMap;

use safetensors::Dtype;
use serde_json::{Value, json};

use super::names::ROPE_FREQS;
use super::{Gguf, tokenizer};
use crate::checkpoint::{MAX_LAYERS, NamedTensors};
use crate::error::{Result, invalid, require};

/// llama.cpp's name for each `model_type`.
const ARCHITECTURES: [(&str, &str); 4] =
    [("llama", "llama"), ("qwen2", "qwen2"), ("qwen3", "qwen3"), ("qwen3moe", "qwen3_moe")];

/// Keys of `config.json`, with llama.cpp's names.
const NEEDED: [(&str, &str); 6] = [
    ("num_hidden_layers", "block_count"),
    ("max_position_embeddings", "context_length"),
    ("hidden_size", "embedding_length"),
    ("intermediate_size", "feed_forward_length"),
    ("num_attention_heads", "attention.head_count"),
    ("rms_norm_eps", "attention.layer_norm_rms_epsilon"),
];
const NEEDED_FOR_EXPERTS: [(&str, &str); 3] = [
    ("num_experts", "expert_count"),
    ("num_experts_per_tok", "expert_used_count"),
    ("moe_intermediate_size", "expert_feed_forward_length"),
];

/// Each file's text, by its name. `tensors` have llama.cpp's names.
pub fn language_model_files(
    gguf: Gguf,
    tensors: &NamedTensors,
) -> Result<BTreeMap<&'static str, String>> {
    let config = config(gguf, tensors)?;
    let [tokenizer, tokenizer_config] = tokenizer::files(gguf)?;
    let files = [
        ("config.json", config),
        ("tokenizer.json", tokenizer),
        ("tokenizer_config.json", tokenizer_config),
    ];
    Ok(files.map(|(name, json)| (name, json.to_string())).into())
}

fn config(gguf: Gguf, tensors: &NamedTensors) -> Result<Value> {
    let architecture = gguf.architecture();
    let known = ARCHITECTURES.iter().find(|(known, _)| *known == architecture);
    let (_, model_type) = known.ok_or_else(|| {
        let names = ARCHITECTURES.map(|(name, _)| name).join(", ");
        invalid!("the architecture {architecture:?} is not supported; rollflow runs {names}")
    })?;
    let has_experts = architecture == "qwen3moe";
    let is_dense = gguf.setting("expert_count").as_u64().unwrap_or(0) == 0;
    require!(has_experts || is_dense, "{architecture} with experts is not supported");
    let ends = ["eos", "eot", "eom"].map(|end| gguf.get(&format!("tokenizer.ggml.{end}_token_id")));
    let embedding = tensors.get("token_embd.weight").and_then(|tensor| tensor.shape.first());
    let mut config = json!({
        "model_type": model_type,
        "vocab_size": embedding.ok_or_else(|| invalid!("tensor token_embd.weight is missing"))?,
        "tie_word_embeddings": !tensors.contains_key("output.weight"),
        "attention_bias": tensors.contains_key("blk.0.attn_output.bias"),
        "mlp_bias": tensors.contains_key("blk.0.ffn_up.bias"),
        "num_key_value_heads": gguf.setting("attention.head_count_kv"),
        "head_dim": gguf.setting("attention.key_length"),
        "rope_theta": gguf.setting("rope.freq_base").as_f64().unwrap_or(10000.0),
        "rope_scaling": rope_scaling(gguf, tensors)?,
        "eos_token_id": Vec::from_iter(ends.into_iter().filter(|id| !id.is_null())),
        "norm_topk_prob": gguf.setting("expert_weights_norm").as_bool().unwrap_or(true),
    });
    for (key, setting) in NEEDED.iter().chain(NEEDED_FOR_EXPERTS.iter().filter(|_| has_experts)) {
        config[key] = gguf.setting(setting).clone();
        require!(config[key].is_number(), "{architecture}.{setting} is missing, or not a number");
    }
    let heads = config["hidden_size"].as_u64().zip(config["num_attention_heads"].as_u64());
    let head_dim =
        config["head_dim"].as_u64().or(heads.and_then(|(size, heads)| size.checked_div(heads)));
    let rotated = gguf.setting("rope.dimension_count").as_u64();
    require!(
        rotated.is_none() || rotated == head_dim,
        "a rope.dimension_count that is not a whole head is not supported"
    );

    // Each layer and expert is declared before its weights are looked for, so a count must not lie.
    let layers = config["num_hidden_layers"].as_u64().unwrap_or(0);
    let mut dense_layers = Vec::new();
    for layer in 0..layers {
        let exists = tensors.contains_key(&format!("blk.{layer}.attn_norm.weight"));
        require!(
            exists,
            "{architecture}.block_count is {layers}, but there is no blk.{layer}.attn_norm.weight"
        );
        match tensors.get(&format!("blk.{layer}.ffn_gate_exps.weight")) {
            Some(stacked) => {
                let shape =
                    ["num_experts", "moe_intermediate_size", "hidden_size"].map(|key| &config[key]);
                let fits = json!(stacked.shape) == json!(shape);
                require!(
                    fits,
                    "{architecture}.expert_count or a width does not fit blk.{layer}.ffn_gate_exps.weight"
                );
            }
            None => dense_layers.push(layer),
        }
    }
    config["mlp_only_layers"] = dense_layers.into();
    Ok(config)
}

fn rope_scaling(gguf: Gguf, tensors: &NamedTensors) -> Result<Value> {
    let setting = |key| gguf.setting(&format!("rope.scaling.{key}"));
    let factor = setting("factor").as_f64().filter(|&factor| factor != 0.0);
    // As in llama.cpp, a factor without a type is linear.
    let kind = setting("type").as_str().unwrap_or(if factor.is_some() { "linear" } else { "none" });
    if let Some(tensor) = tensors.get(ROPE_FREQS) {
        require!(kind == "none", "{ROPE_FREQS} beside a rope.scaling.type is not supported");
        let is_vector = tensor.dtype == Dtype::F32 && matches!(tensor.shape, [..=MAX_LAYERS]);
        require!(is_vector, "{ROPE_FREQS} must be a short vector of F32");
        let mut divisors = vec![0f32; tensor.shape[0]];
        tensor.read(0, bytemuck::cast_slice_mut(&mut divisors))?;
        return Ok(json!({"rope_type": "divided", "rope_freqs": divisors}));
    }
    for key in ["attn_factor", "yarn_attn_factor", "yarn_ext_factor", "yarn_log_multiplier"] {
        require!(
            setting(key).as_f64().is_none_or(|value| value == 1.0),
            "rope.scaling.{key} is not supported"
        );
    }
    Ok(match kind {
        "none" => Value::Null,
        _ => json!({
            "rope_type": kind,
            "factor": factor,
            "original_max_position_embeddings": setting("original_context_length"),
            "beta_fast": setting("yarn_beta_fast"),
            "beta_slow": setting("yarn_beta_slow"),
        }),
    })
}
