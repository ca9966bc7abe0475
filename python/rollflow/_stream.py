"""A rollout whose groups arrive one at a time.

The reply is read ahead of the caller, since a server stops sampling for a reader that is busy, and
drops one that stays so. What waits here is at most what a plain rollout returns.
"""

import asyncio
import contextlib
import json
import queue
import socket
import threading
import warnings
from collections.abc import AsyncGenerator, Generator, Iterator, Mapping, Sequence
from typing import Any

import httpx

from rollflow import _message
from rollflow._format import TrajectoryData
from rollflow._operations import Session, request_of
from rollflow._results import Trajectory
from rollflow._transport import CONNECT_SECONDS, Call, Transport, raise_for_status
from rollflow.errors import Unavailable

Group = tuple[int, Trajectory]


class Stream:
    """Cuts a reply into frames: a line of JSON, and then as many bytes as it says."""

    def __init__(
        self, session: Session, prompts: str | Sequence[str] | None, keywords: Mapping[str, Any]
    ) -> None:
        fields, arrays = request_of(prompts, keywords, session.has_alpha)
        self.call = Call("POST", "/v1/rollouts", _message.write(fields | {"stream": True}, arrays))
        self.tensors = session.tensors
        self.on_result = session.watched.rollout_begins()
        self.buffer = bytearray()
        self.line: dict[str, Any] | None = None
        self.received = 0
        self.is_whole = False

    def feed(self, chunk: bytes) -> Iterator[Group]:
        self.buffer += chunk
        while True:
            if self.line is None and (end := self.buffer.find(b"\n")) >= 0:
                text = self.take(end + 1)
                self.line = json.loads(text)
                raise_for_status(self.line.get("status", 200), text)
            if self.line is None or len(self.buffer) < self.line["bytes"]:
                return
            line, self.line = self.line, None
            data = TrajectoryData(*_message.read(self.take(line["bytes"])))
            self.on_result(data)
            self.received += 1
            self.is_whole = self.received == line["count"]
            yield line["index"], Trajectory(data, self.tensors)

    def take(self, count: int) -> bytearray:
        taken, self.buffer = self.buffer, self.buffer[count:]
        del taken[count:]
        return taken

    def check_whole(self) -> None:
        if not self.is_whole:
            raise Unavailable(f"the stream broke off after {self.received} groups")


def warned(item: Group | Exception) -> Group:
    if isinstance(item, Exception):
        raise item
    index, group = item
    for warning in group.info["warnings"]:
        warnings.warn(f"group {index}: {warning}", stacklevel=3)
    return item


def groups(transport: Transport, stream: Stream) -> Generator[Group, None, None]:
    # The reader always ends it with None or an error, since its reads have a deadline.
    arrived: queue.SimpleQueue[Group | Exception | None] = queue.SimpleQueue()

    def read(response: httpx.Response) -> None:
        try:
            with transport.mapping_errors(stream.call):
                for chunk in response.iter_bytes():
                    for group in stream.feed(chunk):
                        arrived.put(group)
            stream.check_whole()
            arrived.put(None)
        except Exception as error:
            arrived.put(error)

    with transport.response(stream.call) as response:
        connection = response.extensions["network_stream"].get_extra_info("socket")
        reader = threading.Thread(target=read, args=(response,), daemon=True)
        reader.start()
        try:
            while (item := arrived.get()) is not None:
                yield warned(item)
        finally:
            # Ends the server's work and wakes the reader, which closing alone would not.
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            reader.join(CONNECT_SECONDS)


async def async_groups(transport: Transport, stream: Stream) -> AsyncGenerator[Group, None]:
    arrived: asyncio.Queue[Group | Exception | None] = asyncio.Queue()

    async def read() -> None:
        try:
            async with transport.async_response(stream.call) as response:
                async for chunk in response.aiter_bytes():
                    for group in stream.feed(chunk):
                        arrived.put_nowait(group)
            stream.check_whole()
            arrived.put_nowait(None)
        except Exception as error:
            arrived.put_nowait(error)

    reader = asyncio.create_task(read())
    try:
        while (item := await arrived.get()) is not None:
            yield warned(item)
    finally:
        reader.cancel()
