"""Runs the front under uvicorn, adding the deadlines and the cancellation that uvicorn lacks."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Awaitable, Callable
from typing import Any

import uvicorn
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from rollflow import Engine
from rollflow.errors import RollflowError, Unavailable

BACKLOG = 4096
POLL_SECONDS = 0.5
# For passing on the last responses of an engine that has ended.
LAST_RESPONSE_SECONDS = 5

Handler = Callable[[Request], Awaitable[Response]]


def cancelling_on_disconnect(handler: Handler) -> ASGIApp:
    """Cancelling a handler closes its connection to the engine, which ends the request's work."""

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        messages: asyncio.Queue[Message] = asyncio.Queue(1)

        async def respond() -> None:
            response = await handler(Request(scope, messages.get))
            # If the engine breaks off, uvicorn sees an unfinished response and hangs up.
            with contextlib.suppress(RollflowError):
                await response(scope, messages.get, send)

        async def listen() -> None:
            while (message := await receive())["type"] != "http.disconnect":
                await messages.put(message)
            responding.cancel()

        responding = asyncio.create_task(respond())
        listening = asyncio.create_task(listen())
        with contextlib.suppress(asyncio.CancelledError):
            try:
                await responding
            finally:
                listening.cancel()

    return app


class TimedConnection(H11Protocol):
    """Drops a client whose headers never finish, or that reads nothing, at `timeout_keep_alive`."""

    idle_timer: asyncio.TimerHandle
    write_timer: asyncio.TimerHandle

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        # Any byte that cannot be sent then pauses writing, and so starts the timer.
        transport.set_write_buffer_limits(0)
        self.idle_timer = self.loop.call_later(self.timeout_keep_alive, self.close_if_idle)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self.idle_timer.cancel()
        self.idle_timer = self.loop.call_later(self.timeout_keep_alive, self.close_if_idle)

    def close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()

    def pause_writing(self) -> None:
        super().pause_writing()
        self.write_timer = self.loop.call_later(self.timeout_keep_alive, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        self.write_timer.cancel()

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self.idle_timer.cancel()


class Server(uvicorn.Server):
    def __init__(self, engine: Engine, handler: Handler) -> None:
        config = uvicorn.Config(
            cancelling_on_disconnect(handler),
            http=TimedConnection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            # Headers pass through as the caller and the engine wrote them.
            proxy_headers=False,
            server_header=False,
            date_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=engine._server_info["client_timeout"],
            timeout_graceful_shutdown=engine._server_info["drain_timeout"],
        )
        super().__init__(config)
        self.engine_process = engine._process

    def handle_exit(self, *_: object) -> None:
        # The engine drains at the first signal, and gives up at the second.
        self.should_exit = True
        self.engine_process.terminate()

    async def run_until_stopped(self, listener: socket.socket) -> None:
        """Ends at a signal, or with the engine."""
        serving = asyncio.create_task(self.serve([listener]))
        # Lets uvicorn take over the signals before anybody learns the URL.
        await asyncio.sleep(0)
        host, port, *_ = listener.getsockname()
        print(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}", flush=True)
        while not serving.done() and self.engine_process.poll() is None:
            await asyncio.wait([serving], timeout=POLL_SECONDS)
        was_signalled = self.should_exit
        self.should_exit = True
        await asyncio.wait([serving], timeout=LAST_RESPONSE_SECONDS)
        # uvicorn would log an error for each request that the exit cancels.
        logging.getLogger("uvicorn.error").disabled = True
        if serving.done():
            serving.result()
        if not was_signalled:
            raise Unavailable(f"the engine ended with status {self.engine_process.returncode}")
