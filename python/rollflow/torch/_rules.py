"""The stochastic step rules, in f32 or wider whatever the model's type."""

import math

import torch
from torch import Tensor

from rollflow.errors import InvalidRequest

ALMOST_ONE = 1 - 1e-5


def transition(
    rule: str, noise_level: float, sigmas: Tensor, step: int, latents: Tensor, velocity: Tensor
) -> tuple[Tensor, Tensor]:
    """The mean and standard deviation of the latents after `step`, from the guided velocity."""
    if rule not in ("flow", "dance", "cps"):
        raise InvalidRequest(f"a rule is flow, dance or cps, not {rule!r}")
    dtype = torch.promote_types(velocity.dtype, torch.float32)
    x, v, sigmas = (own.to(velocity.device, dtype) for own in (latents, velocity, sigmas))
    sigma, following = sigmas[step], sigmas[step + 1]
    if rule == "cps":
        std = following * math.sin(noise_level * math.pi / 2)
        picture, noise = x - sigma * v, x + (1 - sigma) * v
        return picture * (1 - following) + noise * (following**2 - std**2).sqrt(), std
    g = sigmas.new_tensor(noise_level)
    if rule == "flow":
        g = (sigma / (1 - sigmas[step:][sigmas[step:] <= ALMOST_ONE][0])).sqrt() * noise_level
    d = following - sigma
    mean = x * (1 + g**2 / (2 * sigma) * d) + v * (1 + g**2 * (1 - sigma) / (2 * sigma)) * d
    return mean, g * (-d).sqrt()


def step_log_prob(following: Tensor, mean: Tensor, std: Tensor, *, constants: bool) -> Tensor:
    """For each sample, the mean over its elements. `constants` is the request's `sde.constants`."""
    scores = -((following.detach().to(mean) - mean) ** 2)
    if constants:
        scores = scores / (2 * std**2) - std.log() - 0.5 * math.log(2 * math.pi)
    return scores.flatten(1).mean(1)
