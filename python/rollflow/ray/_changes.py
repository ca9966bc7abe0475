"""Changes to all engines. After any of them, those that serve are in the ledger's state."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import ray

from rollflow.errors import Mismatch, RollflowError, Unavailable, WrongState
from rollflow.ray._ledger import Order
from rollflow.ray._roster import Member, Roster, named

MOST_TRIES = 3
# What these load may be gone or different by the time that an engine is restarted.
UNREPEATABLE = (
    *("/update_weights_from_disk", "/update_weights_from_tensor"),
    *("/load_lora_adapter", "/unload_lora_adapter"),
    *("/v1/set_lora", "/v1/merge_lora_weights", "/v1/unmerge_lora_weights"),
)
VERSIONED = (*UNREPEATABLE, "/update_weight_version", "/end_weight_update")
SLEEP_AND_WAKE = ("/sleep", "/wake_up", "/release_memory_occupation", "/resume_memory_occupation")


def raise_first(refusals: Mapping[Member, RollflowError]) -> None:
    for member, error in refusals.items():
        raise named(member, error)


def tell_all(roster: Roster, *order: Any) -> tuple[dict[Member, Any], dict[Member, RollflowError]]:
    """If every engine turns out to be lost, it is told to their replacements."""
    for _ in range(MOST_TRIES):
        replies, refusals = roster.tell(roster.admit(), *order)
        if replies or refusals:
            return replies, refusals
    raise Unavailable(f"every engine was lost, {MOST_TRIES} times: {roster.absences()}")


def everywhere(roster: Roster, *order: Any) -> dict[Member, Any]:
    replies, refusals = tell_all(roster, *order)
    raise_first(refusals)
    return replies


def post(roster: Roster, route: str, fields: Mapping[str, Any]) -> dict[Member, Any]:
    """Any route. The ledger follows what it changes, so that no replacement is out of step."""
    path, ledger = route.partition("?")[0], roster.ledger
    if path in UNREPEATABLE + SLEEP_AND_WAKE:
        wait_for_starts(roster)
    replies, refusals = tell_all(roster, "post", route, fields)
    if replies:
        if path in UNREPEATABLE:
            ledger.untracked_change = path
        elif path in ("/pause_generation", "/continue_generation"):
            ledger.is_paused = path == "/pause_generation"
        elif path in SLEEP_AND_WAKE:
            for info in roster.tell(list(replies)[:1], "get", "/server_info")[0].values():
                ledger.asleep = set(info["sleeping_tags"])
        if path in VERSIONED:
            for reply in roster.tell(list(replies)[:1], "get", "/get_weight_version")[0].values():
                ledger.set_version(reply["weight_version"])
    raise_first(refusals)
    return replies


def wait_for_starts(roster: Roster) -> list[Member]:
    """One of ours that is starting holds memory too. An attached one catches up on its return."""
    ours = [member for member in roster.members if not member.site.url]
    return roster.admit(
        lambda serving: serving != [] and all(member.starting is None for member in ours)
    )


@contextlib.contextmanager
def uninterrupted(roster: Roster) -> Iterator[None]:
    """After an interrupt nobody knows which engines have changed, so all start again."""
    try:
        yield
    except BaseException:
        for member in roster.serving():
            roster.lose(member, "a change was interrupted")
        raise


def commit(roster: Roster, method: str, *arguments: Any, version: str | int | None) -> str:
    """`method` is the worker's and the ledger's.

    A commit cannot be taken back. So once one engine has made it, any that did not is replaced.
    """
    version = roster.ledger.next_version(version)
    with uninterrupted(roster):
        replies, refusals = tell_all(roster, method, *arguments, version)
        if replies:
            getattr(roster.ledger, method)(*arguments, version)
        for member, error in refusals.items():
            # A wrong checksum is found after the commit.
            if replies or isinstance(error, Mismatch):
                roster.lose(member, f"it failed to commit version {version}: {error}")
    if not replies:
        raise_first(refusals)
    return version


def sleep(roster: Roster, tags: set[str], level: int) -> None:
    before = roster.ledger.asleep
    members = wait_for_starts(roster)
    with uninterrupted(roster):
        # First, so that an engine that is found lost now is not started into that memory.
        roster.ledger.asleep = before | tags
        replies, refusals = roster.tell(members, "sleep", sorted(tags), level)
        if refusals:
            roster.ledger.asleep = before
            if tags - before:
                undo(roster, list(replies), "wake", sorted(tags - before))
    raise_first(refusals)


def wake(roster: Roster, tags: set[str]) -> None:
    before = roster.ledger.asleep
    with uninterrupted(roster):
        replies, refusals = roster.tell(roster.serving(), "wake", sorted(tags))
        if not refusals:
            roster.ledger.asleep = before - tags
        elif before:
            undo(roster, list(replies), "sleep", sorted(before), 1)
    raise_first(refusals)
    roster.admit()


def undo(roster: Roster, members: Sequence[Member], *order: Any) -> None:
    for member, error in roster.tell(members, *order)[1].items():
        roster.lose(member, f"it could not be put back as the others are: {error}")


def failures_of(roster: Roster, orders: Mapping[Member, Order]) -> dict[Member, RollflowError]:
    """For orders that return nothing. Unlike `tell`, it counts a lost engine as a failure."""
    got = dict(roster.ask(orders))
    return {own: got[own] for own in orders if got[own] is not None}


def join(roster: Roster, place: tuple[str, int], size: int, name: str, backend: str) -> None:
    orders = {own: ("join", *place, own.rank_offset, size, name, backend) for own in roster.members}
    if failures := failures_of(roster, orders):
        leave(roster, name)
        raise_first(failures)
    for member in roster.members:
        member.broadcast_groups.add(name)


def leave(roster: Roster, name: str) -> None:
    roster.tell(roster.serving(), "leave", name)
    for member in roster.members:
        member.broadcast_groups -= {own for own in member.broadcast_groups if own == name}


def receive(roster: Roster, layout: Sequence[Any], name: str, load_format: str | None) -> None:
    if absent := [own.index for own in roster.members if name not in own.broadcast_groups]:
        raise WrongState(
            f"engines {absent} are not in the group {name!r}; call init_weights_update_group, "
            "as is needed again after a restart or a failed broadcast"
        )
    order = ("receive", *layout, name, load_format)
    failures = failures_of(roster, dict.fromkeys(roster.members, order))
    if not failures:
        keeper = roster.members[0] if roster.ledger.keeps_tensors else None
        got = dict(roster.ask({own: ("hand_over", own is keeper) for own in roster.members}))
        failures = {own: error for own, error in got.items() if isinstance(error, RollflowError)}
    raise_first(failures)
    if keeper:
        # Stored anew, or it would be lost with the keeper's node.
        roster.ledger.stage(ray.put(got[keeper]), list(got[keeper]))
