"""The lives of a fleet's engines: starting them, calling them, losing and replacing them."""

import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from rollflow.errors import (
    Mismatch,
    RollflowError,
    ServerError,
    StartFailed,
    Timeout,
    Unavailable,
)
from rollflow.ray._placement import Placement
from rollflow.ray._state import FleetState, WorkerCall
from rollflow.ray._worker import HEALTH_SECONDS, WORKER_THREADS, Worker

# So that a worker's own deadline, which knows the cause, comes first.
GRACE_SECONDS = 5
STOP_SECONDS = 10
LOST = (Unavailable, Timeout)
log = logging.getLogger("rollflow.ray")


@dataclass(frozen=True)
class EngineInfo:
    """`pid` is on the engine's own node, and None for one that is attached to."""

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
    # The call that starts it, until it has been let in.
    starting: Any = None
    start_deadline: float = 0
    pid: int | None = None
    restarts: int = 0
    # Since it last returned a rollout.
    losses: int = 0
    last_error: str = ""
    broadcast_groups: set[str] = field(default_factory=set)

    @property
    def is_serving(self) -> bool:
        return self.actor is not None and self.starting is None

    def info(self) -> EngineInfo:
        pid = self.pid if self.is_serving else None
        return EngineInfo(
            self.placement.num_ranks, self.rank_offset, self.is_serving, self.restarts, pid
        )


