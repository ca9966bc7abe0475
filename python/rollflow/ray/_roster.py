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
from rollflow.ray._ledger import Ledger, Order
from rollflow.ray._placement import Site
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
class Member:
    index: int
    site: Site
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
        return EngineInfo(self.site.ranks, self.rank_offset, self.is_serving, self.restarts, pid)


class Roster:
    def __init__(
        self, sites: Sequence[Site], timeout: float, start_timeout: float, max_restarts: int
    ) -> None:
        self.timeout, self.start_timeout, self.max_restarts = timeout, start_timeout, max_restarts
        # Rank 0 is the trainer.
        offsets = itertools.accumulate((site.ranks for site in sites), initial=1)
        self.members = [Member(at, site, next(offsets)) for at, site in enumerate(sites)]
        try:
            cards = self.start_all()
        except BaseException:
            self.close()
            raise
        self.is_text: bool = cards[0]["is_text"]
        self.ledger = Ledger(cards[0]["version"], cards[0]["adapters"], max_restarts > 0)

    def start_all(self) -> list[dict[str, Any]]:
        present = ray.cluster_resources()
        for kind in "CPU", "GPU":
            needed = sum(own.site.resources.get(kind, 0) for own in self.members)
            if needed > (has := present.get(kind, 0)):
                log.warning("waiting for %g %ss, of which the cluster has %g", needed, kind, has)
        # The largest first, as small ones could leave no node with room for them.
        for member in sorted(self.members, key=lambda own: -own.site.ranks):
            member.site.reserve()
        deadline = time.monotonic() + self.start_timeout
        for member in self.members:
            member.site.wait(max(1, round(deadline - time.monotonic())))
        for member in self.members:
            self.launch(member)
        cards = {}
        starts = {own: own.starting for own in self.members}
        for member, card in outcomes(starts, self.start_timeout + GRACE_SECONDS):
            if isinstance(card, RollflowError):
                raise named(member, card, StartFailed if isinstance(card, Timeout) else type(card))
            member.starting, member.pid, cards[member] = None, card.pop("pid"), card
        first, *_ = ordered = [cards[own] for own in self.members]
        for at, card in enumerate(ordered):
            if card != first:
                raise Mismatch(f"engines 0 and {at} start out differently: {first} and {card}")
        if len(self.members) > 1 and any(own.site.url for own in self.members):
            self.compare_weights()
        return ordered

    def compare_weights(self) -> None:
        """An attached engine may have been synced, so its model and version do not settle it."""
        order: Order = ("post", "/get_weights_checksum", {})
        calls = {own: send(own, order) for own in self.members}
        sums = dict(outcomes(calls, self.patience))
        for member in self.members:
            if isinstance(sums[member], RollflowError):
                raise named(member, sums[member])
        for member in self.members:
            if any(
                sums[member].get(name, own) != own for name, own in sums[self.members[0]].items()
            ):
                raise Mismatch(f"engines 0 and {member.index} start out with different weights")

    def launch(self, member: Member) -> None:
        site, deadlines = member.site, {"timeout": self.timeout}
        options = site.options | deadlines | {"start_timeout": self.start_timeout}
        actor = ray.remote(Worker).options(max_concurrency=WORKER_THREADS, **site.actor_options())
        member.actor = actor.remote()
        member.starting = send(member, ("start", options, site.url, site.ranks, site.gpus))
        member.start_deadline = time.monotonic() + self.start_timeout + GRACE_SECONDS

    def lose(self, member: Member, why: object) -> None:
        if member.actor is None:
            return
        log.warning("engine %d is lost: %s", member.index, why)
        # Its engine ends with it.
        ray.kill(member.actor)
        member.actor = member.starting = None
        member.losses, member.last_error = member.losses + 1, str(why)
        member.broadcast_groups.clear()
        self.restart(member)

    def restart(self, member: Member, is_needed: bool = False) -> None:
        # What sleeps is a trainer's memory, and an engine takes all of its own as it loads. With
        # the weights awake it may be needed all the same, to take a sync.
        asleep = self.ledger.asleep
        may_load = not asleep or (is_needed and "weights" not in asleep)
        if member.actor is not None or member.losses > self.max_restarts or not may_load:
            return
        if route := self.ledger.untracked_change:
            member.last_error = f"it is lost, and a new one would lack what {route} changed"
            return
        member.restarts += 1
        self.launch(member)

    def admit(self, is_enough: Callable[[list[Member]], bool] = bool) -> list[Member]:
        """Lets in those that have started, and waits for more until those serving are enough."""
        while True:
            for member in self.members:
                self.restart(member, is_needed=not is_enough(self.serving()))
                if member.starting is not None:
                    self.let_in(member)
            serving = self.serving()
            starts = [own.starting for own in self.members if own.starting is not None]
            if starts and not is_enough(serving):
                ray.wait(starts, timeout=1)
            elif serving:
                return serving
            else:
                raise Unavailable(f"the fleet has no engine left: {self.absences()}")

    def admit_all(self) -> list[Member]:
        return self.admit(lambda _: False)

    def let_in(self, member: Member) -> None:
        if not ray.wait([member.starting], timeout=0)[0]:
            if time.monotonic() > member.start_deadline:
                self.lose(member, f"it did not start again in {self.start_timeout:g} s")
            return
        if route := self.ledger.untracked_change:
            return self.lose(member, f"it was away when {route} was called")
        card = outcome = outcome_of(member.starting)
        for order in self.ledger.catching_up():
            if not isinstance(outcome, RollflowError):
                ((_, outcome),) = outcomes({member: send(member, order)}, self.patience)
        if isinstance(outcome, RollflowError):
            return self.lose(member, f"it could not be restarted: {outcome}")
        member.starting, member.pid = None, card["pid"]

    def absences(self) -> str:
        absent = (own for own in self.members if not own.is_serving)
        return "; ".join(f"engine {own.index}: {own.last_error}" for own in absent)

    @property
    def patience(self) -> float:
        return self.timeout + GRACE_SECONDS + min(self.timeout, HEALTH_SECONDS)

    def ask(self, orders: Mapping[Member, Order]) -> Iterator[tuple[Member, Any]]:
        """Each outcome as it comes, be it an error. A lost engine has been replaced by then."""
        calls = {member: send(member, order) for member, order in orders.items()}
        for member, outcome in outcomes(calls, self.patience):
            # A healthy engine's 503 for a route, such as /ready while it sleeps, is an answer.
            is_route = orders[member][0] in ("get", "post")
            if isinstance(outcome, LOST) and not (is_route and outcome.status):
                self.lose(member, outcome)
            yield member, outcome

    def tell(
        self, members: Sequence[Member], *order: Any
    ) -> tuple[dict[Member, Any], dict[Member, RollflowError]]:
        """The replies, and the refusals of those that still serve, in the engines' order."""
        got = dict(self.ask(dict.fromkeys(members, order)))
        failed = [own for own in members if isinstance(got[own], RollflowError)]
        replies = {own: got[own] for own in members if own not in failed}
        return replies, {own: got[own] for own in failed if own.is_serving}

    def serving(self) -> list[Member]:
        return [own for own in self.members if own.is_serving]

    def close(self) -> None:
        if not ray.is_initialized():
            return
        alive = [own for own in self.members if own.actor is not None]
        # Killing the actors would do, but would return before their memory is free.
        list(outcomes({own: send(own, ("stop",)) for own in alive}, STOP_SECONDS))
        for member in alive:
            ray.kill(member.actor)
            member.actor = member.starting = None
        for member in self.members:
            with contextlib.suppress(RayError):
                member.site.release()


def send(member: Member, order: Order) -> Any:
    return member.actor.call.remote(*order)


def outcomes(calls: Mapping[Member, Any], seconds: float) -> Iterator[tuple[Member, Any]]:
    waiting, deadline = {call: own for own, call in calls.items()}, time.monotonic() + seconds
    while waiting:
        done, _ = ray.wait(list(waiting), timeout=max(0, deadline - time.monotonic()))
        if not done:
            break
        yield waiting.pop(done[0]), outcome_of(done[0])
    for member in waiting.values():
        yield member, Timeout(f"it did not answer in {seconds:g} s")


def outcome_of(call: Any) -> Any:
    try:
        return ray.get(call, timeout=HEALTH_SECONDS)
    except RayTaskError as error:
        return ServerError(f"its actor failed: {error}")
    except RayError as error:
        return Unavailable(f"its actor has ended: {str(error).splitlines()[0]}")


def named(
    member: Member, error: RollflowError, kind: type[RollflowError] | None = None, of: str = ""
) -> RollflowError:
    return (kind or type(error))(f"engine {member.index}{of}: {error}", error.status, error.param)
