"""Receiving a trainer's weights as `torch.distributed` broadcasts."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, TCPStore
from torch.distributed import distributed_c10d as c10d

from rollflow._arguments import DEFAULT_GROUP, check_load_format
from rollflow._client import Client
from rollflow._dummy_ranks import DummyRanks
from rollflow._payloads import NamedTensors, parse_dtype, parse_shape
from rollflow._weights import WeightUpdate
from rollflow.errors import InvalidRequest, Timeout, TooLarge, WrongState

__all__ = ["Receiver"]

T = TypeVar("T")
MAX_GROUPS = 256
# Leaving a group and pinging its trainer take no time unless something is stuck.
SHORT_TIMEOUT = 10
# PyTorch's timeout is this much longer than ours, since an NCCL timeout kills the process.
GRACE = timedelta(seconds=30)


@dataclass(frozen=True)
class _Group:
    process_group: Any
    store: TCPStore
    device: torch.device
    dummy_ranks: DummyRanks | None = None


class Receiver:
    """An engine in groups whose rank 0 is a trainer. Each wait ends after `timeout` seconds.

    As in SGLang, it counts as a rank for each of its GPUs. NCCL receives on `device`, by default
    the current GPU, and on those after it. After a failed receive the group is left, since its
    broadcasts would be out of step, and must be joined again.
    """

    def __init__(
        self, client: Client, timeout: float = 300, *, device: str | torch.device | None = None
    ) -> None:
        if not 0 < timeout < threading.TIMEOUT_MAX:
            raise InvalidRequest(f"timeout is a number of seconds above 0, not {timeout}")
        self._client = client
        self._timeout = timeout
        self._device = device
        self._groups: dict[str, _Group] = {}
        self._in_use: set[str] = set()
        self._lock = threading.Lock()

    def init_weights_update_group(
        self,
        master_address: str,
        master_port: int,
        rank_offset: int,
        world_size: int,
        group_name: str = DEFAULT_GROUP,
        backend: str = "nccl",
    ) -> None:
        """Joins from rank `rank_offset` on, in place of any earlier group with that name."""
        if not isinstance(master_address, str) or not master_address:
            raise InvalidRequest("master_address must be a host's name or address")
        _check_range("master_port", master_port, 1, 65535)
        _check_range("world_size", world_size, 2, 1 << 20)
        _check_range("rank_offset", rank_offset, 1, world_size - 1)
        if rank_offset + (ranks := self._client._num_ranks) > world_size:
            raise InvalidRequest(
                f"the engine counts as {ranks} ranks, which from rank_offset {rank_offset} "
                f"do not fit in world_size {world_size}",
                param="world_size",
            )
        address = (master_address, master_port, world_size, group_name, backend, self._timeout)
        first, *others = (
            (*address, rank_offset + rank, str(self._device_for(backend, rank)))
            for rank in range(ranks)
        )

        def join() -> _Group:
            group = replace(_join(*first), dummy_ranks=dummy_ranks)
            try:
                dummy_ranks.wait()
            except Exception:
                _destroy(group)
                raise
            return group

        with self._using(group_name):
            self._leave(group_name)
            if len(self._groups) >= MAX_GROUPS:
                raise TooLarge(f"there are {MAX_GROUPS} groups already; destroy one first")
            what = f"joining {group_name} at {master_address}:{master_port}"
            dummy_ranks = DummyRanks(others)
            try:
                self._groups[group_name] = _with_timeout(self._timeout, what, join, undo=_destroy)
            except BaseException:
                dummy_ranks.stop()
                raise

    def receive(
        self,
        names: Sequence[str],
        dtypes: Sequence[str | torch.dtype],
        shapes: Sequence[Sequence[int]],
        group_name: str = DEFAULT_GROUP,
        load_format: str | None = None,
    ) -> NamedTensors:
        """Takes a broadcast for each tensor, or with `flattened_bucket` one for all their bytes."""
        with self._using(group_name):
            if not (group := self._groups.get(group_name)):
                raise InvalidRequest(
                    f"there is no group {group_name!r}; call init_weights_update_group first"
                )
            try:
                check_load_format(load_format)
                specs = _specs(names, dtypes, shapes)
                max_bytes = self._client._server_info["max_body_bytes"]
                if sum(spec.nbytes for spec in specs) > max_bytes:
                    raise TooLarge(f"the bucket is larger than max_body_bytes, {max_bytes} bytes")
                is_flat = load_format == "flattened_bucket" and bool(specs)
                receive = functools.partial(_receive, group, specs, is_flat, self._timeout)
                tensors = _with_timeout(self._timeout, f"the broadcast in {group_name}", receive)
            except BaseException:
                self._leave(group_name, is_broken=True)
                raise
        return list(zip(names, tensors, strict=True))

    def update_weights_from_distributed(
        self,
        names: Sequence[str],
        dtypes: Sequence[str | torch.dtype],
        shapes: Sequence[Sequence[int]],
        group_name: str = DEFAULT_GROUP,
        load_format: str | None = None,
        *,
        version: str | int | None = None,
        update: WeightUpdate | None = None,
    ) -> str | None:
        """Receives a bucket and commits it, returning the weight version.

        With an `update` it is staged there instead, and a failure drops the whole update.
        """
        try:
            tensors = self.receive(names, dtypes, shapes, group_name, load_format)
            if update is None:
                return self._client.sync_weights(tensors, version=version)
            if version is not None:
                raise InvalidRequest("a staged bucket has no version; give it to the commit")
            update.add(tensors)
        except BaseException:
            if update:
                update.abort()
            raise
        return None

    def destroy_weights_update_group(self, group_name: str = DEFAULT_GROUP) -> None:
        """Leaves the group, if it is in it."""
        with self._using(group_name):
            self._leave(group_name)

    def has_trainer(self, group_name: str = DEFAULT_GROUP) -> bool:
        """False once the group is left or its trainer has ended. A silent trainer counts."""
        if not (group := self._groups.get(group_name)):
            return False
        try:
            _with_timeout(SHORT_TIMEOUT, "asking the trainer", group.store.num_keys)
        except (WrongState, Timeout) as error:
            return isinstance(error, Timeout)
        return True

    def _device_for(self, backend: str, rank: int) -> torch.device:
        if backend not in ("nccl", "gloo"):
            raise InvalidRequest(f"backend is nccl or gloo, not {backend!r}", param="backend")
        if backend == "gloo":
            return torch.device("cpu")
        if not (dist.is_nccl_available() and torch.cuda.is_available()):
            raise InvalidRequest("nccl needs a GPU, and PyTorch finds none", param="backend")
        index = torch.device(self._device).index if self._device else None
        index = rank + (torch.cuda.current_device() if index is None else index)
        if index >= torch.cuda.device_count():
            raise InvalidRequest(
                f"nccl needs a GPU on this host for each of the engine's {self._client._num_ranks} "
                f"ranks, and PyTorch finds no cuda:{index}",
                param="backend",
            )
        return torch.device("cuda", index)

    @contextlib.contextmanager
    def _using(self, name: str) -> Iterator[None]:
        """Locks one group only. One lock for all would deadlock engines that serve two trainers."""
        if not isinstance(name, str) or not name:
            raise InvalidRequest("group_name must be text, and not empty", param="group_name")
        with self._lock:
            if name in self._in_use:
                raise WrongState(f"another call is using the group {name!r}")
            self._in_use.add(name)
        try:
            yield
        finally:
            self._in_use.remove(name)

    def _leave(self, name: str, is_broken: bool = False) -> None:
        def leave() -> None:
            # Popped on this thread, since freeing the group may block.
            if group := self._groups.pop(name, None):
                _destroy(group, is_broken)

        with contextlib.suppress(WrongState, Timeout):
            _with_timeout(SHORT_TIMEOUT, f"leaving {name}", leave)


def _with_timeout(
    seconds: float, what: str, work: Callable[[], T], undo: Callable[[T], None] | None = None
) -> T:
    """Runs on a thread, since PyTorch's timeouts miss some waits. A late result goes to `undo`."""
    outcome: futures.Future[T] = futures.Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            # Only the message is kept, as the traceback would keep the group's connections open.
            cause = str(error).partition("\n")[0]
            outcome.set_exception(WrongState(f"{what} failed: {cause}"))

    threading.Thread(target=run, daemon=True).start()
    try:
        return outcome.result(seconds)
    except BaseException as error:
        if undo:
            outcome.add_done_callback(lambda late: late.exception() or undo(late.result()))
        if isinstance(error, futures.TimeoutError):
            raise Timeout(f"{what} did not finish in {seconds:g} s") from None
        raise


