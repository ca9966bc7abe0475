"""A diffusion rollout in UniRL's terms, on plain values."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import interpolate

from rollflow import Client, Trajectory
from rollflow.errors import InvalidRequest
from rollflow.unirl import _inputs, _record, _seeds
from rollflow.unirl._family import DTYPES, WAN_I2V, Family, precision

RULES = ("flow", "dance", "cps")
# Below this UniRL takes a step without noise, and gives it no log-probability.
MIN_ETA = 1e-7
USED_PARAMS = (
    *("num_inference_steps", "guidance_scale", "guidance_scale_2", "height", "width", "num_frames"),
    *("seed", "init_same_noise", "eta", "sde_strategy", "scheduler", "sde_indices"),
    *("sampler_kwargs", "trajectory_precision", "logprob_precision", "max_sequence_length"),
)
# UniRL has acted on these by the time that a job is made, or they concern only its trainer.
IGNORED_PARAMS = (
    *("samples_per_prompt", "autocast_precision"),
    *("sigmas", "init_noise_latent_shape", "disable_driver_xt"),
)
SAMPLER_KWARGS = ("negative_prompt", "return_negative_prompt_embeds")


@dataclass(frozen=True)
class Job:
    """The lists have an entry for each sample. `params` is UniRL's `DiffusionSamplingParams`."""

    params: Any
    sigmas: torch.Tensor
    prompts: list[str]
    step_keys: list[str]
    group_ids: list[str]
    initial_latents: torch.Tensor | None = None
    images: list[torch.Tensor] | None = None
    return_means: bool = True


@dataclass(frozen=True)
class Output:
    """Fields of UniRL's segment and conditions, and pixels as `[B, frames, 3, height, width]`."""

    segment: dict[str, Any]
    texts: dict[str, dict[str, torch.Tensor]]
    image_latent: torch.Tensor | None
    pixels: torch.Tensor
    is_video: bool


def generate(client: Client, family: Family, strategy: Any, job: Job) -> Output:
    trajectory = client.rollout(**request(family, strategy, job)).torch()
    return output(family, job.params, trajectory)


def request(family: Family, strategy: Any, job: Job) -> dict[str, Any]:
    params = job.params
    sigmas = job.sigmas.float().cpu()
    changed = _inputs.changed_fields(params)
    _inputs.check_supported(changed, USED_PARAMS + IGNORED_PARAMS, "sampling")
    _inputs.check_supported(params.sampler_kwargs or (), SAMPLER_KWARGS, "sampling.sampler_kwargs")
    _inputs.check_rows(
        len(job.step_keys),
        prompts=job.prompts,
        group_ids=job.group_ids,
        initial_latents=job.initial_latents,
        images=job.images,
    )
    guidance_scale_2 = params.guidance_scale_2
    guidance_scale_2 = family.guidance_scale_2 if guidance_scale_2 is None else guidance_scale_2
    is_guided = max(params.guidance_scale, guidance_scale_2 or 0) > 1
    noise = noise_fields(job, rule_of(strategy, params))
    means = ["means"] if job.return_means and "sde" in noise else []
    return {
        **prompt_fields(family, job, is_guided),
        **noise,
        "width": params.width,
        "height": params.height,
        # UniRL's default is 16, which its image models ignore.
        "frames": params.num_frames if family.is_video else None,
        "steps": params.num_inference_steps,
        "sigmas": sigmas.tolist(),
        "timesteps": family.timesteps(sigmas),
        "cfg_scale": params.guidance_scale,
        "cfg_scale_2": guidance_scale_2,
        "boundary_ratio": family.boundary(sigmas),
        "max_sequence_length": params.max_sequence_length or family.max_sequence_length,
        "latent_dtype": DTYPES[precision(params, "trajectory_precision")],
        "keep": sorted({step + end for step in sde_steps(params) for end in (0, 1)}),
        "outputs": ["pixels", "conditions", *means],
        "pixel_dtype": "f32",
    }


