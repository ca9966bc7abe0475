"""Sending full weights in buckets, as one commit."""

import contextlib
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, get_args

from rollflow import _channels, _ipc, _models
from rollflow._message import Array
from rollflow._operations import Channel, Session
from rollflow._transport import Calls, Transport, call_json
from rollflow.errors import DiskFull, InvalidRequest, Mismatch, RollflowError, WrongState

BUCKET_BYTES = 512 << 20
ABORT_SECONDS = 30
# Counters and indices that are in a `state_dict`, and that no model computes with.
UNUSED_SUFFIXES = (".num_batches_tracked", ".position_ids")


def copy_on_host(tensor: Any) -> Array:
    array = Array.of(tensor)
    return Array(array.dtype, array.bits.copy())


def buckets(
    tensors: Iterable[tuple[str, Any]],
    is_llm: bool,
    max_bytes: int,
    copy: Callable[[Any], Any] = copy_on_host,
) -> Iterator[dict[str, Any]]:
    """Keyed by checkpoint name. Tensors are copied, since a generator may reuse one buffer."""
    bucket: dict[str, Any] = {}
    size = 0
    for name, tensor in tensors:
        if name.endswith(UNUSED_SUFFIXES):
            continue
        tensor = _models.full_tensor(tensor)
        # A full bucket is sent before the next tensor is copied, which bounds the memory held.
        if bucket and size + getattr(tensor, "nbytes", 0) > max_bytes:
            yield bucket
            bucket, size = {}, 0
        key = _models.checkpoint_name(name, is_llm)
        bucket[key] = copy(tensor)
        size += bucket[key].nbytes
    if bucket:
        yield bucket


def slice_for(tensor: Any, placement: dict[str, Any]) -> Any:
    """The values that fill one parameter. A tensor of fused experts fills several."""
    return tensor.reshape(-1)[placement["offset"] :][: math.prod(placement["shape"])]


def verifiable(reply: dict[str, Any]) -> list[dict[str, Any]]:
    """A bucket's placements, but for weights that the engine has quantized and so has changed."""
    return [placement for placement in reply["placements"] if not placement.get("quantized")]


class Uploader:
    """Uploads the buckets of one sync, and verifies them once the server has committed them."""

    def __init__(
        self, session: Session, channel: Channel | None = None, bucket_bytes: int = BUCKET_BYTES
    ) -> None:
        if channel not in (None, *get_args(Channel)):
            raise InvalidRequest(f"channel is one of {get_args(Channel)}, not {channel!r}")
        self.is_llm = session.is_llm
        self.bucket_bytes = bucket_bytes
        self.channel = channel or session.channel
        self.may_fall_back = channel is None
        # By component and name, what each tensor's checksum must be once the engine has cast it.
        self.checksums: defaultdict[str, dict[str, str]] = defaultdict(dict)

    def upload(self, tensors: Iterable[tuple[str, Any]]) -> Calls[None]:
        copy = _ipc.copy_on_gpu if self.channel == "cuda_ipc" else copy_on_host
        send = self.send_from_gpu if self.channel == "cuda_ipc" else self.send
        for bucket in buckets(tensors, self.is_llm, self.bucket_bytes, copy):
            yield from send(bucket)
            # Frees this bucket before the next one is filled.
            del bucket

    def send(self, arrays: dict[str, Array]) -> Calls[None]:
        is_shared = self.channel == "shared_memory"
        send = _channels.through_shared_memory if is_shared else _channels.over_http
        try:
            reply = yield from send(arrays)
        except DiskFull as error:
            # Containers often have only 64 MiB of shared memory.
            if error.status or not self.may_fall_back:
                raise
            self.channel = "http"
            reply = yield from _channels.over_http(arrays)
        for placement in verifiable(reply):
            sent = arrays[placement["from"]]
            dtype = placement["dtype"].upper()
            resident = Array(sent.dtype, slice_for(sent.bits, placement)).cast(dtype)
            digest = _ipc.checksum(resident.bytes, dtype, tuple(placement["shape"]))
            self.checksums[placement["module"]][placement["name"]] = digest

    def send_from_gpu(self, tensors: dict[str, Any]) -> Calls[None]:
        for placement in verifiable((yield from _ipc.send(tensors))):
            values = slice_for(tensors[placement["from"]], placement)
            digest = _ipc.fingerprint(values, placement["dtype"].upper(), tuple(placement["shape"]))
            self.checksums[placement["module"]][placement["name"]] = digest

    def verify(self) -> Calls[None]:
        is_on_gpu = self.channel == "cuda_ipc"
        field = "expected_fingerprints" if is_on_gpu else "expected_named_tensors_sha256"
        for module, checksums in self.checksums.items():
            body = {"target_module": module, field: checksums}
            try:
                yield from call_json("POST", "/update_weights_from_tensor_checker", body)
            except InvalidRequest as error:
                raise Mismatch(f"the engine does not hold what was sent: {error}") from None
            except WrongState as error:
                warnings.warn(f"the update is committed, but not verified: {error}", stacklevel=1)


