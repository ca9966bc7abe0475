"""Passes requests to the engine, which also decides who may call the front's routes."""

import contextlib
import ipaddress
import json
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from starlette.requests import Request

from rollflow import Client
from rollflow._asgi import has_api_key, next_chunk
from rollflow._relay import RelayedResponse, ResponseStream, relay
from rollflow._transport import raise_for_status
from rollflow.errors import NotAllowed

# By these, the engine tells that a request comes from a web page.
BROWSER_HEADERS = ("host", "origin", "sec-fetch-site")


@dataclass(frozen=True)
class Access:
    """The front's key; or with no key, on loopback, the host names that the front answers to."""

    api_key: str | None = None
    hosts: frozenset[str] | None = None

    def check_host(self, header: str) -> None:
        """Guards against DNS rebinding, by which a web page would count as the same origin."""
        if self.hosts is None:
            return
        with contextlib.suppress(ValueError):
            host = urlsplit(f"//{header}").hostname or ""
            if host in self.hosts or ipaddress.ip_address(host):
                return
        raise NotAllowed(f"this server does not answer to {header!r}; name it in --allowed-hosts")


class Proxy:
    def __init__(self, engine: Client, access: Access) -> None:
        self.engine = engine
        self.access = access
        self.client_timeout: float = engine._server_info["client_timeout"]

    async def authorize(self, request: Request) -> None:
        """Raises unless the engine would take a control call from this caller."""
        await self.get(request, "/get_weight_version")

    async def get(self, request: Request, route: str) -> Any:
        """A route's JSON, with this caller's rights."""
        sent = request.headers
        headers = {name: sent[name] for name in BROWSER_HEADERS if name in sent}
        stream = self.send(request, "GET", route, headers)
        head, *chunks = [item async for item in stream]
        raise_for_status(head.status, body := b"".join(chunks))
        return json.loads(body)

    async def forward(self, request: Request, body: bytes | None = None) -> RelayedResponse:
        """Streams both ways. `body` is the request's, if it has been read already."""
        headers = {name: text for name, text in request.headers.items() if name != "authorization"}
        has_body = "content-length" in request.headers or "transfer-encoding" in request.headers
        content = self.chunks_of(request) if body is None and has_body else body
        route = request.scope["raw_path"].decode("latin-1")
        if query := request.scope["query_string"].decode("latin-1"):
            route += f"?{query}"
        stream = self.send(request, request.method, route, headers, content)
        return RelayedResponse(await anext(stream), stream)

    async def chunks_of(self, request: Request) -> AsyncIterator[bytes]:
        chunks = request.stream()
        while chunk := await next_chunk(chunks, self.client_timeout):
            yield chunk

    def send(
        self,
        request: Request,
        method: str,
        route: str,
        headers: dict[str, str],
        body: bytes | AsyncIterator[bytes] | None = None,
    ) -> ResponseStream:
        """Adds the engine's key only for a caller that has the front's."""
        self.access.check_host(request.headers.get("host", "localhost"))
        if self.access.api_key is None or has_api_key(request.headers, self.access.api_key):
            headers = headers | self.engine._transport.auth_headers
        return relay(self.engine, method, route, headers, body)
