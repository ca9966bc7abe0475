"""SD3, as `train_sd3.py`, `train_sd3_fast.py` and GRPO-Guard call it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rollflow.errors import InvalidRequest
from rollflow.flow_grpo import _sampling, _scoring
from rollflow.flow_grpo._sampling import Layout, Noise

# What the pipeline's `encode_prompt` takes.
PROMPT_ARGUMENTS = (
    *("prompt_embeds", "negative_prompt_embeds"),
    *("pooled_prompt_embeds", "negative_pooled_prompt_embeds"),
    *("prompt_2", "prompt_3", "negative_prompt", "negative_prompt_2", "negative_prompt_3"),
)


@torch.no_grad()
def sample(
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
    sde_window_size: int | None = None,
    sde_window_range: Sequence[int] = (0, 5),
    sde_type: str = "sde",
    **others: Any,
) -> tuple[Any, ...]:
    """Returns the images, the latents in f32 and the log-probabilities. A fourth result is the
    timesteps with `sde_window_size`, or the means with `return_prev_sample_mean`."""
    # Flow-GRPO accepts this scale and does nothing with it.
    _sampling.check_arguments(others, (*PROMPT_ARGUMENTS, "skip_layer_guidance_scale"), output_type)
    _sampling.check_prompt(prompt, others)
    if return_prev_sample_mean and sde_window_size is not None:
        raise InvalidRequest("give return_prev_sample_mean or sde_window_size, not both")
    device = _sampling.device_of(pipeline)
    embeds, negative_embeds, pooled, negative_pooled = pipeline.encode_prompt(
        prompt,
        **{name: others.get(name) for name in PROMPT_ARGUMENTS},
        do_classifier_free_guidance=guidance_scale > 1,
        num_images_per_prompt=num_images_per_prompt,
        max_sequence_length=max_sequence_length,
        clip_skip=clip_skip,
        device=device,
    )
    height, width = _sampling.image_size(pipeline, height, width)
    shape = len(embeds), pipeline.transformer.config.in_channels, height, width
    initial_latents = pipeline.prepare_latents(*shape, embeds.dtype, device, generator, latents)
    steps = num_inference_steps if sigmas is None else None
    pipeline.scheduler.set_timesteps(steps, device=device, sigmas=sigmas)
    count = len(pipeline.scheduler.timesteps)
    window = _sampling.choose_window(count, sde_window_size, sde_window_range)
    negative = {"embeds": negative_embeds, "pooled": negative_pooled}
    sampled = _sampling.roll_out(
        pipeline,
        initial_latents.float(),
        Layout(),
        Noise(noise_level, sde_type, window),
        output_type,
        conditions={"embeds": embeds, "pooled": pooled},
        negative=negative if guidance_scale > 1 else None,
        height=height,
        width=width,
        cfg_scale=guidance_scale,
    )
    results = sampled.images, sampled.latents, sampled.log_probs
    if return_prev_sample_mean:
        return *results, sampled.means
    return results if sde_window_size is None else (*results, sampled.timesteps)


def score(
    transformer: Any,
    pipeline: Any,
    sample: Mapping[str, Tensor],
    j: int,
    embeds: Tensor,
    pooled_embeds: Tensor,
    config: Any,
) -> tuple[Tensor, ...]:
    """With CFG, the embeddings are the negative prompts' and then the prompts'."""
    conditions = {}
    for name, tensor in {"embeds": embeds, "pooled": pooled_embeds}.items():
        if config.train.cfg:
            conditions[f"negative.{name}"], tensor = tensor.chunk(2)
        conditions[f"conditions.{name}"] = tensor
    settings = {
        "cfg_scale": config.sample.guidance_scale if config.train.cfg else 1,
        "noise_level": config.sample.noise_level,
    }
    scored = _scoring.score(transformer, pipeline, sample, j, Layout(), conditions, settings)
    # GRPO-Guard's script takes one more.
    return scored if getattr(config, "rationorm", False) else scored[:4]
