//! What Black Forest Labs' own code, and so kohya and ComfyUI, call the layers of FLUX.1 and FLUX.2.

use crate::lora::KeyMap;
use crate::weights::{Alias, Module, Part};

pub const KEY_MAP: KeyMap = KeyMap {
    prefixes: &[
        ("lora_te1_", "text_encoder"),
        ("lora_te_", "text_encoder"),
        ("lora_te2_", "text_encoder_2"),
        ("lora_te3_", "text_encoder_2"),
        ("text_encoders.clip_l.transformer.", "text_encoder"),
        ("text_encoders.t5xxl.transformer.", "text_encoder_2"),
    ],
    original,
    extra: xlabs,
    // ComfyUI's CLIP has it, though FLUX never uses it.
    absent: &["text_projection"],
};

/// `linear1` fuses q, k and v with the MLP's input projection, which is four times as large.
const fn beside_mlp(index: usize) -> Part {
    Part::Fused { index, of: 7 }
}

const OUTSIDE_BLOCKS: [(&str, &str, Part); 17] = [
    ("x_embedder", "img_in", Part::Whole),
    ("context_embedder", "txt_in", Part::Whole),
    ("time_text_embed.timestep_embedder.linear_1", "time_in.in_layer", Part::Whole),
    ("time_text_embed.timestep_embedder.linear_2", "time_in.out_layer", Part::Whole),
    ("time_text_embed.guidance_embedder.linear_1", "guidance_in.in_layer", Part::Whole),
    ("time_text_embed.guidance_embedder.linear_2", "guidance_in.out_layer", Part::Whole),
    ("time_text_embed.text_embedder.linear_1", "vector_in.in_layer", Part::Whole),
    ("time_text_embed.text_embedder.linear_2", "vector_in.out_layer", Part::Whole),
    ("time_guidance_embed.timestep_embedder.linear_1", "time_in.in_layer", Part::Whole),
    ("time_guidance_embed.timestep_embedder.linear_2", "time_in.out_layer", Part::Whole),
    ("time_guidance_embed.guidance_embedder.linear_1", "guidance_in.in_layer", Part::Whole),
    ("time_guidance_embed.guidance_embedder.linear_2", "guidance_in.out_layer", Part::Whole),
    ("double_stream_modulation_img.linear", "double_stream_modulation_img.lin", Part::Whole),
    ("double_stream_modulation_txt.linear", "double_stream_modulation_txt.lin", Part::Whole),
    ("single_stream_modulation.linear", "single_stream_modulation.lin", Part::Whole),
    ("norm_out.linear", "final_layer.adaLN_modulation.1", Part::Swapped),
    ("proj_out", "final_layer.linear", Part::Whole),
];

const IN_DOUBLE_BLOCKS: [(&str, &str, Part); 22] = [
    ("attn.to_q", "img_attn.qkv", Part::qkv(0)),
    ("attn.to_k", "img_attn.qkv", Part::qkv(1)),
    ("attn.to_v", "img_attn.qkv", Part::qkv(2)),
    ("attn.to_out.0", "img_attn.proj", Part::Whole),
    ("attn.add_q_proj", "txt_attn.qkv", Part::qkv(0)),
    ("attn.add_k_proj", "txt_attn.qkv", Part::qkv(1)),
    ("attn.add_v_proj", "txt_attn.qkv", Part::qkv(2)),
    ("attn.to_add_out", "txt_attn.proj", Part::Whole),
    ("ff.net.0.proj", "img_mlp.0", Part::Whole),
    ("ff.net.2", "img_mlp.2", Part::Whole),
    ("ff.linear_in", "img_mlp.0", Part::Whole),
    ("ff.linear_out", "img_mlp.2", Part::Whole),
    ("ff_context.net.0.proj", "txt_mlp.0", Part::Whole),
    ("ff_context.net.2", "txt_mlp.2", Part::Whole),
    ("ff_context.linear_in", "txt_mlp.0", Part::Whole),
    ("ff_context.linear_out", "txt_mlp.2", Part::Whole),
    ("attn.norm_q", "img_attn.norm.query_norm", Part::Whole),
    ("attn.norm_k", "img_attn.norm.key_norm", Part::Whole),
    ("attn.norm_added_q", "txt_attn.norm.query_norm", Part::Whole),
    ("attn.norm_added_k", "txt_attn.norm.key_norm", Part::Whole),
    ("norm1.linear", "img_mod.lin", Part::Whole),
    ("norm1_context.linear", "txt_mod.lin", Part::Whole),
];

const IN_SINGLE_BLOCKS: [(&str, &str, Part); 10] = [
    ("attn.to_q", "linear1", beside_mlp(0)),
    ("attn.to_k", "linear1", beside_mlp(1)),
    ("attn.to_v", "linear1", beside_mlp(2)),
    ("proj_mlp", "linear1", Part::After { multiple: 3 }),
    ("proj_out", "linear2", Part::Whole),
    ("attn.norm_q", "norm.query_norm", Part::Whole),
    ("attn.norm_k", "norm.key_norm", Part::Whole),
    ("norm.linear", "modulation.lin", Part::Whole),
    ("attn.to_qkv_mlp_proj", "linear1", Part::Whole),
    ("attn.to_out", "linear2", Part::Whole),
];

/// XLabs keeps its LoRA matrices in attention processors, where 1 is the image and 2 the text.
const XLABS_IN_DOUBLE_BLOCKS: [(&str, &str, Part); 8] = [
    ("attn.to_q", "processor.qkv_lora1", Part::qkv(0)),
    ("attn.to_k", "processor.qkv_lora1", Part::qkv(1)),
    ("attn.to_v", "processor.qkv_lora1", Part::qkv(2)),
    ("attn.to_out.0", "processor.proj_lora1", Part::Whole),
    ("attn.add_q_proj", "processor.qkv_lora2", Part::qkv(0)),
    ("attn.add_k_proj", "processor.qkv_lora2", Part::qkv(1)),
    ("attn.add_v_proj", "processor.qkv_lora2", Part::qkv(2)),
    ("attn.to_add_out", "processor.proj_lora2", Part::Whole),
];

const XLABS_IN_SINGLE_BLOCKS: [(&str, &str, Part); 4] = [
    ("attn.to_q", "processor.qkv_lora", Part::qkv(0)),
    ("attn.to_k", "processor.qkv_lora", Part::qkv(1)),
    ("attn.to_v", "processor.qkv_lora", Part::qkv(2)),
    ("proj_out", "processor.proj_lora", Part::Whole),
];

const DOUBLE_BLOCKS: [&str; 2] = ["transformer_blocks", "double_blocks"];
const SINGLE_BLOCKS: [&str; 2] = ["single_transformer_blocks", "single_blocks"];

fn original(module: Module) -> Option<Alias> {
    Alias::find(&OUTSIDE_BLOCKS, module.name)
        .or_else(|| Alias::in_block(DOUBLE_BLOCKS, &IN_DOUBLE_BLOCKS, module.name))
        .or_else(|| Alias::in_block(SINGLE_BLOCKS, &IN_SINGLE_BLOCKS, module.name))
}

fn xlabs(module: Module) -> Option<Alias> {
    Alias::in_block(DOUBLE_BLOCKS, &XLABS_IN_DOUBLE_BLOCKS, module.name)
        .or_else(|| Alias::in_block(SINGLE_BLOCKS, &XLABS_IN_SINGLE_BLOCKS, module.name))
}
