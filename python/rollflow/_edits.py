"""A user's writes to a trajectory. Each is kept or refused, and none makes an unreadable file."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rollflow import _alignment
from rollflow._alignment import PROMPT_TENSOR, Stored
from rollflow._message import Array
from rollflow.errors import InvalidRequest

PADDING = -1
MAX_TOKEN = 1 << 24


def assign(stored: Stored, name: str, value: Any) -> None:
    """Stores a copy, in the type that the tensor has."""
    if (old := stored.arrays.get(name)) is None:
        raise InvalidRequest(f"there is no tensor {name} to assign to, and none can be added")
    given = Array.of(value)
    if given.bits.shape != old.bits.shape:
        raise InvalidRequest(
            f"tensor {name} is {old.bits.shape}, not {given.bits.shape}; to choose rows, "
            "index the trajectory"
        )
    if not np.isfinite(given.numpy()).all():
        raise InvalidRequest(f"tensor {name} cannot hold a NaN or an infinity")
    new = given.cast(old.dtype)
    if old.dtype in ("I64", "U8") and not np.array_equal(new.bits, given.numpy()):
        raise InvalidRequest(f"tensor {name} is {old.bits.dtype}, which cannot hold these values")
    stored.arrays[name] = Array(new.dtype, new.bits.copy())


class Tensors(dict[str, Any]):
    """A result's tensors whose names start with `prefix`. Assigning to one changes the result."""

    def __init__(self, views: Mapping[str, Any], stored: Stored, prefix: str) -> None:
        super().__init__(views)
        self._stored, self._prefix = stored, prefix

    def __setitem__(self, name: str, value: Any) -> None:
        assign(self._stored, self._prefix + name, value)
        super().__setitem__(name, value)

    def update(self, *others: Any, **tensors: Any) -> None:
        for name, value in dict(*others, **tensors).items():
            self[name] = value

    def __delitem__(self, name: str) -> None:
        raise InvalidRequest(f"tensor {self._prefix}{name} cannot be removed from a result")

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a plain dictionary, with no tie to the result."""
        return dict, (dict(self),)


def check_values(stored: Stored) -> None:
    """What the binary demands of each tensor's values."""
    for name, array in stored.arrays.items():
        values = array.numpy()
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            raise InvalidRequest(f"tensor {name} has a NaN or an infinity")
        if name.endswith(".mask") and not np.isin(values, (0, 1)).all():
            raise InvalidRequest(f"tensor {name} must hold only 0 and 1")
        is_image = PROMPT_TENSOR.fullmatch(name) and "." not in name
        if is_image and array.dtype != "U8" and ((values < 0) | (values > 1)).any():
            raise InvalidRequest(f"tensor {name} must lie between 0 and 1")
    if "tokens" in stored.arrays:
        check_tokens(stored)


def check_tokens(stored: Stored) -> None:
    tokens, log_probs, lengths = (
        stored.arrays[name].bits for name in ("tokens", "log_probs", "lengths")
    )
    if tokens.ndim != 2 or log_probs.shape != tokens.shape or lengths.ndim != 1:
        raise InvalidRequest("tensors tokens, log_probs and lengths disagree in shape")
    if ((lengths < 0) | (lengths > tokens.shape[1])).any():
        raise InvalidRequest(f"tensor lengths must lie between 0 and {tokens.shape[1]}")
    is_padding = np.arange(tokens.shape[1]) >= lengths[:, None]
    if ((tokens < 0) | (tokens > MAX_TOKEN))[~is_padding].any():
        raise InvalidRequest("tensor tokens must hold token ids up to each row's length")
    # By their bits, since a log-probability that has been masked may be -0.
    if (tokens[is_padding] != PADDING).any() or log_probs[is_padding].view("u1").any():
        raise InvalidRequest(f"past a row's length, tokens must be {PADDING} and log_probs +0")


def check_info(stored: Stored, original: Mapping[str, Any]) -> None:
    """`original` is `_alignment.settings` from before any write. Keys may be added at the top."""
    info, request, settings = stored.info, stored.request, _alignment.settings(stored)
    for name in [*original, *(settings.keys() & request.keys())]:
        is_relabelled = name in ("model", "weight_version") and isinstance(info.get(name), str)
        is_changed = (name in settings, settings.get(name)) != (
            name in original,
            original.get(name),
        )
        if is_changed and not is_relabelled:
            raise InvalidRequest(f"`{name}` was changed, but it records how the samples were made")
    prompts = stored.rows // stored.group
    lists = (
        ("prompts", request, str, prompts),
        ("negative_prompts", request, str, prompts),
        ("input_ids", request, list, prompts),
        ("messages", request, list, prompts),
        ("seeds", request, int, stored.rows),
        ("initial_seeds", request, int, stored.rows),
        ("step_seeds", request, list, stored.rows),
        ("completions", info, dict, stored.rows),
    )
    for name, owner, kind, length in lists:
        if name in owner and not (is_list_of(owner[name], kind) and len(owner[name]) == length):
            raise InvalidRequest(f"`{name}` must be a list of {length} of type {kind.__name__}")
    timings = info.get("timings")
    kept_types = {
        "warnings": is_list_of(info.get("warnings"), str),
        "timings": isinstance(timings, dict) and is_list_of([*timings.values()], int | float),
        "denoiser_evaluations": isinstance(info.get("denoiser_evaluations"), int),
        "id": isinstance(request.get("id"), str | None),
        "seed": isinstance(request.get("seed"), int | None),
    }
    for name, is_kept in kept_types.items():
        if not is_kept:
            raise InvalidRequest(f"`{name}` must keep the type that it had")


def is_list_of(value: Any, kind: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)
