"""Differences between a trainer and a trajectory that show without running the model.

Each function returns a sentence, or None if it finds nothing.
"""

import math
from typing import Any

import torch

from rollflow import _models
from rollflow._results import Trajectory
from rollflow.errors import Mismatch
from rollflow.torch._scores import Scorer


def mismatch(cause: str, detail: str) -> Mismatch:
    error = Mismatch(f"{cause}: {detail}")
    error.cause = cause
    return error


def differing_conditions(scorer: Scorer, tolerance: float) -> str | None:
    for side in ("conditions", "negative"):
        for name, stored in getattr(scorer.trajectory, side).items():
            used = getattr(scorer, side)[name]
            if used.shape[1:] != stored.shape[1:]:
                return f"{side}.{name} is {list(used.shape)}, and was {list(stored.shape)}"
            found = scorer.by_sample(name, used).detach().float().cpu().flatten(1)
            wanted = scorer.by_sample(name, stored).float().cpu().flatten(1)
            gaps = (found - wanted).norm(dim=1) / wanted.norm(dim=1).clamp(min=1e-12)
            if not gaps.max() <= tolerance:
                row = int(gaps.argmax())
                return f"{side}.{name} differs by {gaps.max():.1e} of its norm in row {row}"
    return None


def differing_scale(models: list[Any], trajectory: Trajectory) -> str | None:
    layers = [lora for model in models for lora in _models.lora_layers(model)]
    found = sorted({float(lora.layer.scaling[name]) for lora in layers for name in lora.active})
    adapters = trajectory.info["adapters"]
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


def active_dropout(models: list[Any]) -> str | None:
    for name, module in (named for model in models for named in model.named_modules()):
        is_dropout = isinstance(module, torch.nn.Dropout)
        # transformers' attention layers hold a rate, and no module.
        rate = module.p if is_dropout else vars(module).get("attention_dropout")
        if module.training and rate:
            return f"{name} drops {rate:g} of its inputs in training, and the engine does not"
    return None
