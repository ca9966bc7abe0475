"""Commits, sleep and broadcasts on every engine of a fleet, recorded in its `FleetState`."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import ray

from rollflow.errors import Mismatch, RollflowError, Unavailable, WrongState
from rollflow.ray._pool import EngineHandle, EnginePool, engine_error
from rollflow.ray._state import WorkerCall

MAX_TRIES = 3
# These routes cannot be replayed, as their files may have changed by the time of a restart.
UNREPEATABLE = (
    *("/update_weights_from_disk", "/update_weights_from_tensor"),
    *("/load_lora_adapter", "/unload_lora_adapter"),
    *("/v1/set_lora", "/v1/merge_lora_weights", "/v1/unmerge_lora_weights"),
)
VERSIONED = (*UNREPEATABLE, "/update_weight_version", "/end_weight_update")
SLEEP_AND_WAKE = ("/sleep", "/wake_up", "/release_memory_occupation", "/resume_memory_occupation")


def raise_first(errors: Mapping[EngineHandle, RollflowError]) -> None:
    for engine, error in errors.items():
        raise engine_error(engine, error)


def call_with_retry(
    pool: EnginePool, *call: Any
) -> tuple[dict[EngineHandle, Any], dict[EngineHandle, RollflowError]]:
    """Returns replies and errors. If every engine is lost, their replacements are called."""
    for _ in range(MAX_TRIES):
        replies, errors = pool.call_all(pool.wait_ready(), *call)
        if replies or errors:
            return replies, errors
    raise Unavailable(f"every engine was lost, {MAX_TRIES} times: {pool.describe_lost()}")


def call_or_raise(pool: EnginePool, *call: Any) -> dict[EngineHandle, Any]:
    replies, errors = call_with_retry(pool, *call)
    raise_first(errors)
    return replies


def post(pool: EnginePool, route: str, fields: Mapping[str, Any]) -> dict[EngineHandle, Any]:
    """Records what the route changes, so that a restarted engine can catch up."""
    path = route.partition("?")[0]
    state = pool.state
    if path in UNREPEATABLE + SLEEP_AND_WAKE:
        wait_for_starts(pool)
    replies, errors = call_with_retry(pool, "post", route, fields)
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
    raise_first(errors)
    return replies


def wait_for_starts(pool: EnginePool) -> list[EngineHandle]:
    """An engine that is starting holds memory too. An attached one catches up on its return."""
    launched = [engine for engine in pool.engines if not engine.placement.url]
    return pool.wait_ready(
        lambda serving: serving != [] and all(engine.starting is None for engine in launched)
    )


@contextlib.contextmanager
def restart_on_interrupt(pool: EnginePool) -> Iterator[None]:
    """After an interrupt nobody knows which engines have changed, so all start again."""
    try:
        yield
    except BaseException:
        for engine in pool.serving():
            pool.mark_lost(engine, "a change was interrupted")
        raise


def commit(pool: EnginePool, method: str, *arguments: Any, version: str | int | None) -> str:
    """Calls `method` on every worker, and then on the `FleetState`.

    A commit cannot be taken back. Once one engine has made it, those that failed are replaced.
    """
    version = pool.state.next_version(version)
    with restart_on_interrupt(pool):
        replies, errors = call_with_retry(pool, method, *arguments, version)
        if replies:
            getattr(pool.state, method)(*arguments, version)
        for engine, error in errors.items():
            # A wrong checksum is found after the commit.
            if replies or isinstance(error, Mismatch):
                pool.mark_lost(engine, f"it failed to commit version {version}: {error}")
    if not replies:
        raise_first(errors)
    return version


def sleep(pool: EnginePool, tags: set[str], level: int) -> None:
    before = pool.state.asleep
    engines = wait_for_starts(pool)
    with restart_on_interrupt(pool):
        # Recorded first, so that a lost engine is not restarted into the trainer's memory.
        pool.state.asleep = before | tags
        replies, errors = pool.call_all(engines, "sleep", sorted(tags), level)
        if errors:
            pool.state.asleep = before
            if tags - before:
                undo(pool, list(replies), "wake", sorted(tags - before))
    raise_first(errors)


def wake(pool: EnginePool, tags: set[str]) -> None:
    before = pool.state.asleep
    with restart_on_interrupt(pool):
        replies, errors = pool.call_all(pool.serving(), "wake", sorted(tags))
        if not errors:
            pool.state.asleep = before - tags
        elif before:
            undo(pool, list(replies), "sleep", sorted(before), 1)
    raise_first(errors)
    pool.wait_ready()


def undo(pool: EnginePool, engines: Sequence[EngineHandle], *call: Any) -> None:
    for engine, error in pool.call_all(engines, *call)[1].items():
        pool.mark_lost(engine, f"it could not be put back as the others are: {error}")


def failures_of(
    pool: EnginePool, calls: Mapping[EngineHandle, WorkerCall]
) -> dict[EngineHandle, RollflowError]:
    """For calls that return nothing. Unlike `call_all`, it counts a lost engine as a failure."""
    replies = dict(pool.call_each(calls))
    return {engine: replies[engine] for engine in calls if replies[engine] is not None}


def join(pool: EnginePool, address: tuple[str, int], size: int, name: str, backend: str) -> None:
    group = (size, name, backend)
    calls = {engine: ("join", *address, engine.rank_offset, *group) for engine in pool.engines}
    if failures := failures_of(pool, calls):
        leave(pool, name)
        raise_first(failures)
    for engine in pool.engines:
        engine.broadcast_groups.add(name)


def leave(pool: EnginePool, name: str) -> None:
    pool.call_all(pool.serving(), "leave", name)
    for engine in pool.engines:
        engine.broadcast_groups.discard(name)


def receive(pool: EnginePool, layout: Sequence[Any], name: str, load_format: str | None) -> None:
    if absent := [engine.index for engine in pool.engines if name not in engine.broadcast_groups]:
        raise WrongState(
            f"engines {absent} are not in the group {name!r}; call init_weights_update_group, "
            "as is needed again after a restart or a failed broadcast"
        )
    call = ("receive", *layout, name, load_format)
    failures = failures_of(pool, dict.fromkeys(pool.engines, call))
    if not failures:
        keeper = pool.engines[0] if pool.state.keeps_tensors else None
        calls = {engine: ("hand_over", engine is keeper) for engine in pool.engines}
        replies = dict(pool.call_each(calls))
        failures = {key: item for key, item in replies.items() if isinstance(item, RollflowError)}
    raise_first(failures)
    if keeper:
        # The driver stores the bucket again, or it would be lost with the keeper's node.
        pool.state.stage(ray.put(replies[keeper]), list(replies[keeper]))
