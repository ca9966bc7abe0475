"""UniRL's later interface, which fills the last `Part` of a `Sample`."""

from collections.abc import Callable
from typing import Any

from unirl.sde.runtime import ensure_sample_sigmas
from unirl.types.noise_recipe import NoiseRecipe
from unirl.types.primitives import Images, Texts
from unirl.types.sampling import ARSamplingParams, DiffusionSamplingParams

from rollflow.errors import InvalidRequest
from rollflow.unirl import _diffusion, _language
from rollflow.unirl._outputs import Generated


def diffuse(sample: Any, policy: Any, run: Callable[[_diffusion.Job], Generated]) -> Any:
    part = sample.frontier_gen_part(DiffusionSamplingParams)
    # Where UniRL lets rows have sizes of their own, this is how an engine declines them.
    if hasattr(sample, "reject_row_canvases"):
        sample.reject_row_canvases(engine="rollflow")
    ensure_sample_sigmas(sample, policy)
    inputs = sample.conditioning()
    texts = [own for own in inputs if isinstance(own, Texts)]
    images = [own for own in inputs if isinstance(own, Images)]
    if len(texts) != 1 or len(inputs) != 1 + bool(images):
        kinds = [type(own).__name__ for own in inputs]
        raise InvalidRequest(f"a diffusion model takes Texts and at most one Images, not {kinds}")
    recipe = NoiseRecipe.from_sample(sample)
    job = _diffusion.Job(
        params=part.sampling_params,
        sigmas=part.sampling_params.sigmas,
        prompts=list(texts[0].texts),
        step_keys=list(getattr(recipe, "denoise_seed_keys", None) or part.sample_ids),
        group_ids=list(part.group_ids),
        initial_latents=recipe.resolve(),
        images=[image.pixels for image in images[0].to_list()] if images else None,
    )
    return filled(sample, run(job))


def write(sample: Any, run: Callable[[_language.Job], Generated]) -> Any:
    part, turns = sample.frontier_gen_part(ARSamplingParams), sample.text_conditioning()
    if not turns:
        raise InvalidRequest("the sample has no text to go on from", param="text")
    conversations = [
        [{"role": turn.role, "content": turn.content.texts[row]} for turn in turns]
        for row in range(len(part.sample_ids))
    ]
    control = dict(sample.parts[0].control.get("ar") or {})
    job = _language.Job(part.sampling_params, control, conversations, list(part.sample_ids))
    return filled(sample, run(job))


def filled(sample: Any, made: Generated) -> Any:
    part = sample.parts[-1].fill(
        segment=made.segment, conditions=made.conditions, primitives={made.modality: made.decoded}
    )
    return sample.replace_frontier(part)
