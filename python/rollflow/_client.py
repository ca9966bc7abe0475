"""The blocking client and the asyncio client."""

import contextlib
import functools
import os
import time
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

from rollflow import _adapters, _operations, _stream, _weights
from rollflow._arguments import key_or_default
from rollflow._operations import Channel, Session
from rollflow._results import Framework, check_framework
from rollflow._transport import Calls, Transport, call_json, run
from rollflow._weights import BUCKET_BYTES, Sender, WeightUpdate
from rollflow.errors import Mismatch, NotFound, Unavailable

P = ParamSpec("P")
T = TypeVar("T")
C = TypeVar("C", bound="Client")
PROTOCOL = 1
HANDSHAKE_SECONDS = 30
# The server's default `request_timeout`.
TIMEOUT = 6 * 3600.0


def blocking(
    operation: Callable[Concatenate[Session, P], Calls[T]],
) -> Callable[Concatenate["Client", P], T]:
    @functools.wraps(operation)
    def method(self: "Client", /, *args: P.args, **keywords: P.kwargs) -> T:
        return run(operation(self._session, *args, **keywords), self._transport.exchange)

    return method


def awaitable(
    operation: Callable[Concatenate[Session, P], Calls[T]],
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    @functools.wraps(operation)
    async def method(self: "AsyncClient", /, *args: P.args, **keywords: P.kwargs) -> T:
        return await self._transport.run_async(operation(self._session, *args, **keywords))

    return method


class AsyncClient:
    """A client's `aio`. Cancelling a call ends its work on the server."""

    def __init__(self, client: "Client") -> None:
        # An engine stops once nothing refers to it.
        self._client = client
        self._transport = client._transport
        self._session = client._session

    rollout = awaitable(_operations.rollout)
    replay = awaitable(_operations.replay)
    encode = awaitable(_operations.encode)
    decode = awaitable(_operations.decode)
    grammar_masks = awaitable(_operations.grammar_masks)
    sync_lora = awaitable(_adapters.sync_lora)
    unload_lora = awaitable(_adapters.unload_lora)
    sync_weights = awaitable(_weights.sync_weights)
    sleep = awaitable(_operations.sleep)
    wake = awaitable(_operations.wake)
    is_sleeping = awaitable(_operations.is_sleeping)
    weight_version = awaitable(_operations.weight_version)
    get = awaitable(_operations.get)
    post = awaitable(_operations.post)

    async def stream(
        self, /, prompts: str | Sequence[str] | None = None, **fields: Any
    ) -> AsyncGenerator[_stream.Group, None]:
        """`Client.stream`, for `async for`."""
        stream = _stream.Stream(self._session, prompts, fields)
        async with contextlib.aclosing(_stream.async_groups(self._transport, stream)) as groups:
            async for group in groups:
                yield group


class Client:
    """What `connect` returns and `Engine` is. Threads may share one."""

    def __init__(self, transport: Transport, tensors: Framework, channel: Channel) -> None:
        self._transport = transport
        self._server_info = handshake(transport)
        model = transport.run(call_json("GET", "/model_info", timeout=HANDSHAKE_SECONDS))
        is_llm = model["model_type"] != "diffusion"
        self._session = Session(tensors, is_llm, model.get("has_alpha", False), channel)
        self.url = transport.url
        self.api_key = transport.api_key

    @property
    def _num_ranks(self) -> int:
        return int(self._server_info.get("num_gpus", 1))

    @property
    def aio(self) -> AsyncClient:
        return AsyncClient(self)

    rollout = blocking(_operations.rollout)
    replay = blocking(_operations.replay)
    encode = blocking(_operations.encode)
    decode = blocking(_operations.decode)
    grammar_masks = blocking(_operations.grammar_masks)
    sync_lora = blocking(_adapters.sync_lora)
    unload_lora = blocking(_adapters.unload_lora)
    sync_weights = blocking(_weights.sync_weights)
    sleep = blocking(_operations.sleep)
    wake = blocking(_operations.wake)
    is_sleeping = blocking(_operations.is_sleeping)
    weight_version = blocking(_operations.weight_version)
    get = blocking(_operations.get)
    post = blocking(_operations.post)

    def stream(
        self, /, prompts: str | Sequence[str] | None = None, **fields: Any
    ) -> Generator[_stream.Group, None, None]:
        """Like `rollout`, but yields each prompt's index and group as soon as the group is done.

        Closing the iterator ends the work that is left.
        """
        yield from _stream.groups(self._transport, _stream.Stream(self._session, prompts, fields))

    def begin_update(
        self, *, channel: Channel | None = None, bucket_bytes: int = BUCKET_BYTES
    ) -> WeightUpdate:
        """`sync_weights` in several calls. The server drops one that is left silent."""
        return WeightUpdate(self._transport, Sender(self._session, channel, bucket_bytes))

    def close(self) -> None:
        self._transport.http.close()

    def __enter__(self: C) -> C:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def handshake(transport: Transport) -> dict[str, Any]:
    try:
        info = transport.run(call_json("GET", "/server_info", timeout=HANDSHAKE_SECONDS))
    except NotFound:
        info = None
    if not isinstance(info, dict) or "rollflow_protocol" not in info:
        raise Mismatch(f"{transport.url} is not a rollflow server, or is older than this package")
    if info["rollflow_protocol"] != PROTOCOL:
        raise Mismatch(
            f"{transport.url} is rollflow {info.get('version')} with protocol "
            f"{info['rollflow_protocol']}, and this package has protocol {PROTOCOL}"
        )
    return info


def connect(
    url: str,
    *,
    api_key: str | None = None,
    tensors: Framework = "numpy",
    timeout: float = TIMEOUT,
    wait: float = 0,
    **expected: Any,
) -> Client:
    """Attaches to a server, waiting up to `wait` seconds for it to come up.

    The key defaults to `ROLLFLOW_API_KEY`. Other keywords are options that the server must have,
    as `/server_info` spells them.
    """
    check_framework(tensors)
    transport = Transport(url, key_or_default(api_key), timeout)
    deadline = time.monotonic() + wait
    while True:
        try:
            client = Client(transport, tensors, "http")
            break
        except Unavailable:
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.1)
    for name, value in expected.items():
        if name not in client._server_info:
            raise Mismatch(f"{url} has no option `{name}`")
        wanted = os.fspath(value) if isinstance(value, os.PathLike) else value
        if (found := client._server_info[name]) != wanted:
            raise Mismatch(f"{url} has {name}={found!r}, not {wanted!r}")
    return client
