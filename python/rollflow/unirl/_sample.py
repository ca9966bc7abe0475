"""Reads UniRL's `Sample` into a job, and writes the output into the sample's last `Part`."""

from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from unirl.sde.runtime import ensure_sample_sigmas
from unirl.types.conditions.base import Modality
from unirl.types.conditions.image import ImageEmbedCondition, ImageLatentCondition
from unirl.types.conditions.text import TextEmbedCondition, TextTokenCondition
from unirl.types.noise_recipe import NoiseRecipe
from unirl.types.primitives import Image, Images, Texts, Video, Videos
from unirl.types.sampling import ARSamplingParams, DiffusionSamplingParams

from rollflow import Trajectory
from rollflow.errors import InvalidRequest
from rollflow.unirl import _diffusion, _language, _record
from rollflow.unirl._family import QWEN_EDIT
from rollflow.unirl._segments import DiffusionSegment, LanguageSegment


def diffusion_job(sample: Any, schedule_policy: Any, return_means: bool) -> _diffusion.Job:
    part = sample.frontier_gen_part(DiffusionSamplingParams)
    # Where UniRL lets rows differ in size, this is how an engine declines them.
    if hasattr(sample, "reject_row_canvases"):
        sample.reject_row_canvases(engine="rollflow")
    ensure_sample_sigmas(sample, schedule_policy)
    inputs = sample.conditioning()
    texts = [primitive for primitive in inputs if isinstance(primitive, Texts)]
    images = [primitive for primitive in inputs if isinstance(primitive, Images)]
    if len(texts) != 1 or len(inputs) != 1 + bool(images):
        kinds = [type(primitive).__name__ for primitive in inputs]
        raise InvalidRequest(f"a diffusion model takes Texts and at most one Images, not {kinds}")
    recipe = NoiseRecipe.from_sample(sample)
    return _diffusion.Job(
        params=part.sampling_params,
        sigmas=part.sampling_params.sigmas,
        prompts=list(texts[0].texts),
        step_keys=list(getattr(recipe, "denoise_seed_keys", None) or part.sample_ids),
        group_ids=list(part.group_ids),
        initial_latents=recipe.resolve(),
        images=[image.pixels for image in images[0].to_list()] if images else None,
        return_means=return_means,
    )


def with_diffusion_output(sample: Any, output: _diffusion.Output) -> Any:
    conditions = {name: TextEmbedCondition(**fields) for name, fields in output.texts.items()}
    if output.family.pipeline == QWEN_EDIT:
        # Its package loads diffusers' models, which an engine's process has no other use for.
        from unirl.models.qwen_image_edit_plus.conditions import QwenImageEditPlusLatentCondition

        conditions["image_latent"] = QwenImageEditPlusLatentCondition(latents=output.image_latents)
    elif output.image_latents:
        conditions["image_latent"] = ImageLatentCondition(latents=torch.stack(output.image_latents))
    if (embeds := output.image_embeds) is not None:
        mask = torch.ones(embeds.shape[:2], dtype=torch.long)
        conditions["image_embed"] = ImageEmbedCondition(embeds=embeds, attn_mask=mask)
    pixels = output.pixels.contiguous()
    if output.family.is_video:
        segment = DiffusionSegment(modality=Modality.VIDEO, **output.segment)
        primitives = {"video": Videos.from_list([Video(frames=frames) for frames in pixels])}
    else:
        segment = DiffusionSegment(modality=Modality.IMAGE, **output.segment)
        primitives = {"image": Images.from_list([Image(pixels=frames[0]) for frames in pixels])}
    return filled(sample, segment=segment, conditions=conditions, primitives=primitives)


def language_job(sample: Any) -> _language.Job:
    part = sample.frontier_gen_part(ARSamplingParams)
    if not (turns := sample.text_conditioning()):
        raise InvalidRequest("the sample has no text to go on from", param="text")
    conversations = [
        [{"role": turn.role, "content": turn.content.texts[row]} for turn in turns]
        for row in range(len(part.sample_ids))
    ]
    control = dict(sample.parts[0].control.get("ar") or {})
    return _language.Job(part.sampling_params, control, conversations, list(part.sample_ids))


def with_language_output(sample: Any, trajectory: Trajectory) -> Any:
    """The prompts are padded on the right."""
    lengths = trajectory.lengths.tolist()

    def unpadded(rows: torch.Tensor) -> list[torch.Tensor]:
        return [row[:length] for row, length in zip(rows, lengths, strict=True)]

    def per_sample(rows: list[torch.Tensor]) -> torch.Tensor:
        return pad_sequence(rows, batch_first=True)[trajectory.prompt_index]

    segment = LanguageSegment.pack(
        tokens=unpadded(trajectory.tokens),
        log_probs=unpadded(trajectory.log_probs),
        # A trainer may overwrite `log_probs` with its replay's, and keeps these as they are.
        rollout_log_probs=[row.clone() for row in unpadded(trajectory.log_probs)],
        engine_records=_record.records(trajectory),
    )
    ids = [torch.tensor(prompt) for prompt in trajectory.info["request"]["input_ids"]]
    mask = per_sample([torch.ones_like(prompt) for prompt in ids])
    prompt = TextTokenCondition(input_ids=per_sample(ids), attention_mask=mask)
    primitives = {"text": Texts(texts=trajectory.texts)}
    return filled(sample, segment=segment, conditions={"prompt": prompt}, primitives=primitives)


def filled(sample: Any, **fields: Any) -> Any:
    return sample.replace_frontier(sample.parts[-1].fill(**fields))
