"""FP8 and int8 layers as ComfyUI and Qwen write them, with the values that each stands for."""

import functools
import json
from dataclasses import dataclass, field
from typing import Any

import torch

from tools.weight_files.layouts import Tensors

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
KINDS = ("e4m3", "e5m2", "older", "newer", "by row", "listed", "int8", "convrot", "bf16")


@dataclass
class File:
    tensors: Tensors = field(default_factory=dict)
    # For `_quantization_metadata`.
    layers: dict[str, Any] = field(default_factory=dict)
    dequantized: Tensors = field(default_factory=dict)

    @property
    def metadata(self) -> dict[str, str]:
        return {
            "_quantization_metadata": json.dumps({"format_version": "1.0", "layers": self.layers})
        }

    def add(self, name: str, weight: torch.Tensor, kind: str) -> None:
        """Only a matrix can have a scale."""
        layer, weight = name.removesuffix(".weight"), weight.float()
        if kind in ("e4m3", "e5m2", "bf16") or weight.ndim != 2:
            stored = weight.to({"e4m3": E4M3, "e5m2": E5M2}.get(kind, torch.bfloat16))
            self.tensors[name], self.dequantized[name] = stored, stored.float()
            return
        is_integer = kind in ("int8", "convrot")
        settings: dict[str, Any] = {"format": "int8_tensorwise" if is_integer else "float8_e4m3fn"}
        rotation = torch.eye(weight.shape[1])
        sizes = [size for size in (256, 64, 16, 4) if weight.shape[1] % size == 0]
        if kind == "convrot" and sizes:
            settings |= {"convrot": True, "convrot_groupsize": sizes[0]}
            rotation = torch.block_diag(*[hadamard(sizes[0])] * (weight.shape[1] // sizes[0]))
        weight = weight @ rotation
        largest = (
            weight.abs().amax(1, keepdim=True)
            if is_integer or kind == "by row"
            else weight.abs().max()
        )
        scale = largest / (127 if is_integer else 448)
        stored = (
            (weight / scale).round().to(torch.int8) if is_integer else (weight / scale).to(E4M3)
        )
        self.tensors[name], self.dequantized[name] = stored, (stored.float() * scale) @ rotation
        if kind == "older":
            self.tensors |= {
                f"{layer}.scale_weight": scale,
                f"{layer}.scale_input": torch.tensor(3.0),
            }
            self.tensors["scaled_fp8"] = torch.empty(0, dtype=E4M3)
            return
        self.tensors |= {f"{layer}.weight_scale": scale, f"{layer}.input_scale": torch.tensor(3.0)}
        if kind == "listed":
            self.layers[layer] = settings
        else:
            self.tensors[f"{layer}.comfy_quant"] = torch.tensor(
                [*json.dumps(settings).encode()], dtype=torch.uint8
            )


def hadamard(size: int) -> torch.Tensor:
    base = 0.5 - torch.eye(4).flip(0)
    return functools.reduce(torch.kron, [base] * ((size.bit_length() - 1) // 2))


def mixed(tensors: Tensors, kinds: tuple[str, ...] = KINDS) -> File:
    """The matrices take the kinds in turn, and so do the other tensors."""
    file = File()
    for index, name in enumerate(sorted(tensors, key=lambda name: tensors[name].ndim != 2)):
        file.add(name, tensors[name], kinds[index % len(kinds)])
    return file


def in_blocks(tensors: Tensors, side: int) -> File:
    """Qwen3's layout. Its embeddings, head and routers stay plain."""
    file = File(dict(tensors), {}, {name: x.float() for name, x in tensors.items()})
    for name, weight in tensors.items():
        if name.endswith("_proj.weight"):
            pooled = torch.nn.functional.max_pool2d(
                weight.float().abs()[None], side, ceil_mode=True
            )
            scales = pooled[0] / 448
            spread = torch.kron(scales, torch.ones(side, side))[: len(weight), : weight.shape[1]]
            stored = (weight / spread).to(E4M3)
            file.tensors |= {name: stored, f"{name}_scale_inv": scales}
            file.dequantized[name] = stored.float() * spread
    return file
