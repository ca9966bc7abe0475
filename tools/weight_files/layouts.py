"""Models in their makers' layouts, from diffusers' tensors.

Only names and shapes are kept faithfully. Halves are not exchanged, so a test's expected values
come from what diffusers' converters make of the result.
"""

import re
from collections import defaultdict

import torch

Tensors = dict[str, torch.Tensor]

# Patterns and their replacements, which are applied in turn.
SD3 = {
    r"^transformer_blocks": "joint_blocks",
    r"norm1\.linear": "x_block.adaLN_modulation.1",
    r"norm1_context\.linear": "context_block.adaLN_modulation.1",
    r"(attn2?)\.to_[qkv]\.": r"x_block.\1.qkv.",
    r"(attn2?)\.to_out\.0": r"x_block.\1.proj",
    r"(attn2?)\.norm_([qk])": r"x_block.\1.ln_\2",
    r"attn\.add_[qkv]_proj": "context_block.attn.qkv",
    r"attn\.to_add_out": "context_block.attn.proj",
    r"attn\.norm_added_([qk])": r"context_block.attn.ln_\1",
    r"ff\.net": "x_block.mlp",
    r"ff_context\.net": "context_block.mlp",
    r"mlp\.0\.proj": "mlp.fc1",
    r"mlp\.2": "mlp.fc2",
    r"time_text_embed\.timestep_embedder": "t_embedder",
    r"time_text_embed\.text_embedder": "y_embedder",
    r"linear_1": "mlp.0",
    r"linear_2": "mlp.2",
    r"pos_embed\.proj": "x_embedder.proj",
    r"pos_embed\.pos_embed": "pos_embed",
    r"^proj_out": "final_layer.linear",
    r"^norm_out\.linear": "final_layer.adaLN_modulation.1",
}
FLUX = {
    r"^single_transformer_blocks": "single_blocks",
    r"^transformer_blocks": "double_blocks",
    r"^(single_blocks\.\d+)\.(attn\.to_([qkv]|qkv_mlp_proj)|proj_mlp)\.": r"\1.linear1.",
    r"^(single_blocks\.\d+)\.(attn\.to_out|proj_out)": r"\1.linear2",
    r"^(single_blocks\.\d+)\.norm\.linear": r"\1.modulation.lin",
    r"^(single_blocks\.\d+)\.attn\.norm_": r"\1.norm.",
    r"\.attn\.norm_added_": ".txt_attn.norm.",
    r"\.attn\.norm_": ".img_attn.norm.",
    r"\.norm\.q\.weight": ".norm.query_norm.scale",
    r"\.norm\.k\.weight": ".norm.key_norm.scale",
    r"\.attn\.to_[qkv]\.": ".img_attn.qkv.",
    r"\.attn\.add_[qkv]_proj": ".txt_attn.qkv",
    r"\.attn\.to_out\.0": ".img_attn.proj",
    r"\.attn\.to_add_out": ".txt_attn.proj",
    r"\.norm1\.linear": ".img_mod.lin",
    r"\.norm1_context\.linear": ".txt_mod.lin",
    r"\.ff\.": ".img_mlp.",
    r"\.ff_context\.": ".txt_mlp.",
    r"_mlp\.(net\.0\.proj|linear_in)": "_mlp.0",
    r"_mlp\.(net\.2|linear_out)": "_mlp.2",
    r"^\w+\.timestep_embedder": "time_in",
    r"^\w+\.guidance_embedder": "guidance_in",
    r"^\w+\.text_embedder": "vector_in",
    r"linear_1": "in_layer",
    r"linear_2": "out_layer",
    r"(stream_modulation\w*)\.linear": r"\1.lin",
    r"^x_embedder": "img_in",
    r"^context_embedder": "txt_in",
    r"^proj_out": "final_layer.linear",
    r"^norm_out\.linear": "final_layer.adaLN_modulation.1",
}
WAN = {
    r"^condition_embedder\.(time|text)_embedder\.linear_1": r"\1_embedding.0",
    r"^condition_embedder\.(time|text)_embedder\.linear_2": r"\1_embedding.2",
    r"^condition_embedder\.time_proj": "time_projection.1",
    r"^condition_embedder\.image_embedder": "img_emb.proj",
    r"proj\.norm1": "proj.0",
    r"proj\.ff\.net\.0\.proj": "proj.1",
    r"proj\.ff\.net\.2": "proj.3",
    r"proj\.norm2": "proj.4",
    r"add_([kv])_proj": r"\1_img",
    r"norm_added_k": "norm_k_img",
    r"^proj_out": "head.head",
    r"^scale_shift_table": "head.modulation",
    r"scale_shift_table": "modulation",
    r"\.attn1\.": ".self_attn.",
    r"\.attn2\.": ".cross_attn.",
    r"\.to_out\.0": ".o",
    r"\.to_": ".",
    r"ffn\.net\.0\.proj": "ffn.0",
    r"ffn\.net\.2": "ffn.2",
    r"\.norm2\.": ".norm3.",
}
Z_IMAGE = {
    r"^all_(x_embedder|final_layer)\.2-1": r"\1",
    r"\.to_[qkv]\.": ".qkv.",
    r"\.to_out\.0": ".out",
    r"\.norm_([qk])": r".\1_norm",
}
QWEN_21 = {r"img_mlp\.(gate_layer|proj)": "img_mlp.gate_up"}
# By the start of a model's name. The first that fits counts.
DENOISERS = {"sd3": SD3, "flux.2": FLUX, "flux": FLUX, "klein": FLUX, "wan": WAN}
DENOISERS |= {"qwen-image-2.1": QWEN_21, "qwen": {}, "z-image": Z_IMAGE}