def _join(
    host: str, port: int, size: int, name: str, backend: str, seconds: float, rank: int, device: str
) -> _Group:
    timeout = timedelta(seconds=seconds)
    # Connecting counts this rank in, which the trainer's store waits for.
    store = TCPStore(host.strip("[]"), port, size, False, timeout)
    with _current(torch.device(device)):
        process_group = _make_group(PrefixStore(name, store), rank, size, name, backend, timeout)
    return _Group(process_group, store, torch.device(device))


def _make_group(
    store: PrefixStore, rank: int, size: int, name: Any, backend: str, timeout: timedelta
) -> Any:
    """PyTorch has no public way to a second world. Trainers call this too, so the keys agree."""
    default = dist.group.WORLD
    # With a bound device, PyTorch would split the new group off the default one.
    if default and (bound := default.bound_device_id):
        default.bound_device_id = None
    try:
        process_group, _ = c10d._new_process_group_helper(
            size, rank, [], dist.Backend(backend), store, name, timeout=timeout + GRACE
        )
    finally:
        if default and bound:
            default.bound_device_id = bound
    assert isinstance(process_group, dist.ProcessGroup)
    c10d._world.pg_group_ranks[process_group] = {index: index for index in range(size)}
    return process_group


def _destroy(group: _Group, is_broken: bool = True) -> None:
    if group.dummy_ranks:
        group.dummy_ranks.stop()
    if is_broken and group.device.type == "cuda":
        # Otherwise NCCL would wait for broadcasts that will never come.
        group.process_group._get_backend(group.device).abort()
    dist.destroy_process_group(group.process_group)


