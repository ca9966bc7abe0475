"""Which steps a checked request ran, and what it kept of them, as the binary works it out."""

import itertools
from collections.abc import Mapping
from typing import Any


def per_prompt_windows(request: Mapping[str, Any]) -> list[list[int]] | None:
    """`sde.steps`, if it has a list for each prompt."""
    sde = request.get("sde")
    steps = sde.get("steps") if isinstance(sde, Mapping) else None
    return steps if isinstance(steps, list) and steps and isinstance(steps[0], list) else None


def with_windows(request: Mapping[str, Any], windows: Any) -> dict[str, Any]:
    return {**request, "sde": request["sde"] | {"steps": windows}}


def windows(request: Mapping[str, Any]) -> list[list[int]]:
    """The stochastic steps of the whole schedule: no list, one for all prompts, or one for each."""
    return per_prompt_windows(request) or ([request["sde"]["steps"]] if "sde" in request else [])


def step_range(request: Mapping[str, Any]) -> range:
    steps = request["steps"]
    # As in diffusers, strength leaves out the earliest steps.
    first_step = max(0, min(int(steps - steps * request.get("strength", 1)), steps - 1))
    return range(request.get("start_step", first_step), request.get("stop_step", steps))


def sde_steps(request: Mapping[str, Any]) -> list[list[int]]:
    """The steps of each window that ran."""
    ran = step_range(request)
    return [[step for step in window if step in ran] for window in windows(request)]


def window_ends(windows: list[list[int]]) -> set[int]:
    return {step + end for window in windows for step in window for end in (0, 1)}


def kept_positions(request: Mapping[str, Any]) -> list[int]:
    ran = step_range(request)
    every = range(ran.start, ran.stop + 1)
    if not isinstance(request.get("keep"), list):
        return list(every)
    asked = (position for position in request["keep"] if position in every)
    return sorted({*asked, *window_ends(sde_steps(request)), ran.stop})


def velocity_steps(request: Mapping[str, Any]) -> list[int]:
    pairs = itertools.pairwise(kept_positions(request))
    return [step for step, following in pairs if following == step + 1]
