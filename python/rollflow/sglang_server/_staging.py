"""Reports an SGLang trainer's calls to the server, which decides when its buckets are committed."""

import threading
from typing import Any

from rollflow import Client
from rollflow._payloads import NamedTensors
from rollflow._sync_events import SyncEvents
from rollflow.distributed import Receiver
from rollflow.sglang_server import _lora_merge
from rollflow.sglang_server._lora_merge import Layer

# `weight_version` and `abort_all_requests`.
CommitOptions = dict[str, Any]


class Staging:
    """The methods block, and may be called from several threads."""

    def __init__(self, client: Client, receiver: Receiver) -> None:
        self._client = client
        self._receiver = receiver
        self._lock = threading.Lock()
        self._events = SyncEvents(client, "sglang")
        # For each process group, the last sync that it broadcast a bucket to.
        self._groups: dict[str, int] = {}
        # Every layer that `lora_merge` has committed, since a bucket replaces only its own layers.
        self._layers: dict[str, Layer] = {}

    def pause(self, fields: dict[str, Any]) -> Any:
        with self._lock:
            reply = self._client.post("/pause_generation", **fields)
            self._events.send("pause")
            return reply

    def resume(self) -> Any:
        """Generation continues even if the sync has failed, and the caller hears the cause."""
        with self._lock:
            try:
                self._check_trainers(*self._groups)
                self._finish(self._events.send("continue"))
            finally:
                reply = self._client.post("/continue_generation")
            return reply

    def begin(self, options: CommitOptions) -> None:
        with self._lock:
            self._client.post("/begin_weight_update", **options)

    def end(self, options: CommitOptions) -> str | None:
        with self._lock:
            self._check_trainers(*self._groups)
            return self._finish(self._events.send("end", options=options))

    def abort(self) -> None:
        with self._lock:
            self._client.post("/abort_weight_update")

    def add(self, tensors: NamedTensors, options: CommitOptions, group: str | None) -> str | None:
        """Returns the weight version, or None if the bucket is only staged."""
        with self._lock:
            try:
                self._events.upload(tensors)
            except Exception as error:
                self._events.fail(str(error))
                raise
            return self._end_bucket(options, group)

    def add_layers(
        self, layers: dict[str, Layer], options: CommitOptions, group: str | None
    ) -> str | None:
        """Like `add`, for an adapter's layers."""
        with self._lock:
            self._events.start_bucket(layers, is_adapter=bool(layers))
            self._events.layers |= layers
            return self._end_bucket(options, group)

    def fail(self, reason: str) -> None:
        """For a bucket that did not arrive, or could not be read."""
        with self._lock:
            self._events.fail(reason)

    def leave(self, group: str) -> None:
        """Call before destroying or replacing a group, while its trainer can still be pinged."""
        with self._lock:
            self._check_trainers(group)

    def _end_bucket(self, options: CommitOptions, group: str | None) -> str | None:
        reply = self._events.send("bucket_end", is_last=False, options=options)
        if not reply["is_staging"]:
            return self._finish(reply) or self._client.weight_version()
        if group:
            self._groups[group] = self._events.sync_id
        return None

    def _check_trainers(self, *groups: str) -> None:
        """A trainer that has died may have sent only some of its buckets."""
        for group in groups:
            sync_id = self._groups.pop(group, None)
            if sync_id is not None and not self._receiver.has_trainer(group):
                self._events.fail(f"the trainer of {group} has ended", sync_id)

    def _finish(self, reply: dict[str, Any]) -> str | None:
        """Loads the staged layers if the server says so. Returns the version of any commit."""
        if "load_adapter" not in reply:
            return reply.get("weight_version")
        layers = self._layers | self._events.layers
        version = _lora_merge.put(self._client, layers, **reply["load_adapter"])
        self._layers = layers
        return version
