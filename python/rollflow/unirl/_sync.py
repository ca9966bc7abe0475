"""Reports a UniRL trainer's buckets to the server, which makes them one commit."""

import re
import threading
from collections.abc import Callable, Iterable
from typing import Any

from rollflow import Client
from rollflow._sync_events import SyncEvents

Named = list[tuple[str, Any]]
# The trainer's model is its bundle's `transformer`, even where that holds two experts or is a
# language model. The client puts the component back where it belongs.
BUNDLE_PREFIX = re.compile(r"^transformer\.")


def renamed(tensors: Iterable[tuple[str, Any]]) -> Named:
    return [(BUNDLE_PREFIX.sub("", name), tensor) for name, tensor in tensors]


class Buckets:
    """UniRL has no begin or commit. Its `flush_cache` marks a sync's last bucket."""

    def __init__(self, client: Client) -> None:
        self._events = SyncEvents(client, "unirl")
        self._lock = threading.Lock()

    def add(self, receive: Callable[[], Named], is_last: bool) -> None:
        """A bucket that fails to arrive or to load drops the others with it."""
        with self._lock:
            try:
                self._events.upload(renamed(receive()))
                self._events.send("bucket_end", is_last=is_last, options={})
            except BaseException as error:
                self._events.fail(str(error), self._events.sync_id)
                raise

    def check_finished(self) -> None:
        """Otherwise the trainer would mistake samples of the old weights for new ones."""
        with self._lock:
            self._events.send("generate")
