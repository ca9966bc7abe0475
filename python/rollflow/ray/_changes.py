"""Changes to all engines. After any of them, those that serve are in the recorded state."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import ray

from rollflow.errors import Mismatch, RollflowError, Unavailable, WrongState
from rollflow.ray._pool import EngineHandle, EnginePool, engine_error
from rollflow.ray._state import WorkerCall

MAX_TRIES = 3
# What these load may be gone or different by the time that an engine is restarted.
UNREPEATABLE = (
    *("/update_weights_from_disk", "/update_weights_from_tensor"),
    *("/load_lora_adapter", "/unload_lora_adapter"),
    *("/v1/set_lora", "/v1/merge_lora_weights", "/v1/unmerge_lora_weights"),
)
VERSIONED = (*UNREPEATABLE, "/update_weight_version", "/end_weight_update")
SLEEP_AND_WAKE = ("/sleep", "/wake_up", "/release_memory_occupation", "/resume_memory_occupation")


def raise_first(refusals: Mapping[EngineHandle, RollflowError]) -> None:
    for engine, error in refusals.items():
        raise engine_error(engine, error)


def tell_all(
    pool: EnginePool, *order: Any
) -> tuple[dict[EngineHandle, Any], dict[EngineHandle, RollflowError]]:
    """If every engine turns out to be lost, it is told to their replacements."""
    for _ in range(MAX_TRIES):
        replies, refusals = pool.call_all(pool.wait_ready(), *order)
        if replies or refusals:
            return replies, refusals
    raise Unavailable(f"every engine was lost, {MAX_TRIES} times: {pool.describe_lost()}")


def everywhere(pool: EnginePool, *order: Any) -> dict[EngineHandle, Any]:
    replies, refusals = tell_all(pool, *order)
    raise_first(refusals)
    return replies


def post(pool: EnginePool, route: str, fields: Mapping[str, Any]) -> dict[EngineHandle, Any]:
    """Any route. What it changes is recorded, so that no replacement is out of step."""
    path, state = route.partition("?")[0], pool.state
    if path in UNREPEATABLE + SLEEP_AND_WAKE:
        wait_for_starts(pool)
    replies, refusals = tell_all(pool, "post", route, fields)
    if replies:
        if path in UNREPEATABLE:
            state.untracked_change = path
        elif path in ("/pause_generation", "/continue_generation"):
            state.is_paused = path == "/pause_generation"
        elif path in SLEEP_AND_WAKE:
            for info in pool.call_all(list(replies)[:1], "get", "/server_info")[0].values():
                state.asleep = set(info["sleeping_tags"])
        if path in VERSIONED:
            for reply in pool.call_all(list(replies)[:1], "get", "/get_weight_version")[0].values():
                state.set_version(reply["weight_version"])
    raise_first(refusals)
    return replies


def wait_for_starts(pool: EnginePool) -> list[EngineHandle]:
    """One of ours that is starting holds memory too. An attached one catches up on its return."""
    ours = [engine for engine in pool.engines if not engine.placement.url]
    return pool.wait_ready(
        lambda serving: serving != [] and all(engine.starting is None for engine in ours)
    )


@contextlib.contextmanager
def uninterrupted(pool: EnginePool) -> Iterator[None]:
    """After an interrupt nobody knows which engines have changed, so all start again."""
    try:
        yield
    except BaseException:
        for engine in pool.serving():
            pool.mark_lost(engine, "a change was interrupted")
        raise


def commit(pool: EnginePool, method: str, *arguments: Any, version: str | int | None) -> str:
    """`method` is the worker's and the state's.

    A commit cannot be taken back. So once one engine has made it, any that did not is replaced.
    """
    version = pool.state.next_version(version)
    with uninterrupted(pool):
        replies, refusals = tell_all(pool, method, *arguments, version)
        if replies:
            getattr(pool.state, method)(*arguments, version)
        for engine, error in refusals.items():
            # A wrong checksum is found after the commit.
            if replies or isinstance(error, Mismatch):
                pool.mark_lost(engine, f"it failed to commit version {version}: {error}")
    if not replies:
        raise_first(refusals)
    return version


def sleep(pool: EnginePool, tags: set[str], level: int) -> None:
    before = pool.state.asleep
    engines = wait_for_starts(pool)
    with uninterrupted(pool):
        # First, so that an engine that is found lost now is not started into that memory.
        pool.state.asleep = before | tags
        replies, refusals = pool.call_all(engines, "sleep", sorted(tags), level)
        if refusals:
            pool.state.asleep = before
            if tags - before:
                undo(pool, list(replies), "wake", sorted(tags - before))
    raise_first(refusals)


def wake(pool: EnginePool, tags: set[str]) -> None:
    before = pool.state.asleep
    with uninterrupted(pool):
        replies, refusals = pool.call_all(pool.serving(), "wake", sorted(tags))
        if not refusals:
            pool.state.asleep = before - tags
        elif before:
            undo(pool, list(replies), "sleep", sorted(before), 1)
    raise_first(refusals)
    pool.wait_ready()


def undo(pool: EnginePool, engines: Sequence[EngineHandle], *order: Any) -> None:
    for engine, error in pool.call_all(engines, *order)[1].items():
        pool.mark_lost(engine, f"it could not be put back as the others are: {error}")


def failures_of(
    pool: EnginePool, orders: Mapping[EngineHandle, WorkerCall]
) -> dict[EngineHandle, RollflowError]:
    """For orders that return nothing. Unlike `call_all`, it counts a lost engine as a failure."""
    got = dict(pool.call_each(orders))
    return {own: got[own] for own in orders if got[own] is not None}


def join(pool: EnginePool, place: tuple[str, int], size: int, name: str, backend: str) -> None:
    orders = {own: ("join", *place, own.rank_offset, size, name, backend) for own in pool.engines}
    if failures := failures_of(pool, orders):
        leave(pool, name)
        raise_first(failures)
    for engine in pool.engines:
        engine.broadcast_groups.add(name)


def leave(pool: EnginePool, name: str) -> None:
    pool.call_all(pool.serving(), "leave", name)
    for engine in pool.engines:
        engine.broadcast_groups -= {own for own in engine.broadcast_groups if own == name}


def receive(pool: EnginePool, layout: Sequence[Any], name: str, load_format: str | None) -> None:
    if absent := [own.index for own in pool.engines if name not in own.broadcast_groups]:
        raise WrongState(
            f"engines {absent} are not in the group {name!r}; call init_weights_update_group, "
            "as is needed again after a restart or a failed broadcast"
        )
    order = ("receive", *layout, name, load_format)
    failures = failures_of(pool, dict.fromkeys(pool.engines, order))
    if not failures:
        keeper = pool.engines[0] if pool.state.keeps_tensors else None
        got = dict(pool.call_each({own: ("hand_over", own is keeper) for own in pool.engines}))
        failures = {own: error for own, error in got.items() if isinstance(error, RollflowError)}
    raise_first(failures)
    if keeper:
        # Stored anew, or it would be lost with the keeper's node.
        pool.state.stage(ray.put(got[keeper]), list(got[keeper]))
