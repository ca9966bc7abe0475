"""Streams a request to an engine and its response back, for the front and for Ray Serve."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from typing import Any, NamedTuple

import anyio
import httpcore
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from rollflow._client import Client
from rollflow._transport import CONNECT_SECONDS
from rollflow.errors import RollflowError, Unavailable

HOP_BY_HOP_HEADERS = {"connection", "expect", "keep-alive", "transfer-encoding", "upgrade"}
# Added to the engine's `request_timeout`, so that the engine's error comes first.
GRACE_SECONDS = 60


class ResponseHead(NamedTuple):
    status: int
    headers: dict[str, str]


# A `ResponseHead`, then the body in chunks. In this form a response can also cross Ray's actors.
ResponseStream = AsyncGenerator[Any, None]


class SocketStream(httpcore.AsyncNetworkStream):
    """Can still be read after a write has failed, unlike asyncio's streams and so httpx's client.

    An engine that refuses a large body answers and hangs up while the body is being written.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.loop = asyncio.get_running_loop()

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        # Before Python 3.12, `asyncio.wait_for` can swallow the cancellation of a disconnect.
        with anyio.fail_after(timeout):
            return await self.loop.sock_recv(self.connection, max_bytes)

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        try:
            with anyio.fail_after(timeout):
                await self.loop.sock_sendall(self.connection, buffer)
        except ConnectionError as error:
            raise httpcore.WriteError from error

    async def aclose(self) -> None:
        self.connection.close()


async def relay(
    engine: Client,
    method: str,
    target: str,
    headers: Mapping[str, str],
    body: bytes | AsyncIterator[bytes] | None = None,
) -> ResponseStream:
    """`target` is the raw path and query. Closing the stream ends the engine's work."""
    origin = httpcore.URL(engine.url).origin
    host = origin.host.decode()
    url = httpcore.URL(scheme=b"http", host=host, port=origin.port, target=target.encode("latin-1"))
    encoded = [(name, text.encode("latin-1")) for name, text in end_to_end(headers).items()]
    seconds = engine._server_info["request_timeout"] + GRACE_SECONDS
    timeouts = {"timeout": {"read": seconds, "write": seconds}}
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as connection:
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            with anyio.fail_after(CONNECT_SECONDS):
                await asyncio.get_running_loop().sock_connect(connection, (host, origin.port))
            http = httpcore.AsyncHTTP11Connection(origin, SocketStream(connection))
            exchange = http.stream(method, url, headers=encoded, content=body, extensions=timeouts)
            async with exchange as response:
                pairs = response.headers
                received = {name.decode().lower(): text.decode("latin-1") for name, text in pairs}
                yield ResponseHead(response.status, end_to_end(received))
                async for chunk in response.aiter_stream():
                    yield chunk
    except RollflowError:
        # From the caller's body. Some of these are also `OSError`s.
        raise
    except (OSError, httpcore.ProtocolError) as error:
        raise Unavailable(f"the engine did not answer: {error!r}") from None


def end_to_end(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: text for name, text in headers.items() if name not in HOP_BY_HOP_HEADERS}


class RelayedResponse(StreamingResponse):
    """An error in the stream is raised, since a clean end would pass for a whole response."""

    def __init__(self, head: ResponseHead, stream: ResponseStream) -> None:
        super().__init__(stream, head.status, head.headers)
        self.stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self.stream):
            await super().__call__(scope, receive, send)
