"""A drop-in replacement for Flow-GRPO's `pipeline_with_logprob`, for SD3."""

import hashlib
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rollflow import _adapters, _models
from rollflow._client import Client
from rollflow._engine import Engine
from rollflow.errors import InvalidRequest

__all__ = ["attach", "pipeline_with_logprob"]

# What the pipeline's `encode_prompt` takes.
_EMBEDDING_ARGS = (
    *("prompt_embeds", "negative_prompt_embeds"),
    *("pooled_prompt_embeds", "negative_pooled_prompt_embeds"),
)
_TEXT_ARGS = ("prompt_2", "prompt_3", "negative_prompt", "negative_prompt_2", "negative_prompt_3")
# Flow-GRPO accepts these and does nothing with them.
_IGNORED = ("callback_on_step_end_tensor_inputs", "skip_layer_guidance_scale")


@dataclass
class _Link:
    engine: Client
    # The fingerprint of the full weights that were last sent, and the version that they became.
    synced: tuple[bytes, str] | None = None


_LINKS: "weakref.WeakKeyDictionary[Any, _Link]" = weakref.WeakKeyDictionary()


def attach(pipeline: Any, engine: Client | None = None, **options: Any) -> Client:
    """Gives a pipeline an engine, or starts one with these options. The first call does it too."""
    if (class_name := type(pipeline).__name__) != "StableDiffusion3Pipeline":
        raise InvalidRequest(f"this replaces SD3's sampler, and not that of {class_name}")
    if engine and options:
        raise InvalidRequest("give an engine or options for a new one, not both")
    if engine is None:
        defaults = {
            "model": pipeline.name_or_path,
            "device": str(next(pipeline.transformer.parameters()).device),
            "components": ["transformer", "vae"],
            "enable_lora": bool(_models.lora_layers(pipeline.transformer)),
        }
        if not (defaults | options)["model"]:
            raise InvalidRequest("the pipeline has no path: call attach(pipeline, model=...) first")
        engine = Engine(**defaults | options)
    _LINKS[pipeline] = _Link(engine)
    return engine


def _sync(link: _Link, model: Any) -> list[dict[str, str]]:
    """Compares contents, as an EMA swap copies in place. Returns the adapters to run with."""
    engine = link.engine
    layers = _models.lora_layers(model)
    if not layers:
        fingerprint = _fingerprint(model)
        if link.synced != (fingerprint, engine.weight_version()):
            link.synced = (fingerprint, engine.sync_weights(model))
        return []
    loaded = {entry["name"]: entry["checksum"] for entry in engine.get("/v1/adapters")["adapters"]}
    active = sorted({name for layer in layers for name in layer.active})
    for name in active:
        adapter = _adapters.from_model(model, name, is_llm=False)
        if loaded.get(name) != adapter.checksum(adapter.scales):
            engine.sync_lora(model, name, adapter=name)
    return [{"name": name} for name in active]


def _fingerprint(model: Any) -> bytes:
    """Hashes the row and column sums of each tensor's bits, so that little leaves the GPU."""
    digest = hashlib.sha256()
    for tensor in map(_models.full_tensor, model.state_dict().values()):
        bits = torch.atleast_2d(tensor).contiguous().view(torch.int16).flatten(1)
        digest.update(torch.cat([bits.sum(0), bits.sum(1)]).cpu().numpy().data)
    return digest.digest()


@torch.no_grad()
def pipeline_with_logprob(
    pipeline: Any,
    prompt: str | list[str] | None = None,
    *,
    height: int | None = None,
    width: int | None = None,
    num_inference_steps: int = 28,
    sigmas: list[float] | None = None,
    guidance_scale: float = 7.0,
    num_images_per_prompt: int = 1,
    generator: Any = None,
    latents: Tensor | None = None,
    output_type: str = "pil",
    clip_skip: int | None = None,
    max_sequence_length: int = 256,
    noise_level: float = 0.7,
    return_prev_sample_mean: bool = False,
    **prompts: Any,
) -> tuple[Any, ...]:
    """Returns the images, the T+1 latents in f32, the T log-probabilities, and if asked T means.

    It wakes the engine, syncs what has changed, rolls out and puts the engine to sleep. Noise is
    drawn as Flow-GRPO draws it, and the pipeline's scheduler is left with these timesteps.
    """
    known = (*_EMBEDDING_ARGS, *_TEXT_ARGS, *_IGNORED)
    if refused := [k for k, v in prompts.items() if k not in known and v is not None]:
        raise InvalidRequest(f"{refused[0]} is not supported", param=refused[0])
    if output_type not in ("pil", "np", "pt"):
        raise InvalidRequest(f"output_type is pil, np or pt, not {output_type!r}")
    if prompt is None and prompts.get("prompt_embeds") is None:
        raise InvalidRequest("give a prompt or prompt_embeds")
    if pipeline not in _LINKS:
        attach(pipeline)
    link = _LINKS[pipeline]
    device = next(pipeline.transformer.parameters()).device

    embeds, negative_embeds, pooled, negative_pooled = pipeline.encode_prompt(
        prompt,
        **{name: prompts.get(name) for name in (*_EMBEDDING_ARGS, *_TEXT_ARGS)},
        do_classifier_free_guidance=guidance_scale > 1,
        num_images_per_prompt=num_images_per_prompt,
        max_sequence_length=max_sequence_length,
        clip_skip=clip_skip,
        device=device,
    )
    height = height or pipeline.default_sample_size * pipeline.vae_scale_factor
    width = width or pipeline.default_sample_size * pipeline.vae_scale_factor
    shape = len(embeds), pipeline.transformer.config.in_channels, height, width
    initial_latents = pipeline.prepare_latents(*shape, embeds.dtype, device, generator, latents)
    scheduler = pipeline.scheduler
    steps = num_inference_steps if sigmas is None else None
    scheduler.set_timesteps(steps, device=device, sigmas=sigmas)
    noise = [torch.randn(initial_latents.shape, device=device) for _ in scheduler.timesteps]
    stochastic: dict[str, Any] = {}
    if noise_level:
        stochastic = {"sde": {"noise_level": noise_level}, "step_noise": torch.stack(noise, 1)}
        stochastic["outputs"] = ["pixels", "means"] if return_prev_sample_mean else None
    negative = {"embeds": negative_embeds, "pooled": negative_pooled}

    link.engine.wake()
    try:
        trajectory = link.engine.rollout(
            conditions={"embeds": embeds, "pooled": pooled},
            negative=negative if guidance_scale > 1 else None,
            initial_latents=initial_latents,
            height=height,
            width=width,
            cfg_scale=guidance_scale,
            sigmas=scheduler.sigmas,
            timesteps=scheduler.timesteps,
            lora=_sync(link, pipeline.transformer),
            pixel_dtype="f32",
            **stochastic,
        ).torch()
    finally:
        link.engine.sleep()

    pixels = trajectory.pixels[:, 0]
    images = trajectory.images() if output_type == "pil" else pixels.numpy()
    if output_type == "pt":
        images = pixels.permute(0, 3, 1, 2).contiguous().to(device)
    # Without noise there is no density, and Flow-GRPO's are NaN too.
    nans = torch.full((len(trajectory), len(noise)), torch.nan)
    by_step = [trajectory.latents, trajectory.log_probs if noise_level else nans]
    if return_prev_sample_mean:
        by_step.append(trajectory.means if noise_level else trajectory.latents[:, 1:].clone())
    return images, *(list(tensor.to(device).unbind(1)) for tensor in by_step)
