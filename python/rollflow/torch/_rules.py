"""The stochastic step rules and their scores, in f32 or wider whatever the model's type."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rollflow.errors import InvalidRequest

ALMOST_ONE = 1 - 1e-5


@dataclass(frozen=True)
class Scores:
    """`log_probs`, `stds` and `kl` are `[samples, steps]`, and `means` has a latent for each of
    those. A language model has no `means` or `stds`. `kl` is there if a reference was named."""

    log_probs: Tensor
    means: Any = None
    stds: Any = None
    kl: Any = None
    reference: Any = None


def with_gradient(value: Tensor, source: Tensor) -> Tensor:
    """Exactly `value`, with the gradient of `source`."""
    return value.to(source.device) + (source - source.detach())


def transition(
    rule: str, noise_level: float, sigmas: Tensor, step: int, latents: Tensor, velocity: Tensor
) -> tuple[Tensor, Tensor]:
    """The mean and standard deviation of the latents after `step`, from the guided velocity."""
    if rule not in ("flow", "dance", "cps"):
        raise InvalidRequest(f"a rule is flow, dance or cps, not {rule!r}")
    dtype = torch.promote_types(velocity.dtype, torch.float32)
    x, v, sigmas = (tensor.to(velocity.device, dtype) for tensor in (latents, velocity, sigmas))
    sigma, sigma_next = sigmas[step : step + 2]
    if rule == "cps":
        std = sigma_next * math.sin(noise_level * math.pi / 2)
        x0 = x - sigma * v
        noise = x + (1 - sigma) * v
        return x0 * (1 - sigma_next) + noise * (sigma_next**2 - std**2).sqrt(), std
    g = sigmas.new_tensor(noise_level)
    if rule == "flow":
        g = (sigma / (1 - sigmas[step:][sigmas[step:] <= ALMOST_ONE][0])).sqrt() * noise_level
    dt = sigma_next - sigma
    mean = x * (1 + g**2 / (2 * sigma) * dt) + v * (1 + g**2 * (1 - sigma) / (2 * sigma)) * dt
    return mean, g * (-dt).sqrt()


def mean_over_sampled(values: Tensor, mask: Tensor | None) -> Tensor:
    """For each sample. `mask` broadcasts to the values, and is 1 where they count."""
    if mask is None:
        return values.flatten(1).mean(1)
    is_sampled = mask.to(values.device, torch.bool).expand_as(values)
    return torch.where(is_sampled, values, 0).flatten(1).sum(1) / is_sampled.flatten(1).sum(1)


def step_log_prob(
    following: Tensor, mean: Tensor, std: Tensor, *, constants: bool, mask: Tensor | None = None
) -> Tensor:
    """For each sample, the mean over its elements. `constants` is the request's `sde.constants`.

    For inpainting, `mask` is `[samples, 1, height, width]` from the trajectory's `latent_mask`.
    """
    log_density = -((following.detach().to(mean) - mean) ** 2)
    if constants:
        log_density = log_density / (2 * std**2) - std.log() - 0.5 * math.log(2 * math.pi)
    return mean_over_sampled(log_density, mask)
