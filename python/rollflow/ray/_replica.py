"""An engine under Ray Serve, and which of its tags are asleep."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Any

import httpx
from ray.experimental import internal_kv

from rollflow._engine import Engine
from rollflow._transport import Call, call_json
from rollflow.errors import InvalidRequest, RollflowError, Unavailable
from rollflow.ray._state import tags_in

HEALTH_SECONDS = 25
SLEEP, WAKE = "/release_memory_occupation", "/resume_memory_occupation"
# What each route takes beside `tags`, for a replica that has no engine to ask.
CHOICES: dict[str, dict[str, tuple[Any, ...]]] = {
    SLEEP: {
        "level": (1, 2),
        "mode": ("wait", "abort", "keep"),
        "abort_all_requests": (True, False),
    },
    WAKE: {},
}


class Replica:
    """One that replaces a sleeping replica starts no engine until the wake, since loading would
    take the memory that the sleep gave away.
    """

    def __init__(self, options: dict[str, Any], record_key: str) -> None:
        self.engine: Engine | None = None
        self.options, self.record_key = options, record_key
        record = json.loads(internal_kv._internal_kv_get(record_key) or "{}")
        self.asleep: set[str] = set(record.get("asleep", ()))
        self.models: dict[str, Any] = record.get("models", {})
        # Why `asleep` can no longer be trusted. Serve then replaces the replica.
        self.doubt: str | None = None
        self.turn = asyncio.Lock()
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

    def record(self, asleep: set[str]) -> None:
        """In the cluster's own store, which outlives this replica and the ingress."""
        record = json.dumps({"asleep": sorted(asleep), "models": self.models})
        internal_kv._internal_kv_put(self.record_key, record)

    async def check_health(self) -> None:
        if self.doubt:
            raise Unavailable(self.doubt)
        if self.engine:
            await self.engine._transport.run_async(
                call_json("GET", "/health", timeout=HEALTH_SECONDS)
            )

    def name(self) -> str:
        return str(self.models["data"][0]["id"])

    async def sleeping_tags(self) -> list[str] | RollflowError:
        """Errors are returned, here and below, since Ray would wrap them."""
        return Unavailable(self.doubt) if self.doubt else sorted(self.asleep)

    async def change(self, route: str, options: dict[str, Any]) -> RollflowError | None:
        # The engine goes ahead if its caller hangs up, so its answer must still be heard.
        task = asyncio.create_task(self.change_in_turn(route, options))
        self.changes.add(task)
        task.add_done_callback(self.changes.discard)
        return await asyncio.shield(task)

    async def change_in_turn(self, route: str, options: dict[str, Any]) -> RollflowError | None:
        async with self.turn:
            try:
                tags = tags_in(options.get("tags"))
                wanted = self.asleep | tags if route == SLEEP else self.asleep - tags
                # First, for the replacement of a replica that ends in the middle of the change.
                self.record(wanted)
                if self.engine:
                    fields = options | {"tags": sorted(tags)}
                    await self.engine._transport.run_async(call_json("POST", route, fields))
                else:
                    check_choices(route, options)
                    if not wanted:
                        await asyncio.to_thread(self.start)
            except RollflowError as error:
                # A refusal leaves the engine as it was, but silence says nothing.
                if isinstance(error, ConnectionError | TimeoutError):
                    self.doubt = f"the engine's state is unknown: {error}"
                elif not self.doubt:
                    self.record(self.asleep)
                return error
            self.asleep = wanted
            return None

    def reply_without_engine(self, method: str, route: str) -> tuple[int, Any]:
        """As a sleeping engine that has stored no image or video."""
        path = route.partition("?")[0]
        replies = {
            "/v1/models": self.models,
            f"/v1/models/{self.name()}": self.models["data"][0],
            "/v1/videos": {"object": "list", "data": [], "has_more": False},
        }
        if method == "GET" and path in replies:
            return 200, replies[path]
        if method == "POST":
            return 409, {"error": {"message": "the engine is asleep", "type": "conflict_error"}}
        return 404, {"error": {"message": f"there is no {path}", "type": "not_found_error"}}

    async def relay(
        self, method: str, route: str, headers: dict[str, str], body: bytes
    ) -> AsyncIterator[Any]:
        """The status and headers, then the body in pieces. Cancelling it ends the engine's work."""
        if not self.engine:
            status, content = self.reply_without_engine(method, route)
            yield status, {"content-type": "application/json"}
            yield json.dumps(content).encode()
            return
        transport, call, has_begun = self.engine._transport, Call(method, route), False
        try:
            with transport.translating(call):
                arguments = transport.arguments(call)
                arguments.update(headers=headers, content=body)
                async with (
                    httpx.AsyncClient(**transport.settings) as http,
                    http.stream(**arguments) as reply,
                ):
                    has_begun = True
                    yield reply.status_code, dict(reply.headers)
                    async for chunk in reply.aiter_raw():
                        yield chunk
        except RollflowError as error:
            # It is too late for a status, and a clean end would pass for a whole reply.
            if has_begun:
                raise
            yield error


def check_choices(route: str, options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name != "tags" and value is not None and value not in CHOICES[route].get(name, ()):
            raise InvalidRequest(f"{route} does not take {name}={value!r}", param=name)
