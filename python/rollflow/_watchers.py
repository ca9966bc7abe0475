"""Tells each live `Policy` of rollouts and syncs, so that it knows its weights at those times."""

import weakref
from collections.abc import Callable
from typing import Any, Protocol

from rollflow._format import TrajectoryData

OnResult = Callable[[TrajectoryData], None]


class Watcher(Protocol):
    def rollout_begins(self) -> OnResult: ...

    def weights_synced(self, model: Any, version: str) -> None: ...


WATCHERS: "weakref.WeakSet[Watcher]" = weakref.WeakSet()


def rollout_begins() -> OnResult:
    """Returns what to call with each of the rollout's results."""
    callbacks = [watcher.rollout_begins() for watcher in list(WATCHERS)]

    def on_result(data: TrajectoryData) -> None:
        for callback in callbacks:
            callback(data)

    return on_result


def weights_synced(model: Any, version: str) -> str:
    for watcher in list(WATCHERS):
        watcher.weights_synced(model, version)
    return version
