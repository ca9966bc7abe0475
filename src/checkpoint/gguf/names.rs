//! transformers' names for the tensors that llama.cpp has renamed.

use super::Gguf;
use crate::checkpoint::{NamedTensors, Stored};
use crate::error::{Result, invalid};

const DECODER: [(&str, &str); 3] =
    [("token_embd", "model.embed_tokens"), ("output_norm", "model.norm"), ("output", "lm_head")];

const DECODER_LAYER: [(&str, &str); 15] = [
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_output", "self_attn.o_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
    ("ffn_gate_inp", "mlp.gate"),
    ("ffn_gate_exps", "mlp.experts.gate_proj"),
    ("ffn_up_exps", "mlp.experts.up_proj"),
    ("ffn_down_exps", "mlp.experts.down_proj"),
];

const T5: [(&str, &str); 3] = [
    ("token_embd", "shared"),
    ("enc.output_norm", "encoder.final_layer_norm"),
    ("output", "lm_head"),
];

const T5_LAYER: [(&str, &str); 10] = [
    ("attn_norm", "layer.0.layer_norm"),
    ("attn_q", "layer.0.SelfAttention.q"),
    ("attn_k", "layer.0.SelfAttention.k"),
    ("attn_v", "layer.0.SelfAttention.v"),
    ("attn_o", "layer.0.SelfAttention.o"),
    ("attn_rel_b", "layer.0.SelfAttention.relative_attention_bias"),
    ("ffn_norm", "layer.1.layer_norm"),
    ("ffn_gate", "layer.1.DenseReluDense.wi_0"),
    ("ffn_up", "layer.1.DenseReluDense.wi_1"),
    ("ffn_down", "layer.1.DenseReluDense.wo"),
];

/// Llama 3's RoPE scaling, which belongs to the configuration.
pub(super) const ROPE_FREQS: &str = "rope_freqs.weight";

/// Leaves the names of any other kind of model as they are.
pub fn to_transformers<'a>(gguf: Gguf, tensors: NamedTensors<'a>) -> Result<NamedTensors<'a>> {
    let is_t5 = tensors.contains_key("enc.output_norm.weight");
    let (outside, [theirs, ours], layer) = match is_t5 {
        true => (T5, ["enc.blk.", "encoder.block"], &T5_LAYER[..]),
        false => (DECODER, ["blk.", "model.layers"], &DECODER_LAYER[..]),
    };
    let find = |table: &[(&str, &'static str)], module: &str| {
        table.iter().find(|(known, _)| *known == module).map(|(_, name)| *name)
    };
    let rename = |name: &str| {
        let (module, ending) = name.rsplit_once('.')?;
        let Some((number, leaf)) =
            module.strip_prefix(theirs).and_then(|rest| rest.split_once('.'))
        else {
            return Some(format!("{}.{ending}", find(&outside, module)?));
        };
        let module = format!("{ours}.{number}.{}", find(layer, leaf)?);
        // Stacked experts are bare parameters.
        Some(if leaf.ends_with("_exps") { module } else { format!("{module}.{ending}") })
    };
    let is_used = |name: &str| name != ROPE_FREQS && !(is_t5 && name.starts_with("dec."));
    let used = tensors.into_iter().filter(|(name, _)| is_used(name));
    used.map(|(name, tensor)| {
        let interleaved_head_dim = interleaved_head_dim(gguf, &name, tensor)?;
        Ok((rename(&name).unwrap_or(name), Stored { interleaved_head_dim, ..tensor }))
    })
    .collect()
}

/// In `llama` alone, llama.cpp interleaves the halves of each head of the queries and keys.
fn interleaved_head_dim(gguf: Gguf, name: &str, tensor: Stored) -> Result<Option<usize>> {
    let heads = |key| gguf.setting(key).as_u64();
    let heads = match gguf.architecture() {
        "llama" if name.contains(".attn_q.") => heads("attention.head_count"),
        "llama" if name.contains(".attn_k.") => {
            heads("attention.head_count_kv").or(heads("attention.head_count"))
        }
        _ => return Ok(None),
    };
    let rows = tensor.shape.first().copied().unwrap_or(1) as u64;
    let heads = heads.filter(|&heads| rows.is_multiple_of(heads.saturating_mul(2)));
    let heads =
        heads.ok_or_else(|| invalid!("llama.attention.head_count does not fit tensor {name}"))?;
    Ok(Some((rows / heads) as usize))
}
