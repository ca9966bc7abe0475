"""Feeds the server's weight-sync state machine, for trainers that call no begin or end.

The server decides when buckets are committed or dropped: see `src/server/weight_sync.rs`.
"""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from rollflow._client import Client
from rollflow._weights import Uploader
from rollflow.errors import RollflowError

Protocol = Literal["sglang", "unirl"]
MAX_REASON_LENGTH = 500


class SyncEvents:
    """Keeps only what the server cannot: the checksums to verify, and an adapter's layers."""

    def __init__(self, client: Client, protocol: Protocol) -> None:
        self._client = client
        self._protocol = protocol
        self._switch_to(0)

    def _switch_to(self, sync_id: int) -> None:
        self.sync_id = sync_id
        self.layers: dict[str, Any] = {}
        self._uploader = Uploader(self._client._session)

    def send(self, event: str, **fields: Any) -> dict[str, Any]:
        """The reply has a `weight_version` if the event committed weights."""
        reply: dict[str, Any] = self._client.post("/weight_sync_event", event=event, **fields)
        if reply["sync_id"] != self.sync_id:
            self._switch_to(reply["sync_id"])
        if "weight_version" in reply:
            self._client._transport.run(self._uploader.verify())
        return reply

    def start_bucket(self, names: Iterable[str], is_adapter: bool) -> None:
        self.send("bucket_start", protocol=self._protocol, names=[*names], is_adapter=is_adapter)

    def upload(self, tensors: Sequence[tuple[str, Any]]) -> None:
        self.start_bucket((name for name, _ in tensors), is_adapter=False)
        self._client._transport.run(self._uploader.upload(tensors))

    def fail(self, reason: str, sync_id: int | None = None) -> None:
        """A server that cannot be told must not hide the failure itself from the trainer."""
        # The reason may quote a request, whose text need not be valid Unicode.
        reason = reason[:MAX_REASON_LENGTH].encode(errors="replace").decode()
        with contextlib.suppress(RollflowError):
            self.send("fail", reason=reason, sync_id=sync_id)
