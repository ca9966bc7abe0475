"""Starts a fleet's engines, calls them, and replaces those that are lost."""

import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from rollflow.errors import Mismatch, RollflowError, ServerError, StartFailed, Timeout, Unavailable
from rollflow.ray._placement import Placement
from rollflow.ray._state import FleetState, WorkerCall
from rollflow.ray._worker import HEALTH_SECONDS, WORKER_THREADS, Worker

# So that a worker's deadline, which knows the cause, comes first.
GRACE_SECONDS = 5
STOP_SECONDS = 10
LOST = (Unavailable, Timeout)
log = logging.getLogger("rollflow.ray")


@dataclass(frozen=True)
class EngineInfo:
    """`pid` is on the engine's node, and None for one that is attached to."""

    num_gpus: int
    rank_offset: int
    is_serving: bool
    restarts: int
    pid: int | None


@dataclass(eq=False)
class EngineHandle:
    index: int
    placement: Placement
    rank_offset: int
    actor: Any = None
    # Ray's future for the engine's start, until the engine has caught up and serves.
    starting: Any = None
    start_deadline: float = 0
    pid: int | None = None
    restarts: int = 0
    # How often the engine was lost since it last returned a rollout.
    losses: int = 0
    last_error: str = ""
    broadcast_groups: set[str] = field(default_factory=set)

    @property
    def is_serving(self) -> bool:
        return self.actor is not None and self.starting is None

    def info(self) -> EngineInfo:
        pid = self.pid if self.is_serving else None
        num_gpus = self.placement.num_ranks
        return EngineInfo(num_gpus, self.rank_offset, self.is_serving, self.restarts, pid)

    def submit(self, *call: Any) -> Any:
        """Calls a method of the `Worker` by its name. Returns Ray's future."""
        return self.actor.call.remote(*call)

    def kill(self) -> None:
        """The engine ends with its actor."""
        ray.kill(self.actor)
        self.actor = self.starting = None


