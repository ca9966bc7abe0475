"""What the scripts' `compute_log_prob` have in common."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rollflow import _models
from rollflow._results import Trajectory
from rollflow.errors import InvalidRequest
from rollflow.flow_grpo._batches import Batch, padded
from rollflow.flow_grpo._link import LINKS, Link
from rollflow.flow_grpo._sampling import Layout
from rollflow.torch._causes import mismatch
from rollflow.torch._denoisers import Conditions, Denoiser
from rollflow.torch._rules import Scores
from rollflow.torch._scores import Scorer, joined, rows_by


def score(
    transformer: Any,
    pipeline: Any,
    sample: Mapping[str, Tensor],
    j: int,
    layout: Layout,
    conditions: Conditions,
    settings: Mapping[str, float],
) -> tuple[Tensor, ...]:
    """Returns the next latents, their log-probabilities, the means, `std_dev_t` and √−dt.

    `conditions` and `settings` are the script's own, by the names that a trajectory has for them.
    """
    if (link := LINKS.get(pipeline)) is None:
        raise InvalidRequest("this pipeline has no rollouts: use rollflow's pipeline_with_logprob")
    latents, following = sample["latents"][:, j], sample["next_latents"][:, j]
    origins = link.store.find(layout.to_engine(latents), layout.to_engine(following))
    timesteps = sample["timesteps"][:, j].tolist()
    if timesteps != (expected := [origin.timestep for origin in origins]):
        raise mismatch("schedule", f"the latents are at timesteps {expected}, not {timesteps}")

    # One group is the rule, which matters because DDP and FSDP need equally many forward passes.
    groups = rows_by((origin.kind, origin.column) for origin in origins)
    masks = [tensor for name, tensor in conditions.items() if name.endswith(".mask")]
    length = max((mask.shape[1] for mask in masks), default=None)
    batches = link.batches.join(
        [[origins[row] for row in rows] for rows in groups.values()], length
    )
    parts = []
    for ((_, column), rows), batch in zip(groups.items(), batches, strict=True):
        check_settings(batch.trajectory, settings)
        batch_conditions = {
            name: padded(tensor[rows], batch.length) for name, tensor in conditions.items()
        }
        scores = score_batch(link, transformer, pipeline, batch, column, batch_conditions)
        scales = noise_scales(batch.trajectory, column)
        parts.append((scores.log_probs[:, 0], layout.to_script(scores.means[:, 0]), *scales))
    log_probs, means, std_dev_t, sqrt_dt = (
        joined(groups, list(tensors)).to(latents.device) for tensors in zip(*parts, strict=True)
    )
    shape = -1, *[1] * (latents.ndim - 1)
    return following.float(), log_probs, means, std_dev_t.view(shape), sqrt_dt.view(shape)


def check_settings(trajectory: Trajectory, settings: Mapping[str, float]) -> None:
    request = trajectory.info["request"]
    for name, value in settings.items():
        if not math.isclose(used := (request | request["sde"])[name], value, rel_tol=1e-6):
            detail = f"the config trains with {name} {value:g}, and the rollout had {used:g}"
            raise mismatch("model output", detail)


def score_batch(
    link: Link,
    transformer: Any,
    pipeline: Any,
    batch: Batch,
    column: int,
    by_tensor_name: Conditions,
) -> Scores:
    conditions, negative = (
        {
            name.removeprefix(side): tensor
            for name, tensor in by_tensor_name.items()
            if name.startswith(side)
        }
        for side in ("conditions.", "negative.")
    )
    if Denoiser(transformer).inner is not Denoiser(pipeline.transformer).inner:
        # A reference model of the script's, which the engine does not have.
        if torch.is_grad_enabled() and any(p.requires_grad for p in transformer.parameters()):
            raise InvalidRequest("only pipeline.transformer can be trained, with any wrappers")
        scorer = Scorer(batch.trajectory, transformer, keeps_timesteps=True)
        scorer.replace_conditions(conditions, negative)
        return scorer.predict([column])

    layers = _models.lora_layers(transformer)
    if layers and not any(layer.active for layer in layers):
        # The engine gives the base model's means too, so that the KL term holds no rounding.
        if batch.base is None:
            with link.awake() as engine:
                batch.base = engine.replay(batch.trajectory, lora=[], means=True)
        arrays = batch.base._data.arrays
        return Scores(*(arrays[name].torch()[:, [column]] for name in ("log_probs", "means")))

    policy = link.policy_of(pipeline.transformer)
    # The forward pass must go through DDP's wrapper, which the pipeline does not hold.
    policy.model = transformer
    return policy.score(batch.trajectory, columns=column, conditions=conditions, negative=negative)


def noise_scales(trajectory: Trajectory, column: int) -> tuple[Tensor, Tensor]:
    """Flow-GRPO's `std_dev_t` leaves out the factor √−dt, except with CPS."""
    steps, stds = (
        tensor[..., column].expand(len(trajectory))
        for tensor in (trajectory.sde_steps, trajectory.step_std)
    )
    sqrt_dt = (trajectory.sigmas[steps] - trajectory.sigmas[steps + 1]).sqrt()
    is_cps = trajectory.info["request"]["sde"]["rule"] == "cps"
    return stds.clone() if is_cps else stds / sqrt_dt, sqrt_dt
