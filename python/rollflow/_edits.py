"""A user's writes to a trajectory. Each is kept or refused, and none makes an unreadable file."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rollflow._format import TrajectoryData
from rollflow._gather import settings
from rollflow._message import Array
from rollflow.errors import InvalidRequest

# A user may relabel these.
LABELS = ("model", "weight_version")


def assign(data: TrajectoryData, name: str, value: Any) -> None:
    """Stores a copy, in the dtype that the tensor has."""
    if (old := data.arrays.get(name)) is None:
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
    data.arrays[name] = Array(new.dtype, new.bits.copy())


class TensorDict(dict[str, Any]):
    """A result's tensors whose names start with `prefix`. Assigning to one changes the result."""

    def __init__(self, views: Mapping[str, Any], data: TrajectoryData, prefix: str) -> None:
        super().__init__(views)
        self._data = data
        self._prefix = prefix

    def __setitem__(self, name: str, value: Any) -> None:
        assign(self._data, self._prefix + name, value)
        super().__setitem__(name, value)

    def update(self, *others: Any, **tensors: Any) -> None:
        for name, value in dict(*others, **tensors).items():
            self[name] = value

    def __delitem__(self, name: str) -> None:
        raise InvalidRequest(f"tensor {self._prefix}{name} cannot be removed from a result")

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a plain dictionary, with no tie to the result."""
        return dict, (dict(self),)


def check_settings_unchanged(data: TrajectoryData, original: Mapping[str, Any]) -> None:
    """`original` is `settings` from before any write. Keys may be added to `info` itself."""
    current = settings(data)
    for name in [*original, *(current.keys() & data.request.keys())]:
        is_same = name in current and name in original and current[name] == original[name]
        if not is_same and name not in LABELS:
            raise InvalidRequest(f"`{name}` was changed, but it records how the samples were made")
