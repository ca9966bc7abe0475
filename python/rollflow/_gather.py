"""Slices and joins trajectories, by the same rules as the binary."""

import copy
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rollflow import _steps
from rollflow._format import PER_PROMPT_FIELDS, PER_SAMPLE_FIELDS, SCHEDULE_TENSORS, TrajectoryData
from rollflow._message import Array
from rollflow.errors import InvalidRequest

SEED_FIELDS = ("seed", "seeds", "shared_noise", "initial_seeds")
# These may differ between trajectories that are joined.
VARYING_FIELDS = ("id", "priority", "samples_per_prompt", *SEED_FIELDS)
VARYING_KEYS = ("request", "completions", "denoiser_evaluations", "warnings", "timings")


class Row(NamedTuple):
    """A sample, or a prompt, of one of several trajectories."""

    part: int
    offset: int


def is_shared(name: str, array: Array) -> bool:
    """`sde_steps` and `step_std` have a row for each prompt if each has its own window."""
    return name in SCHEDULE_TENSORS and array.bits.ndim == 1


def settings(data: TrajectoryData) -> dict[str, Any]:
    """What all samples share. Of a per-sample or per-prompt list, that is only its presence."""
    shared = {key: value for key, value in data.request.items() if key not in VARYING_FIELDS}
    shared |= dict.fromkeys(shared.keys() & (PER_PROMPT_FIELDS | PER_SAMPLE_FIELDS), True)
    if _steps.per_prompt_windows(shared):
        shared = _steps.with_windows(shared, True)
    shared |= {key: value for key, value in data.info.items() if key not in VARYING_KEYS}
    for name, array in data.arrays.items():
        contents = array.bits.tolist() if is_shared(name, array) else array.bits.shape[1:]
        shared[f"tensor {name}"] = (array.dtype, contents)
    return shared


def select(data: TrajectoryData, rows: Sequence[int]) -> TrajectoryData:
    if not rows:
        raise InvalidRequest("a selection needs at least one row")
    if len(set(rows)) < len(rows):
        raise InvalidRequest(f"row {Counter(rows).most_common(1)[0][0]} is selected twice")
    return gather([data], [Row(0, row) for row in rows])


def concat(parts: Sequence[TrajectoryData]) -> TrajectoryData:
    if not parts:
        raise InvalidRequest("there are no trajectories to join")
    first = settings(parts[0])
    timings = Counter[str]()
    samples: list[Row] = []
    for index, part in enumerate(parts):
        other = settings(part)
        if differing := [name for name in first | other if first.get(name) != other.get(name)]:
            raise InvalidRequest(f"trajectories 0 and {index} differ in `{differing[0]}`")
        timings.update(part.info["timings"])
        samples += [Row(index, row) for row in range(part.num_samples)]
    joined = gather(parts, samples)
    joined.info.update(
        denoiser_evaluations=sum(part.info["denoiser_evaluations"] for part in parts),
        warnings=[warning for part in parts for warning in part.info["warnings"]],
        timings=dict(timings),
    )
    return joined


def gather(parts: Sequence[TrajectoryData], samples: Sequence[Row]) -> TrajectoryData:
    """The result shares no memory with the parts, so a write to one does not show in another."""
    # Groups must be equal, so they are cut to the largest size that divides every run of siblings.
    prompt_of_sample = [Row(part, row // parts[part].group_size) for part, row in samples]
    group_size = math.gcd(*(len(list(run)) for _, run in itertools.groupby(prompt_of_sample)))
    prompts = prompt_of_sample[::group_size]
    requests = [part.request for part in parts]

    request = requests[0] | {"samples_per_prompt": group_size}
    for name in request.keys() & {*PER_PROMPT_FIELDS, "seeds", "step_seeds"}:
        rows = prompts if name in PER_PROMPT_FIELDS else samples
        request[name] = [requests[part][name][row] for part, row in rows]
    if _steps.per_prompt_windows(request):
        windows = [_steps.windows(requests[part])[row] for part, row in prompts]
        request = _steps.with_windows(request, windows)
    if any("initial_seeds" in source for source in requests):
        # Without an initial seed, a sample starts from its seed.
        initial_seeds = [source.get("initial_seeds", source["seeds"]) for source in requests]
        request["initial_seeds"] = [initial_seeds[part][row] for part, row in samples]
    if "shared_noise" in request:
        request["shared_noise"] = all(source.get("shared_noise") for source in requests)
    if request["seeds"] != requests[0]["seeds"]:
        request.pop("seed", None)

    info = parts[0].info | {"request": request}
    if "completions" in info:
        info["completions"] = [parts[part].info["completions"][row] for part, row in samples]
    arrays = {}
    for name, array in parts[0].arrays.items():
        if is_shared(name, array):
            bits = array.bits.copy()
        else:
            is_per_sample = all(len(part.arrays[name].bits) == part.num_samples for part in parts)
            rows = samples if is_per_sample else prompts
            bits = np.stack([parts[part].arrays[name].bits[row] for part, row in rows])
        arrays[name] = Array(array.dtype, bits)
    arrays["prompt_index"] = Array("I64", np.arange(len(samples), dtype="<i8") // group_size)
    return TrajectoryData(copy.deepcopy(info), arrays)
