"""SGLang's buckets have no commit, so those between a pause and its end are made into one."""

import threading
from dataclasses import dataclass, field
from typing import Any

from rollflow import Client, WeightUpdate
from rollflow._payloads import NamedTensors
from rollflow.distributed import Receiver
from rollflow.errors import WrongState
from rollflow.sglang_server import _lora_merge
from rollflow.sglang_server._lora_merge import Layer

MIXED = "one sync cannot have both full weights and lora_merge buckets"


@dataclass(frozen=True)
class Commit:
    version: str | int | None = None
    aborts_requests: bool = False

    def then(self, later: "Commit") -> "Commit":
        version = self.version if later.version is None else later.version
        return Commit(version, self.aborts_requests or later.aborts_requests)


@dataclass
class Sync:
    # By /begin_weight_update, so that only /end_weight_update ends it.
    was_begun: bool = False
    has_met_a_pause: bool = False
    update: WeightUpdate | None = None
    layers: dict[str, Layer] = field(default_factory=dict)
    commit: Commit = Commit()
    groups: set[str] = field(default_factory=set)
    names: set[str] = field(default_factory=set)
    # Dropped earlier in this pause. Without them, what follows is only the rest of that sync.
    owed: set[str] = field(default_factory=set)
    # Kept to the end, so that its later buckets cannot pass for a whole sync.
    failure: str | None = None

    def fail(self, why: str) -> None:
        self.failure = self.failure or why
        if self.update:
            self.update.abort()

    def check(self) -> None:
        if self.failure:
            raise WrongState(f"this sync was dropped, and the old weights serve: {self.failure}")


class Staging:
    """Its methods block, and may be called from several threads."""

    def __init__(self, client: Client, receiver: Receiver) -> None:
        self._client, self._receiver, self._lock = client, receiver, threading.Lock()
        self._is_paused, self._sync = False, Sync()
        # All that `lora_merge` has committed, since a bucket replaces only the layers in it.
        self._layers: dict[str, Layer] = {}

    def pause(self, fields: dict[str, Any]) -> Any:
        """Starts afresh, since what is staged may be left from a trainer that was restarted."""
        with self._lock:
            reply = self._client.post("/pause_generation", **fields)
            sync = self._sync
            if not sync.was_begun or sync.has_met_a_pause or sync.failure:
                self._drop(stays_owed=True)
            self._is_paused = self._sync.has_met_a_pause = True
            return reply

    def resume(self) -> Any:
        """If the sync has failed, the old weights serve again and the caller hears why."""
        with self._lock:
            self._is_paused = False
            try:
                if not self._sync.was_begun or self._sync.failure:
                    self._finish()
                elif self._sync.names:
                    raise WrongState(
                        "the old weights serve, as /begin_weight_update was called and "
                        "/end_weight_update has not been"
                    )
            finally:
                reply = self._client.post("/continue_generation")
            return reply

    def begin(self, commit: Commit) -> None:
        with self._lock:
            update = self._client.begin_update()
            self._sync = Sync(True, self._is_paused, update, commit=commit)

    def end(self, commit: Commit) -> str:
        with self._lock:
            self._sync.commit = self._sync.commit.then(commit)
            if (version := self._finish()) is None:
                raise WrongState("no update is open; call /begin_weight_update first")
            return version

    def abort(self) -> None:
        with self._lock:
            self._drop(stays_owed=self._is_paused)

    def is_gathering(self) -> bool:
        """Whether a pause's buckets are staged, with no call to /begin_weight_update."""
        return bool(self._sync.names) and not self._sync.was_begun

    def add(self, tensors: NamedTensors, commit: Commit, group: str | None) -> str | None:
        """Returns the weight version, or None if the bucket is only staged."""
        with self._lock:
            sync = self._sync
            sync.check()
            try:
                if sync.layers:
                    raise WrongState(MIXED)
                if tensors:
                    sync.update = sync.update or self._client.begin_update()
                    sync.update.add(tensors)
            except Exception as error:
                self._fail(str(error))
                raise
            return self._added({name for name, _ in tensors}, commit, group)

    def add_layers(self, layers: dict[str, Layer], commit: Commit, group: str | None) -> str | None:
        """As `add`, for an adapter's layers."""
        with self._lock:
            sync = self._sync
            sync.check()
            if sync.names - sync.layers.keys():
                self._fail(MIXED)
                raise WrongState(MIXED)
            sync.layers |= layers
            return self._added(set(layers), commit, group)

    def _added(self, names: set[str], commit: Commit, group: str | None) -> str | None:
        sync = self._sync
        sync.commit = sync.commit.then(commit)
        sync.names |= names
        if not (self._is_paused or sync.was_begun):
            return self._finish() or self._client.weight_version()
        sync.groups |= {group} if group else set()
        return None

    def fail(self, why: str) -> None:
        """For a bucket that did not arrive, or could not be read."""
        with self._lock:
            self._fail(why)

    def leave(self, group: str) -> None:
        """Before a group is destroyed or replaced, after which its trainer cannot be asked for."""
        with self._lock:
            if group in self._sync.groups:
                self._settle(group)

    def _settle(self, group: str) -> None:
        self._sync.groups.remove(group)
        if not self._receiver.has_trainer(group):
            self._sync.fail(f"the trainer of {group} has ended")

    def _fail(self, why: str) -> None:
        if self._is_paused or self._sync.was_begun:
            self._sync.fail(why)
        else:
            self._drop()

    def _finish(self) -> str | None:
        sync = self._sync
        try:
            for group in list(sync.groups):
                self._settle(group)
            if sync.names and (missing := sync.owed - sync.names):
                sync.fail(f"{min(missing)} was dropped by a pause or an abort, and not sent again")
            sync.check()
            commit = sync.commit
            if sync.layers:
                layers = self._layers | sync.layers
                version = _lora_merge.put(
                    self._client,
                    layers,
                    weight_version=commit.version,
                    abort_all_requests=commit.aborts_requests,
                )
                self._layers = layers
                return version
            if not sync.update:
                return None
            return sync.update.commit(commit.version, abort_requests=commit.aborts_requests)
        finally:
            self._drop()

    def _drop(self, stays_owed: bool = False) -> None:
        sync = self._sync
        self._sync = Sync(owed=sync.owed | sync.names if stays_owed else set())
        if sync.update:
            sync.update.abort()
