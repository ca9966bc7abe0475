"""UniRL's earlier interface, from a `RolloutReq` to a `RolloutResp`."""

from collections.abc import Callable, Mapping
from typing import Any

from unirl.sde.runtime import ensure_req_sigmas
from unirl.types.noise_recipe import NoiseRecipe
from unirl.types.rollout_resp import RolloutResp, RolloutTrack

from rollflow.errors import InvalidRequest
from rollflow.unirl import _diffusion, _inputs, _language
from rollflow.unirl._outputs import Generated


def diffuse(req: Any, policy: Any, run: Callable[[_diffusion.Job], Generated]) -> Any:
    _inputs.refuse_others(req.primitives, ("text", "negative_text", "image"), "primitives")
    _inputs.refuse_others(req.request_conditions, ("initial_latents",), "request_conditions")
    params = params_of(req, "diffusion", "num_inference_steps")
    ensure_req_sigmas(req, policy)
    negatives, images = req.primitives.get("negative_text"), req.primitives.get("image")
    job = _diffusion.Job(
        params=params,
        sigmas=req.sigmas,
        prompts=prompts_of(req),
        step_keys=list(req.sample_ids),
        group_ids=groups_of(req),
        initial_latents=NoiseRecipe.from_rollout_req(req).resolve(),
        negative_prompts=None if negatives is None else list(negatives.texts),
        images=None if images is None else [image.pixels for image in images.to_list()],
    )
    made = run(job)
    return response(made.modality, made, job.step_keys, job.group_ids)


def write(req: Any, is_expanded: bool, run: Callable[[_language.Job], Generated]) -> Any:
    _inputs.refuse_others(req.primitives, ("text",), "primitives")
    params = params_of(req, "ar", "max_new_tokens")
    copies = range(1 if is_expanded else params.samples_per_prompt)
    ids = [f"{own}#{at}" if len(copies) > 1 else own for own in req.sample_ids for at in copies]
    turns = [[{"role": "user", "content": text}] for text in prompts_of(req) for _ in copies]
    made = run(_language.Job(params, dict(req.stage_config.get("ar") or {}), turns, ids))
    return response("ar", made, ids, [group for group in groups_of(req) for _ in copies])


def params_of(req: Any, kind: str, telltale: str) -> Any:
    """They come bare, or by kind in a dataclass or a dictionary."""
    given = req.sampling_params
    params = given.get(kind) if isinstance(given, Mapping) else getattr(given, kind, given)
    if not hasattr(params, telltale):
        raise InvalidRequest(f"the request has no {kind} sampling_params", param="sampling_params")
    return params


def prompts_of(req: Any) -> list[str]:
    if "text" not in req.primitives:
        raise InvalidRequest("the request has no `primitives.text`", param="text")
    return list(req.primitives["text"].texts)


def groups_of(req: Any) -> list[str]:
    return list(req.group_ids or req.sample_ids)


def response(name: str, made: Generated, sample_ids: list[str], group_ids: list[str]) -> Any:
    track = RolloutTrack(
        sample_ids=sample_ids,
        parent_ids=group_ids,
        conditions=made.conditions,
        segment=made.segment,
        decoded=made.decoded,
    )
    return RolloutResp(tracks={name: track})