class EnginePool:
    def __init__(
        self, placements: list[Placement], timeout: float, start_timeout: float, max_restarts: int
    ) -> None:
        self.timeout = timeout
        self.start_timeout = start_timeout
        self.max_restarts = max_restarts
        # Rank 0 is the trainer.
        offsets = itertools.accumulate((placement.num_ranks for placement in placements), initial=1)
        self.engines = [
            EngineHandle(index, placement, next(offsets))
            for index, placement in enumerate(placements)
        ]
        try:
            self.reserve_resources()
            summary = self.start_all()
        except BaseException:
            self.close()
            raise
        self.is_llm: bool = summary["is_llm"]
        self.has_alpha: bool = summary["has_alpha"]
        self.state = FleetState(summary["version"], summary["adapters"], max_restarts > 0)

    def reserve_resources(self) -> None:
        placements = [engine.placement for engine in self.engines]
        for resource in "CPU", "GPU":
            needed = sum(placement.resources.get(resource, 0) for placement in placements)
            if needed > (total := ray.cluster_resources().get(resource, 0)):
                log.warning("waiting for %g %ss, of the cluster's %g", needed, resource, total)
        # The largest first, as small ones could leave no node with room for them.
        for placement in sorted(placements, key=lambda placement: -placement.num_ranks):
            placement.reserve()
        deadline = time.monotonic() + self.start_timeout
        for placement in placements:
            placement.wait(max(1, round(deadline - time.monotonic())))

    def start_all(self) -> dict[str, Any]:
        """Returns what `Worker.start` reports, which must be the same for all engines."""
        for engine in self.engines:
            self.launch(engine)
        summaries = {}
        starts = {engine: engine.starting for engine in self.engines}
        for engine, result in as_completed(starts, self.start_timeout + GRACE_SECONDS):
            if isinstance(result, Timeout):
                result = StartFailed(str(result), result.status, result.param)
            if isinstance(result, RollflowError):
                raise engine_error(engine, result)
            engine.starting = None
            engine.pid = result.pop("pid")
            summaries[engine.index] = result
        first: dict[str, Any] = summaries[0]
        for index, other in sorted(summaries.items()):
            if other != first:
                raise Mismatch(f"engines 0 and {index} start out differently: {first} and {other}")
        if len(self.engines) > 1 and any(engine.placement.url for engine in self.engines):
            self.compare_weights()
        return first

    def compare_weights(self) -> None:
        """An attached engine may have been synced, so its model and version are not enough."""
        route = "/get_weights_checksum"
        calls = {engine: engine.submit("post", route, {}) for engine in self.engines}
        checksums = dict(as_completed(calls, self.call_timeout))
        for engine in self.engines:
            if isinstance(checksums[engine], RollflowError):
                raise engine_error(engine, checksums[engine])
            expected = checksums[self.engines[0]]
            if any(checksums[engine].get(name, value) != value for name, value in expected.items()):
                raise Mismatch(f"engines 0 and {engine.index} start out with different weights")

    def launch(self, engine: EngineHandle) -> None:
        placement = engine.placement
        options = placement.options | {"timeout": self.timeout, "start_timeout": self.start_timeout}
        actor_options = placement.actor_options() | {"max_concurrency": WORKER_THREADS}
        engine.actor = ray.remote(Worker).options(**actor_options).remote()
        where = (placement.url, placement.num_ranks, placement.gpus)
        engine.starting = engine.submit("start", options, *where)
        engine.start_deadline = time.monotonic() + self.start_timeout + GRACE_SECONDS

    def mark_lost(self, engine: EngineHandle, reason: object) -> None:
        if engine.actor is None:
            return
        log.warning("engine %d is lost: %s", engine.index, reason)
        engine.kill()
        engine.losses += 1
        engine.last_error = str(reason)
        engine.broadcast_groups.clear()
        self.restart(engine)

    def restart(self, engine: EngineHandle, is_needed: bool = False) -> None:
        # While the fleet sleeps its memory is the trainer's, and an engine takes all of its share
        # as it loads. Once the weights are awake, an engine may be needed anyway, to take a sync.
        asleep = self.state.asleep
        may_load = not asleep or (is_needed and "weights" not in asleep)
        if engine.actor is not None or engine.losses > self.max_restarts or not may_load:
            return
        if route := self.state.untracked_change:
            engine.last_error = f"it is lost, and a new one would lack what {route} changed"
            return
        engine.restarts += 1
        self.launch(engine)

    def wait_ready(
        self, is_enough: Callable[[list[EngineHandle]], bool] = bool
    ) -> list[EngineHandle]:
        """Returns the serving engines, once they are enough or no other is starting."""
        while True:
            for engine in self.engines:
                self.restart(engine, is_needed=not is_enough(self.serving()))
                if engine.starting is not None:
                    self.catch_up(engine)
            serving = self.serving()
            starts = [engine.starting for engine in self.engines if engine.starting is not None]
            if starts and not is_enough(serving):
                ray.wait(starts, timeout=1)
            elif serving:
                return serving
            else:
                raise Unavailable(f"the fleet has no engine left: {self.describe_lost()}")

    def catch_up(self, engine: EngineHandle) -> None:
        """If a restarted engine has loaded, brings it to the fleet's state so that it can serve."""
        if not ray.wait([engine.starting], timeout=0)[0]:
            if time.monotonic() > engine.start_deadline:
                self.mark_lost(engine, f"it did not start again in {self.start_timeout:g} s")
            return
        if route := self.state.untracked_change:
            return self.mark_lost(engine, f"it was away when {route} was called")
        summary = result = result_of(engine.starting)
        for call in self.state.catching_up():
            if not isinstance(result, RollflowError):
                ((_, result),) = as_completed({engine: engine.submit(*call)}, self.call_timeout)
        if isinstance(result, RollflowError):
            return self.mark_lost(engine, f"it could not be restarted: {result}")
        engine.starting = None
        engine.pid = summary["pid"]

    def describe_lost(self) -> str:
        lost = (engine for engine in self.engines if not engine.is_serving)
        return "; ".join(f"engine {engine.index}: {engine.last_error}" for engine in lost)

    @property
    def call_timeout(self) -> float:
        return self.timeout + GRACE_SECONDS + min(self.timeout, HEALTH_SECONDS)

    def call_each(
        self, calls: Mapping[EngineHandle, WorkerCall]
    ) -> Iterator[tuple[EngineHandle, Any]]:
        """Yields each result or error as it comes. A lost engine has been replaced by then."""
        futures = {engine: engine.submit(*call) for engine, call in calls.items()}
        for engine, result in as_completed(futures, self.call_timeout):
            # A healthy engine's 503 for a route, such as /ready while it sleeps, is an answer.
            is_route = calls[engine][0] in ("get", "post")
            if isinstance(result, LOST) and not (is_route and result.status):
                self.mark_lost(engine, result)
            yield engine, result

    def call_all(
        self, engines: Sequence[EngineHandle], *call: Any
    ) -> tuple[dict[EngineHandle, Any], dict[EngineHandle, RollflowError]]:
        """Returns the replies, and the errors of the engines that still serve, both in order."""
        results = dict(self.call_each(dict.fromkeys(engines, call)))
        failed = [engine for engine in engines if isinstance(results[engine], RollflowError)]
        replies = {engine: results[engine] for engine in engines if engine not in failed}
        return replies, {engine: results[engine] for engine in failed if engine.is_serving}

    def serving(self) -> list[EngineHandle]:
        return [engine for engine in self.engines if engine.is_serving]

    def close(self) -> None:
        if not ray.is_initialized():
            return
        alive = [engine for engine in self.engines if engine.actor is not None]
        # Killing the actors would do, but would return before their memory is free.
        list(as_completed({engine: engine.submit("stop") for engine in alive}, STOP_SECONDS))
        for engine in alive:
            engine.kill()
        for engine in self.engines:
            with contextlib.suppress(RayError):
                engine.placement.release()


def as_completed(
    futures: Mapping[EngineHandle, Any], timeout: float
) -> Iterator[tuple[EngineHandle, Any]]:
    waiting = {future: engine for engine, future in futures.items()}
    deadline = time.monotonic() + timeout
    while waiting:
        done, _ = ray.wait(list(waiting), timeout=max(0, deadline - time.monotonic()))
        if not done:
            break
        yield waiting.pop(done[0]), result_of(done[0])
    for engine in waiting.values():
        yield engine, Timeout(f"it did not answer in {timeout:g} s")


def result_of(future: Any) -> Any:
    try:
        return ray.get(future, timeout=HEALTH_SECONDS)
    except RayTaskError as error:
        return ServerError(f"its actor failed: {error}")
    except RayError as error:
        return Unavailable(f"its actor has ended: {str(error).splitlines()[0]}")


def engine_error(engine: EngineHandle, error: RollflowError, context: str = "") -> RollflowError:
    return type(error)(f"engine {engine.index}{context}: {error}", error.status, error.param)
