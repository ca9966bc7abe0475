//! What Stability's own code, and so kohya and ComfyUI, call SD3's layers.

use crate::lora::KeyMap;
use crate::weights::{Alias, Module, Part};

pub const KEY_MAP: KeyMap = KeyMap {
    prefixes: &[
        ("lora_te1_", "text_encoder"),
        ("lora_te2_", "text_encoder_2"),
        ("lora_te3_", "text_encoder_3"),
        ("text_encoders.clip_l.transformer.", "text_encoder"),
        ("text_encoders.clip_g.transformer.", "text_encoder_2"),
        ("text_encoders.t5xxl.transformer.", "text_encoder_3"),
    ],
    original,
    ..KeyMap::NONE
};

const OUTSIDE_BLOCKS: [(&str, &str, Part); 8] = [
    ("pos_embed.pos_embed", "pos_embed", Part::Whole),
    ("pos_embed.proj", "x_embedder.proj", Part::Whole),
    ("time_text_embed.timestep_embedder.linear_1", "t_embedder.mlp.0", Part::Whole),
    ("time_text_embed.timestep_embedder.linear_2", "t_embedder.mlp.2", Part::Whole),
    ("time_text_embed.text_embedder.linear_1", "y_embedder.mlp.0", Part::Whole),
    ("time_text_embed.text_embedder.linear_2", "y_embedder.mlp.2", Part::Whole),
    ("norm_out.linear", "final_layer.adaLN_modulation.1", Part::Swapped),
    ("proj_out", "final_layer.linear", Part::Whole),
];

const IN_BLOCKS: [(&str, &str, Part); 24] = [
    ("attn.to_q", "x_block.attn.qkv", Part::qkv(0)),
    ("attn.to_k", "x_block.attn.qkv", Part::qkv(1)),
    ("attn.to_v", "x_block.attn.qkv", Part::qkv(2)),
    ("attn.to_out.0", "x_block.attn.proj", Part::Whole),
    ("attn2.to_q", "x_block.attn2.qkv", Part::qkv(0)),
    ("attn2.to_k", "x_block.attn2.qkv", Part::qkv(1)),
    ("attn2.to_v", "x_block.attn2.qkv", Part::qkv(2)),
    ("attn2.to_out.0", "x_block.attn2.proj", Part::Whole),
    ("attn.norm_q", "x_block.attn.ln_q", Part::Whole),
    ("attn.norm_k", "x_block.attn.ln_k", Part::Whole),
    ("attn2.norm_q", "x_block.attn2.ln_q", Part::Whole),
    ("attn2.norm_k", "x_block.attn2.ln_k", Part::Whole),
    ("ff.net.0.proj", "x_block.mlp.fc1", Part::Whole),
    ("ff.net.2", "x_block.mlp.fc2", Part::Whole),
    ("norm1.linear", "x_block.adaLN_modulation.1", Part::Whole),
    ("attn.add_q_proj", "context_block.attn.qkv", Part::qkv(0)),
    ("attn.add_k_proj", "context_block.attn.qkv", Part::qkv(1)),
    ("attn.add_v_proj", "context_block.attn.qkv", Part::qkv(2)),
    ("attn.to_add_out", "context_block.attn.proj", Part::Whole),
    ("attn.norm_added_q", "context_block.attn.ln_q", Part::Whole),
    ("attn.norm_added_k", "context_block.attn.ln_k", Part::Whole),
    ("ff_context.net.0.proj", "context_block.mlp.fc1", Part::Whole),
    ("ff_context.net.2", "context_block.mlp.fc2", Part::Whole),
    ("norm1_context.linear", "context_block.adaLN_modulation.1", Part::Whole),
];

fn original(module: Module) -> Option<Alias> {
    let in_block =
        || Alias::in_block(["transformer_blocks", "joint_blocks"], &IN_BLOCKS, module.name);
    let original = Alias::find(&OUTSIDE_BLOCKS, module.name).or_else(in_block)?;
    // The last block's text AdaLN has only a shift and a scale, which diffusers swaps.
    let is_last_block =
        module.name.ends_with("norm1_context.linear") && module.shape[0] == 2 * module.shape[1];
    Some(if is_last_block { Alias { part: Part::Swapped, ..original } } else { original })
}
