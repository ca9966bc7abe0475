"""Reading request bodies within bounds, for the fronts that are written in Python."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from rollflow import errors

# A body earns a second for each of these, so that one that trickles cannot keep its room.
MIN_BYTES_PER_SECOND = 64 << 10
# So much of each body needs no room, so that a full front can still be told to sleep or to abort.
FREE_BYTES = 4 << 10


class Bodies:
    """Holds all bodies together to `max_bytes`. A client may be silent for `timeout` seconds."""

    def __init__(self, max_bytes: int, timeout: float) -> None:
        self.max_bytes, self.timeout = max_bytes, timeout
        self.held_bytes = 0

    @contextlib.asynccontextmanager
    async def read(
        self, next_chunk: Callable[[], Awaitable[bytes]], max_bytes: int
    ) -> AsyncIterator[bytearray]:
        """An empty chunk ends the body, which keeps its room until the block is left."""
        body, start = bytearray(), time.monotonic()
        held = 0
        try:
            while chunk := await self.wait(next_chunk, start + len(body) / MIN_BYTES_PER_SECOND):
                body += chunk
                self.held_bytes += len(chunk)
                held += len(chunk)
                if len(body) > max_bytes:
                    raise errors.TooLarge(f"the body is larger than {max_bytes} bytes")
                if self.held_bytes > self.max_bytes and len(body) > FREE_BYTES:
                    raise errors.Busy(f"other bodies fill the {self.max_bytes} bytes for them all")
            yield body
        finally:
            self.held_bytes -= held

    async def wait(self, next_chunk: Callable[[], Awaitable[bytes]], due: float) -> bytes:
        lag = max(0, time.monotonic() - due)
        try:
            return await asyncio.wait_for(next_chunk(), self.timeout - lag)
        except asyncio.TimeoutError:
            raise errors.Timeout("the body stopped arriving, or came too slowly") from None
