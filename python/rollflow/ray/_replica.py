"""An engine under Ray Serve, and which of its tags are asleep."""

import asyncio
import contextlib
import json
from typing import Any
from urllib.parse import unquote

from ray.experimental import internal_kv

from rollflow._asgi import error_body
from rollflow._engine import Engine
from rollflow._relay import ResponseHead, ResponseStream, relay
from rollflow._transport import call_json
from rollflow.errors import InvalidRequest, RollflowError, Unavailable
from rollflow.ray._state import tags_in

HEALTH_SECONDS = 25
SLEEP, WAKE = "/release_memory_occupation", "/resume_memory_occupation"
# What each route takes beside `tags`, for a replica that has no engine to ask.
ALLOWED_OPTIONS: dict[str, dict[str, tuple[Any, ...]]] = {
    SLEEP: {
        "level": (1, 2),
        "mode": ("wait", "abort", "keep"),
        "abort_all_requests": (True, False),
    },
    WAKE: {},
}


class Replica:
    """A replacement for a sleeping replica starts no engine until the wake, since loading would
    take the memory that the sleep gave away.
    """

    def __init__(self, options: dict[str, Any], state_key: str) -> None:
        self.engine: Engine | None = None
        self.options = options
        self.state_key = state_key
        saved = json.loads(internal_kv._internal_kv_get(state_key) or "{}")
        self.asleep: set[str] = set(saved.get("asleep", ()))
        self.models: dict[str, Any] = saved.get("models", {})
        # Why `asleep` can no longer be trusted. Serve then replaces the replica.
        self.unhealthy_reason: str | None = None
        self.change_lock = asyncio.Lock()
        self.changes: set[asyncio.Task[Any]] = set()
        if not self.asleep:
            self.start()

    def __del__(self) -> None:
        if self.engine:
            self.engine.close()

    def start(self) -> None:
        engine = Engine(**self.options)
        self.models = engine.get("/v1/models")
        self.engine = engine

    def save_state(self, asleep: set[str]) -> None:
        """In Ray's key-value store, which outlives this replica and the ingress."""
        saved = json.dumps({"asleep": sorted(asleep), "models": self.models})
        internal_kv._internal_kv_put(self.state_key, saved)

    async def check_health(self) -> None:
        if self.unhealthy_reason:
            raise Unavailable(self.unhealthy_reason)
        if self.engine:
            probe = call_json("GET", "/health", timeout=HEALTH_SECONDS)
            await self.engine._transport.run_async(probe)

    def model_name(self) -> str:
        return str(self.models["data"][0]["id"])

    async def sleeping_tags(self) -> list[str] | RollflowError:
        """Errors are returned, here and below, since Ray would wrap them."""
        return Unavailable(self.unhealthy_reason) if self.unhealthy_reason else sorted(self.asleep)

    async def change(self, route: str, options: dict[str, Any]) -> RollflowError | None:
        # The engine goes ahead if its caller hangs up, so its answer must still be heard.
        task = asyncio.create_task(self.apply_change(route, options))
        self.changes.add(task)
        task.add_done_callback(self.changes.discard)
        return await asyncio.shield(task)

    async def apply_change(self, route: str, options: dict[str, Any]) -> RollflowError | None:
        async with self.change_lock:
            try:
                tags = tags_in(options.get("tags"))
                wanted = self.asleep | tags if route == SLEEP else self.asleep - tags
                # Saved first, in case this replica dies in the middle of the change.
                self.save_state(wanted)
                if self.engine:
                    await self.engine.aio.post(route, **options | {"tags": sorted(tags)})
                else:
                    check_options(route, options)
                    if not wanted:
                        await asyncio.to_thread(self.start)
            except RollflowError as error:
                # A refusal leaves the engine as it was, but silence says nothing.
                if isinstance(error, ConnectionError | TimeoutError):
                    self.unhealthy_reason = f"the engine's state is unknown: {error}"
                elif not self.unhealthy_reason:
                    self.save_state(self.asleep)
                return error
            self.asleep = wanted
            return None

    def reply_without_engine(self, method: str, route: str) -> tuple[int, Any]:
        """Answers as a sleeping engine that has stored no image or video."""
        path = unquote(route.partition("?")[0])
        replies = {
            "/v1/models": self.models,
            f"/v1/models/{self.model_name()}": self.models["data"][0],
            "/v1/videos": {"object": "list", "data": [], "has_more": False},
        }
        if method == "GET" and path in replies:
            return 200, replies[path]
        if method == "POST":
            return 409, error_body(409, "the engine is asleep")
        return 404, error_body(404, f"there is no {path}")

    async def forward(
        self, method: str, route: str, headers: dict[str, str], body: bytes
    ) -> ResponseStream:
        """An error is the stream's last item. Cancelling the stream ends the engine's work."""
        if not self.engine:
            status, content = self.reply_without_engine(method, route)
            yield ResponseHead(status, {"content-type": "application/json"})
            yield json.dumps(content).encode()
            return
        headers = headers | self.engine._transport.auth_headers
        stream = relay(self.engine, method, route, headers, body)
        try:
            async with contextlib.aclosing(stream):
                async for item in stream:
                    yield item
        except RollflowError as error:
            yield error


def check_options(route: str, options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name != "tags" and value not in (None, *ALLOWED_OPTIONS[route].get(name, ())):
            raise InvalidRequest(f"{route} does not take {name}={value!r}", param=name)
