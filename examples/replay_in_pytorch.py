"""Scores a rollflow trajectory in PyTorch, as a trainer would, and prints the drift.

rollflow rollout --prompt "a red circle" -n 4 --sde flow --outputs conditions -o group.safetensors
python examples/replay_in_pytorch.py group.safetensors assets/demo
"""

import argparse
import json
import math
from pathlib import Path
from typing import Any

import torch
from diffusers import SD3Transformer2DModel
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor


def velocity(
    model: Any, x: Tensor, timestep: Tensor, conditions: list[tuple[Tensor, Tensor]], scale: float
) -> Tensor:
    """`conditions` holds (embeds, pooled) for the prompts, then for the negative prompts."""

    def predict(embeds: Tensor, pooled: Tensor) -> Tensor:
        return torch.as_tensor(model(x, embeds, pooled, timestep.expand(len(x))).sample)

    conditional = predict(*conditions[0])
    if scale <= 1:
        return conditional
    unconditional = predict(*conditions[1])
    return unconditional + scale * (conditional - unconditional)


def transition(
    rule: str, eta: float, sigmas: Tensor, step: int, x: Tensor, v: Tensor
) -> tuple[Tensor, Tensor]:
    """The mean and standard deviation of the next latent."""
    sigma, following = sigmas[step], sigmas[step + 1]
    if rule == "cps":
        std = following * math.sin(eta * math.pi / 2)
        picture, noise = x - sigma * v, x + (1 - sigma) * v
        return picture * (1 - following) + noise * (following**2 - std**2).sqrt(), std
    g = torch.tensor(eta)
    if rule == "flow":
        g = (sigma / (1 - (sigmas[1] if sigma == 1 else sigma))).sqrt() * eta
    d = following - sigma
    mean = x * (1 + g**2 / (2 * sigma) * d) + v * (1 + g**2 * (1 - sigma) / (2 * sigma)) * d
    return mean, g * (-d).sqrt()


def log_prob(x: Tensor, mean: Tensor, std: Tensor, constants: bool) -> Tensor:
    scores = -((x - mean) ** 2)
    if constants:
        scores = scores / (2 * std**2) - std.log() - 0.5 * math.log(2 * math.pi)
    return scores.flatten(1).mean(1)


@torch.no_grad()
def drift(trajectory: Path, checkpoint: Path, dtype: torch.dtype = torch.float32) -> Tensor:
    """The absolute difference of each log-probability from the rollout's."""
    with safe_open(trajectory, "pt") as file:
        request = json.loads(file.metadata()["rollflow"])["request"]
    if "skip_layer_guidance" in request:
        raise ValueError("this example does not apply skip-layer guidance")
    tensors, sde = load_file(trajectory), request["sde"]
    model = SD3Transformer2DModel.from_pretrained(checkpoint / "transformer").to(dtype)
    rows = tensors["prompt_index"]
    conditions = [
        (tensors[f"{side}.embeds"][rows].to(dtype), tensors[f"{side}.pooled"][rows].to(dtype))
        for side in ("conditions", "negative")
        if f"{side}.embeds" in tensors
    ]
    latents = dict(
        zip(tensors["positions"].tolist(), tensors["latents"].to(dtype).unbind(1), strict=True)
    )
    sigmas, scores = tensors["sigmas"].to(dtype), []
    for step in tensors["sde_steps"].tolist():
        x = latents[step]
        v = velocity(model, x, tensors["timesteps"][step], conditions, request["cfg_scale"])
        mean, std = transition(sde["rule"], sde["noise_level"], sigmas, step, x, v)
        scores.append(log_prob(latents[step + 1], mean, std, sde["constants"]))
    return (torch.stack(scores, 1) - tensors["log_probs"]).abs()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trajectory", type=Path)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--f64", action="store_true", help="take PyTorch's own rounding out")
    args = parser.parse_args()
    gaps = drift(args.trajectory, args.checkpoint, torch.float64 if args.f64 else torch.float32)
    print(f"drift: mean {gaps.mean():.2e}, max {gaps.max():.2e}")
