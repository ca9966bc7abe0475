//! What WAN's original code, and so musubi, ComfyUI and lightx2v, call the layers.

use crate::lora::KeyMap;
use crate::weights::{Alias, Module, Part};

pub const KEY_MAP: KeyMap = KeyMap {
    prefixes: &[("high_noise.", "transformer"), ("low_noise.", "transformer_2")],
    original,
    // Only WAN 2.1's I2V models have these, and their adapters are often used with the others.
    absent: &[
        "cross_attn.k_img",
        "cross_attn.v_img",
        "cross_attn.norm_k_img",
        "img_emb.proj",
        "attn2.add_k_proj",
        "attn2.add_v_proj",
        "attn2.norm_added_k",
        "condition_embedder.image_embedder",
    ],
    ..KeyMap::NONE
};

const OUTSIDE_BLOCKS: [(&str, &str, Part); 11] = [
    ("condition_embedder.time_embedder.linear_1", "time_embedding.0", Part::Whole),
    ("condition_embedder.time_embedder.linear_2", "time_embedding.2", Part::Whole),
    ("condition_embedder.time_proj", "time_projection.1", Part::Whole),
    ("condition_embedder.text_embedder.linear_1", "text_embedding.0", Part::Whole),
    ("condition_embedder.text_embedder.linear_2", "text_embedding.2", Part::Whole),
    ("condition_embedder.image_embedder.norm1", "img_emb.proj.0", Part::Whole),
    ("condition_embedder.image_embedder.ff.net.0.proj", "img_emb.proj.1", Part::Whole),
    ("condition_embedder.image_embedder.ff.net.2", "img_emb.proj.3", Part::Whole),
    ("condition_embedder.image_embedder.norm2", "img_emb.proj.4", Part::Whole),
    ("proj_out", "head.head", Part::Whole),
    ("scale_shift_table", "head.modulation", Part::Whole),
];

const IN_BLOCKS: [(&str, &str, Part); 19] = [
    ("attn1.to_q", "self_attn.q", Part::Whole),
    ("attn1.to_k", "self_attn.k", Part::Whole),
    ("attn1.to_v", "self_attn.v", Part::Whole),
    ("attn1.to_out.0", "self_attn.o", Part::Whole),
    ("attn1.norm_q", "self_attn.norm_q", Part::Whole),
    ("attn1.norm_k", "self_attn.norm_k", Part::Whole),
    ("attn2.to_q", "cross_attn.q", Part::Whole),
    ("attn2.to_k", "cross_attn.k", Part::Whole),
    ("attn2.to_v", "cross_attn.v", Part::Whole),
    ("attn2.to_out.0", "cross_attn.o", Part::Whole),
    ("attn2.norm_q", "cross_attn.norm_q", Part::Whole),
    ("attn2.norm_k", "cross_attn.norm_k", Part::Whole),
    ("attn2.add_k_proj", "cross_attn.k_img", Part::Whole),
    ("attn2.add_v_proj", "cross_attn.v_img", Part::Whole),
    ("attn2.norm_added_k", "cross_attn.norm_k_img", Part::Whole),
    ("ffn.net.0.proj", "ffn.0", Part::Whole),
    ("ffn.net.2", "ffn.2", Part::Whole),
    ("norm2", "norm3", Part::Whole),
    ("scale_shift_table", "modulation", Part::Whole),
];

fn original(module: Module) -> Option<Alias> {
    Alias::find(&OUTSIDE_BLOCKS, module.name)
        .or_else(|| Alias::in_block(["blocks"; 2], &IN_BLOCKS, module.name))
}
