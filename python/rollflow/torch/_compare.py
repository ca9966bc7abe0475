"""Why a trainer's log-probabilities differ from the engine's."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rollflow._results import Drift, Trajectory
from rollflow.torch._causes import active_dropout, differing_conditions, differing_scale
from rollflow.torch._precision import input_units, timestep_modules
from rollflow.torch._scores import Scorer

# Just above what the same formula, worked in another order, can give in f32.
SIGMA_TOLERANCE = 2e-6
TIMESTEP_TOLERANCE = 2e-3
CONDITION_TOLERANCE = 1e-4
# Under this drift, a step's residual is nearly all the noise that was drawn.
TRUSTED_DRIFT = 0.05
CLONED_COSINE = 0.98


@dataclass(frozen=True)
class Comparison:
    """`cause` is the first of schedule, timestep rounding, conditions, adapter scale and model
    output that differs, or None. `clones` are pairs of siblings that drew the same noise."""

    drift: Drift
    steps: list[int]
    cause: str | None
    detail: str
    clones: list[tuple[int, int]]

    def __str__(self) -> str:
        lines = [f"drift: mean {self.drift.mean:.1e}, max {self.drift.max:.1e}"]
        pairs = zip(self.steps, self.drift.per_step, strict=True)
        lines += [f"  step {step}: {gap:.1e}" for step, gap in pairs]
        lines.append(f"{self.cause}: {self.detail}" if self.cause else "nothing differs")
        if self.clones:
            lines.append(f"cloned siblings: {len(self.clones)} pairs, such as {self.clones[0]}")
        return "\n".join(lines)


@torch.no_grad()
def compare(
    trajectory: Trajectory,
    trainer_model: Any,
    *,
    scheduler: Any = None,
    sigmas: Any = None,
    timesteps: Any = None,
    conditions: Mapping[str, Any] | None = None,
    negative: Mapping[str, Any] | None = None,
    tolerance: float = 1e-5,
) -> Comparison:
    """Scores a trajectory as the trainer would, and names the first thing that differs.

    The keywords are what the trainer uses in place of the trajectory's. Drift above
    `tolerance` that nothing else explains is put down to the model's output.
    """
    scorer = Scorer(trajectory, trainer_model)
    trajectory = scorer.trajectory
    if scheduler is not None:
        sigmas = scheduler.sigmas if sigmas is None else sigmas
        timesteps = scheduler.timesteps if timesteps is None else timesteps
    schedule = adopt_schedule(scorer, sigmas, timesteps)
    scorer.replace_conditions(conditions, negative)

    gaps = []
    rounding = None
    clones = set()
    for column, steps in enumerate(scorer.sde_steps.unbind(1)):
        with watching_timesteps(scorer) as seen:
            scores = scorer.predict([column])
        step = int(steps.min())
        gaps.append((scores.log_probs[:, 0].cpu().double() - trajectory.log_probs[:, column]).abs())
        used = seen[0] if seen else scorer.timesteps[step].item()
        exact = trajectory.timesteps[step].item()
        if not rounding and abs(used - exact) > TIMESTEP_TOLERANCE:
            rounding = f"at step {step} the model sees {used:.7g}, and the engine's saw {exact:.7g}"
        if gaps[-1].mean() < TRUSTED_DRIFT and scores.stds.min() > 0:
            residuals = scorer.latents_at(steps + 1).float() - scores.means[:, 0].float().cpu()
            clones |= same_noise(trajectory, residuals)
    last = trajectory.latents[:, -1].flatten(1)
    clones |= {(a, b) for a, b in siblings(trajectory) if torch.equal(last[a], last[b])}

    all_gaps = torch.stack(gaps, 1)
    drift = Drift(all_gaps.mean().item(), all_gaps.max().item(), all_gaps.mean(0).tolist())
    output = active_dropout(scorer.models) or (
        f"the drift is above {tolerance:g} with the same inputs. Is the engine's version, "
        f"{trajectory.weight_version!r}, the trainer's weights, and are both in the same precision?"
    )
    findings = {
        "schedule": schedule,
        "timestep rounding": rounding,
        "conditions": differing_conditions(scorer, CONDITION_TOLERANCE),
        "adapter scale": differing_scale(scorer.models, trajectory),
        "model output": None if drift.max <= tolerance else output,
    }
    cause = next((name for name, detail in findings.items() if detail), None)
    return Comparison(drift, scorer.steps, cause, findings.get(cause or "") or "", sorted(clones))


def adopt_schedule(scorer: Scorer, sigmas: Any, timesteps: Any) -> str | None:
    """Takes the trainer's schedule if it has the right length, and says how it differs."""
    ours = scorer.sigmas
    count = len(scorer.timesteps)
    theirs = ours if sigmas is None else torch.as_tensor(sigmas).float().cpu()
    if timesteps is None:
        timesteps = scorer.timesteps if sigmas is None else 1000 * theirs[:-1]
    timesteps = torch.as_tensor(timesteps).float().cpu()
    if theirs.shape != ours.shape or timesteps.shape != (count,):
        return (
            f"the trainer has {theirs.numel()} sigmas and {timesteps.numel()} timesteps, "
            f"and the trajectory {count + 1} and {count}"
            + ("; has set_timesteps been called?" if timesteps.numel() == 1000 else "")
        )
    # Further than rounding to an integer or to bf16 could move a timestep.
    is_far = (timesteps - scorer.timesteps).abs() > 4
    checks = (
        ("sigma", theirs, ours, (theirs - ours).abs() > SIGMA_TOLERANCE),
        ("timestep", timesteps, scorer.timesteps, is_far),
    )
    scorer.sigmas = theirs
    scorer.timesteps = timesteps
    for name, found, was, differs in checks:
        if differs.any():
            index = int(differs.nonzero()[0])
            return f"{name} {index} is {found[index]:.7g} for the trainer, and was {was[index]:.7g}"
    return None


@contextlib.contextmanager
def watching_timesteps(scorer: Scorer) -> Iterator[list[float]]:
    """Records what reaches the sinusoids, after any cast by a wrapper or by the model itself."""
    seen: list[float] = []

    def record(module: Any, arguments: tuple[Tensor, ...]) -> None:
        origin, unit = input_units(module)
        seen.append((origin + unit * arguments[0].double()).max().item())

    with contextlib.ExitStack() as hooks:
        for expert in scorer.experts.values():
            for module in timestep_modules(expert.inner):
                hooks.enter_context(module.register_forward_pre_hook(record))
        yield seen


def siblings(trajectory: Trajectory) -> Iterator[tuple[int, int]]:
    group = trajectory.info["request"]["samples_per_prompt"]
    return ((a, b) for b in range(len(trajectory)) for a in range(b - b % group, b))


def same_noise(trajectory: Trajectory, residuals: Tensor) -> set[tuple[int, int]]:
    group = trajectory.info["request"]["samples_per_prompt"]
    units = torch.nn.functional.normalize(residuals.flatten(1)).unflatten(0, (-1, group))
    found = (units @ units.mT > CLONED_COSINE).triu(1).nonzero().tolist()
    return {(prompt * group + a, prompt * group + b) for prompt, a, b in found}
