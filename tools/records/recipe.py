"""Random checkpoints from a recipe that the Rust tests follow too (tests/suite/twin.rs).

A checkpoint's `weights.json` lists its weight files with their types, tensor names and shapes.
Every value follows from those, so no weights need be committed.
"""

import hashlib
import json
import math
import string
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import T5Tokenizer

from tools.records import published
from tools.records.files import write_json
from tools.vocabulary import EOS, write_clip_tokenizer

DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
WORDS = ("a", "red", "circle", "two", "blue", "cats", "on", "the", "moon", "blurry")
PIECE = 1 << 22


def uniform(key: str, count: int) -> torch.Tensor:
    """SplitMix64 from the first eight bytes of SHA-256(key), as multiples of 2⁻²³ in [-1, 1)."""
    seed = np.uint64(int.from_bytes(hashlib.sha256(key.encode()).digest()[:8], "little"))
    values = np.empty(count, np.float32)
    for start in range(0, count, PIECE):
        steps = np.arange(start + 1, min(start + PIECE, count) + 1, dtype=np.uint64)
        z = seed + steps * np.uint64(0x9E3779B97F4A7C15)
        z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
        values[start : start + PIECE] = ((z ^ (z >> 31)) >> 40).astype(np.float32) / 2**23 - 1
    return torch.from_numpy(values)


def tensor(file: str, name: str, shape: list[int]) -> torch.Tensor:
    """Every tensor is random, norm weights and position tables too, at a size that keeps
    activations near 1."""
    values = uniform(f"{file}/{name}", math.prod(shape)).view(shape)
    if len(shape) == 1:
        return values * 0.25 + (1.0 if name.endswith("weight") else 0.0)
    if name.endswith(("embedding.weight", "shared.weight", "pos_embed", "attention_bias.weight")):
        return values
    # T5 does not scale its scores, so its queries start small.
    gain = 0.25 if name.endswith(".q.weight") else 1.0
    return values * (gain * math.sqrt(3 / math.prod(shape[1:])))


def write_weights(folder: Path) -> None:
    for file, listed in json.loads((folder / "weights.json").read_text()).items():
        shapes = listed["tensors"].items()
        dtype = DTYPES[listed["dtype"]]
        tensors = {name: tensor(file, name, shape).to(dtype) for name, shape in shapes}
        save_file(tensors, folder / file, metadata={"format": "pt"})


def write_tokenizers(folder: Path) -> tuple[int, int]:
    """Returns the sizes of the CLIP and T5 vocabularies."""
    write_clip_tokenizer(folder / "tokenizer", WORDS, 77, pad=EOS)
    clip = write_clip_tokenizer(folder / "tokenizer_2", WORDS, 77, pad="!")
    pieces = [(special, 0.0) for special in ("<pad>", "</s>", "<unk>")]
    pieces += [("▁" + word, -3.0) for word in WORDS]
    pieces += [(letter, -5.0) for letter in "▁" + string.ascii_lowercase]
    T5Tokenizer(vocab=pieces, extra_ids=0).save_pretrained(folder / "tokenizer_3")
    return clip, len(pieces)


class Layout:
    """Writes all of a checkpoint but its tokenizers and weights."""

    def __init__(self, folder: Path, configs: dict[str, published.Config]) -> None:
        self.folder, self.configs = folder, configs
        self.files: dict[str, Any] = {}
        index: dict[str, Any] = {
            "_class_name": "StableDiffusion3Pipeline",
            "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"],
            "tokenizer": ["transformers", "CLIPTokenizer"],
            "tokenizer_2": ["transformers", "CLIPTokenizer"],
            "tokenizer_3": ["transformers", "T5TokenizerFast"],
        }
        for name, config in configs.items():
            write_json(folder / name / "config.json", config)
            ours = "_class_name" in config
            kind = config["_class_name"] if ours else config["architectures"][0]
            index[name] = ["diffusers" if ours else "transformers", kind]
        if "text_encoder_3" not in configs:
            index["text_encoder_3"] = index["tokenizer_3"] = [None, None]
        write_json(folder / "model_index.json", index)
        write_json(folder / "scheduler/scheduler_config.json", published.SCHEDULER)

    def add(self, component: str, dtype: str, shards: int = 1, variant: str = "") -> None:
        config = self.configs[component]
        stem = "diffusion_pytorch_model" if "_class_name" in config else "model"
        shapes = list(published.stored_shapes(config).items())
        places: dict[str, str] = {}
        for shard in range(shards):
            number = f"-{shard + 1:05}-of-{shards:05}" if shards > 1 else ""
            file, own = f"{stem}{variant}{number}.safetensors", dict(shapes[shard::shards])
            self.files[f"{component}/{file}"] = {"dtype": dtype, "tensors": own}
            places |= dict.fromkeys(own, file)
        if shards > 1:
            index = self.folder / component / f"{stem}.safetensors.index{variant}.json"
            write_json(index, {"metadata": {}, "weight_map": places})
        write_json(self.folder / "weights.json", self.files)
