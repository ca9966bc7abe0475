"""Qwen-Image and its editor, as `train_qwenimage.py` and `train_qwenimage_edit.py` call them."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rollflow._pillow import is_pillow
from rollflow.errors import InvalidRequest
from rollflow.flow_grpo import _sampling, _scoring
from rollflow.flow_grpo._sampling import Noise

# Flow-GRPO's names for the conditions, and a trajectory's.
CONDITIONS = {
    "prompt_embeds": "conditions.embeds",
    "negative_prompt_embeds": "negative.embeds",
    "prompt_embeds_mask": "conditions.mask",
    "negative_prompt_embeds_mask": "negative.mask",
}
REFERENCE_AREA = 1024**2


def sample(pipeline: Any, *arguments: Any, **keywords: Any) -> dict[str, Any]:
    return sample_with(pipeline, [], *arguments, **keywords)


def edit(pipeline: Any, image: Any = None, *arguments: Any, **keywords: Any) -> dict[str, Any]:
    """Takes a Pillow image for each prompt. All get the first one's aspect."""
    from diffusers.pipelines.qwenimage.pipeline_qwenimage_edit import calculate_dimensions

    images = image if isinstance(image, list) else [image]
    if not images or not all(map(is_pillow, images)):
        raise InvalidRequest("give a Pillow image to edit for each prompt", param="image")
    width, height, _ = calculate_dimensions(REFERENCE_AREA, images[0].width / images[0].height)
    resized = [pipeline.image_processor.resize(image, height, width) for image in images]
    size = {"height": keywords.get("height") or height, "width": keywords.get("width") or width}
    return sample_with(pipeline, resized, *arguments, **keywords | size)


@torch.no_grad()
def sample_with(
    pipeline: Any,
    images: list[Any],
    prompt: list[str] | None = None,
    negative_prompt: list[str] | None = None,
    *,
    true_cfg_scale: float = 4.0,
    height: int | None = None,
    width: int | None = None,
    num_inference_steps: int = 50,
    sigmas: list[float] | None = None,
    num_images_per_prompt: int = 1,
    generator: Any = None,
    latents: Tensor | None = None,
    output_type: str = "pil",
    max_sequence_length: int = 512,
    noise_level: float = 0.7,
    process_index: int = 0,
    sde_window_size: int = 0,
    sde_window_range: Sequence[int] = (0, 5),
    **others: Any,
) -> dict[str, Any]:
    """Returns the images, the window's packed latents, log-probabilities and timesteps, and the
    conditions."""
    _sampling.check_arguments(others, (), output_type)
    sides = [list(side) for side in (prompt, negative_prompt) if isinstance(side, list | tuple)]
    if len(sides) != 2 or len(sides[0]) != len(sides[1]):
        raise InvalidRequest("prompt and negative_prompt are lists of the same length")
    if images and len(images) != len(sides[0]):
        raise InvalidRequest(f"there are {len(images)} images for {len(sides[0])} prompts")
    if true_cfg_scale < 1:
        raise InvalidRequest(f"true_cfg_scale is 1 or more, not {true_cfg_scale}")
    device = _sampling.device_of(pipeline)
    height, width = _sampling.image_size(pipeline, height, width)
    layout = _sampling.packed_layout(pipeline, height, width)
    # Encoded together, both sides are padded to one length, which the script relies on.
    all_embeds, masks = pipeline.encode_prompt(
        sides[0] + sides[1],
        **({"image": 2 * images} if images else {}),
        num_images_per_prompt=num_images_per_prompt,
        max_sequence_length=max_sequence_length,
        device=device,
    )
    if masks is None:
        masks = torch.ones(all_embeds.shape[:2], dtype=torch.int64, device=device)
    (embeds, negative_embeds), (mask, negative_mask) = all_embeds.chunk(2), masks.chunk(2)
    shape = len(embeds), pipeline.transformer.config.in_channels // 4, height, width
    noise = (*shape, embeds.dtype, device, generator, latents)
    conditions, extras = {"embeds": embeds, "mask": mask.float()}, {}
    if images:
        pixels = pipeline.image_processor.preprocess(images)[:, :, None]
        initial_latents, extras["image_latents"] = pipeline.prepare_latents(pixels, *noise)
        reference = _sampling.packed_layout(pipeline, *pixels.shape[3:])
        conditions["image_latent"] = reference.to_engine(extras["image_latents"])
    else:
        initial_latents = pipeline.prepare_latents(*noise)
    _sampling.set_shifted_timesteps(pipeline, num_inference_steps, sigmas, initial_latents.shape[1])
    count = len(pipeline.scheduler.timesteps)
    randint = random.Random(process_index).randint
    window = _sampling.choose_window(count, sde_window_size, sde_window_range, randint)
    negative = {"embeds": negative_embeds, "mask": negative_mask.float()}
    sampled = _sampling.roll_out(
        pipeline,
        initial_latents,
        layout,
        Noise(noise_level, "sde", window),
        output_type,
        conditions=conditions,
        negative=negative if true_cfg_scale > 1 else None,
        height=height,
        width=width,
        cfg_scale=true_cfg_scale,
    )
    return {
        "images": sampled.images,
        "all_latents": sampled.latents,
        "all_log_probs": sampled.log_probs,
        "all_timesteps": sampled.timesteps,
        **dict(zip(CONDITIONS, (embeds, negative_embeds, mask, negative_mask), strict=True)),
        **extras,
    }


def score(
    transformer: Any, pipeline: Any, sample: Mapping[str, Tensor], j: int, config: Any, rank: int
) -> tuple[Tensor, ...]:
    """The script passes its `rank`, and does nothing with it."""
    conditions = {ours: sample[theirs] for theirs, ours in CONDITIONS.items()}
    settings = {"cfg_scale": config.sample.guidance_scale, "noise_level": config.sample.noise_level}
    layout = _sampling.packed_layout(pipeline, config.resolution, config.resolution)
    return _scoring.score(transformer, pipeline, sample, j, layout, conditions, settings)[:4]
