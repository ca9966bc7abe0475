"""Builds random LoRA adapters for the tests, the soak and the benchmarks."""

from collections.abc import Mapping, Sequence

import torch

PEFT_CONFIG = {"r": 2, "lora_alpha": 4}


def random_lora(
    shapes: Mapping[str, Sequence[int]],
    rank: int = PEFT_CONFIG["r"],
    *,
    a_std: float = 1.0,
    b_std: float = 1.0,
    seed: int = 0,
) -> dict[str, torch.Tensor]:
    """`shapes` gives `[out_features, in_features]` for each layer, by its name or its weight's.

    Returns A and then B for each layer, under the keys that PEFT saves.
    """
    generator = torch.Generator().manual_seed(seed)
    tensors: dict[str, torch.Tensor] = {}
    for name, (out_features, in_features) in shapes.items():
        layer = name.removesuffix(".weight")
        lora_a = a_std * torch.randn(rank, in_features, generator=generator)
        lora_b = b_std * torch.randn(out_features, rank, generator=generator)
        tensors |= {f"{layer}.lora_A.weight": lora_a, f"{layer}.lora_B.weight": lora_b}
    return tensors


def shapes_of(weights: Mapping[str, torch.Tensor], *layers: str) -> dict[str, torch.Size]:
    """The shapes of the weights whose layer's name ends with one of `layers`."""
    endings = tuple(f"{layer}.weight" for layer in layers)
    return {name: weight.shape for name, weight in weights.items() if name.endswith(endings)}