def _current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def _check_range(name: str, value: object, low: int, high: int) -> None:
    if type(value) is not int or not low <= value <= high:
        raise InvalidRequest(f"{name} must be a whole number from {low} to {high}", param=name)


class _TensorSpec(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def _specs(names: Any, dtypes: Any, shapes: Any) -> list[_TensorSpec]:
    lists = (names, dtypes, shapes)
    if not all(isinstance(items, list | tuple) and len(items) == len(names) for items in lists):
        raise InvalidRequest("names, dtypes and shapes must be lists of one length")
    if not all(isinstance(name, str) for name in names) or len(set(names)) != len(names):
        raise InvalidRequest("names must be text, and all different", param="names")
    pairs = zip(dtypes, shapes, strict=True)
    return [_TensorSpec(parse_dtype(str(dtype)), parse_shape(shape)) for dtype, shape in pairs]


def _fill(buffer: torch.Tensor, group: _Group, seconds: float) -> None:
    group.process_group.broadcast(buffer, 0).wait(timedelta(seconds=seconds) + GRACE)


def _receive(
    group: _Group, specs: list[_TensorSpec], is_flat: bool, seconds: float
) -> list[torch.Tensor]:
    def blank(size: int) -> torch.Tensor:
        # These bytes are NaN, so the engine refuses a broadcast that is shorter than announced.
        return torch.full((size,), 0xFF, dtype=torch.uint8, device=group.device)

    def typed(parts: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        pairs = zip(parts, specs, strict=True)
        return [part.view(spec.dtype).view(spec.shape) for part, spec in pairs]

    sizes = [spec.nbytes for spec in specs]
    with _current(group.device):
        buffers = [blank(sum(sizes))] if is_flat else typed([*map(blank, sizes)])
        if group.dummy_ranks:
            group.dummy_ranks.order([(str(buffer.dtype), buffer.numel()) for buffer in buffers])
        for buffer in buffers:
            _fill(buffer, group, seconds)
        if group.dummy_ranks:
            group.dummy_ranks.wait()
        # A bucket has no padding, and the copies are aligned.
        return typed([part.clone() for part in buffers[0].split(sizes)]) if is_flat else buffers
