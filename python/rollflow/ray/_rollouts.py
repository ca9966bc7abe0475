"""Spreads a request's prompts over the engines, and retries those of an engine that is lost."""

import secrets
from collections.abc import Sequence

from rollflow._transport import Call
from rollflow.errors import RollflowError, Unavailable
from rollflow.ray._pool import LOST, EngineHandle, EnginePool, engine_error
from rollflow.ray._scatter import FleetRequest, Part, split

# A request that crashes its engines must not go on to crash them all.
MAX_TRIES = 3


def run(pool: EnginePool, request: FleetRequest, prompts: Sequence[int]) -> list[Part]:
    parts: list[Part] = []
    remaining = prompts
    for _ in range(MAX_TRIES):
        engines = pool.wait_ready()
        shares = split(remaining, [engine.placement.num_ranks for engine in engines])
        work = {engine: share for engine, share in zip(engines, shares, strict=True) if share}
        parts += attempt(pool, request, work)
        done = {prompt for part in parts for prompt in part.prompts}
        if not (remaining := [prompt for prompt in remaining if prompt not in done]):
            return parts
    lost = pool.describe_lost()
    raise Unavailable(f"prompt {remaining[0]} lost {MAX_TRIES} engines in turn: {lost}")


def exchange(pool: EnginePool, call: Call) -> bytearray:
    """Sends one call to any engine."""
    body = b"".join(call.body)
    for _ in range(MAX_TRIES):
        engine = secrets.choice(pool.wait_ready())
        work = {engine: ("exchange", call.route, body, call.query)}
        for _, result in pool.call_each(work):
            if not isinstance(result, RollflowError):
                return bytearray(result)
            if not isinstance(result, LOST):
                raise engine_error(engine, result)
    raise Unavailable(f"{call.route} lost {MAX_TRIES} engines in turn: {pool.describe_lost()}")


def attempt(
    pool: EnginePool, request: FleetRequest, work: dict[EngineHandle, Sequence[int]]
) -> list[Part]:
    calls = {engine: ("rollout", *request.part(prompts)) for engine, prompts in work.items()}
    parts = []
    try:
        for engine, result in pool.call_each(calls):
            prompts = work.pop(engine)
            if not isinstance(result, RollflowError):
                parts.append(Part(prompts, result))
                engine.losses = 0
            elif not isinstance(result, LOST):
                raise engine_error(engine, result, f", with prompts {prompts[0]} to {prompts[-1]}")
    finally:
        # After an error or an interrupt, the other engines' work is of no use.
        for engine in work:
            if engine.is_serving:
                engine.submit("post", "/abort_request", {"rid": request.fields["id"]})
    return parts
