"""Scoring a trajectory with a trainer's model."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from rollflow import _models
from rollflow._results import Trajectory, as_builtin, check_trajectory
from rollflow.errors import InvalidRequest
from rollflow.torch._denoisers import Conditions, Denoiser
from rollflow.torch._rules import step_log_prob, transition


class Scorer:
    """The schedule and conditions start as the trajectory's, and `compare` replaces them."""

    def __init__(self, trajectory: Trajectory, model: Any) -> None:
        check_trajectory(trajectory)
        self.trajectory = trajectory = trajectory.torch()
        self.request = trajectory.info["request"]
        if trajectory.sde_steps is None or not len(trajectory.sde_steps):
            raise InvalidRequest("only a diffusion trajectory with `sde` has steps to score")
        parts = _models.components(model)
        names = [name for name in ("", "transformer.", "transformer_2.") if name in parts]
        if not names:
            raise InvalidRequest("give a denoiser, a pipeline, or denoisers by their components")
        self.experts = {name or "transformer.": Denoiser(parts[name]) for name in names}
        self.sigmas = trajectory.sigmas
        self.timesteps = trajectory.timesteps
        self.conditions = trajectory.conditions
        self.negative = trajectory.negative
        self.steps: list[int] = trajectory.sde_steps.tolist()
        positions = trajectory.positions.tolist()
        self.latents = dict(zip(positions, trajectory.latents.unbind(1), strict=True))

    def by_sample(self, name: str, tensor: Tensor) -> Tensor:
        rows = self.trajectory.prompt_index
        if len(tensor) not in (len(rows), int(rows[-1]) + 1):
            raise InvalidRequest(f"{name} has {len(tensor)} rows: neither prompts nor samples")
        return tensor if len(tensor) == len(rows) else tensor[rows]

    def branches(self, scale: float) -> list[Conditions]:
        if "embeds" not in self.conditions or (scale > 1 and "embeds" not in self.negative):
            raise InvalidRequest('the trajectory has no conditions: add "conditions" to `outputs`')
        # Both branches see the input images.
        common = {k: v for k, v in self.conditions.items() if k.startswith("image_latent")}
        if "embedded_guidance" in self.request:
            guidance = [self.request["embedded_guidance"]] * len(self.trajectory)
            common["embedded_guidance"] = torch.tensor(guidance, dtype=torch.float64)
        return [
            {name: self.by_sample(name, tensor) for name, tensor in (branch | common).items()}
            for branch in (self.conditions, self.negative)
        ]

    def step(self, step: int) -> tuple[Tensor, Tensor]:
        """Returns the step's log-probabilities and its mean."""
        if step not in self.steps:
            raise InvalidRequest(f"step {step} is not among the stochastic ones, {self.steps}")
        request = self.request
        sde = request["sde"]
        x = self.latents[step]
        is_second = self.trajectory.timesteps[step] < 1000 * request.get("boundary_ratio", 0)
        expert = "transformer_2." if is_second else "transformer."
        scale = request["cfg_scale_2" if is_second else "cfg_scale"]
        if expert not in self.experts:
            raise InvalidRequest(f"step {step} needs {expert[:-1]}: give the denoisers by name")
        skip = request.get("skip_layer_guidance")
        if skip and not skip["start"] * request["steps"] < step < skip["stop"] * request["steps"]:
            skip = None
        v = self.experts[expert].guided(x, self.timesteps[step], self.branches(scale), scale, skip)
        mean, std = transition(sde["rule"], sde["noise_level"], self.sigmas, step, x, v)
        return step_log_prob(self.latents[step + 1], mean, std, constants=sde["constants"]), mean


def log_probs(
    trajectory: Trajectory, model: Any, steps: int | Iterable[int] | None = None
) -> Tensor:
    """`[samples, steps]` under `model`, with gradients. By default, of every stochastic step.

    `model` is one of diffusers' denoisers, wrapped or not; a pipeline; or, for two experts,
    `{"transformer": ..., "transformer_2": ...}`.
    """
    scorer = Scorer(trajectory, model)
    given = as_builtin(scorer.steps if steps is None else steps)
    chosen = list(given) if isinstance(given, Iterable) else [given]
    if not chosen:
        raise InvalidRequest("steps is empty")
    return torch.stack([scorer.step(int(step))[0] for step in chosen], 1)
