"""Passing requests to the engine, which also decides who may call the front's own routes."""

import asyncio
import contextlib
import ipaddress
import json
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from aiohttp import web
from yarl import URL

from rollflow import Client
from rollflow._arguments import bears_key
from rollflow._transport import CONNECT_SECONDS, checked
from rollflow.errors import NotAllowed, Unavailable

# These belong to one connection, and the key to one server.
NOT_PASSED = {"authorization", "connection", "expect", "keep-alive", "transfer-encoding", "upgrade"}
OF_A_BROWSER = {"host", "origin", "sec-fetch-site"}


@dataclass(frozen=True)
class Access:
    """The front's own key. Without one, on loopback, the names that it answers to."""

    key: str | None = None
    hosts: frozenset[str] | None = None

    def has_key(self, headers: Mapping[str, str]) -> bool:
        return self.key is None or bears_key(headers, self.key)

    def check_host(self, header: str) -> None:
        """A page whose own name has been pointed at 127.0.0.1 would count as the same origin."""
        if self.hosts is None:
            return
        with contextlib.suppress(ValueError):
            host = urlsplit(f"//{header}").hostname or ""
            if host in self.hosts or ipaddress.ip_address(host):
                return
        raise NotAllowed(f"this server does not answer to {header!r}; name it in --allowed-hosts")


class Relay:
    def __init__(self, engine: Client, access: Access) -> None:
        self.engine, self.access = engine, access
        self.client_timeout: float = engine._server_info["client_timeout"]
        self.http = aiohttp.ClientSession(
            # The engine bounds its connections. One that it has dropped as idle must not be reused.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(
                sock_connect=CONNECT_SECONDS, sock_read=engine._server_info["request_timeout"] + 60
            ),
            skip_auto_headers=("accept", "accept-encoding", "content-type", "user-agent"),
            auto_decompress=False,
        )

    async def __aenter__(self) -> "Relay":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.http.close()

    async def admit(self, request: web.BaseRequest) -> None:
        """Raises unless the engine would take a control call from this caller."""
        await self.get(request, "/get_weight_version")

    async def get(self, request: web.BaseRequest, route: str) -> Any:
        """A route's JSON, with this caller's rights."""
        shown = {name: own for name, own in request.headers.items() if name.lower() in OF_A_BROWSER}
        async with self.call_json(request, "GET", route, shown) as reply:
            return json.loads(checked(reply.status, bytearray(await reply.read())))

    async def forward(
        self, request: web.BaseRequest, body: bytes | None = None
    ) -> web.StreamResponse:
        """Streams both ways. `body` is the request's, if it has been read already."""
        data = request.content if body is None and request.body_exists else body
        route, headers = request.rel_url.raw_path_qs, passed(request.headers)
        async with self.call_json(request, request.method, route, headers, data) as reply:
            response = web.StreamResponse(status=reply.status, headers=passed(reply.headers))
            await response.prepare(request)
            try:
                async for chunk in reply.content.iter_any():
                    await asyncio.wait_for(response.write(chunk), self.client_timeout)
            except (aiohttp.ClientError, ConnectionError, asyncio.TimeoutError):
                # It is too late for a status, and a clean end would pass for a whole reply.
                if request.transport:
                    request.transport.abort()
            return response

    @contextlib.asynccontextmanager
    async def call_json(
        self,
        request: web.BaseRequest,
        method: str,
        route: str,
        headers: dict[str, str],
        data: Any = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        self.access.check_host(request.headers.get("host", "localhost"))
        if self.access.has_key(request.headers):
            headers = headers | {"authorization": f"Bearer {self.engine.api_key}"}
        url = URL(f"{self.engine.url}/{route.removeprefix('/')}", encoded=True)
        try:
            async with self.http.request(
                method, url, headers=headers, data=data, allow_redirects=False
            ) as reply:
                yield reply
        except aiohttp.ClientError as error:
            raise Unavailable(f"the engine did not answer: {error}") from None


def passed(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name.lower() not in NOT_PASSED}
