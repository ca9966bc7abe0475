"""Sending full weights in buckets, as one commit."""

import contextlib
import hashlib
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, get_args

from rollflow import _channels, _ipc, _models
from rollflow._message import DTYPES, Array
from rollflow._operations import Channel, Session
from rollflow._transport import Calls, Transport, call_json
from rollflow.errors import DiskFull, InvalidRequest, Mismatch, RollflowError, WrongState

BUCKET_BYTES = 512 << 20
ABORT_SECONDS = 30
# Counters and indices that are in a `state_dict`, and that no model computes with.
UNUSED = (".num_batches_tracked", ".position_ids")


def copy_on_host(tensor: Any) -> Array:
    array = Array.of(tensor)
    return Array(array.dtype, array.bits.copy())


def buckets(
    tensors: Iterable[tuple[str, Any]],
    is_llm: bool,
    max_bytes: int,
    copy: Callable[[Any], Any] = copy_on_host,
) -> Iterator[dict[str, Any]]:
    """Copies by published name, since a generator may fill one buffer again and again."""
    bucket: dict[str, Any] = {}
    size = 0
    for name, tensor in tensors:
        if name.endswith(UNUSED):
            continue
        tensor = _models.full_tensor(tensor)
        # Before the copy, so that a full bucket and the next one's tensor are not held together.
        if bucket and size + getattr(tensor, "nbytes", 0) > max_bytes:
            yield bucket
            bucket, size = {}, 0
        key = _models.checkpoint_name(name, is_llm)
        bucket[key] = copy(tensor)
        size += bucket[key].nbytes
    if bucket:
        yield bucket


def placed(sent: Any, place: dict[str, Any]) -> Any:
    """The values of a tensor that the engine put in one place. A fused tensor has several."""
    return sent.reshape(-1)[place["offset"] :][: math.prod(place["shape"])]


class Sender:
    """One update. Any failure before its commit drops it, and the old weights go on serving."""

    def __init__(self, session: Session, channel: Channel | None, bucket_bytes: int) -> None:
        if channel not in (None, *get_args(Channel)):
            raise InvalidRequest(f"channel is one of {get_args(Channel)}, not {channel!r}")
        self.is_llm, self.bucket_bytes = session.is_llm, bucket_bytes
        self.channel, self.may_fall_back = channel or session.channel, channel is None
        self.is_open = False
        # By component and name, what each tensor's checksum must be once the engine has cast it.
        self.checksums: defaultdict[str, dict[str, str]] = defaultdict(dict)

    def begin(self) -> Calls[None]:
        try:
            yield from call_json("POST", "/begin_weight_update", {})
        except BaseException as error:
            # Refused, it may be another sender's that is open. Interrupted, it is ours.
            self.is_open = not isinstance(error, RollflowError)
            yield from self.abort()
            raise
        self.is_open = True

    def add(self, tensors: Iterable[tuple[str, Any]]) -> Calls[None]:
        self.check_open()
        try:
            copy = _ipc.copy_on_gpu if self.channel == "cuda_ipc" else copy_on_host
            send = self.send_from_gpu if self.channel == "cuda_ipc" else self.send
            for bucket in buckets(tensors, self.is_llm, self.bucket_bytes, copy):
                yield from send(bucket)
                # Or else two would be held while the next is filled.
                del bucket
        except BaseException:
            yield from self.abort()
            raise

    def send(self, arrays: dict[str, Array]) -> Calls[None]:
        try:
            reply = yield from _channels.send(self.channel, arrays)
        except DiskFull as error:
            # Containers often have only 64 MiB of shared memory.
            if error.status or not self.may_fall_back:
                raise
            self.channel = "http"
            reply = yield from _channels.over_http(arrays)
        for place in reply["placements"]:
            sent, shape = arrays[place["from"]], tuple(place["shape"])
            held = Array(sent.dtype, placed(sent.bits, place)).cast(place["dtype"].upper())
            digest = hashlib.sha256(f"torch.{DTYPES[held.dtype][0]}{shape}".encode())
            digest.update(held.bytes)
            self.checksums[place["module"]][place["name"]] = digest.hexdigest()

    def send_from_gpu(self, tensors: dict[str, Any]) -> Calls[None]:
        for place in (yield from _ipc.send(tensors))["placements"]:
            values, kind = placed(tensors[place["from"]], place), place["dtype"].upper()
            fingerprint = _ipc.fingerprint(values, kind, tuple(place["shape"]))
            self.checksums[place["module"]][place["name"]] = fingerprint

    def commit(self, version: str | int | None, **fields: Any) -> Calls[str]:
        self.check_open()
        try:
            reply = yield from call_json(
                "POST", "/end_weight_update", fields | {"weight_version": version}
            )
        except BaseException:
            yield from self.abort()
            raise
        self.is_open = False
        is_on_gpu = self.channel == "cuda_ipc"
        field = "expected_fingerprints" if is_on_gpu else "expected_named_tensors_sha256"
        for module, sums in self.checksums.items():
            check = {"target_module": module, field: sums}
            try:
                yield from call_json("POST", "/update_weights_from_tensor_checker", check)
            except InvalidRequest as error:
                raise Mismatch(f"the engine does not hold what was sent: {error}") from None
            except WrongState as error:
                warnings.warn(f"the update is committed, but not verified: {error}", stacklevel=1)
        return str(reply["weight_version"])

    def abort(self) -> Calls[None]:
        was_open, self.is_open = self.is_open, False
        # If the server cannot be told, it drops the update after its own deadline.
        with contextlib.suppress(RollflowError):
            if was_open:
                yield from call_json("POST", "/abort_weight_update", {}, ABORT_SECONDS)

    def check_open(self) -> None:
        if not self.is_open:
            raise WrongState("this update has been committed or dropped; begin another")


def tensors_of(source: Any, merge_lora: bool | None) -> Iterator[tuple[str, Any]]:
    parts = _models.components(source)
    if hasattr(source, "components"):
        parts = {prefix: own for prefix, own in parts.items() if prefix.startswith("transformer")}
    if not parts and merge_lora:
        raise InvalidRequest("merge_lora needs the model itself, for its adapter's scale")
    if not parts:
        yield from _models.named_tensors(source)
    for prefix, module in parts.items():
        yield from ((prefix + name, own) for name, own in _models.named_weights(module, merge_lora))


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
    yield from sender.add(tensors_of(model, merge_lora))
    return (yield from sender.commit(version))


class WeightUpdate:
    """An open update, for weights that come in several calls. `Client.begin_update` makes one.

    Leaving its `with` block drops it, unless it has been committed.
    """

    def __init__(self, transport: Transport, sender: Sender) -> None:
        self._transport, self._sender = transport, sender
        transport.run(sender.begin())

    def add(self, model: Any, *, merge_lora: bool | None = None) -> None:
        """Stages what `sync_weights` would send. A failure drops the whole update."""
        self._transport.run(self._sender.add(tensors_of(model, merge_lora)))

    def commit(self, version: str | int | None = None, *, abort_requests: bool = False) -> str:
        """Makes it all visible, verifies it, and returns the weight version."""
        return self._transport.run(self._sender.commit(version, abort_all_requests=abort_requests))

    def abort(self) -> None:
        """Drops it, unless it is over already."""
        self._transport.run(self._sender.abort())

    def __enter__(self) -> "WeightUpdate":
        return self

    def __exit__(self, *_: object) -> None:
        self.abort()
