"""An engine under Ray Serve, and which of its tags are asleep."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import httpx

from rollflow._engine import Engine
from rollflow._transport import Call, ask
from rollflow.errors import RollflowError, Unavailable
from rollflow.ray._ledger import tags_in

HEALTH_SECONDS = 25
SLEEP, WAKE = "/release_memory_occupation", "/resume_memory_occupation"


class Replica:
    def __init__(self, options: dict[str, Any]) -> None:
        self.engine = Engine(**options)
        self.asleep: set[str] = set()
        # Why `asleep` can no longer be trusted. Serve then replaces the replica.
        self.doubt: str | None = None
        self.turn = asyncio.Lock()
        self.changes: set[asyncio.Task[Any]] = set()

    def __del__(self) -> None:
        if hasattr(self, "engine"):
            self.engine.close()

    async def check_health(self) -> None:
        if self.doubt:
            raise Unavailable(self.doubt)
        await self.engine._transport.run_async(ask("GET", "/health", timeout=HEALTH_SECONDS))

    def name(self) -> str:
        return str(self.engine._server_info["served_model_name"])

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
                fields = options | {"tags": sorted(tags)}
                await self.engine._transport.run_async(ask("POST", route, fields))
            except RollflowError as error:
                # A refusal leaves the engine as it was, but silence says nothing.
                if isinstance(error, ConnectionError | TimeoutError):
                    self.doubt = f"the engine's state is unknown: {error}"
                return error
            self.asleep = self.asleep | tags if route == SLEEP else self.asleep - tags
            return None

    async def relay(
        self, method: str, route: str, headers: dict[str, str], body: bytes
    ) -> AsyncIterator[Any]:
        """The status and headers, then the body in pieces. Cancelling it ends the engine's work."""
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
