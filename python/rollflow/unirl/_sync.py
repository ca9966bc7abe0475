"""UniRL's weight buckets, made into one commit."""

import re
import threading
from collections.abc import Callable, Iterable
from typing import Any

from rollflow import Client, WeightUpdate
from rollflow.errors import WrongState

Named = list[tuple[str, Any]]
# The trainer's model is its bundle's `transformer`, even where that holds two experts or is a
# language model. The client puts the component back where it belongs.
BUNDLE_PREFIX = re.compile(r"^transformer\.")


def renamed(tensors: Iterable[tuple[str, Any]]) -> Named:
    return [(BUNDLE_PREFIX.sub("", name), tensor) for name, tensor in tensors]


class Buckets:
    """UniRL has no begin or commit. Its `flush_cache` marks a sync's last bucket."""

    def __init__(self, client: Client) -> None:
        self._client, self._lock = client, threading.Lock()
        self._update: WeightUpdate | None = None
        self._staged: set[str] = set()

    def add(self, receive: Callable[[], Named], is_last: bool) -> None:
        """A bucket that fails to arrive or to load drops the others with it."""
        with self._lock:
            try:
                tensors = renamed(receive())
                names = {name for name, _ in tensors}
                # A name comes twice only when a sync that broke off is started again.
                if names & self._staged:
                    self._drop()
                self._update = self._update or self._client.begin_update()
                self._update.add(tensors)
                self._staged |= names
                if is_last:
                    self._update.commit()
                    self._drop()
            except BaseException:
                self._drop()
                raise

    def check_finished(self) -> None:
        """Otherwise the trainer would take samples of the old weights for the new ones'."""
        with self._lock:
            if self._update is not None:
                self._drop()
                raise WrongState(
                    "a weight sync never marked its last bucket, and has been dropped; "
                    "`sync.flush_cache` must be true"
                )

    def _drop(self) -> None:
        update, self._update, self._staged = self._update, None, set()
        if update is not None:
            update.abort()
