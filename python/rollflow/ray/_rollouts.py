"""Dealing a request's prompts to the engines, and dealing again those that were lost."""

from collections.abc import Sequence

from rollflow.errors import RollflowError, Unavailable
from rollflow.ray._pool import LOST, EngineHandle, EnginePool, engine_error, send
from rollflow.ray._scatter import Part, Request, shares
from rollflow.ray._state import WorkerCall

# A request that is itself what ends its engines must not go on to end them all.
MAX_TRIES = 3


def run(pool: EnginePool, request: Request) -> list[Part]:
    parts: list[Part] = []
    left: Sequence[int] = range(request.prompts)
    for _ in range(MAX_TRIES):
        engines = pool.wait_ready()
        dealt = zip(
            engines, shares(left, [own.placement.num_ranks for own in engines]), strict=True
        )
        parts += attempt(pool, request, {engine: own for engine, own in dealt if own})
        done = {prompt for prompts, _ in parts for prompt in prompts}
        if not (left := [prompt for prompt in left if prompt not in done]):
            return parts
    raise Unavailable(f"prompt {left[0]} lost {MAX_TRIES} engines in turn: {pool.describe_lost()}")


def attempt(
    pool: EnginePool, request: Request, work: dict[EngineHandle, Sequence[int]]
) -> list[Part]:
    orders: dict[EngineHandle, WorkerCall] = {
        own: ("rollout", *request.part(at)) for own, at in work.items()
    }
    parts: list[Part] = []
    try:
        for engine, outcome in pool.call_each(orders):
            prompts = work.pop(engine)
            if not isinstance(outcome, RollflowError):
                parts.append((prompts, outcome))
                engine.losses = 0
            elif not isinstance(outcome, LOST):
                raise engine_error(
                    engine, outcome, of=f", with prompts {prompts[0]} to {prompts[-1]}"
                )
    finally:
        # After an error or an interrupt, the others' work is of no use.
        for engine in (own for own in work if own.is_serving):
            send(engine, ("post", "/abort_request", {"rid": request.fields["id"]}))
    return parts
