"""Keys, bounded bodies and errors, for the SGLang front and the Ray Serve ingress."""

import contextlib
import hmac
import json
import time
from collections.abc import AsyncIterator, Mapping
from typing import Any

import anyio
from starlette.requests import Request
from starlette.responses import Response

from rollflow import errors
from rollflow._transport import STATUS_BY_ERROR

# A slower body times out, so that a client that trickles cannot hold its share of the budget.
MIN_BYTES_PER_SECOND = 64 << 10
# A body this small is read even when the budget is spent, so that sleep and abort still work.
SMALL_BODY_BYTES = 4 << 10
ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "invalid_request_error",
    409: "conflict_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "unavailable_error",
}


def has_api_key(headers: Mapping[str, str], api_key: str) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    # Starlette decodes headers as Latin-1.
    sent = token.strip().encode("latin-1")
    expected = api_key.encode(errors="surrogateescape")
    return scheme.lower() == "bearer" and hmac.compare_digest(sent, expected)


def status_of(error: errors.RollflowError) -> int:
    return error.status or STATUS_BY_ERROR.get(type(error), 500)


def error_body(status: int, message: str, param: str | None = None) -> dict[str, Any]:
    """In OpenAI's shape, like the engine's errors."""
    error_type = ERROR_TYPES.get(status, "server_error")
    return {"error": {"message": message, "type": error_type, "param": param}}


def json_response(content: Any, status: int = 200) -> Response:
    """Starlette's `JSONResponse` fails on a lone surrogate, which an error may quote."""
    return Response(json.dumps(content), status, media_type="application/json")


def parse_json(body: bytearray) -> Any:
    try:
        return json.loads(body or b"{}")
    except (ValueError, RecursionError) as error:
        raise errors.InvalidRequest(f"the body is not JSON: {error}") from None


async def next_chunk(chunks: AsyncIterator[bytes], timeout: float) -> bytes:
    """Empty at the end of the body."""
    with anyio.move_on_after(timeout):
        return await anext(chunks, b"")
    raise errors.Timeout("the body stopped arriving, or came too slowly")


class BodyBudget:
    """Bounds the sum of all bodies in memory. A client may be silent for `timeout` seconds."""

    def __init__(self, max_bytes: int, timeout: float) -> None:
        self.max_bytes = max_bytes
        self.timeout = timeout
        self.held_bytes = 0

    @contextlib.asynccontextmanager
    async def read(self, request: Request, max_bytes: int) -> AsyncIterator[bytearray]:
        """The body counts against the budget until the block is left."""
        body = bytearray()
        chunks = request.stream()
        start = time.monotonic()

        def seconds_left() -> float:
            lag = time.monotonic() - start - len(body) / MIN_BYTES_PER_SECOND
            return self.timeout - max(0, lag)

        try:
            while chunk := await next_chunk(chunks, seconds_left()):
                body += chunk
                self.held_bytes += len(chunk)
                if len(body) > max_bytes:
                    raise errors.TooLarge(f"the body is larger than {max_bytes} bytes")
                if self.held_bytes > self.max_bytes and len(body) > SMALL_BODY_BYTES:
                    raise errors.Busy(f"other bodies fill the {self.max_bytes} bytes for them all")
            yield body
        finally:
            self.held_bytes -= len(body)
