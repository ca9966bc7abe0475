"""Scoring a diffusion trajectory with a trainer's model."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rollflow import _models
from rollflow._results import Result, Trajectory, as_builtin, check_trajectory
from rollflow.errors import InvalidRequest
from rollflow.torch._denoisers import Conditions, Denoiser, flux2
from rollflow.torch._precision import coarsest
from rollflow.torch._rules import (
    Scores,
    mean_over_sampled,
    step_log_prob,
    transition,
    with_gradient,
)

Indices = int | Iterable[int] | None


def index_list(name: str, indices: Indices, default: Sequence[int]) -> list[int]:
    given = as_builtin(default if indices is None else indices)
    chosen = [as_builtin(index) for index in (given if isinstance(given, Iterable) else [given])]
    if any(type(index) not in (int, float) or index % 1 for index in chosen):
        raise InvalidRequest(f"{name} is a whole number or a list of them, not {indices!r}")
    if not chosen:
        raise InvalidRequest(f"{name} is empty")
    return [int(index) for index in chosen]


class Guidance(NamedTuple):
    """How one step's velocity is put together."""

    expert: str
    scale: float
    skips_layers: bool


class Scorer:
    """The schedule and conditions start as the trajectory's, and a trainer's may replace them.

    A column is a place among a sample's stochastic steps, as in `log_probs`.
    """

    def __init__(self, trajectory: Trajectory, model: Any, keeps_timesteps: bool = False) -> None:
        check_trajectory(trajectory)
        self.trajectory = trajectory = trajectory.torch()
        self.request = trajectory.info["request"]
        if trajectory.sde_steps is None or not trajectory.sde_steps.numel():
            raise InvalidRequest("only a diffusion trajectory with `sde` has steps to score")
        parts = _models.denoisers(model)
        if not parts:
            raise InvalidRequest("give a denoiser, a pipeline, or denoisers by their components")
        self.models = list(parts.values())
        self.experts = {
            name or "transformer.": Denoiser(part, keeps_timesteps) for name, part in parts.items()
        }
        self.sigmas = trajectory.sigmas
        self.timesteps = trajectory.timesteps
        self.conditions = trajectory.conditions
        self.negative = trajectory.negative
        masks = trajectory.latent_mask
        # `[samples, 1, height, width]`, true where inpainting sampled.
        self.mask = None if masks is None else masks[trajectory.prompt_index, None].bool()
        windows = trajectory.sde_steps
        windows = windows[trajectory.prompt_index] if windows.ndim == 2 else windows
        # `[samples, columns]`.
        self.sde_steps = windows.expand(len(trajectory), -1)
        self.has_one_window = bool((self.sde_steps == self.sde_steps[0]).all())
        self.num_columns = self.sde_steps.shape[1]
        # What to call each column.
        self.steps: list[int] = (
            self.sde_steps[0].tolist() if self.has_one_window else list(range(self.num_columns))
        )

    def replace_conditions(
        self, conditions: Mapping[str, Any] | None, negative: Mapping[str, Any] | None
    ) -> None:
        for side, given in (("conditions", conditions or {}), ("negative", negative or {})):
            stored = getattr(self, side)
            # An unguided trajectory has no negative side, and a trainer may still hold one.
            if stored and (unknown := sorted(given.keys() - stored.keys())):
                raise InvalidRequest(
                    f"the trajectory has no {side}.{unknown[0]}, only {list(stored)}"
                )
            setattr(self, side, stored | {name: torch.as_tensor(given[name]) for name in given})

    def columns_of(self, steps: Indices) -> list[int]:
        if steps is not None and not self.has_one_window:
            raise InvalidRequest("these prompts have different SDE steps, so choose by `columns`")
        chosen = index_list("steps", steps, self.steps)
        if others := [step for step in chosen if step not in self.steps]:
            raise InvalidRequest(f"step {others[0]} is not among the stochastic ones, {self.steps}")
        return [self.steps.index(step) for step in chosen]

    def by_sample(self, name: str, tensor: Tensor) -> Tensor:
        rows = self.trajectory.prompt_index
        if len(tensor) not in (len(rows), int(rows[-1]) + 1):
            raise InvalidRequest(f"{name} has {len(tensor)} rows: neither prompts nor samples")
        return tensor if len(tensor) == len(rows) else tensor[rows]

    def branches(self, scale: float, rows: list[int]) -> list[Conditions]:
        if "embeds" not in self.conditions or (scale > 1 and "embeds" not in self.negative):
            raise InvalidRequest('the trajectory has no conditions: add "conditions" to `outputs`')
        # Both branches see the input images.
        common = {k: v for k, v in self.conditions.items() if k.startswith("image_latent")}
        if self.only_starts_from_image:
            common = {}
        if "embedded_guidance" in self.request:
            guidance = [self.request["embedded_guidance"]] * len(self.trajectory)
            common["embedded_guidance"] = torch.tensor(guidance, dtype=torch.float64)
        branches = (
            {name: tensor for name, tensor in branch.items() if not name.startswith("image_latent")}
            for branch in (self.conditions, self.negative)
        )
        return [
            {name: self.by_sample(name, tensor)[rows] for name, tensor in (branch | common).items()}
            for branch in branches
        ]

    @property
    def only_starts_from_image(self) -> bool:
        """FLUX.1 and Qwen-Image share their classes with their editors, which alone have a
        `reference_resolution`. FLUX.2 always sees its images."""
        is_flux2 = any(expert.family is flux2 for expert in self.experts.values())
        is_editor = is_flux2 or "reference_resolution" in self.request
        return "strength" in self.request and not is_editor

    def latents_at(self, positions: Tensor) -> Tensor:
        """Takes a position for each sample."""
        return pick(self.trajectory.latents, self.trajectory.positions, positions)

    def guidance(self, step: int) -> Guidance:
        request = self.request
        is_second = self.trajectory.timesteps[step] < 1000 * request.get("boundary_ratio", 0)
        expert = "transformer_2." if is_second else "transformer."
        if expert not in self.experts:
            raise InvalidRequest(f"step {step} needs {expert[:-1]}: give the denoisers by name")
        skip = request.get("skip_layer_guidance")
        skips = skip and skip["start"] * request["steps"] < step < skip["stop"] * request["steps"]
        return Guidance(expert, request["cfg_scale_2" if is_second else "cfg_scale"], bool(skips))

    def velocity(self, steps: Tensor) -> Tensor:
        """Samples at different steps share a forward pass, so that ranks make equally many."""
        x = self.latents_at(steps)
        timesteps = self.timesteps[steps]

        def guided(guidance: Guidance, rows: list[int]) -> Tensor:
            skip = self.request["skip_layer_guidance"] if guidance.skips_layers else None
            branches = self.branches(guidance.scale, rows)
            expert = self.experts[guidance.expert]
            return expert.guided(x[rows], timesteps[rows], branches, guidance.scale, skip)

        groups = rows_by(map(self.guidance, steps.tolist()))
        return joined(groups, [guided(*group) for group in groups.items()])

    def step(self, steps: Tensor, x: Tensor, velocity: Tensor) -> tuple[Tensor, Tensor]:
        """Each sample's mean and standard deviation."""
        rule = (self.request["sde"]["rule"], self.request["sde"]["noise_level"], self.sigmas)
        groups = rows_by(steps.tolist())
        means, stds = [], []
        for step, rows in groups.items():
            mean, std = transition(*rule, step, x[rows], velocity[rows])
            means.append(mean)
            stds.append(std.expand(len(rows)))
        mean = joined(groups, means)
        if self.mask is not None:
            # Outside the mask the latent follows the image, whatever the model says.
            mean = torch.where(self.mask.to(mean.device), mean, self.latents_at(steps + 1).to(mean))
        return mean, joined(groups, stds)

    def scores(self, columns: list[int], means: Tensor, stds: Tensor) -> Scores:
        def column_log_probs(index: int, column: int) -> Tensor:
            mean = means[:, index]
            following = self.latents_at(self.sde_steps[:, column] + 1).view_as(mean)
            std = stds[:, index].view(-1, *[1] * (mean.ndim - 1))
            constants = self.request["sde"]["constants"]
            return step_log_prob(following, mean, std, constants=constants, mask=self.mask)

        log_probs = [column_log_probs(*pair) for pair in enumerate(columns)]
        return Scores(torch.stack(log_probs, 1), means, stds)

    def from_velocities(self, columns: list[int], velocities: Iterable[Tensor]) -> Scores:
        pairs = zip(self.sde_steps[:, columns].unbind(1), velocities, strict=True)
        stepped = (self.step(steps, self.latents_at(steps), velocity) for steps, velocity in pairs)
        means, stds = zip(*stepped, strict=True)
        return self.scores(columns, torch.stack(means, 1), torch.stack(stds, 1))

    def predict(self, columns: list[int]) -> Scores:
        """By the trainer's model alone."""
        return self.from_velocities(columns, map(self.velocity, self.sde_steps[:, columns].T))

    @property
    def precision(self) -> torch.dtype:
        return coarsest(*(expert.precision for expert in self.experts.values()))

    def stored(self, result: Result, columns: list[int]) -> Scores | None:
        """The engine's scores, if the result has the means or the velocities to give them."""
        tensors = Result(result._data, "torch")
        if tensors.means is not None:
            means = tensors.means[:, columns]
        elif tensors.velocities is not None:
            steps = self.sde_steps[:, columns].T
            velocities = (pick(tensors.velocities, tensors.velocity_steps, row) for row in steps)
            means = self.from_velocities(columns, velocities).means
        else:
            return None
        return Scores(tensors.log_probs[:, columns], means)

    def anchored(self, columns: list[int], trainer: Scores, engine: Scores) -> Scores:
        """The engine's values. The gradient is taken at the engine's mean, since the residual
        that it is proportional to is small beside the trainer's rounding."""
        means = with_gradient(engine.means, trainer.means)
        at_engines_mean = self.scores(columns, means, trainer.stds).log_probs
        return Scores(with_gradient(engine.log_probs, at_engines_mean), means, trainer.stds)

    def kl(self, policy: Scores, reference: Scores) -> Tensor:
        """Between two Gaussians of one variance, as a mean over the sampled elements."""
        squares = (policy.means - reference.means).square().unbind(1)
        distance = torch.stack([mean_over_sampled(column, self.mask) for column in squares], 1)
        return distance / (2 * policy.stds**2) if self.request["sde"]["constants"] else distance

    def error(self, columns: list[int], trainer: Scores, engine: Scores) -> float:
        """The mean distance of a velocity from the engine's, as a share of its norm, less the
        factor by which guidance magnifies rounding. Now and then a model magnifies one sample's
        rounding several times, so a single sample counts for a third."""
        errors = []
        for index, steps in enumerate(self.sde_steps[:, columns].T):
            mean = trainer.means[:, index].detach()
            wanted = engine.means[:, index].to(mean)
            # A mean is its latent's part plus a multiple of the velocity.
            latents_part, _ = self.step(steps, self.latents_at(steps), torch.zeros_like(mean))
            rounding = 4 * torch.finfo(torch.float32).eps * norms(wanted)
            gaps = (norms(mean - wanted) - rounding).clamp(min=0)
            factors = mean.new_tensor([self.magnification(step) for step in steps.tolist()])
            errors.append(gaps / (factors * norms(wanted - latents_part) + rounding))
        every = torch.cat(errors)
        return torch.maximum(every.sum() / (len(every) + 2), every.max() / 3).item()

    def magnification(self, step: int) -> float:
        guidance = self.guidance(step)
        scale = max(guidance.scale, 1)
        skip = self.request["skip_layer_guidance"]["scale"] if guidance.skips_layers else 0
        # Independent errors would grow by the root of the weights' squares, and equal ones not at
        # all. Measured errors lie halfway.
        return (1 + math.hypot(scale + skip, scale - 1, skip)) / 2