KL = {
    r"mid_block\.resnets\.0": "mid.block_1",
    r"mid_block\.resnets\.1": "mid.block_2",
    r"mid_block\.attentions\.0\.to_out\.0": "mid.attn_1.proj_out",
    r"mid_block\.attentions\.0\.(to|group)_": "mid.attn_1.",
    r"_blocks\.(\d+)\.resnets": r".\1.block",
    r"_blocks\.(\d+)\.(up|down)samplers\.0": r".\1.\2sample",
    r"conv_shortcut": "nin_shortcut",
    r"conv_norm_out": "norm_out",
}
CAUSAL = {
    r"mid_block\.resnets\.0": "middle.0",
    r"mid_block\.attentions\.0": "middle.1",
    r"mid_block\.resnets\.1": "middle.2",
    r"\.norm1\.": ".residual.0.",
    r"\.conv1\.": ".residual.2.",
    r"\.norm2\.": ".residual.3.",
    r"\.conv2\.": ".residual.6.",
    r"conv_shortcut": "shortcut",
    r"\.conv_in": ".conv1",
    r"\.norm_out": ".head.0",
    r"\.conv_out": ".head.2",
    r"^quant_conv": "conv1",
    r"^post_quant_conv": "conv2",
    r"down_blocks": "downsamples",
}
UMT5 = {
    r"^shared": "token_embedding",
    r"^encoder\.final_layer_norm": "norm",
    r"^encoder\.block": "blocks",
    r"layer\.0\.layer_norm": "norm1",
    r"layer\.0\.SelfAttention\.relative_attention_bias": "pos_embedding.embedding",
    r"layer\.0\.SelfAttention": "attn",
    r"layer\.1\.layer_norm": "norm2",
    r"layer\.1\.DenseReluDense\.wi_0": "ffn.gate.0",
    r"layer\.1\.DenseReluDense\.wi_1": "ffn.fc1",
    r"layer\.1\.DenseReluDense\.wo": "ffn.fc2",
}


def new_name(name: str, rules: dict[str, str]) -> str:
    for old, new in rules.items():
        name = re.sub(old, new, name)
    return name


def renamed(tensors: Tensors, rules: dict[str, str]) -> Tensors:
    """Tensors that get one name are fused."""
    parts = defaultdict(list)
    for name, tensor in tensors.items():
        parts[new_name(name, rules)].append(tensor)
    return {name: torch.cat(fused) for name, fused in parts.items()}


def family_of(model: str) -> str:
    return next(family for family in DENOISERS if model.startswith(family))


def denoiser(model: str, tensors: Tensors) -> Tensors:
    return renamed(tensors, DENOISERS[family_of(model)])


def kl_vae(tensors: Tensors, blocks: int) -> Tensors:
    """Its decoder counts blocks from the output, and its attention has convolutions."""
    reversal = {
        rf"decoder\.up\.{block}\.": f"decoder.UP.{blocks - 1 - block}." for block in range(blocks)
    }
    original = renamed(tensors, KL | reversal | {"UP": "up"})
    return {name: x[..., None, None] if x.ndim == 2 else x for name, x in original.items()}


def causal_vae(tensors: Tensors, resnets: int, is_residual: bool) -> Tensors:
    """`resnets` is `num_res_blocks`. WAN 2.1's decoder is one list, and 2.2's lists are nested."""
    rules = dict(CAUSAL)
    if is_residual:
        rules[r"up_blocks"] = "upsamples"
        rules[r"(up|down)samples\.(\d+)\.resnets"] = r"\1samples.\2.\1samples"
        rules |= {"downsampler": f"downsamples.{resnets}", "upsampler": f"upsamples.{resnets + 1}"}
    for block in range(4):
        leaves = [*(f"resnets.{index}" for index in range(resnets + 1)), "upsamplers.0"]
        for index, leaf in enumerate(leaves, block * len(leaves)):
            rules[f"up_blocks.{block}.{leaf}"] = f"upsamples.{index}"
    return renamed(tensors, rules)
