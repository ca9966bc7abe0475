"""GGUFs as city96, stable-diffusion.cpp and llama.cpp write them, by gguf's writer and names."""

import json
import math
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file

from tools.weight_files.layouts import Tensors

# Gives a tensor's type from its name and its values.
Choose = Callable[[str, torch.Tensor], Type]

# For each K type: where its f16 scales lie, and values for them that give weights a spread near 1.
K_SCALES = {
    Type.Q2_K: {80: 0.08, 82: 0.12},
    Type.Q3_K: {108: 0.023},
    Type.Q4_K: {0: 0.004, 2: 0.03},
    Type.Q5_K: {0: 0.002, 2: 0.031},
    Type.Q6_K: {208: 0.0007},
}


def only(kind: Type) -> Choose:
    """As converters do, it leaves in f32 whatever is no matrix of whole blocks."""
    size = gguf.GGML_QUANT_SIZES[kind][0]
    return lambda _, x: (
        kind if x.ndim in (2, 3) and len(x) > 1 and x.shape[-1] % size == 0 else Type.F32
    )


def encode(name: str, values: torch.Tensor, kind: Type) -> Any:
    """gguf cannot write K types, so those get random blocks with the values' spread."""
    if kind not in K_SCALES:
        return gguf.quants.quantize(values.float().numpy(), kind)
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    random = np.random.default_rng(zlib.crc32(name.encode()))
    blocks = random.integers(256, size=(values.numel() // size, block_bytes), dtype=np.uint8)
    factors = float(values.std()) * random.uniform(0.5, 1.5, (len(blocks), 1))
    for start, scale in K_SCALES[kind].items():
        blocks[:, start : start + 2] = (scale * factors).astype(np.float16).view(np.uint8)
    return blocks.reshape(*values.shape[:-1], -1)


def write(writer: gguf.GGUFWriter, tensors: Tensors, choose: Choose) -> Tensors:
    """Returns what `gguf.dequantize` reads back."""
    dequantized = {}
    for name, values in tensors.items():
        kind = choose(name, values)
        stored = encode(name, values, kind)
        writer.add_tensor(name, stored, raw_dtype=kind)
        dequantized[name] = torch.tensor(gguf.dequantize(stored, kind), dtype=torch.float32)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return dequantized


def llama_cpp_names(architecture: str, names: list[str], layers: int) -> dict[str, str]:
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table = gguf.get_tensor_name_map(number, layers)
    found = {name: table.get_name(name, try_suffixes=(".weight", ".bias")) for name in names}
    return {name: theirs for name, theirs in found.items() if theirs}


def add_settings(writer: gguf.GGUFWriter, config: dict[str, Any], head_dim: int) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    if "num_experts" in config:
        writer.add_expert_count(config["num_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
    scaling = config.get("rope_scaling") or {}
    if (kind := scaling.get("rope_type", scaling.get("type"))) in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(scaling["factor"])
        if original := scaling.get("original_max_position_embeddings"):
            writer.add_rope_scaling_orig_ctx_len(original)


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path, vocab_size: int, pre: str) -> None:
    file = json.loads((folder / "tokenizer.json").read_text())
    tokens = [f"[PAD{index}]" for index in range(vocab_size)]
    types = [gguf.TokenType.UNUSED] * vocab_size
    for token, index in file["model"]["vocab"].items():
        tokens[index], types[index] = token, gguf.TokenType.NORMAL
    for added in file["added_tokens"]:
        tokens[added["id"]] = added["content"]
        types[added["id"]] = (
            gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        )
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def write_language_model(
    folder: Path, path: Path, choose: Choose, pre: str, extra: Tensors | None = None, **options: Any
) -> Tensors:
    """Converts a folder of transformers. Returns the dequantized weights, by its names there."""
    config = json.loads((folder / "config.json").read_text())
    architecture = config["model_type"].replace("_", "")
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, architecture, **options)
    add_settings(writer, config, head_dim)
    add_tokenizer(writer, folder, config["vocab_size"], pre)

    weights = load_file(folder / "model.safetensors")
    # The tensors that each of llama.cpp's holds, and the order of its rows.
    groups: dict[str, list[str]] = {}
    for name in sorted(weights, key=lambda name: (len(name), name)):
        layer, is_expert, rest = name.partition(".experts.")
        groups.setdefault(
            f"{layer}.experts.{rest.partition('.')[2]}" if is_expert else name, []
        ).append(name)
    names = llama_cpp_names(architecture, list(groups), config["num_hidden_layers"])

    def order(name: str) -> torch.Tensor:
        rows = torch.arange(len(weights[name]))
        is_interleaved = architecture == "llama" and (".q_proj." in name or ".k_proj." in name)
        return rows.view(-1, 2, head_dim // 2).transpose(1, 2).flatten() if is_interleaved else rows

    tensors = {}
    for group, members in groups.items():
        stacked = torch.stack([weights[name][order(name)] for name in members])
        tensors[names[group]] = stacked if len(members) > 1 else stacked[0]
    read = write(writer, tensors | (extra or {}), choose)
    return {
        name: values[order(name).argsort()]
        for group, members in groups.items()
        for name, values in zip(
            members, read[names[group]].view(-1, *weights[members[0]].shape), strict=True
        )
    }


def fold_axes(tensors: Tensors) -> Tensors:
    """As stable-diffusion.cpp folds a fifth axis, and llama.cpp's quantizer drops leading ones."""
    folded = {name: x.flatten(0, 1) if x.ndim == 5 else x for name, x in tensors.items()}
    return {
        name: x[0] if x.ndim > 1 and math.prod(x.shape[1:]) == x.numel() else x
        for name, x in folded.items()
    }
