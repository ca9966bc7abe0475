//! The keys and defaults of transformers' decoders.

use crate::checkpoint::{Class, Keys};

const DECODER: Class = Class {
    base: Some(&Class::TRANSFORMERS_MODEL),
    shapes: r#"{
        "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 32,
        "head_dim": null, "tie_word_embeddings": false, "model_type": null
    }"#,
    settings: r#"{
        "hidden_act": "silu", "rms_norm_eps": 1e-6, "max_position_embeddings": 32768,
        "rope_theta": 10000, "rope_parameters": null, "rope_scaling": null,
        "original_max_position_embeddings": null, "partial_rotary_factor": null,
        "use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28,
        "layer_types": null
    }"#,
    only: r#"{"attention_chunk_size": null}"#,
    canonicalize,
    ..Class::EMPTY
};

/// Brings the RoPE settings, which transformers 4 and 5 keep in different places, to the top.
fn canonicalize(keys: &mut Keys) {
    let [older, newer] = ["rope_scaling", "rope_parameters"].map(|key| {
        keys.remove(key).and_then(|rope| rope.as_object().filter(|rope| !rope.is_empty()).cloned())
    });
    let mut rope = older.or(newer).unwrap_or_default();
    let older_type = rope.remove("type");
    let rope_type = rope.remove("rope_type").or(older_type).filter(|name| name != "mrope");
    keys.insert("rope_type".to_owned(), rope_type.unwrap_or("default".into()));
    keys.extend(rope);
    let shown_by_the_tensors = ["model_type", "tie_word_embeddings"];
    let bounds_of_the_context = ["max_position_embeddings", "sliding_window", "max_window_layers"];
    for key in shown_by_the_tensors.into_iter().chain(bounds_of_the_context) {
        keys.remove(key);
    }
}

pub const LLAMA: Class = Class {
    name: "LlamaForCausalLM",
    base: Some(&DECODER),
    shapes: r#"{
        "vocab_size": 32000, "intermediate_size": 11008, "num_key_value_heads": null,
        "attention_bias": false, "mlp_bias": false
    }"#,
    settings: r#"{"max_position_embeddings": 2048, "sliding_window": null}"#,
    ..Class::EMPTY
};

pub const QWEN2: Class = Class { name: "Qwen2ForCausalLM", base: Some(&DECODER), ..Class::EMPTY };

pub const QWEN2_5_VL: Class = Class {
    name: "Qwen2_5_VLForConditionalGeneration",
    base: Some(&DECODER),
    shapes: r#"{
        "vocab_size": 152064, "hidden_size": 8192, "intermediate_size": 29568,
        "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8
    }"#,
    settings: r#"{"rms_norm_eps": 1e-5, "rope_theta": 1000000, "max_window_layers": 80}"#,
    // Whether this key reaches the text model depends on where in the file it is.
    only: r#"{"original_max_position_embeddings": null}"#,
    nested_in: Some("text_config"),
    ..Class::EMPTY
};

pub const QWEN3: Class = Class {
    name: "Qwen3ForCausalLM",
    base: Some(&DECODER),
    shapes: r#"{"head_dim": 128, "attention_bias": false}"#,
    ..Class::EMPTY
};

/// Qwen3 without its head.
pub const QWEN3_MODEL: Class = Class { name: "Qwen3Model", ..QWEN3 };

pub const QWEN3_VL: Class = Class {
    name: "Qwen3VLForConditionalGeneration",
    base: Some(&QWEN3),
    settings: r#"{"max_position_embeddings": 128000, "rope_theta": 500000}"#,
    nested_in: Some("text_config"),
    ..Class::EMPTY
};

pub const MISTRAL3: Class = Class {
    name: "Mistral3ForConditionalGeneration",
    base: Some(&DECODER),
    shapes: r#"{"vocab_size": 32000, "intermediate_size": 14336, "num_key_value_heads": 8}"#,
    settings: r#"{"max_position_embeddings": 131072}"#,
    nested_in: Some("text_config"),
    ..Class::EMPTY
};

pub const QWEN3_MOE: Class = Class {
    name: "Qwen3MoeForCausalLM",
    base: Some(&DECODER),
    shapes: r#"{
        "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
        "num_key_value_heads": 4, "attention_bias": false, "num_experts": 128,
        "moe_intermediate_size": 768, "decoder_sparse_step": 1, "mlp_only_layers": null
    }"#,
    settings: r#"{"num_experts_per_tok": 8, "norm_topk_prob": false}"#,
    aliases: &[("num_local_experts", "num_experts")],
    ..Class::EMPTY
};

/// The class that `AutoModelForCausalLM` takes for each `model_type`.
pub const BY_MODEL_TYPE: [(&str, &Class); 4] =
    [("llama", &LLAMA), ("qwen2", &QWEN2), ("qwen3", &QWEN3), ("qwen3_moe", &QWEN3_MOE)];
