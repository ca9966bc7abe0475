"""Scores a rollflow trajectory in PyTorch, as a trainer would, and prints the drift.

rollflow rollout --prompt "a red circle" -n 4 --sde flow --outputs conditions -o group.safetensors
python examples/replay_in_pytorch.py group.safetensors assets/demo
"""

import argparse
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

# One side's conditions, with a row for each sample.
Side = dict[str, Tensor]
Predict = Callable[[Any, Tensor, Tensor, Side], Tensor]


def to_tokens(x: Tensor, patch: int) -> Tensor:
    """Trajectories hold latents as grids, and FLUX and Qwen-Image read rows of patches."""
    return pixel_unshuffle(x, patch).flatten(2).transpose(1, 2)


def to_grid(tokens: Tensor, like: Tensor, patch: int) -> Tensor:
    return pixel_shuffle(tokens.transpose(1, 2).unflatten(2, (like.shape[2] // patch, -1)), patch)


def positions(*axes: int | range) -> Tensor:
    """Every combination. A number is an axis that stays there."""
    return torch.cartesian_prod(*(torch.tensor([a] if isinstance(a, int) else a) for a in axes))


def sd3(model: Any, x: Tensor, t: Tensor, side: Side) -> Tensor:
    return torch.as_tensor(model(x, side["embeds"], side["pooled"], t).sample)


def flux(model: Any, x: Tensor, t: Tensor, side: Side) -> Tensor:
    image = positions(0, range(x.shape[2] // 2), range(x.shape[3] // 2))
    text = image.new_zeros(side["embeds"].shape[1], 3)
    arguments = side["embeds"], side["pooled"], t / 1000, image, text, side.get("embedded_guidance")
    return to_grid(model(to_tokens(x, 2), *arguments).sample, x, 2)


def klein(model: Any, x: Tensor, t: Tensor, side: Side) -> Tensor:
    grids = [x, *(side[name] for name in sorted(side) if name.startswith("image_latent"))]
    tokens = torch.cat([to_tokens(grid, 1) for grid in grids], 1)
    image = [positions(10 * at, *map(range, grid.shape[2:]), 0) for at, grid in enumerate(grids)]
    text = positions(0, 0, 0, range(side["embeds"].shape[1]))
    predicted = model(tokens, side["embeds"], t / 1000, torch.cat(image), text).sample
    return to_grid(predicted[:, : len(image[0])], x, 1)


def qwen_image(model: Any, x: Tensor, t: Tensor, side: Side) -> Tensor:
    shapes = [[(1, x.shape[2] // 2, x.shape[3] // 2)]] * len(x)
    predicted = model(to_tokens(x, 2), side["embeds"], side["mask"].bool(), t / 1000, shapes)
    return to_grid(predicted.sample, x, 2)


def wan(model: Any, x: Tensor, t: Tensor, side: Side) -> Tensor:
    picture = side.get("image_latent")
    if picture is not None and picture.shape[1] != x.shape[1]:
        x = torch.cat([x, picture], 1)
    elif picture is not None:
        # The 5B model's picture is the first frame, whose tokens have no noise.
        x = torch.cat([picture, x[:, :, 1:]], 2)
        frames = t[:, None] * (torch.arange(x.shape[2]) > 0)
        t = frames.repeat_interleave(x.shape[3] * x.shape[4] // 4, 1)
    return torch.as_tensor(model(x, t, side["embeds"]).sample)


FAMILIES: dict[str, Predict] = {
    "SD3Transformer2DModel": sd3,
    "FluxTransformer2DModel": flux,
    "Flux2Transformer2DModel": klein,
    "QwenImageTransformer2DModel": qwen_image,
    "WanTransformer3DModel": wan,
}


def guided(
    predict: Predict, model: Any, x: Tensor, t: Tensor, sides: list[Side], scale: float
) -> Tensor:
    """`sides` holds the prompts' conditions, then the negative prompts'."""
    conditional = predict(model, x, t.expand(len(x)), sides[0])
    if scale <= 1:
        return conditional
    unconditional = predict(model, x, t.expand(len(x)), sides[1])
    v = unconditional + scale * (conditional - unconditional)
    if predict is not qwen_image:
        return v
    wanted, found = (to_tokens(own, 2).norm(dim=2, keepdim=True) for own in (conditional, v))
    return to_grid(to_tokens(v, 2) * (wanted / found), x, 2)


def conditions(
    tensors: dict[str, Tensor], request: dict[str, Any], dtype: torch.dtype
) -> list[Side]:
    rows = tensors["prompt_index"]
    sides: dict[str, Side] = {"conditions": {}, "negative": {}}
    for key, tensor in tensors.items():
        side, _, name = key.partition(".")
        # Both sides see the pictures.
        for own in sides if name.startswith("image_latent") else [side] if name else []:
            sides[own][name] = tensor[rows].to(dtype)
    if "embedded_guidance" in request:
        for known in sides.values():
            known["embedded_guidance"] = torch.full(
                rows.shape, request["embedded_guidance"], dtype=dtype
            )
    return list(sides.values())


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
    kind = json.loads((checkpoint / "transformer/config.json").read_text())["_class_name"]
    folders = sorted(checkpoint.glob("transformer*"))
    experts = [getattr(diffusers, kind).from_pretrained(folder).to(dtype) for folder in folders]
    sides = conditions(tensors, request, dtype)
    latents = dict(
        zip(tensors["positions"].tolist(), tensors["latents"].to(dtype).unbind(1), strict=True)
    )
    sigmas, scores = tensors["sigmas"].to(dtype), []
    for step in tensors["sde_steps"].tolist():
        x, t = latents[step], tensors["timesteps"][step]
        expert = int(t < 1000 * request.get("boundary_ratio", 0))
        scale = request[("cfg_scale", "cfg_scale_2")[expert]]
        v = guided(FAMILIES[kind], experts[expert], x, t, sides, scale)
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
