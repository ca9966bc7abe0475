"""Which of a trainer's past weights made a trajectory."""

import dataclasses
import threading
from collections import OrderedDict
from typing import Any, Generic, TypeVar

from rollflow import _watchers
from rollflow._format import TrajectoryData
from rollflow.torch._weights import WeightReader, Weights

T = TypeVar("T")
MAX_RECORDS = 4096
MAX_KEPT_ADAPTERS = 4
# An engine's version until its first update.
FIRST_VERSION = "0"


class Lru(Generic[T]):
    """Rollouts on other threads write to it too."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.entries: OrderedDict[Any, T] = OrderedDict()
        self.lock = threading.Lock()

    def get(self, key: Any) -> T | None:
        with self.lock:
            if key in self.entries:
                self.entries.move_to_end(key)
            return self.entries.get(key)

    def put(self, key: Any, value: T) -> None:
        with self.lock:
            self.entries[key] = value
            self.entries.move_to_end(key)
            if len(self.entries) > self.capacity:
                self.entries.popitem(last=False)


def checksums_of(info: dict[str, Any]) -> tuple[str, ...]:
    return tuple(sorted(adapter["checksum"] for adapter in info["adapters"]))


def without_tensors(weights: Weights) -> Weights:
    return dataclasses.replace(weights, adapters=())


class History:
    """A trajectory names its adapters by their contents, but full weights only by a version. A
    version that this process did not sync stands for the trainer's weights when it first appears.
    """

    def __init__(self, reader: WeightReader, keeps_adapters: bool) -> None:
        self.reader = reader
        self.keeps_adapters = keeps_adapters
        self.by_checksums = Lru[Weights](MAX_RECORDS)
        self.by_version = Lru[Weights](MAX_RECORDS)
        self.by_sync = Lru[Weights](MAX_RECORDS)
        self.by_rollout = Lru[Weights](MAX_RECORDS)
        self.kept = Lru[Weights](MAX_KEPT_ADAPTERS)
        self.initial: Weights | None = without_tensors(self.observe())
        _watchers.WATCHERS.add(self)

    def observe(self) -> Weights:
        now = self.reader.read()
        for checksums in {now.checksums, now.acting}:
            self.by_checksums.put((now.base, checksums), without_tensors(now))
        if self.keeps_adapters:
            self.kept.put(now, now)
        return now

    def rollout_begins(self) -> _watchers.OnResult:
        # A rollout on one rank must not start a collective call.
        if self.reader.is_sharded() or self.reader.is_offloaded():
            return lambda _: None
        then = without_tensors(self.observe())

        def on_result(data: TrajectoryData) -> None:
            self.by_rollout.put(rollout_key(data.info), then)
            self.weights_of_version(data.info, then)

        return on_result

    def weights_synced(self, model: Any, version: str) -> None:
        if self.reader.shares_parameters_with(model):
            self.by_sync.put(version, without_tensors(self.observe()))

    def weights_of_version(self, info: dict[str, Any], otherwise: Weights) -> Weights:
        key = (info["model"], info["weight_version"], checksums_of(info))
        synced = None if info["adapters"] else self.by_sync.get(info["weight_version"])
        weights = synced or self.by_version.get(key) or without_tensors(otherwise)
        self.by_version.put(key, weights)
        return weights

    def origin(self, info: dict[str, Any], now: Weights) -> Weights | None:
        """The weights that made a trajectory, or None if the trainer was never seen with them."""
        checksums = checksums_of(info)
        # The first trajectory may be older than this history, and so than any change since.
        assumed = self.initial if self.initial and not now.checksums else now
        self.initial = None
        weights = self.weights_of_version(info, assumed)
        if not checksums and info["weight_version"] != FIRST_VERSION:
            # Full weights, into which any adapter was merged.
            return weights
        if weights.base == now.base and checksums in (now.checksums, now.acting):
            return now
        return self.by_checksums.get((weights.base, checksums))

    def at_rollout(self, info: dict[str, Any]) -> Weights | None:
        """The trainer's weights when the trajectory was asked for, if this process asked."""
        return self.by_rollout.get(rollout_key(info))


def rollout_key(info: dict[str, Any]) -> tuple[Any, ...]:
    return info["request"].get("id"), info["weight_version"]
