"""The Ray Serve application's routes."""

import asyncio
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from starlette.requests import Request
from starlette.responses import Response

from rollflow import _asgi
from rollflow._asgi import BodyBudget
from rollflow._relay import RelayedResponse, ResponseHead, ResponseStream
from rollflow.errors import Busy, InvalidRequest, NotAllowed, NotFound, RollflowError, Unavailable
from rollflow.ray._replica import SLEEP, WAKE

MAX_REQUESTS = 1024
MAX_PENDING_CHANGES = 64
MAX_BODY_BYTES = 64 << 20
BODY_BUDGET_BYTES = 16 * MAX_BODY_BYTES
# The body of a sleep or a wake is parsed on the loop that answers all requests.
MAX_CHANGE_BYTES = 64 << 10
BODY_SECONDS = 60
# For reaching a replica, which takes no time unless Serve is replacing it.
REPLICA_SECONDS = 60
# Beyond the engine's deadlines, which are far shorter unless they have been raised.
RESPONSE_SECONDS = 6 * 3600 + 60
SLEEP_ROUTES = {"/sleep": SLEEP, "/wakeup": WAKE}
BALANCED_ROUTES = re.compile(
    r"/v1/(models(/[\w-][\w.: -]*)*|(chat/)?completions|images/(generations|edits)|videos"
    r"|(de)?tokenize)",
    re.ASCII,
)
# Only the engine that made an image or a video has it.
STORED_OUTPUT_ROUTES = re.compile(r"/v1/(videos|images)/[\w-]+(/content)?", re.ASCII)
REQUEST_HEADERS = (
    *("accept", "content-type", "host", "origin", "sec-fetch-site"),
    *("x-forwarded-host", "x-forwarded-proto"),
)
RESPONSE_HEADERS = ("cache-control", "content-disposition", "content-type", "retry-after")


class Ingress:
    def __init__(self, replicas: Sequence[Any], api_key: str | None) -> None:
        self.replicas = replicas
        self.api_key = api_key
        self.in_flight = [0] * len(replicas)
        self.num_balanced = 0
        self.bodies = BodyBudget(BODY_BUDGET_BYTES, BODY_SECONDS)
        # Held during a sleep or a wake, so that all engines see them in one order.
        self.change_lock = asyncio.Lock()
        self.changes: set[asyncio.Task[None]] = set()

    async def __call__(self, request: Request) -> Response:
        try:
            return await self.route(request)
        except RollflowError as error:
            status = _asgi.status_of(error)
            return _asgi.json_response(_asgi.error_body(status, str(error), error.param), status)

    async def route(self, request: Request) -> Response:
        if self.api_key and not _asgi.has_api_key(request.headers, self.api_key):
            raise NotAllowed("the API key is missing or wrong", 401)
        path = request.scope["path"].removeprefix(request.scope["root_path"].rstrip("/"))
        if (request.method, path) == ("GET", "/is_sleeping"):
            await self.check_model(request.query_params.get("model"))
            tags = sorted(set().union(*await self.call_all("sleeping_tags")))
            return _asgi.json_response({"is_sleeping": bool(tags), "tags": tags})
        if request.method == "POST" and path in SLEEP_ROUTES:
            await self.change(SLEEP_ROUTES[path], await self.read_options(request))
            return Response()
        if (request.method, path) == ("GET", "/v1/videos") and len(self.replicas) > 1:
            raise InvalidRequest("each engine keeps its own videos, so they cannot be listed")
        if BALANCED_ROUTES.fullmatch(path):
            async with self.bodies.read(request, MAX_BODY_BYTES) as body:
                return await self.forward([self.least_busy()], request, path, bytes(body))
        if STORED_OUTPUT_ROUTES.fullmatch(path):
            return await self.forward(range(len(self.replicas)), request, path, b"")
        raise NotFound(f"there is no route {request.method} {path}")

    def least_busy(self) -> int:
        """Ties are broken round-robin."""
        self.num_balanced += 1
        count = len(self.replicas)
        rotation = ((self.num_balanced + offset) % count for offset in range(count))
        return min(rotation, key=self.in_flight.__getitem__)

    async def check_model(self, model: Any) -> None:
        if model is not None:
            served = await result_of(0, self.replicas[0].model_name.remote(), REPLICA_SECONDS)
            if model != served:
                raise NotFound(f"the model is {served!r}, not {model!r}", param="model")

    async def read_options(self, request: Request) -> dict[str, Any]:
        if "origin" in request.headers:
            raise NotAllowed("a web page may not put the engines to sleep, or wake them")
        async with self.bodies.read(request, MAX_CHANGE_BYTES) as body:
            fields = _asgi.parse_json(body)
        is_known = isinstance(fields, dict) and fields.keys() <= {"model", "options"}
        if request.url.query or not is_known or not isinstance(fields.get("options"), dict | None):
            raise InvalidRequest('it takes only a body, as {"model": NAME, "options": {...}}')
        await self.check_model(fields.get("model"))
        return fields.get("options") or {}

    async def change(self, route: str, options: dict[str, Any]) -> None:
        async def change_all() -> None:
            async with self.change_lock:
                await self.call_all("change", route, options, timeout=RESPONSE_SECONDS)

        if len(self.changes) >= MAX_PENDING_CHANGES:
            raise Busy(f"{MAX_PENDING_CHANGES} changes are waiting already")
        # A caller that hangs up must not leave the change made on only some of the engines.
        self.changes.add(task := asyncio.create_task(change_all()))
        task.add_done_callback(self.changes.discard)
        await asyncio.shield(task)

    async def call_all(
        self, method: str, *arguments: Any, timeout: float = REPLICA_SECONDS
    ) -> list[Any]:
        """Waits for every replica, even after one has failed."""
        calls = (getattr(replica, method).remote(*arguments) for replica in self.replicas)
        waits = (result_of(index, call, timeout) for index, call in enumerate(calls))
        results = await asyncio.gather(*waits, return_exceptions=True)
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return results

    async def forward(
        self, candidates: Sequence[int], request: Request, path: str, body: bytes
    ) -> Response:
        """Returns the first response that is not a 404, or else the last."""
        sent = request.headers
        headers = {name: sent[name] for name in REQUEST_HEADERS if name in sent}
        route = quote(path, safe="/:") + (f"?{request.url.query}" if request.url.query else "")
        for index in candidates:
            stream = self.stream_from(index, request.method, route, headers, body)
            head = await anext(stream)
            if head.status != 404 or index == candidates[-1]:
                break
            await stream.aclose()
        kept = {name: value for name, value in head.headers.items() if name in RESPONSE_HEADERS}
        return RelayedResponse(ResponseHead(head.status, kept), stream)

    async def stream_from(self, index: int, *request: Any) -> ResponseStream:
        items = self.replicas[index].options(stream=True).forward.remote(*request)
        self.in_flight[index] += 1
        try:
            while (item := await result_of(index, anext(items, None))) is not None:
                yield item
        finally:
            self.in_flight[index] -= 1
            items.cancel()


async def result_of(index: int, call: Any, timeout: float = RESPONSE_SECONDS) -> Any:
    """Awaits a call to a replica, and raises the error that the replica may have returned."""
    try:
        result = await asyncio.wait_for(call, timeout)
    except asyncio.TimeoutError:
        raise Unavailable(f"engine {index} did not answer in {timeout:g} s") from None
    except (RayError, RayServeException) as error:
        raise Unavailable(f"engine {index} did not answer: {error}") from None
    if isinstance(result, RollflowError):
        raise type(result)(f"engine {index}: {result}", result.status, result.param)
    return result
