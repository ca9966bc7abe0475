"""Checks and groups UniRL's inputs, for both kinds of engine."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Iterable
from typing import Any

from rollflow.errors import InvalidRequest


def check_supported(names: Iterable[str], known: Collection[str], where: str) -> None:
    if others := sorted(set(names) - set(known)):
        listed = ", ".join(f"`{where}.{name}`" for name in others)
        raise InvalidRequest(f"rollflow does not support {listed}", param=others[0])


def changed_fields(params: Any) -> list[str]:
    """The fields that are not at their defaults. UniRL keeps adding fields, so none is named."""

    def is_changed(field: dataclasses.Field[Any]) -> bool:
        value = getattr(params, field.name)
        factory = field.default_factory
        default = field.default if factory is dataclasses.MISSING else factory()
        return value is not None and (default is None or bool(value != default))

    return [field.name for field in dataclasses.fields(params) if is_changed(field)]


def check_rows(rows: int, **columns: Collection[Any] | None) -> None:
    if not rows:
        raise InvalidRequest("the request has no samples")
    for name, column in columns.items():
        if column is not None and len(column) != rows:
            raise InvalidRequest(f"there are {len(column)} {name} for {rows} samples", param=name)


def group_size(rows: int, are_alike: Callable[[int, int], bool]) -> int:
    """The largest K for which each K rows have one input. A shard may cut UniRL's groups."""
    pairs = itertools.pairwise(range(rows))
    return math.gcd(rows, *(row for before, row in pairs if not are_alike(before, row)))
