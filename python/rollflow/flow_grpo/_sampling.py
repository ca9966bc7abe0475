"""What Flow-GRPO's samplers have in common."""

import random
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollflow._results import Trajectory
from rollflow.errors import InvalidRequest
from rollflow.flow_grpo._link import link_of
from rollflow.torch._denoisers import patchify, unpatchify

# Flow-GRPO's `sde_type`, and our rule.
RULES = {"sde": "flow", "cps": "cps"}
DTYPES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}


@dataclass(frozen=True)
class Layout:
    """Flow-GRPO keeps FLUX's and Qwen-Image's latents as rows of 2×2 patches."""

    # The latents' height and width, if they are packed.
    grid: tuple[int, int] | None = None

    def to_engine(self, latents: Tensor) -> Tensor:
        if self.grid is None:
            return latents
        return unpatchify(latents, torch.empty(0, 0, *self.grid), 2)

    def to_script(self, latents: Tensor) -> Tensor:
        return latents if self.grid is None else patchify(latents, 2)


@dataclass(frozen=True)
class Noise:
    """The SDE's settings, by Flow-GRPO's names."""

    noise_level: float
    sde_type: str
    window: range


@dataclass(frozen=True)
class Sampled:
    """Each list has an entry for each step of the window, and `latents` has one more."""

    images: Any
    latents: list[Tensor]
    log_probs: list[Tensor]
    timesteps: list[Tensor]
    means: list[Tensor]


def check_arguments(others: Mapping[str, Any], known: Collection[str], output_type: str) -> None:
    # Flow-GRPO accepts this one and does nothing with it.
    known = (*known, "callback_on_step_end_tensor_inputs")
    if refused := [k for k, v in others.items() if k not in known and v is not None]:
        raise InvalidRequest(f"{refused[0]} is not supported", param=refused[0])
    if output_type not in ("pil", "np", "pt"):
        raise InvalidRequest(f"output_type is pil, np or pt, not {output_type!r}")


def check_prompt(prompt: Any, others: Mapping[str, Any]) -> None:
    if prompt is None and others.get("prompt_embeds") is None:
        raise InvalidRequest("give a prompt or prompt_embeds")


def device_of(pipeline: Any) -> torch.device:
    device: torch.device = next(pipeline.transformer.parameters()).device
    return device


def image_size(pipeline: Any, height: int | None, width: int | None) -> tuple[int, int]:
    default = pipeline.default_sample_size * pipeline.vae_scale_factor
    return height or default, width or default


def packed_layout(pipeline: Any, height: int, width: int) -> Layout:
    if height % (patch := 2 * pipeline.vae_scale_factor) or width % patch:
        raise InvalidRequest(f"height and width are multiples of {patch}, not {height}×{width}")
    return Layout((height // pipeline.vae_scale_factor, width // pipeline.vae_scale_factor))


def set_shifted_timesteps(pipeline: Any, steps: int, sigmas: Any, num_patches: int) -> None:
    """FLUX's and Qwen-Image's schedule, whose shift grows with the image."""
    config = pipeline.scheduler.config
    smallest, largest = config.base_image_seq_len, config.max_image_seq_len
    slope = (config.max_shift - config.base_shift) / (largest - smallest)
    pipeline.scheduler.set_timesteps(
        sigmas=np.linspace(1, 1 / steps, steps) if sigmas is None else sigmas,
        mu=config.base_shift + slope * (num_patches - smallest),
        device=device_of(pipeline),
    )


def choose_window(
    steps: int,
    size: int | None,
    bounds: Sequence[int],
    randint: Callable[[int, int], int] = random.randint,
) -> range:
    """The stochastic steps. Samplers that take a window leave the last step out at size 0."""
    if size is None:
        return range(steps)
    if size == 0:
        return range(steps - 1)
    if size < 0 or not 0 <= bounds[0] <= bounds[1] - size:
        raise InvalidRequest(f"sde_window_size {size} does not fit in sde_window_range {bounds}")
    if bounds[1] > steps:
        raise InvalidRequest(f"sde_window_range {bounds} goes beyond the {steps} steps")
    start = randint(bounds[0], bounds[1] - size)
    return range(start, start + size)


def images_of(trajectory: Trajectory, output_type: str, device: torch.device) -> Any:
    if output_type == "pil":
        return trajectory.images()
    pixels = trajectory.pixels[:, 0]
    if output_type == "np":
        return pixels.numpy()
    return pixels.permute(0, 3, 1, 2).contiguous().to(device)


def roll_out(
    pipeline: Any,
    initial_latents: Tensor,
    layout: Layout,
    noise: Noise,
    output_type: str,
    **fields: Any,
) -> Sampled:
    """Follows the pipeline's scheduler, and keeps latents in the dtype that they start in."""
    if noise.sde_type not in RULES:
        raise InvalidRequest(f"sde_type is sde or cps, not {noise.sde_type!r}", param="sde_type")
    link, scheduler, device = link_of(pipeline), pipeline.scheduler, device_of(pipeline)
    window = noise.window
    # Flow-GRPO draws noise for every step, even where it adds none.
    drawn = [torch.randn(initial_latents.shape, device=device) for _ in scheduler.timesteps]
    if is_stochastic := bool(noise.noise_level and window):
        rule = RULES[noise.sde_type]
        # With a window for each prompt, rollouts can be joined whichever windows they drew.
        steps = [list(window)] * len(initial_latents)
        fields["sde"] = {"rule": rule, "noise_level": noise.noise_level, "steps": steps}
        fields["step_noise"] = torch.stack([layout.to_engine(drawn[step]) for step in window], 1)
        fields["outputs"] = ["pixels", "conditions", "means"]
    with link.awake() as engine:
        trajectory = engine.rollout(
            initial_latents=layout.to_engine(initial_latents),
            latent_dtype=DTYPES[initial_latents.dtype],
            lora=link.sync(pipeline.transformer),
            sigmas=scheduler.sigmas,
            timesteps=scheduler.timesteps,
            solver="euler",
            pixel_dtype="f32",
            **fields,
        ).torch()

    latents = trajectory.latents[:, window.start : window.stop + 1]
    if is_stochastic:
        link.store.add([trajectory], scheduler.timesteps)
        log_probs, means = trajectory.log_probs, trajectory.means
    else:
        # As Flow-GRPO's: without noise there is no density, and CPS scores only the distance.
        filler = 0.0 if noise.sde_type == "cps" else torch.nan
        log_probs, means = torch.full((len(latents), len(window)), filler), latents[:, 1:].clone()
    return Sampled(
        images_of(trajectory, output_type, device),
        [layout.to_script(step) for step in latents.to(device).unbind(1)],
        list(log_probs.to(device).unbind(1)),
        [scheduler.timesteps[step] for step in window],
        [layout.to_script(step) for step in means.to(device).unbind(1)],
    )
