"""The rules that keep a trajectory's rows aligned, as the engine has them."""

import copy
import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rollflow._message import Array
from rollflow.errors import InvalidRequest

FORMAT = 1
SAMPLE_TENSORS = {
    *("latents", "log_probs", "means", "pixels", "prompt_index", "skipped", "tokens", "lengths")
}
SCHEDULE_TENSORS = {"positions", "sigmas", "timesteps", "sde_steps", "step_std"}
PROMPT_TENSOR = re.compile(r"(conditions|negative)\.\w+|image(_[2-6])?")
PROMPT_LISTS = ("prompts", "negative_prompts", "input_ids", "messages")
# Fields that may differ between trajectories that are joined.
OWN_FIELDS = ("id", "samples_per_prompt", "seed", "seeds", "shared_noise", "initial_seeds")
OWN_KEYS = ("request", "completions", "denoiser_evaluations", "warnings", "timings")


class Stored(NamedTuple):
    info: dict[str, Any]
    arrays: dict[str, Array]

    @property
    def request(self) -> dict[str, Any]:
        request: dict[str, Any] = self.info["request"]
        return request

    @property
    def rows(self) -> int:
        return len(self.request["seeds"])

    @property
    def group(self) -> int:
        return int(self.request.get("samples_per_prompt", 1))


def check(stored: Stored) -> None:
    info, arrays = stored
    if not isinstance(info.get("request"), dict) or "seeds" not in info["request"]:
        raise InvalidRequest("a tensor message, but not a trajectory: it has no resolved `request`")
    if info.get("format") != FORMAT:
        raise InvalidRequest(f"trajectory format {info.get('format')} is unknown; this is {FORMAT}")
    try:
        check_tensors(stored)
    except (KeyError, TypeError, ZeroDivisionError) as error:
        raise InvalidRequest(f"the trajectory's request is malformed: {error!r}") from None


def check_tensors(stored: Stored) -> None:
    request, arrays, rows, group = stored.request, stored.arrays, stored.rows, stored.group
    if rows == 0 or rows % group:
        raise InvalidRequest(f"{rows} seeds do not make groups of {group}")
    restated: dict[str, Any] = {"prompt_index": np.arange(rows) // group}
    needed = ["tokens", "log_probs", "lengths"]
    if "completions" not in stored.info:
        restated |= {name: np.array(request[name], "f4") for name in ("sigmas", "timesteps")}
        needed = ["latents", "positions", *({"pixels", "means"} & set(request["outputs"]))]
    if "sde" in request:
        restated["sde_steps"] = request["sde"]["steps"]
        needed += ["log_probs", "step_std"]
    if missing := [name for name in (*restated, *needed) if name not in arrays]:
        raise InvalidRequest(f"the trajectory has no tensor {missing[0]}")
    for name, expected in restated.items():
        if not np.array_equal(arrays[name].bits, expected):
            raise InvalidRequest(f"tensor {name} disagrees with the request")
    columns = {"latents": "positions", "log_probs": "sde_steps", "means": "sde_steps"}
    for name, array in arrays.items():
        axes = [rows if name in SAMPLE_TENSORS else rows // group]
        if name in SCHEDULE_TENSORS:
            continue
        if name not in SAMPLE_TENSORS and not PROMPT_TENSOR.fullmatch(name):
            raise InvalidRequest(f"tensor {name} does not belong in a trajectory")
        if columns.get(name) in arrays:
            axes.append(arrays[columns[name]].bits.size)
        if list(array.bits.shape[: len(axes)]) != axes:
            raise InvalidRequest(f"tensor {name} is {array.bits.shape}, but must start with {axes}")


def settings(stored: Stored) -> dict[str, Any]:
    """What all rows have in common. Of a list by row or prompt, that is whether it is there."""
    lists = (*PROMPT_LISTS, "step_seeds")
    request = {k: k in lists or v for k, v in stored.request.items() if k not in OWN_FIELDS}
    tensors = {
        f"tensor {name}": (
            a.dtype,
            a.bits.tolist() if name in SCHEDULE_TENSORS else a.bits.shape[1:],
        )
        for name, a in stored.arrays.items()
    }
    return request | {k: v for k, v in stored.info.items() if k not in OWN_KEYS} | tensors


def concat(parts: Sequence[Stored]) -> Stored:
    if not parts:
        raise InvalidRequest("there are no trajectories to join")
    first, timings = settings(parts[0]), Counter[str]()
    for index, part in enumerate(parts):
        other = settings(part)
        if differing := [name for name in first | other if first.get(name) != other.get(name)]:
            raise InvalidRequest(f"trajectories 0 and {index} differ in `{differing[0]}`")
        timings.update(part.info["timings"])
    joined = gather(parts, [(at, row) for at, own in enumerate(parts) for row in range(own.rows)])
    joined.info.update(
        denoiser_evaluations=sum(part.info["denoiser_evaluations"] for part in parts),
        warnings=[warning for part in parts for warning in part.info["warnings"]],
        timings=dict(timings),
    )
    return joined


def gather(parts: Sequence[Stored], rows: Sequence[tuple[int, int]]) -> Stored:
    """Each row is a part's index and a row of that part."""
    if not rows:
        raise InvalidRequest("a selection needs at least one row")
    if len(set(rows)) < len(rows):
        raise InvalidRequest(f"row {Counter(rows).most_common(1)[0][0][1]} is selected twice")
    # Groups are equal, so they are cut to the largest size that divides every run of siblings.
    owners = [(part, row // parts[part].group) for part, row in rows]
    group = math.gcd(*(len(list(run)) for _, run in itertools.groupby(owners)))
    prompts, requests = owners[::group], [part.request for part in parts]

    request = requests[0] | {"samples_per_prompt": group}
    for names, chosen in ((PROMPT_LISTS, prompts), (("seeds", "step_seeds"), rows)):
        request |= {
            n: [requests[part][n][at] for part, at in chosen] for n in names if n in request
        }
    if any("initial_seeds" in own for own in requests):
        # A row without an initial seed of its own starts from its seed, so that can stand in.
        starts = [own.get("initial_seeds", own["seeds"]) for own in requests]
        request["initial_seeds"] = [starts[part][row] for part, row in rows]
    if "shared_noise" in request:
        request["shared_noise"] = all(own.get("shared_noise") for own in requests)
    if request["seeds"] != requests[0]["seeds"]:
        request.pop("seed", None)

    info, arrays = parts[0].info | {"request": request}, dict(parts[0].arrays)
    if "completions" in info:
        info["completions"] = [parts[part].info["completions"][row] for part, row in rows]
    # Nothing is shared with the parts, so that a write to one does not show in another.
    for name in arrays.keys() & SCHEDULE_TENSORS:
        arrays[name] = Array(arrays[name].dtype, arrays[name].bits.copy())
    for name in arrays.keys() - SCHEDULE_TENSORS:
        chosen = rows if name in SAMPLE_TENSORS else prompts
        bits = np.stack([parts[part].arrays[name].bits[at] for part, at in chosen])
        arrays[name] = Array(arrays[name].dtype, bits)
    arrays["prompt_index"] = Array("I64", np.arange(len(rows), dtype="<i8") // group)
    return Stored(copy.deepcopy(info), arrays)
