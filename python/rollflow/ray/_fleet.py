"""Many engines that answer as one."""

import contextlib
import json
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import ray

from rollflow import _adapters, _message, _operations, _stream, _transport, _watchers, _weights
from rollflow._arguments import DEFAULT_GROUP, check_count
from rollflow._client import TIMEOUT
from rollflow._engine import check_keywords
from rollflow._results import Framework, Replay, Trajectory, check_framework
from rollflow._weights import BUCKET_BYTES
from rollflow.errors import InvalidRequest, Timeout, Unavailable, WrongState
from rollflow.ray import _changes, _rollouts
from rollflow.ray._placement import Group, placements_of
from rollflow.ray._pool import EngineInfo, EnginePool
from rollflow.ray._scatter import FleetRequest
from rollflow.ray._state import tags_in

T = TypeVar("T")


class Fleet(contextlib.AbstractContextManager["Fleet"]):
    """Starts each of `groups`, or that many plain engines, on the Ray cluster that is connected.

    Other keywords are `Engine`'s. An engine that is lost is started again, up to `max_restarts`
    times with no rollout between; for that, a copy of what was synced stays in Ray's object store.
    Threads may share a fleet, and their calls take turns.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        groups: int | Sequence[Group] = 1,
        *,
        tensors: Framework = "numpy",
        timeout: float = TIMEOUT,
        start_timeout: float = 3600,
        max_restarts: int = 3,
        **options: Any,
    ) -> None:
        check_framework(tensors)
        check_count("max_restarts", max_restarts, minimum=0)
        for name, seconds in ("timeout", timeout), ("start_timeout", start_timeout):
            if not isinstance(seconds, int | float) or not 0 < seconds < threading.TIMEOUT_MAX:
                raise InvalidRequest(f"{name} is a number of seconds above 0", param=name)
        groups = [Group(groups)] if isinstance(groups, int) else groups
        if not isinstance(groups, Sequence) or {type(group) for group in groups} != {Group}:
            raise InvalidRequest("groups is a number of engines, or a list of `Group`s")
        if not ray.is_initialized():
            raise WrongState("a fleet needs a cluster; call ray.init() first")
        placements = list(placements_of(groups, {"model": model} | options))
        # Checked here, since an engine's warnings would stay in its worker's log.
        distinct = {id(placement.options): placement.options for placement in placements}.values()
        found = [warning for keywords in distinct for warning in check_keywords(keywords)]
        for warning in dict.fromkeys(found):
            warnings.warn(warning, stacklevel=2)
        self._pool = EnginePool(placements, timeout, start_timeout, max_restarts)
        self._tensors = tensors
        self._watched = _watchers.WatchedEngine()
        self._lock = threading.RLock()
        self._close = weakref.finalize(self, self._pool.close)
        self._close.atexit = False

    @contextlib.contextmanager
    def _locked(self) -> Iterator[EnginePool]:
        """One call at a time, so that all parts of a rollout have one weight version."""
        if not self._lock.acquire(timeout=self._pool.timeout):
            raise Timeout(f"another call held the fleet for {self._pool.timeout:g} s")
        try:
            if not self._close.alive:
                raise Unavailable("the fleet is closed")
            yield self._pool
        finally:
            self._lock.release()

    @property
    def engines(self) -> list[EngineInfo]:
        """As the last call left them. Sizes and offsets never change."""
        return [engine.info() for engine in self._pool.engines]

    @property
    def world_size(self) -> int:
        """The size of a broadcast group: the trainer, and a rank for each of the engines' GPUs."""
        return 1 + sum(engine.num_gpus for engine in self.engines)

    def rollout(self, /, prompts: str | Sequence[str] | None = None, **fields: Any) -> Trajectory:
        """Takes and returns what one engine's `rollout` does, with the same bits."""
        request = FleetRequest(*_operations.request_of(prompts, fields, self._pool.has_alpha))
        with self._locked() as pool:
            on_result = self._watched.rollout_begins()
            data = request.join(_rollouts.run(pool, request, range(request.num_prompts)))
        on_result(data)
        for warning in data.info["warnings"]:
            warnings.warn(warning, stacklevel=2)
        return Trajectory(data, self._tensors)

    def stream(
        self, /, prompts: str | Sequence[str] | None = None, **fields: Any
    ) -> Iterator[_stream.Group]:
        """Like `Client.stream`, in rounds of one prompt for each engine."""
        request = FleetRequest(*_operations.request_of(prompts, fields, self._pool.has_alpha))
        on_result = self._watched.rollout_begins()
        size = len(self.engines)
        for first in range(0, request.num_prompts, size):
            with self._locked() as pool:
                parts = _rollouts.run(pool, request, range(request.num_prompts)[first:][:size])
            for part in parts:
                on_result(part.data)
                whole = Trajectory(part.data, self._tensors)
                for offset, index in enumerate(part.prompts):
                    yield _stream.warned((index, whole[request.rows_of([offset])]))

    def replay(self, trajectory: Trajectory, **keywords: Any) -> Replay:
        """Like `Client.replay`, on one of the engines. So are `encode` and `decode`."""
        return self._on_one_engine(_operations.replay, trajectory, **keywords)

    def encode(self, /, prompts: str | Sequence[str], **fields: Any) -> dict[str, Any]:
        return self._on_one_engine(_operations.encode, prompts, **fields)

    def decode(self, /, latents: Any, **fields: Any) -> Any:
        return self._on_one_engine(_operations.decode, latents, **fields)

    def grammar_masks(self, trajectory: Trajectory) -> list[Any]:
        return self._on_one_engine(_operations.grammar_masks, trajectory)

    def _on_one_engine(
        self, operation: Callable[..., _transport.Calls[T]], /, *args: Any, **keywords: Any
    ) -> T:
        with self._locked() as pool:
            session = _operations.Session(self._tensors, pool.is_llm, pool.has_alpha, "http")
            calls = operation(session, *args, **keywords)
            return _transport.run(calls, lambda call: _rollouts.exchange(pool, call))

    def sync_lora(
        self,
        model: Any,
        name: str | None = None,
        *,
        adapter: str | None = None,
        peft_config: Any = None,
        version: str | int | None = None,
        activate: bool = True,
    ) -> str:
        """Like `Client.sync_lora`."""
        with self._locked() as pool:
            weights = _adapters.read(model, name, adapter, peft_config, pool.is_llm)
            # To unpickle PEFT's types, every worker would import it and PyTorch.
            weights.config = json.loads(_message.to_json(weights.config))
            self._watched.has_adapters = True
            put = (ray.put(weights), "default" if name is None else name, activate)
            return _changes.commit(pool, "put_adapter", *put, version=version)

    def unload_lora(self, name: str = "default") -> str:
        with self._locked() as pool:
            return _changes.commit(pool, "unload_adapter", name, version=None)

    def sync_weights(
        self,
        model: Any,
        *,
        merge_lora: bool | None = None,
        version: str | int | None = None,
        bucket_bytes: int = BUCKET_BYTES,
    ) -> str:
        """Like `Client.sync_weights`. Tensors go through Ray's object store, once per node."""
        with self._locked(), self.begin_update(bucket_bytes=bucket_bytes) as update:
            update.add(model, merge_lora=merge_lora)
            return self._watched.weights_synced(model, merge_lora, update.commit(version))

    def begin_update(self, *, bucket_bytes: int = BUCKET_BYTES) -> "FleetUpdate":
        """`sync_weights`, or broadcasts, in several calls."""
        return FleetUpdate(self, bucket_bytes)

    def init_weights_update_group(
        self,
        master_address: str,
        master_port: int,
        *,
        group_name: str = DEFAULT_GROUP,
        backend: str = "nccl",
    ) -> None:
        """Every engine joins at its `rank_offset`, while the trainer makes the group as rank 0."""
        with self._locked() as pool:
            self.recover()
            place = (master_address, master_port)
            _changes.join(pool, place, self.world_size, group_name, backend)

    def update_weights_from_distributed(
        self,
        names: Sequence[str],
        dtypes: Sequence[Any],
        shapes: Sequence[Sequence[int]],
        group_name: str = DEFAULT_GROUP,
        load_format: str | None = None,
        *,
        version: str | int | None = None,
        update: "FleetUpdate | None" = None,
    ) -> str | None:
        """Like `Receiver`'s method: commits the bucket that is being broadcast, or stages it."""
        with self._locked() as pool, contextlib.ExitStack() as stack:
            try:
                if update and version is not None:
                    raise InvalidRequest("a staged bucket has no version; give it to the commit")
                active = update or stack.enter_context(self.begin_update())
                with active._step():
                    _changes.receive(pool, (names, dtypes, shapes), group_name, load_format)
            except BaseException:
                # Leaving frees the trainer from its broadcast.
                _changes.leave(pool, group_name)
                if update:
                    update.abort()
                raise
            return None if update else active.commit(version)

    def destroy_weights_update_group(self, group_name: str = DEFAULT_GROUP) -> None:
        with self._locked() as pool:
            _changes.leave(pool, group_name)

    def sleep(self, tags: Sequence[str] | None = None, *, level: int = 1) -> None:
        """If one engine cannot, the others wake again."""
        with self._locked() as pool:
            _changes.sleep(pool, tags_in(tags), level)

    def wake(self, tags: Sequence[str] | None = None) -> None:
        """If one engine cannot, the others sleep again."""
        with self._locked() as pool:
            _changes.wake(pool, tags_in(tags))

    def is_sleeping(self) -> bool:
        with self._locked() as pool:
            try:
                return any(reply["is_sleeping"] for reply in self.get("/is_sleeping") if reply)
            except Unavailable:
                # Lost engines wait for the wake.
                if pool.state.asleep:
                    return True
                raise

    def weight_version(self) -> str:
        with self._locked() as pool:
            return pool.state.version

    def get(self, route: str) -> list[Any]:
        """Each engine's JSON, or None for one that is not serving."""
        with self._locked() as pool:
            replies = _changes.call_or_raise(pool, "get", route)
            return [replies.get(engine) for engine in pool.engines]

    def post(self, route: str, /, **fields: Any) -> list[Any]:
        """Like `get`. Once it has changed weights or adapters, lost engines are not restarted."""
        with self._locked() as pool:
            replies = _changes.post(pool, route, fields)
            return [replies.get(engine) for engine in pool.engines]

    def recover(self) -> None:
        """Looks for lost engines, and waits until all serve. Other calls do not wait for them."""
        with self._locked() as pool:
            pool.call_all(pool.serving(), "get", "/health")
            if len(pool.wait_ready(is_enough=lambda _: False)) < len(pool.engines):
                if "weights" in pool.state.asleep:
                    raise WrongState(f"wake the weights first, to restart {pool.describe_lost()}")
                raise Unavailable(f"no restarts are left for {pool.describe_lost()}")

    def close(self) -> None:
        """Stops the engines that it started, and gives their resources back."""
        self._close()

    def __exit__(self, *_: object) -> None:
        self.close()


