"""The Serve application's routes."""

import asyncio
import contextlib
import json
import re
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from rollflow import errors
from rollflow._arguments import bears_key
from rollflow._bodies import Bodies
from rollflow._transport import STATUSES
from rollflow.errors import InvalidRequest, NotAllowed, NotFound, RollflowError, Unavailable
from rollflow.ray._replica import SLEEP, WAKE

MAX_REQUESTS = 1024
MAX_CHANGES = 64
BODY_BYTES = 64 << 20
ALL_BODIES_BYTES = 16 * BODY_BYTES
# A sleep's or a wake's body is parsed here, on the loop that answers all requests.
CHANGE_BYTES = 64 << 10
BODY_SECONDS = 60
# For an engine to be found, which takes no time unless Serve is replacing it.
FIND_SECONDS = 60
# Beyond the engine's own deadlines, which are far shorter unless they have been raised.
REPLY_SECONDS = 6 * 3600 + 60
CHANGES = {"/sleep": SLEEP, "/wakeup": WAKE}
ANY_ENGINE = re.compile(
    r"/v1/(models(/[\w-][\w.: -]*)*|(chat/)?completions|images/(generations|edits)|videos"
    r"|(de)?tokenize)",
    re.ASCII,
)
ITS_MAKER = re.compile(r"/v1/(videos|images)/[\w-]+(/content)?", re.ASCII)
PASSED_IN = (
    *("accept", "content-type", "host", "origin", "sec-fetch-site"),
    *("x-forwarded-host", "x-forwarded-proto"),
)
PASSED_OUT = ("cache-control", "content-disposition", "content-type", "retry-after")


class Ingress:
    def __init__(self, engines: Sequence[Any], api_key: str | None) -> None:
        self.engines, self.api_key = engines, api_key
        self.loads, self.turns = [0] * len(engines), 0
        self.bodies = Bodies(ALL_BODIES_BYTES, BODY_SECONDS)
        # Changes take turns here too, so that all engines see them in one order.
        self.turn = asyncio.Lock()
        self.changes: set[asyncio.Task[None]] = set()

    async def __call__(self, request: Request) -> Response:
        try:
            return await self.answer(request)
        except RollflowError as error:
            cause = {"message": str(error), "type": type(error).__name__, "param": error.param}
            return JSONResponse({"error": cause}, error.status or STATUSES.get(type(error), 500))

    async def answer(self, request: Request) -> Response:
        self.check_key(request)
        path = request.scope["path"].removeprefix(request.scope["root_path"].rstrip("/"))
        if (request.method, path) == ("GET", "/is_sleeping"):
            await self.check_model(request.query_params.get("model"))
            tags = sorted({tag for own in await self.ask_all("sleeping_tags") for tag in own})
            return JSONResponse({"is_sleeping": bool(tags), "tags": tags})
        if request.method == "POST" and path in CHANGES:
            await self.change(CHANGES[path], await self.options_in(request))
            return Response()
        count = len(self.engines)
        if (request.method, path) == ("GET", "/v1/videos") and count > 1:
            raise InvalidRequest("each engine keeps its own videos, so they cannot be listed")
        if ANY_ENGINE.fullmatch(path):
            async with self.body_of(request, BODY_BYTES) as body:
                self.turns += 1
                # Of those that are equally busy, the next in turn.
                at = min(range(count), key=lambda at: (self.loads[at], (at - self.turns) % count))
                return await self.relay([at], request, path, bytes(body))
        if ITS_MAKER.fullmatch(path):
            return await self.relay(range(count), request, path, b"")
        raise NotFound(f"there is no route {request.method} {path}")

    def body_of(
        self, request: Request, max_bytes: int
    ) -> contextlib.AbstractAsyncContextManager[bytearray]:
        chunks = request.stream()
        return self.bodies.read(lambda: anext(chunks, b""), max_bytes)

    def check_key(self, request: Request) -> None:
        if self.api_key and not bears_key(request.headers, self.api_key):
            raise NotAllowed("the API key is missing or wrong", 401)

    async def check_model(self, model: Any) -> None:
        if model is not None:
            served = await within(FIND_SECONDS, 0, self.engines[0].name.remote())
            if model != served:
                raise NotFound(f"the model is {served!r}, not {model!r}", param="model")

    async def options_in(self, request: Request) -> dict[str, Any]:
        if "origin" in request.headers:
            raise NotAllowed("a web page may not put the engines to sleep, or wake them")
        async with self.body_of(request, CHANGE_BYTES) as body:
            try:
                fields = json.loads(body or b"{}")
            except (ValueError, RecursionError) as error:
                raise InvalidRequest(f"the body is not JSON: {error}") from None
        is_known = isinstance(fields, dict) and fields.keys() <= {"model", "options"}
        if request.url.query or not is_known or not isinstance(fields.get("options"), dict | None):
            raise InvalidRequest('it takes only a body, as {"model": NAME, "options": {...}}')
        await self.check_model(fields.get("model"))
        return fields.get("options") or {}

    async def change(self, route: str, options: dict[str, Any]) -> None:
        async def in_turn() -> None:
            async with self.turn:
                await self.ask_all("change", route, options, seconds=REPLY_SECONDS)

        if len(self.changes) >= MAX_CHANGES:
            raise errors.Busy(f"{MAX_CHANGES} changes are waiting already")
        # A caller that hangs up must not leave it made on only some of the engines.
        self.changes.add(task := asyncio.create_task(in_turn()))
        task.add_done_callback(self.changes.discard)
        await asyncio.shield(task)

    async def ask_all(
        self, method: str, *arguments: Any, seconds: float = FIND_SECONDS
    ) -> list[Any]:
        """It waits for every engine, even after one has failed."""
        calls = (getattr(engine, method).remote(*arguments) for engine in self.engines)
        waits = (within(seconds, at, call) for at, call in enumerate(calls))
        outcomes = await asyncio.gather(*waits, return_exceptions=True)
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        return outcomes

    async def relay(
        self, among: Sequence[int], request: Request, path: str, body: bytes
    ) -> Response:
        """The reply of the first engine that knows what is asked for."""
        headers = {name: request.headers[name] for name in PASSED_IN if name in request.headers}
        route = f"{path}?{request.url.query}" if request.url.query else path
        for at in among:
            pieces = self.pieces(at, request.method, route, headers, body)
            status, given = await anext(pieces)
            if status != 404 or at == among[-1]:
                kept = {name: given[name] for name in PASSED_OUT if name in given}
                return StreamingResponse(pieces, status, kept)
            await pieces.aclose()
        raise Unavailable("there is no engine")

    async def pieces(self, at: int, *request: Any) -> AsyncGenerator[Any, None]:
        stream = self.engines[at].options(stream=True).relay.remote(*request)
        self.loads[at] += 1
        try:
            while (piece := await within(REPLY_SECONDS, at, anext(stream, None))) is not None:
                yield piece
        finally:
            self.loads[at] -= 1
            stream.cancel()


async def within(seconds: float, at: int, call: Any) -> Any:
    try:
        outcome = await asyncio.wait_for(call, seconds)
    except asyncio.TimeoutError:
        raise Unavailable(f"engine {at} did not answer in {seconds:g} s") from None
    except (RayError, RayServeException) as error:
        raise Unavailable(f"engine {at} did not answer: {error}") from None
    if isinstance(outcome, RollflowError):
        raise type(outcome)(f"engine {at}: {outcome}", outcome.status, outcome.param)
    return outcome
