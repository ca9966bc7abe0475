"""A diffusion rollout in UniRL's terms, on plain values."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn.functional import interpolate
from torch.nn.utils.rnn import pad_sequence

from rollflow import Client, Trajectory
from rollflow.errors import InvalidRequest
from rollflow.unirl import _inputs, _record, _seeds
from rollflow.unirl._family import DTYPES, QWEN_EDIT, WAN_I2V, Family, precision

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

    def rows(self, rows: slice) -> "Job":
        names = ("prompts", "step_keys", "group_ids", "initial_latents", "images")
        columns = {name: getattr(self, name) for name in names}
        return replace(self, **{k: v[rows] for k, v in columns.items() if v is not None})


@dataclass(frozen=True)
class Output:
    """Fields of UniRL's segment and conditions, and pixels as `[B, frames, 3, height, width]`."""

    segment: dict[str, Any]
    texts: dict[str, dict[str, torch.Tensor]]
    # With an entry for each sample. An editor's differ in size.
    image_latents: list[torch.Tensor]
    image_embeds: torch.Tensor | None
    pixels: torch.Tensor
    family: Family


def generate(client: Client, family: Family, strategy: Any, job: Job) -> Output:
    _inputs.check_rows(
        len(job.step_keys),
        prompts=job.prompts,
        group_ids=job.group_ids,
        initial_latents=job.initial_latents,
        images=job.images,
    )
    parts = by_image_size(job) if family.pipeline == QWEN_EDIT else [job]
    trajectories = [client.rollout(**request(family, strategy, part)).torch() for part in parts]
    return output(family, job.params, trajectories)


def by_image_size(job: Job) -> list[Job]:
    """A request's images are one tensor, and an editor's sources keep their own sizes."""
    images = job.images or []
    starts = [row for row in range(1, len(images)) if images[row].shape != images[row - 1].shape]
    return [job.rows(slice(*ends)) for ends in itertools.pairwise([0, *starts, len(job.prompts)])]


def request(family: Family, strategy: Any, job: Job) -> dict[str, Any]:
    params = job.params
    sigmas = job.sigmas.float().cpu()
    changed = _inputs.changed_fields(params)
    _inputs.check_supported(changed, USED_PARAMS + IGNORED_PARAMS, "sampling")
    _inputs.check_supported(params.sampler_kwargs or (), SAMPLER_KWARGS, "sampling.sampler_kwargs")
    cfg_scale = family.cfg_scale(params.guidance_scale)
    guidance_scale_2 = params.guidance_scale_2
    guidance_scale_2 = family.guidance_scale_2 if guidance_scale_2 is None else guidance_scale_2
    is_guided = max(cfg_scale, guidance_scale_2 or 0) > 1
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
        "cfg_scale": cfg_scale,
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
    if images is not None and family.pipeline not in (WAN_I2V, QWEN_EDIT):
        raise InvalidRequest(
            f"rollflow takes UniRL's `image` for {WAN_I2V} and {QWEN_EDIT}, not {family.pipeline}",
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
        "image": images and [input_image(family, image, job.params) for image in images[::size]],
    }


def input_image(family: Family, image: torch.Tensor, params: Any) -> torch.Tensor:
    """With the channels last. UniRL stretches an image to a video's size, and cuts one that is
    edited to 8 bits."""
    if image.ndim != 3 or len(image) != 3 or not image.is_floating_point():
        found = f"{image.dtype} {list(image.shape)}"
        raise InvalidRequest(f"an image is [3, H, W] from 0 to 1, not {found}", param="image")
    if family.pipeline == QWEN_EDIT:
        return (255 * image.float().clamp(0, 1)).byte().permute(1, 2, 0)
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


def output(family: Family, params: Any, parts: list[Trajectory]) -> Output:
    def joined(name: str) -> Any:
        tensors = [getattr(part, name) for part in parts]
        return torch.cat(tensors) if len(parts) > 1 and tensors[0] is not None else tensors[0]

    def per_sample(name: str) -> list[torch.Tensor]:
        # Replay casts the latent to the type of the embeddings, so that must be the trainer's.
        having = [part for part in parts if name in part.tensors]
        return [row for x in having for row in x.tensors[name].to(family.dtype)[x.prompt_index]]

    def text(side: str) -> dict[str, torch.Tensor]:
        rows = {name: per_sample(f"{side}.{name}") for name in ("embeds", "pooled", "mask")}
        padded = {name: pad_sequence(rows[name], batch_first=True) for name in rows if rows[name]}
        if "mask" not in padded:
            return padded
        # UniRL pads only to the longest prompt, and its trainer pays for every token.
        longest = int(padded["mask"].count_nonzero(1).max())
        embeds, mask = (padded[name][:, :longest].contiguous() for name in ("embeds", "mask"))
        return {"embeds": embeds, "attn_mask": mask.long()}

    steps = sde_steps(params)
    engine_log_probs = log_probs = joined("log_probs")
    if log_probs is not None:
        log_probs = log_probs.to(precision(params, "logprob_precision"), copy=True)
    texts = {"text": text("conditions"), "negative_text": text("negative")}
    image_embeds = per_sample("conditions.image_embeds")
    return Output(
        segment={
            "latents": joined("latents"),
            "indices": parts[0].positions,
            "sigmas": parts[0].sigmas,
            "sde_indices": torch.tensor(steps) if steps else None,
            "sde_logp": log_probs,
            "engine_log_probs": engine_log_probs,
            "engine_means": joined("means"),
            "engine_records": [record for part in parts for record in _record.records(part)],
        },
        texts={name: fields for name, fields in texts.items() if fields},
        image_latents=per_sample("conditions.image_latent"),
        image_embeds=torch.stack(image_embeds) if image_embeds else None,
        pixels=joined("pixels").permute(0, 1, 4, 2, 3),
        family=family,
    )