def norms(batch: Tensor) -> Tensor:
    return torch.linalg.vector_norm(batch.flatten(1), dim=1)  # type: ignore[no-any-return]


def pick(tensor: Tensor, labels: Tensor, wanted: Tensor) -> Tensor:
    """From each row, the column that has the row's wanted label."""
    return tensor[torch.arange(len(tensor)), torch.searchsorted(labels, wanted.contiguous())]


def rows_by(keys: Iterable[Any]) -> dict[Any, list[int]]:
    groups = defaultdict(list)
    for row, key in enumerate(keys):
        groups[key].append(row)
    return dict(sorted(groups.items()))


def joined(groups: dict[Any, list[int]], parts: list[Tensor]) -> Tensor:
    """Puts the results of `rows_by`'s groups back in the order of their rows."""
    if len(parts) == 1:
        return parts[0]
    order = torch.tensor([row for rows in groups.values() for row in rows]).argsort()
    return torch.cat([part.to(parts[0].device) for part in parts])[order]


def log_probs(trajectory: Trajectory, model: Any, steps: Indices = None) -> Tensor:
    """`[samples, steps]` under `model`, with gradients. By default, of every stochastic step.

    `model` is one of diffusers' denoisers, wrapped or not; a pipeline; or, for two experts,
    `{"transformer": ..., "transformer_2": ...}`.
    """
    scorer = Scorer(trajectory, model)
    return scorer.predict(scorer.columns_of(steps)).log_probs
