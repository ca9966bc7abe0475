"""Tells each live `Policy` of rollouts and syncs, so that it knows which weights an engine had."""

import weakref
from collections.abc import Callable
from typing import Any, Protocol

from rollflow._format import TrajectoryData

OnResult = Callable[[TrajectoryData], None]


class Watcher(Protocol):
    def rollout_begins(self, engine: "WatchedEngine") -> OnResult: ...

    def weights_synced(
        self, engine: "WatchedEngine", model: Any, is_merged: bool, version: str
    ) -> None: ...


WATCHERS: "weakref.WeakSet[Watcher]" = weakref.WeakSet()


class WatchedEngine:
    """Stands for one engine or fleet, since a version means nothing to another."""

    # Whether it has been sent an adapter. A rollout without one is then the base model's.
    has_adapters = False

    def rollout_begins(self) -> OnResult:
        """Returns what to call with each of the rollout's results."""
        callbacks = [watcher.rollout_begins(self) for watcher in list(WATCHERS)]

        def on_result(data: TrajectoryData) -> None:
            for callback in callbacks:
                callback(data)

        return on_result

    def weights_synced(self, model: Any, merge_lora: bool | None, version: str) -> str:
        for watcher in list(WATCHERS):
            watcher.weights_synced(self, model, bool(merge_lora), version)
        return version
