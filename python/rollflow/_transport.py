"""The HTTP client. An operation is a generator of calls, so that it runs blocking or async."""

import contextlib
import json
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from ssl import PROTOCOL_TLS_CLIENT, SSLContext
from typing import Any, TypeVar

import httpx

from rollflow import errors
from rollflow._message import to_json

T = TypeVar("T")
CONNECT_SECONDS = 30
# A socket's timeout covers a whole send, and httpx copies each chunk that it is given.
CHUNK_BYTES = 4 << 20
ERROR_BY_STATUS: dict[int, type[errors.RollflowError]] = {
    400: errors.InvalidRequest,
    401: errors.NotAllowed,
    403: errors.NotAllowed,
    404: errors.NotFound,
    408: errors.Timeout,
    409: errors.WrongState,
    413: errors.TooLarge,
    429: errors.Busy,
    503: errors.Unavailable,
    507: errors.DiskFull,
}
STATUS_BY_ERROR = {error: status for status, error in ERROR_BY_STATUS.items()}


@dataclass(frozen=True)
class Call:
    method: str
    route: str
    body: Sequence[memoryview] = ()
    query: Mapping[str, str] = field(default_factory=dict)
    timeout: float | None = None

    def chunks(self) -> Iterator[bytes]:
        for piece in self.body:
            for start in range(0, len(piece), CHUNK_BYTES):
                yield bytes(piece[start : start + CHUNK_BYTES])

    async def async_chunks(self) -> AsyncIterator[bytes]:
        for chunk in self.chunks():
            yield chunk


# Yields each call, is sent the response's body, and returns a T.
Calls = Generator[Call, bytearray, T]


def call_json(
    method: str, route: str, fields: Any = None, timeout: float | None = None
) -> Calls[Any]:
    body = [] if fields is None else [memoryview(to_json(fields))]
    reply = yield Call(method, route, body, timeout=timeout)
    try:
        return json.loads(reply or b"null")
    except ValueError:
        return reply.decode(errors="replace")


def run(calls: Calls[T], exchange: Callable[[Call], bytearray]) -> T:
    try:
        call = next(calls)
        while True:
            try:
                reply = exchange(call)
            except BaseException as error:
                call = calls.throw(error)
            else:
                call = calls.send(reply)
    except StopIteration as stop:
        result: T = stop.value
        return result


class Transport:
    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise errors.InvalidRequest("api_key must be printable ASCII")
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        self.api_key = api_key
        self.timeout = timeout
        self.auth_headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
        is_plain = self.url.startswith("http://")
        self.settings: dict[str, Any] = {
            # Reading the certificates takes 30 ms. Without TLS, a context that trusts none will do.
            "verify": SSLContext(PROTOCOL_TLS_CLIENT) if is_plain else httpx.create_ssl_context(),
            # A proxy would see the key, and seldom reaches a cluster's hosts.
            "trust_env": False,
            # With no idle connection, there is none for a forked process to share.
            "limits": httpx.Limits(max_connections=None, max_keepalive_connections=0),
        }
        self.http = httpx.Client(**self.settings)

    def run(self, calls: Calls[T]) -> T:
        return run(calls, self.exchange)

    async def run_async(self, calls: Calls[T]) -> T:
        try:
            call = next(calls)
            while True:
                try:
                    reply = await self.exchange_async(call)
                except BaseException as error:
                    call = calls.throw(error)
                else:
                    call = calls.send(reply)
        except StopIteration as stop:
            result: T = stop.value
            return result

    def exchange(self, call: Call) -> bytearray:
        body = bytearray()
        with self.response(call) as response:
            for chunk in response.iter_bytes():
                body += chunk
        return body

    async def exchange_async(self, call: Call) -> bytearray:
        body = bytearray()
        async with self.async_response(call) as response:
            async for chunk in response.aiter_bytes():
                body += chunk
        return body

    @contextlib.contextmanager
    def response(self, call: Call) -> Iterator[httpx.Response]:
        """A successful response, whose body is still to be read."""
        with (
            self.mapping_errors(call),
            self.http.stream(content=call.chunks(), **self.arguments(call)) as response,
        ):
            if not response.is_success:
                raise_for_status(response.status_code, response.read())
            yield response

    @contextlib.asynccontextmanager
    async def async_response(self, call: Call) -> AsyncIterator[httpx.Response]:
        with self.mapping_errors(call):
            # An async client belongs to one event loop, so each call makes a new one.
            async with (
                httpx.AsyncClient(**self.settings) as http,
                http.stream(content=call.async_chunks(), **self.arguments(call)) as response,
            ):
                if not response.is_success:
                    raise_for_status(response.status_code, await response.aread())
                yield response

    def arguments(self, call: Call) -> dict[str, Any]:
        if self.http.is_closed:
            raise errors.Unavailable(f"the client of {self.url} is closed")
        if not call.route.startswith("/"):
            raise errors.InvalidRequest(f"a route starts with a slash, and {call.route!r} does not")
        seconds = call.timeout or self.timeout
        return {
            "method": call.method,
            "url": self.url + call.route,
            "params": call.query or None,
            "headers": self.auth_headers | {"content-length": str(sum(map(len, call.body)))},
            "timeout": httpx.Timeout(seconds, connect=min(seconds, CONNECT_SECONDS)),
        }

    @contextlib.contextmanager
    def mapping_errors(self, call: Call) -> Iterator[None]:
        """Raises httpx's errors as rollflow's."""
        try:
            yield
        except (httpx.ReadTimeout, httpx.WriteTimeout) as error:
            seconds = call.timeout or self.timeout
            raise errors.Timeout(f"{self.url}{call.route} was silent for {seconds} s") from error
        except (httpx.InvalidURL, httpx.UnsupportedProtocol) as error:
            raise errors.InvalidRequest(f"{self.url}{call.route}: {error}") from error
        except httpx.HTTPError as error:
            reason = str(error) or type(error).__name__
            raise errors.Unavailable(f"no answer from {self.url}{call.route}: {reason}") from error


def raise_for_status(status: int, body: bytes | bytearray) -> None:
    if 200 <= status < 300:
        return
    default = errors.InvalidRequest if 400 <= status < 500 else errors.ServerError
    error_type = ERROR_BY_STATUS.get(status, default)
    try:
        details = json.loads(body)["error"]
        error = error_type(details["message"], status, details.get("param"))
    except (ValueError, KeyError, TypeError):
        error = error_type(f"HTTP {status}: {body[:300].decode(errors='replace')}", status)
    raise error