def prompt_fields(family: Family, job: Job, is_guided: bool) -> dict[str, Any]:
    """UniRL repeats a prompt for each sibling, and the engine wants it once."""
    prompts = job.prompts
    images = job.images
    negative = (job.params.sampler_kwargs or {}).get("negative_prompt")
    has_negative = is_guided and negative is not None
    if images is not None and family.pipeline != WAN_I2V:
        raise InvalidRequest(
            f"rollflow takes UniRL's `image` for WAN 2.2 I2V-A14B, not for {family.pipeline}",
            param="image",
        )

    def are_alike(one: int, other: int) -> bool:
        is_same_image = images is None or torch.equal(images[one], images[other])
        return prompts[one] == prompts[other] and is_same_image

    size = _inputs.group_size(len(prompts), are_alike)
    return {
        "samples_per_prompt": size,
        "prompts": prompts[::size],
        "negative_prompts": [negative] * (len(prompts) // size) if has_negative else None,
        "image": images and [resized(image, job.params) for image in images[::size]],
    }


def resized(image: torch.Tensor, params: Any) -> torch.Tensor:
    """Stretched to the video's size as UniRL stretches it, with the channels last."""
    if image.ndim != 3 or len(image) != 3 or not image.is_floating_point():
        found = f"{image.dtype} {list(image.shape)}"
        raise InvalidRequest(f"an image is [3, H, W] from 0 to 1, not {found}", param="image")
    size = (params.height, params.width)
    stretched = interpolate(image[None].float(), size, mode="bicubic", antialias=True)
    return stretched[0].clamp(0, 1).permute(1, 2, 0)


def sde_steps(params: Any) -> list[int]:
    if params.sde_indices is None and params.scheduler is not None and params.eta >= MIN_ETA:
        raise InvalidRequest(
            "`sampling.scheduler` has not been resolved to sde_indices", param="scheduler"
        )
    return sorted({int(step) for step in params.sde_indices or ()})


def rule_of(strategy: Any, params: Any) -> str | None:
    names = {rule.canonical_name for rule in (strategy, params.sde_strategy) if rule is not None}
    if len(names) > 1:
        raise InvalidRequest(
            f"`sampling.sde_strategy` and the engine's `strategy` differ: {sorted(names)}"
        )
    _inputs.check_supported(names, (*RULES, "dpm2"), "strategy")
    return next(iter(names), None)


def noise_fields(job: Job, rule: str | None) -> dict[str, Any]:
    params = job.params
    steps = sde_steps(params)
    seed = params.seed or 0
    fields: dict[str, Any] = {
        "rng": "torch",
        "solver": "dpm2" if rule == "dpm2" else "euler",
        "initial_latents": job.initial_latents,
    }
    if job.initial_latents is None and params.init_same_noise:
        fields["initial_seeds"] = [_seeds.keyed_seed(seed, group) for group in job.group_ids]
    if not steps or 0 <= params.eta < MIN_ETA:
        return fields
    if rule not in RULES:
        raise InvalidRequest(
            f"sde_indices need a `strategy` of {RULES}, and the engine has {rule}", param="strategy"
        )
    seeds = [[_seeds.step_seed(seed, step, key) for step in steps] for key in job.step_keys]
    sde = {"rule": rule, "noise_level": params.eta, "steps": steps}
    return fields | {"sde": sde, "step_seeds": seeds}


def output(family: Family, params: Any, trajectory: Trajectory) -> Output:
    def per_sample(tensor: torch.Tensor) -> torch.Tensor:
        # Replay casts the latent to the type of the embeddings, so that must be the trainer's.
        return tensor.to(family.dtype)[trajectory.prompt_index]

    def text(side: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        if "mask" not in side:
            return {name: per_sample(side[name]) for name in ("embeds", "pooled") if name in side}
        # UniRL pads only to the longest prompt, and its trainer pays for every token.
        longest = int(side["mask"].count_nonzero(1).max())
        embeds, mask = (per_sample(side[name][:, :longest]) for name in ("embeds", "mask"))
        return {"embeds": embeds, "attn_mask": mask.long()}

    steps = sde_steps(params)
    log_probs = trajectory.log_probs
    if log_probs is not None:
        log_probs = log_probs.to(precision(params, "logprob_precision"), copy=True)
    sides = {"text": trajectory.conditions, "negative_text": trajectory.negative}
    image_latent = trajectory.conditions.get("image_latent")
    return Output(
        segment={
            "latents": trajectory.latents,
            "indices": trajectory.positions,
            "sigmas": trajectory.sigmas,
            "sde_indices": torch.tensor(steps) if steps else None,
            "sde_logp": log_probs,
            "engine_log_probs": trajectory.log_probs,
            "engine_means": trajectory.means,
            "engine_records": _record.records(trajectory),
        },
        texts={name: text(side) for name, side in sides.items() if side},
        image_latent=None if image_latent is None else per_sample(image_latent),
        pixels=trajectory.pixels.permute(0, 1, 4, 2, 3),
        is_video=family.is_video,
    )
