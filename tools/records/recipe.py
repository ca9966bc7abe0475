"""Random checkpoints from a recipe that the Rust tests follow too (tests/suite/twin.rs).

A checkpoint's `weights.json` lists its weight files with their types, tensor names and shapes.
Every value follows from those, so no weights need be committed.
"""

import functools
import hashlib
import json
import math
import string
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import T5Tokenizer

from tools import vocabulary
from tools.records import published
from tools.records.files import write_json
from tools.records.models import Model

DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
WORDS = ("a", "red", "circle", "two", "blue", "cats", "on", "the", "moon", "blurry")
# With a token for each of these, Qwen-Image's template has its real length.
TEMPLATE_WORDS = (
    "system user assistant Describe the image by detailing color shape size texture quantity text "
    "spatial relationships of objects and background"
)
# With these, FLUX.2-dev's template leaves room for padding in a short sequence.
MISTRAL_WORDS = (
    "reasons about image descriptions structured responses focusing object relationships "
    "attribution actions without speculation"
)
# What Qwen3-VL's template makes of a system's turn.
SYSTEM_TURN = "<|im_start|>system\n{{ messages[0].content[0].text }}<|im_end|>{{ '\\n' }}"
# Z-Image asks for thinking, and Qwen3's template then writes no block for it.
THINKING_CHAT = vocabulary.QWEN_CHAT.replace("<think>", "{% if not enable_thinking %}<think>")
THINKING_CHAT += "{% endif %}"
EMBEDDINGS = ("embedding.weight", "shared.weight", "pos_embed", "attention_bias.weight")
CHUNK = 1 << 22
Draw = Callable[[str, int], torch.Tensor]


def uniform(key: str, count: int) -> torch.Tensor:
    """SplitMix64 from the first eight bytes of SHA-256(key), as multiples of 2⁻²³ in [-1, 1)."""
    seed = np.uint64(int.from_bytes(hashlib.sha256(key.encode()).digest()[:8], "little"))
    values = np.empty(count, np.float32)
    for start in range(0, count, CHUNK):
        steps = np.arange(start + 1, min(start + CHUNK, count) + 1, dtype=np.uint64)
        z = seed + steps * np.uint64(0x9E3779B97F4A7C15)
        z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
        values[start : start + CHUNK] = ((z ^ (z >> 31)) >> 40).astype(np.float32) / 2**23 - 1
    return torch.from_numpy(values)


@functools.cache
def pool() -> torch.Tensor:
    """Its length is prime, so that no two rows of a matrix start at one place in it."""
    return uniform("pool", 16_777_213)


def pooled(key: str, count: int) -> torch.Tensor:
    """For billions of values, which `uniform` takes minutes over: one pool, again and again."""
    start = int.from_bytes(hashlib.sha256(key.encode()).digest()[:3], "little")
    if start + count <= len(pool()):
        return pool()[start : start + count].clone()
    return pool().repeat((start + count) // len(pool()) + 1)[start : start + count]


def tensor(file: str, name: str, shape: list[int], draw: Draw = uniform) -> torch.Tensor:
    """Every tensor is random, norm weights and position embeddings too, at a size that keeps
    activations near 1."""
    values = draw(f"{file}/{name}", math.prod(shape)).view(shape)
    if len(shape) <= 1 or name.endswith("gamma"):
        return values * 0.25 + (1.0 if name.endswith(("weight", "gamma", "running_var")) else 0.0)
    if name.endswith((*EMBEDDINGS, "embed_tokens.weight")) and "patch" not in name:
        return values
    # T5 does not scale its scores, so its queries start small.
    gain = 0.25 if name.endswith(".q.weight") else 1.0
    return values * (gain * math.sqrt(3 / math.prod(shape[1:])))


def write_file(folder: Path, file: str, listed: dict[str, Any], draw: Draw = uniform) -> None:
    dtype, shapes = DTYPES[listed["dtype"]], listed["tensors"].items()
    tensors = {name: tensor(file, name, shape, draw).to(dtype) for name, shape in shapes}
    if "bn.num_batches_tracked" in tensors:
        tensors["bn.num_batches_tracked"] = torch.tensor(0)
    save_file(tensors, folder / file, metadata={"format": "pt"})


def write_weights(folder: Path, draw: Draw = uniform) -> None:
    for file, listed in json.loads((folder / "weights.json").read_text()).items():
        write_file(folder, file, listed, draw)


def write_tokenizer(folder: Path, kind: str) -> int:
    """Returns the size of its vocabulary."""
    if kind == "clip":
        return vocabulary.write_clip_tokenizer(
            folder, WORDS, 77, pad="!" if folder.name.endswith("2") else vocabulary.EOS
        )
    if kind == "mistral":
        tokens, merges = vocabulary.learn_byte_level([*MISTRAL_WORDS.split(), *WORDS])
        return vocabulary.write_mistral_files(folder, tokens, merges, r" ?\w+|\s+|.", 20)
    if kind == "qwen":
        words = [*TEMPLATE_WORDS.split(), *WORDS]
        return vocabulary.write_qwen_files(folder, *vocabulary.learn_byte_level(words))
    pieces = [(special, 0.0) for special in ("<pad>", "</s>", "<unk>")]
    pieces += [("▁" + word, -3.0) for word in WORDS]
    pieces += [(letter, -5.0) for letter in "▁" + string.ascii_lowercase]
    T5Tokenizer(vocab=pieces, extra_ids=0).save_pretrained(folder)
    whole = folder / "tokenizer.json"
    write_json(whole, json.loads(whole.read_text()))
    return len(pieces)


class Layout:
    """Writes all of a checkpoint but its weights."""

    def __init__(self, folder: Path, model: Model, fit_vocabularies: bool = False) -> None:
        for name, kind in published.tokenizers(model).items():
            size = write_tokenizer(folder / name, kind)
            fitted = {"vocab_size": size}
            if model.pipeline == "ZImagePipeline":
                (folder / name / "chat_template.jinja").write_text(THINKING_CHAT)
            if name == "processor":
                video = {"video_processor_type": "Qwen2VLVideoProcessor"}
                write_json(folder / name / "video_preprocessor_config.json", video)
                (folder / name / "chat_template.jinja").write_text(SYSTEM_TURN)
                added = [f"<|{name}|>" for name in vocabulary.QWEN_MARKERS.split()]
                added += vocabulary.QWEN_TAGS.split()
                fitted["image_token_id"] = size - len(added) + added.index("<|image_pad|>")
            if fit_vocabularies:
                encoder = name.replace("tokenizer", "text_encoder").replace(
                    "processor", "text_encoder"
                )
                model = model.changed({encoder: fitted})
        self.folder, self.configs = folder, model.components
        self.files: dict[str, Any] = {}
        for file, config in published.configurations(model).items():
            write_json(folder / file, config)

    def add(self, component: str, dtype: str, shards: int = 1, variant: str = "") -> None:
        config = self.configs[component]
        stem = "diffusion_pytorch_model" if "_class_name" in config else "model"
        shapes = list(published.stored_shapes(config).items())
        places: dict[str, str] = {}
        for shard in range(shards):
            number = f"-{shard + 1:05}-of-{shards:05}" if shards > 1 else ""
            file, tensors = f"{stem}{variant}{number}.safetensors", dict(shapes[shard::shards])
            self.files[f"{component}/{file}"] = {"dtype": dtype, "tensors": tensors}
            places |= dict.fromkeys(tensors, file)
        if shards > 1:
            index = self.folder / component / f"{stem}.safetensors.index{variant}.json"
            write_json(index, {"metadata": {}, "weight_map": places})
        write_json(self.folder / "weights.json", self.files)
