"""WAN, as `train_wan2_1.py` calls it.

Flow-GRPO's rule for WAN is `dance` with a noise level of σ₁·σ, where σ₁ is the schedule's second
sigma. A request has one noise level, so each step is a request that resumes from the one before.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rollflow import _models
from rollflow._client import Client
from rollflow._results import Trajectory
from rollflow.errors import InvalidRequest
from rollflow.flow_grpo import _sampling, _scoring
from rollflow.flow_grpo._link import link_of
from rollflow.torch import step_log_prob, transition

PROMPT_ARGUMENTS = ("prompt_embeds", "negative_prompt_embeds")


@torch.no_grad()
def sample(
    pipeline: Any,
    prompt: str | list[str] | None = None,
    negative_prompt: str | list[str] | None = None,
    *,
    height: int = 480,
    width: int = 832,
    num_frames: int = 81,
    num_inference_steps: int = 50,
    guidance_scale: float = 5.0,
    num_videos_per_prompt: int = 1,
    generator: Any = None,
    latents: Tensor | None = None,
    output_type: str = "np",
    return_dict: bool = True,
    max_sequence_length: int = 512,
    determistic: bool = False,  # As Flow-GRPO spells it.
    kl_reward: float = 0.0,
    return_pixel_log_prob: bool = False,
    **others: Any,
) -> tuple[Any, list[Tensor], list[Tensor], list[Tensor]]:
    """Returns the videos, the latents in f32, the log-probabilities, and each step's KL divergence
    from the base model, which is zero without `kl_reward`."""
    refused = {"return_pixel_log_prob": return_pixel_log_prob or None}
    _sampling.check_arguments(others | refused, PROMPT_ARGUMENTS, output_type)
    _sampling.check_prompt(prompt, others)
    if getattr(pipeline, "transformer_2", None) is not None:
        raise InvalidRequest("Flow-GRPO trains one transformer, and this WAN has two experts")
    if kl_reward > 0 and not _models.lora_layers(pipeline.transformer):
        raise InvalidRequest("kl_reward needs an adapter, so that there is a base model")
    if num_inference_steps < 2:
        raise InvalidRequest("Flow-GRPO's rule for WAN needs at least 2 steps")
    device, scheduler = _sampling.device_of(pipeline), pipeline.scheduler
    embeds, negative_embeds = pipeline.encode_prompt(
        prompt,
        negative_prompt,
        **{name: others.get(name) for name in PROMPT_ARGUMENTS},
        do_classifier_free_guidance=guidance_scale > 1,
        num_videos_per_prompt=num_videos_per_prompt,
        max_sequence_length=max_sequence_length,
        device=device,
    )
    scheduler.set_timesteps(num_inference_steps, device=device)
    shape = len(embeds), pipeline.transformer.config.in_channels, height, width, num_frames
    initial_latents = pipeline.prepare_latents(*shape, torch.float32, device, generator, latents)
    # Flow-GRPO draws noise even where it adds none.
    noise = [torch.randn(initial_latents.shape, device=device) for _ in scheduler.timesteps]
    levels = (scheduler.sigmas[1] * scheduler.sigmas[:-1]).tolist()
    kls = [torch.zeros(len(embeds)) for _ in levels]

    link = link_of(pipeline)
    with link.awake() as engine:
        request = {
            "conditions": {"embeds": embeds},
            "negative": {"embeds": negative_embeds} if guidance_scale > 1 else None,
            "initial_latents": initial_latents,
            "height": height,
            "width": width,
            "frames": num_frames,
            "cfg_scale": guidance_scale,
            "sigmas": scheduler.sigmas,
            "timesteps": scheduler.timesteps.float(),
            "solver": "euler",
            "lora": link.sync(pipeline.transformer),
            "pixel_dtype": "f32",
        }
        if determistic:
            parts = [engine.rollout(**request, outputs=["pixels", "velocities"]).torch()]
            log_probs = score_euler_steps(parts[0], levels)
        else:
            parts = roll_out_by_step(engine, request, levels, noise)
            log_probs = [part.log_probs[:, 0] for part in parts]
            link.store.add(parts, scheduler.timesteps)
            if kl_reward > 0:
                kls = [divergence_from_base(engine, part) for part in parts]

    path = [initial_latents, *(step for part in parts for step in part.latents[:, 1:].unbind(1))]
    videos = videos_of(parts[-1], output_type, device)
    if return_dict:
        from diffusers.pipelines.wan.pipeline_output import WanPipelineOutput

        videos = WanPipelineOutput(frames=videos)
    path, log_probs, kls = ([step.to(device) for step in steps] for steps in (path, log_probs, kls))
    return videos, path, log_probs, kls


def roll_out_by_step(
    engine: Client, request: dict[str, Any], levels: list[float], noise: list[Tensor]
) -> list[Trajectory]:
    parts: list[Trajectory] = []
    for step, level in enumerate(levels):
        is_last = step == len(levels) - 1
        part = engine.rollout(
            **request | ({"initial_latents": parts[-1].latents[:, -1]} if parts else {}),
            start_step=step,
            stop_step=step + 1,
            sde={"rule": "dance", "noise_level": level, "steps": [step]},
            step_noise=noise[step][:, None],
            outputs=["conditions", "means", *["pixels"] * is_last],
        )
        parts.append(part.torch())
    return parts


def score_euler_steps(trajectory: Trajectory, levels: list[float]) -> list[Tensor]:
    """Flow-GRPO returns the density that the SDE gives to each deterministic step."""
    log_probs = []
    for step, level in enumerate(levels):
        latents, following = trajectory.latents[:, step : step + 2].unbind(1)
        velocity = trajectory.velocities[:, step]
        mean, std = transition("dance", level, trajectory.sigmas, step, latents, velocity)
        log_probs.append(step_log_prob(following, mean, std, constants=True))
    return log_probs


def divergence_from_base(engine: Client, part: Trajectory) -> Tensor:
    base_means = engine.replay(part, lora=[], means=True)._data.arrays["means"].torch()
    divergence: Tensor = (part.means - base_means) ** 2 / (2 * part.step_std**2)
    return divergence.flatten(1).mean(1)


def videos_of(trajectory: Trajectory, output_type: str, device: torch.device) -> Any:
    pixels = trajectory.pixels
    if output_type == "pil":
        frames = [trajectory.images(frame) for frame in range(pixels.shape[1])]
        return [list(video) for video in zip(*frames, strict=True)]
    if output_type == "np":
        return pixels.numpy()
    return pixels.permute(0, 1, 4, 2, 3).contiguous().to(device)


def score(
    transformer: Any,
    pipeline: Any,
    sample: Mapping[str, Tensor],
    j: int,
    embeds: Tensor,
    negative_embeds: Tensor | None,
    config: Any,
    attention_kwargs: Any = None,
) -> tuple[Tensor, ...]:
    if attention_kwargs or getattr(config, "attention_kwargs", None):
        raise InvalidRequest("attention_kwargs is not supported", param="attention_kwargs")
    conditions = {"conditions.embeds": embeds}
    if config.train.cfg and negative_embeds is not None:
        conditions["negative.embeds"] = negative_embeds
    settings = {"cfg_scale": config.sample.guidance_scale if config.train.cfg else 1}
    layout = _sampling.Layout()
    return _scoring.score(transformer, pipeline, sample, j, layout, conditions, settings)
