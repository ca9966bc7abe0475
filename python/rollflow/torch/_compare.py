"""Why a trainer's log-probabilities differ from the engine's."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rollflow import _models
from rollflow._results import Drift, Trajectory
from rollflow.errors import InvalidRequest
from rollflow.torch._denoisers import Conditions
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
    scorer.conditions = replaced("conditions", scorer.conditions, conditions or {})
    scorer.negative = replaced("negative", scorer.negative, negative or {})

    gaps = []
    rounding = None
    clones = set()
    for column, step in enumerate(scorer.steps):
        with watching_timesteps(scorer) as seen:
            log_probs, mean = scorer.step(step)
        gaps.append((log_probs.cpu().double() - trajectory.log_probs[:, column]).abs())
        used = seen[0] if seen else scorer.timesteps[step].item()
        exact = trajectory.timesteps[step].item()
        if not rounding and abs(used - exact) > TIMESTEP_TOLERANCE:
            rounding = f"at step {step} the model sees {used:.7g}, and the engine's saw {exact:.7g}"
        if gaps[-1].mean() < TRUSTED_DRIFT and trajectory.step_std[column] > 0:
            clones |= same_noise(trajectory, scorer.latents[step + 1].float() - mean.float().cpu())
    last = trajectory.latents[:, -1].flatten(1)
    clones |= {(a, b) for a, b in siblings(trajectory) if torch.equal(last[a], last[b])}

    all_gaps = torch.stack(gaps, 1)
    drift = Drift(all_gaps.mean().item(), all_gaps.max().item(), all_gaps.mean(0).tolist())
    output = active_dropout(scorer) or (
        f"the drift is above {tolerance:g} with the same inputs. Is the engine's version, "
        f"{trajectory.weight_version!r}, the trainer's weights, and are both in the same precision?"
    )
    findings = {
        "schedule": schedule,
        "timestep rounding": rounding,
        "conditions": differing_conditions(scorer),
        "adapter scale": differing_scale(scorer),
        "model output": None if drift.max <= tolerance else output,
    }
    cause = next((name for name, detail in findings.items() if detail), None)
    return Comparison(drift, scorer.steps, cause, findings.get(cause or "") or "", sorted(clones))


def replaced(side: str, stored: Conditions, given: Mapping[str, Any]) -> Conditions:
    # An unguided trajectory has no negative side, and a trainer may still hold one.
    if stored and (unknown := sorted(given.keys() - stored.keys())):
        raise InvalidRequest(f"the trajectory has no {side}.{unknown[0]}, only {list(stored)}")
    return stored | {name: torch.as_tensor(value) for name, value in given.items()}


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
        seen.append(arguments[0].max().item() * module.scale)

    with contextlib.ExitStack() as hooks:
        for expert in scorer.experts.values():
            for module in expert.inner.modules():
                if type(module).__name__ == "Timesteps":
                    hooks.enter_context(module.register_forward_pre_hook(record))
        yield seen


def differing_conditions(scorer: Scorer) -> str | None:
    for side in ("conditions", "negative"):
        for name, stored in getattr(scorer.trajectory, side).items():
            used = getattr(scorer, side)[name]
            if used.shape[1:] != stored.shape[1:]:
                return f"{side}.{name} is {list(used.shape)}, and was {list(stored.shape)}"
            found = scorer.by_sample(name, used).float().cpu()
            wanted = scorer.by_sample(name, stored).float().cpu()
            gaps = (found - wanted).abs().flatten(1).amax(1)
            if not gaps.max() <= CONDITION_TOLERANCE * wanted.abs().max():
                return f"{side}.{name} differs by {gaps.max():.1e} in row {int(gaps.argmax())}"
    return None


def differing_scale(scorer: Scorer) -> str | None:
    experts = scorer.experts.values()
    layers = [lora for expert in experts for lora in _models.lora_layers(expert.model)]
    found = sorted({float(lora.layer.scaling[name]) for lora in layers for name in lora.active})
    adapters = scorer.trajectory.info["adapters"]
    if any("layer_scales" not in entry for entry in adapters):
        return None
    products = {entry["scale"] * scale for entry in adapters for scale in entry["layer_scales"]}
    wanted = sorted(products)

    def are_among(scales: list[float], others: list[float]) -> bool:
        return all(any(math.isclose(a, b, rel_tol=1e-6) for b in others) for a in scales)

    # With an adapter on one side alone, the other may have it merged, or it may still be zero.
    if not found or not wanted or (are_among(found, wanted) and are_among(wanted, found)):
        return None
    return f"the trainer multiplies B·A by {found}, and the engine did by {wanted}"


def active_dropout(scorer: Scorer) -> str | None:
    for expert in scorer.experts.values():
        for name, module in expert.model.named_modules():
            if isinstance(module, torch.nn.Dropout) and module.training and (rate := module.p):
                return f"{name} drops {rate:g} of its inputs in training, and the engine does not"
    return None


def siblings(trajectory: Trajectory) -> Iterator[tuple[int, int]]:
    group = trajectory.info["request"]["samples_per_prompt"]
    return ((a, b) for b in range(len(trajectory)) for a in range(b - b % group, b))


def same_noise(trajectory: Trajectory, residuals: Tensor) -> set[tuple[int, int]]:
    group = trajectory.info["request"]["samples_per_prompt"]
    units = torch.nn.functional.normalize(residuals.flatten(1)).unflatten(0, (-1, group))
    found = (units @ units.mT > CLONED_COSINE).triu(1).nonzero().tolist()
    return {(prompt * group + a, prompt * group + b) for prompt, a, b in found}
