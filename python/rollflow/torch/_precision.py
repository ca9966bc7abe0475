"""The precision that a trainer's model computes in, and the one rounding that is worth undoing."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

# bf16 rounds a timestep, multiplies it by 1000, and rounds again.
MAX_ROUNDING = 2**-6
# Z-Image's time runs the other way.
REVERSED_SINUSOIDS = "TimestepEmbedder"
SINUSOIDS = ("Timesteps", "QwenImage21TemporalTimesteps", REVERSED_SINUSOIDS)


def coarsest(*dtypes: torch.dtype) -> torch.dtype:
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


def precision_of(output: Tensor, weights: torch.dtype) -> torch.dtype:
    """Judged by the output's values, since wrappers run autocast inside and widen the result."""
    sample = output.detach()[-1].flatten()[-256:]
    fits = [
        dtype for dtype in (torch.bfloat16, torch.float16) if (sample.to(dtype) == sample).all()
    ]
    device = output.device.type
    if torch.is_autocast_enabled(device):
        fits.append(torch.get_autocast_dtype(device))
    # TF32 has the mantissa of f16, and convolutions use it by default.
    if device == "cuda":
        fits.append(torch.float16)
    return coarsest(weights, torch.float32, *fits)


def timestep_modules(model: Any) -> list[Any]:
    """diffusers' sinusoidal embeddings."""
    return [module for module in model.modules() if type(module).__name__ in SINUSOIDS]


def input_units(module: Any) -> tuple[float, float]:
    """The timestep that an input of 0 stands for, and how much an input of 1 adds to it."""
    if type(module).__name__ == REVERSED_SINUSOIDS:
        return 1000, -1
    return 0, module.scale if hasattr(module, "scale") else module.time_factor


class RestoreTimesteps:
    """A hook that swaps a rounded input of the sinusoids for the exact value nearest to it.

    It stays on its module and does nothing between uses, since a compiled model would be compiled
    again for each new hook.
    """

    def __init__(self) -> None:
        self.exact: Tensor | None = None

    def __call__(self, module: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor] | None:
        if self.exact is None:
            return None
        rounded = arguments[0].float()
        # One value may stand for a whole batch, or in WAN's 5B model for a sample's tokens.
        exact = self.exact.to(rounded).repeat_interleave(len(rounded) // self.exact.shape[1], 1)
        origin, unit = input_units(module)
        exact = (exact - origin) / unit
        nearest = exact.gather(0, (exact - rounded).abs().argmin(0, keepdim=True))[0]
        return (torch.where((nearest - rounded).abs() <= MAX_ROUNDING * nearest, nearest, rounded),)


@contextlib.contextmanager
def exact_timesteps(model: Any, exact: list[Tensor]) -> Iterator[None]:
    """FLUX and Qwen-Image cast the timestep and the guidance to bf16, and so does FSDP's
    mixed precision. The engine does not, and the difference is far more than all other rounding."""
    hooks = []
    for module in timestep_modules(model):
        if not hasattr(module, "restore_timesteps"):
            module.restore_timesteps = RestoreTimesteps()
            module.register_forward_pre_hook(module.restore_timesteps)
        hooks.append(module.restore_timesteps)
    try:
        for hook in hooks:
            hook.exact = torch.stack(exact)
        yield
    finally:
        for hook in hooks:
            hook.exact = None