class FleetUpdate(contextlib.AbstractContextManager["FleetUpdate"]):
    """An update that is open on every engine. `Fleet.begin_update` makes one.

    Any failure drops it on all, and so does leaving its `with` block without a commit.
    """

    def __init__(self, fleet: Fleet, bucket_bytes: int) -> None:
        self._fleet = fleet
        self._bucket_bytes = bucket_bytes
        with fleet._locked() as pool:
            if pool.state.staged is not None:
                raise WrongState("an update is open already; commit or abort it first")
            self._is_open = True
            with self._step():
                _changes.call_or_raise(pool, "begin")
                pool.state.staged = {}

    @contextlib.contextmanager
    def _step(self) -> Iterator[EnginePool]:
        with self._fleet._locked() as pool:
            if not self._is_open:
                raise WrongState("this update has been committed or dropped; begin another")
            try:
                yield pool
            except BaseException:
                self.abort()
                raise

    def add(self, model: Any, *, merge_lora: bool | None = None) -> None:
        """Stages what `sync_weights` would send."""
        with self._step() as pool:
            tensors = _weights.tensors_of(model, merge_lora)
            for arrays in _weights.buckets(tensors, pool.is_llm, self._bucket_bytes):
                _changes.call_or_raise(pool, "stage", bucket := ray.put(arrays))
                pool.state.stage(bucket, list(arrays))

    def commit(self, version: str | int | None = None) -> str:
        """Makes it all visible, verifies it on each engine, and returns the weight version."""
        with self._step() as pool:
            committed = _changes.commit(pool, "commit", version=version)
            self._is_open = False
            return committed

    def abort(self) -> None:
        """Drops it, unless it is over already."""
        with contextlib.suppress(Unavailable), self._fleet._locked() as pool:
            if self._is_open:
                self._is_open = False
                pool.state.staged = None
                pool.call_all(pool.serving(), "abort")

    def __exit__(self, *_: object) -> None:
        self.abort()
