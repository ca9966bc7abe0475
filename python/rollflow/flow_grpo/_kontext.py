"""FLUX.1 Kontext, as `train_flux_kontext.py` calls it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rollflow.errors import InvalidRequest
from rollflow.flow_grpo import _flux, _sampling
from rollflow.flow_grpo._sampling import Noise


@torch.no_grad()
def sample(
    pipeline: Any,
    image: Any = None,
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
    max_area: int = 1024**2,
    noise_level: float = 0.7,
    **others: Any,
) -> tuple[Any, ...]:
    """Returns the images, the packed latents, the images' and the text's position ids, the
    log-probabilities and the references' packed latents. A reference gets the output's size."""
    _sampling.check_arguments(others, _flux.PROMPT_ARGUMENTS, output_type)
    _sampling.check_prompt(prompt, others)
    if image is None:
        raise InvalidRequest("give an image to edit", param="image")
    device = _sampling.device_of(pipeline)
    height, width = _sampling.image_size(pipeline, height, width)
    patch, aspect = 2 * pipeline.vae_scale_factor, width / height
    squares = (max_area / aspect, max_area * aspect)
    height, width = (round(square**0.5) // patch * patch for square in squares)
    layout = _sampling.packed_layout(pipeline, height, width)
    embeds, pooled, text_ids = _flux.encode_prompt(
        pipeline, prompt, others, num_images_per_prompt, max_sequence_length
    )
    config = pipeline.transformer.config
    pixels = pipeline.image_processor.preprocess(image, height, width).float()
    shape = len(embeds), config.in_channels // 4, height, width
    initial_latents, references, *ids = pipeline.prepare_latents(
        pixels, *shape, embeds.dtype, device, generator, latents
    )
    _sampling.set_shifted_timesteps(pipeline, num_inference_steps, sigmas, len(ids[0]))
    sampled = _sampling.roll_out(
        pipeline,
        initial_latents,
        layout,
        Noise(noise_level, "sde", range(len(pipeline.scheduler.timesteps))),
        output_type,
        conditions={
            "embeds": embeds,
            "pooled": pooled,
            "image_latent": layout.to_engine(references),
        },
        height=height,
        width=width,
        embedded_guidance=guidance_scale if config.guidance_embeds else None,
    )
    return sampled.images, sampled.latents, torch.cat(ids), text_ids, sampled.log_probs, references


def score(
    transformer: Any, pipeline: Any, sample: Mapping[str, Tensor], j: int, config: Any
) -> tuple[Tensor, ...]:
    """The reference's ids come last, and its grid is the output's."""
    with_ids = {**sample, "image_ids": sample["latent_ids"]}
    return _flux.score(transformer, pipeline, with_ids, j, config)