class EnginePool:
    def __init__(
        self,
        placements: Sequence[Placement],
        timeout: float,
        start_timeout: float,
        max_restarts: int,
    ) -> None:
        self.timeout, self.start_timeout, self.max_restarts = timeout, start_timeout, max_restarts
        # Rank 0 is the trainer.
        offsets = itertools.accumulate((placement.num_ranks for placement in placements), initial=1)
        self.engines = [
            EngineHandle(at, placement, next(offsets)) for at, placement in enumerate(placements)
        ]
        try:
            cards = self.start_all()
        except BaseException:
            self.close()
            raise
        self.is_llm: bool = cards[0]["is_llm"]
        self.state = FleetState(cards[0]["version"], cards[0]["adapters"], max_restarts > 0)

    def start_all(self) -> list[dict[str, Any]]:
        present = ray.cluster_resources()
        for kind in "CPU", "GPU":
            needed = sum(own.placement.resources.get(kind, 0) for own in self.engines)
            if needed > (has := present.get(kind, 0)):
                log.warning("waiting for %g %ss, of which the cluster has %g", needed, kind, has)
        # The largest first, as small ones could leave no node with room for them.
        for engine in sorted(self.engines, key=lambda own: -own.placement.num_ranks):
            engine.placement.reserve()
        deadline = time.monotonic() + self.start_timeout
        for engine in self.engines:
            engine.placement.wait(max(1, round(deadline - time.monotonic())))
        for engine in self.engines:
            self.launch(engine)
        cards = {}
        starts = {own: own.starting for own in self.engines}
        for engine, card in outcomes(starts, self.start_timeout + GRACE_SECONDS):
            if isinstance(card, RollflowError):
                raise engine_error(
                    engine, card, StartFailed if isinstance(card, Timeout) else type(card)
                )
            engine.starting, engine.pid, cards[engine] = None, card.pop("pid"), card
        first, *_ = ordered = [cards[own] for own in self.engines]
        for at, card in enumerate(ordered):
            if card != first:
                raise Mismatch(f"engines 0 and {at} start out differently: {first} and {card}")
        if len(self.engines) > 1 and any(own.placement.url for own in self.engines):
            self.compare_weights()
        return ordered

    def compare_weights(self) -> None:
        """An attached engine may have been synced, so its model and version do not settle it."""
        order: WorkerCall = ("post", "/get_weights_checksum", {})
        calls = {own: send(own, order) for own in self.engines}
        sums = dict(outcomes(calls, self.patience))
        for engine in self.engines:
            if isinstance(sums[engine], RollflowError):
                raise engine_error(engine, sums[engine])
        for engine in self.engines:
            if any(
                sums[engine].get(name, own) != own for name, own in sums[self.engines[0]].items()
            ):
                raise Mismatch(f"engines 0 and {engine.index} start out with different weights")

    def launch(self, engine: EngineHandle) -> None:
        placement, deadlines = engine.placement, {"timeout": self.timeout}
        options = placement.options | deadlines | {"start_timeout": self.start_timeout}
        actor = ray.remote(Worker).options(
            max_concurrency=WORKER_THREADS, **placement.actor_options()
        )
        engine.actor = actor.remote()
        engine.starting = send(
            engine, ("start", options, placement.url, placement.num_ranks, placement.gpus)
        )
        engine.start_deadline = time.monotonic() + self.start_timeout + GRACE_SECONDS

    def mark_lost(self, engine: EngineHandle, why: object) -> None:
        if engine.actor is None:
            return
        log.warning("engine %d is lost: %s", engine.index, why)
        # Its engine ends with it.
        ray.kill(engine.actor)
        engine.actor = engine.starting = None
        engine.losses, engine.last_error = engine.losses + 1, str(why)
        engine.broadcast_groups.clear()
        self.restart(engine)

    def restart(self, engine: EngineHandle, is_needed: bool = False) -> None:
        # What sleeps is a trainer's memory, and an engine takes all of its own as it loads. With
        # the weights awake it may be needed all the same, to take a sync.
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
        """Lets in those that have started, and waits for more until those serving are enough."""
        while True:
            for engine in self.engines:
                self.restart(engine, is_needed=not is_enough(self.serving()))
                if engine.starting is not None:
                    self.catch_up(engine)
            serving = self.serving()
            starts = [own.starting for own in self.engines if own.starting is not None]
            if starts and not is_enough(serving):
                ray.wait(starts, timeout=1)
            elif serving:
                return serving
            else:
                raise Unavailable(f"the fleet has no engine left: {self.describe_lost()}")

    def wait_all_ready(self) -> list[EngineHandle]:
        return self.wait_ready(lambda _: False)

    def catch_up(self, engine: EngineHandle) -> None:
        if not ray.wait([engine.starting], timeout=0)[0]:
            if time.monotonic() > engine.start_deadline:
                self.mark_lost(engine, f"it did not start again in {self.start_timeout:g} s")
            return
        if route := self.state.untracked_change:
            return self.mark_lost(engine, f"it was away when {route} was called")
        card = outcome = outcome_of(engine.starting)
        for order in self.state.catching_up():
            if not isinstance(outcome, RollflowError):
                ((_, outcome),) = outcomes({engine: send(engine, order)}, self.patience)
        if isinstance(outcome, RollflowError):
            return self.mark_lost(engine, f"it could not be restarted: {outcome}")
        engine.starting, engine.pid = None, card["pid"]

    def describe_lost(self) -> str:
        absent = (own for own in self.engines if not own.is_serving)
        return "; ".join(f"engine {own.index}: {own.last_error}" for own in absent)

    @property
    def patience(self) -> float:
        return self.timeout + GRACE_SECONDS + min(self.timeout, HEALTH_SECONDS)

    def call_each(
        self, orders: Mapping[EngineHandle, WorkerCall]
    ) -> Iterator[tuple[EngineHandle, Any]]:
        """Each outcome as it comes, be it an error. A lost engine has been replaced by then."""
        calls = {engine: send(engine, order) for engine, order in orders.items()}
        for engine, outcome in outcomes(calls, self.patience):
            # A healthy engine's 503 for a route, such as /ready while it sleeps, is an answer.
            is_route = orders[engine][0] in ("get", "post")
            if isinstance(outcome, LOST) and not (is_route and outcome.status):
                self.mark_lost(engine, outcome)
            yield engine, outcome

    def call_all(
        self, engines: Sequence[EngineHandle], *order: Any
    ) -> tuple[dict[EngineHandle, Any], dict[EngineHandle, RollflowError]]:
        """The replies, and the refusals of those that still serve, in the engines' order."""
        got = dict(self.call_each(dict.fromkeys(engines, order)))
        failed = [own for own in engines if isinstance(got[own], RollflowError)]
        replies = {own: got[own] for own in engines if own not in failed}
        return replies, {own: got[own] for own in failed if own.is_serving}

    def serving(self) -> list[EngineHandle]:
        return [own for own in self.engines if own.is_serving]

    def close(self) -> None:
        if not ray.is_initialized():
            return
        alive = [own for own in self.engines if own.actor is not None]
        # Killing the actors would do, but would return before their memory is free.
        list(outcomes({own: send(own, ("stop",)) for own in alive}, STOP_SECONDS))
        for engine in alive:
            ray.kill(engine.actor)
            engine.actor = engine.starting = None
        for engine in self.engines:
            with contextlib.suppress(RayError):
                engine.placement.release()


def send(engine: EngineHandle, order: WorkerCall) -> Any:
    return engine.actor.call.remote(*order)


def outcomes(
    calls: Mapping[EngineHandle, Any], seconds: float
) -> Iterator[tuple[EngineHandle, Any]]:
    waiting, deadline = {call: own for own, call in calls.items()}, time.monotonic() + seconds
    while waiting:
        done, _ = ray.wait(list(waiting), timeout=max(0, deadline - time.monotonic()))
        if not done:
            break
        yield waiting.pop(done[0]), outcome_of(done[0])
    for engine in waiting.values():
        yield engine, Timeout(f"it did not answer in {seconds:g} s")


def outcome_of(call: Any) -> Any:
    try:
        return ray.get(call, timeout=HEALTH_SECONDS)
    except RayTaskError as error:
        return ServerError(f"its actor failed: {error}")
    except RayError as error:
        return Unavailable(f"its actor has ended: {str(error).splitlines()[0]}")


def engine_error(
    engine: EngineHandle,
    error: RollflowError,
    kind: type[RollflowError] | None = None,
    of: str = "",
) -> RollflowError:
    return (kind or type(error))(f"engine {engine.index}{of}: {error}", error.status, error.param)
