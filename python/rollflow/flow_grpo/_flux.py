"""FLUX.1, as `train_flux.py` and `train_flux_fast.py` call it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rollflow.flow_grpo import _sampling, _scoring
from rollflow.flow_grpo._sampling import Noise

PROMPT_ARGUMENTS = ("prompt_2", "prompt_embeds", "pooled_prompt_embeds")


def encode_prompt(
    pipeline: Any, prompt: Any, others: Mapping[str, Any], num_images: int, max_sequence_length: int
) -> Any:
    """Returns the embeddings, the pooled ones and the text's position ids."""
    return pipeline.encode_prompt(
        prompt,
        **{name: others.get(name) for name in PROMPT_ARGUMENTS},
        num_images_per_prompt=num_images,
        max_sequence_length=max_sequence_length,
        device=_sampling.device_of(pipeline),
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
    guidance_scale: float = 3.5,
    num_images_per_prompt: int = 1,
    generator: Any = None,
    latents: Tensor | None = None,
    output_type: str = "pil",
    max_sequence_length: int = 512,
    noise_level: float = 0.7,
    sde_window_size: int | None = None,
    sde_window_range: Sequence[int] = (0, 5),
    sde_type: str = "sde",
    **others: Any,
) -> tuple[Any, ...]:
    """Returns the images, the packed latents, the image's and the text's position ids, the
    log-probabilities and, with `sde_window_size`, the timesteps."""
    _sampling.check_arguments(others, PROMPT_ARGUMENTS, output_type)
    _sampling.check_prompt(prompt, others)
    device = _sampling.device_of(pipeline)
    height, width = _sampling.image_size(pipeline, height, width)
    layout = _sampling.packed_layout(pipeline, height, width)
    embeds, pooled, text_ids = encode_prompt(
        pipeline, prompt, others, num_images_per_prompt, max_sequence_length
    )
    config = pipeline.transformer.config
    initial_latents, image_ids = pipeline.prepare_latents(
        len(embeds),
        config.in_channels // 4,
        height,
        width,
        embeds.dtype,
        device,
        generator,
        latents,
    )
    _sampling.set_shifted_timesteps(pipeline, num_inference_steps, sigmas, len(image_ids))
    count = len(pipeline.scheduler.timesteps)
    window = _sampling.choose_window(count, sde_window_size, sde_window_range)
    sampled = _sampling.roll_out(
        pipeline,
        initial_latents,
        layout,
        Noise(noise_level, sde_type, window),
        output_type,
        conditions={"embeds": embeds, "pooled": pooled},
        height=height,
        width=width,
        embedded_guidance=guidance_scale if config.guidance_embeds else None,
    )
    results = sampled.images, sampled.latents, image_ids, text_ids, sampled.log_probs
    return results if sde_window_size is None else (*results, sampled.timesteps)


def score(
    transformer: Any, pipeline: Any, sample: Mapping[str, Tensor], j: int, config: Any
) -> tuple[Tensor, ...]:
    embeds, pooled = sample["prompt_embeds"], sample["pooled_prompt_embeds"]
    conditions = {"conditions.embeds": embeds, "conditions.pooled": pooled}
    settings = {"noise_level": config.sample.noise_level}
    if pipeline.transformer.config.guidance_embeds:
        settings["embedded_guidance"] = config.sample.guidance_scale
    # The last patch's ids are its row and its column.
    rows, columns = (int(position) + 1 for position in sample["image_ids"][0, -1, 1:])
    layout = _sampling.Layout((2 * rows, 2 * columns))
    return _scoring.score(transformer, pipeline, sample, j, layout, conditions, settings)[:4]