class Sender(Uploader):
    """A sync with a begin and an end. A failure aborts it, and the old weights go on serving."""

    # A sender whose sync is over must not touch the next sender's.
    is_open = False

    def begin(self) -> Calls[None]:
        try:
            yield from call_json("POST", "/begin_weight_update", {})
        except BaseException as error:
            # After a refusal, the open sync is another sender's. After an interrupt, it is ours.
            self.is_open = not isinstance(error, RollflowError)
            yield from self.abort()
            raise
        self.is_open = True

    def add(self, model: Any, merge_lora: bool | None) -> Calls[None]:
        yield from self.abort_on_failure(self.upload(tensors_of(model, merge_lora)))

    def commit(self, version: str | int | None, **fields: Any) -> Calls[str]:
        end = call_json("POST", "/end_weight_update", fields | {"weight_version": version})
        reply = yield from self.abort_on_failure(end)
        self.is_open = False
        yield from self.verify()
        return str(reply["weight_version"])

    def abort_on_failure(self, calls: Calls[Any]) -> Calls[Any]:
        self.check_open()
        try:
            return (yield from calls)
        except BaseException:
            yield from self.abort()
            raise

    def abort(self) -> Calls[None]:
        if self.is_open:
            self.is_open = False
            # If the server cannot be told, it drops the update after its own deadline.
            with contextlib.suppress(RollflowError):
                yield from call_json("POST", "/abort_weight_update", {}, ABORT_SECONDS)

    def check_open(self) -> None:
        if not self.is_open:
            raise WrongState("this update has been committed or dropped; begin another")


def tensors_of(source: Any, merge_lora: bool | None) -> Iterator[tuple[str, Any]]:
    modules = _models.components(source)
    if hasattr(source, "components"):
        modules = {name: modules[name] for name in modules if name.startswith("transformer")}
    if not modules and merge_lora:
        raise InvalidRequest("merge_lora needs the model itself, for its adapter's scale")
    if not modules:
        yield from _models.named_tensors(source)
    for prefix, module in modules.items():
        for name, tensor in _models.named_weights(module, merge_lora):
            yield prefix + name, tensor


def sync_weights(
    session: Session,
    model: Any,
    *,
    merge_lora: bool | None = None,
    version: str | int | None = None,
    channel: Channel | None = None,
    bucket_bytes: int = BUCKET_BYTES,
) -> Calls[str]:
    """Replaces weights in one commit, verifies their checksums, and returns the weight version.

    `model` is a model, a pipeline for its denoisers, a dictionary of models by component, or named
    tensors. If it has an adapter, `merge_lora` must say whether to merge it.
    """
    sender = Sender(session, channel, bucket_bytes)
    yield from sender.begin()
    yield from sender.add(model, merge_lora)
    return session.watched.weights_synced(model, merge_lora, (yield from sender.commit(version)))


class WeightUpdate(contextlib.AbstractContextManager["WeightUpdate"]):
    """An open update, for weights that come in several calls. `Client.begin_update` makes one.

    Leaving its `with` block drops it, unless it has been committed.
    """

    def __init__(self, transport: Transport, sender: Sender) -> None:
        self._transport, self._sender = transport, sender
        transport.run(sender.begin())

    def add(self, model: Any, *, merge_lora: bool | None = None) -> None:
        """Stages what `sync_weights` would send. A failure drops the whole update."""
        self._transport.run(self._sender.add(model, merge_lora))

    def commit(self, version: str | int | None = None, *, abort_requests: bool = False) -> str:
        """Commits the staged tensors, verifies them, and returns the weight version."""
        return self._transport.run(self._sender.commit(version, abort_all_requests=abort_requests))

    def abort(self) -> None:
        """Drops the staged tensors, unless the update is over already."""
        self._transport.run(self._sender.abort())

    def __exit__(self, *_: object) -> None:
        self.abort()
