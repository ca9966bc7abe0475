"""Holds a server to a cap on its memory, as a container would. It needs Linux."""

import contextlib
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tools.serving import Served

MIB = 1 << 20


@dataclass
class Growth:
    """Of resident memory, at its peak. It is known once the block has ended."""

    bytes: int = 0


def status_bytes(served: Served, name: str) -> int:
    found = re.search(
        rf"{name}:\s+(\d+) kB", Path(f"/proc/{served.process.pid}/status").read_text()
    )
    assert found, "the server has ended"
    return 1024 * int(found[1])


def reserved_bytes(served: Served) -> int:
    loads = served.http.get("/v1/loads?include=memory").json()["loads"]
    return int(loads[0]["memory"]["reserved_bytes"])


@contextlib.contextmanager
def capped(served: Served, allowed_bytes: int) -> Iterator[Growth]:
    """Kills the server, and fails, if it grows by more than this."""
    before, growth, done = status_bytes(served, "VmRSS"), Growth(), threading.Event()
    # The kernel then records the peak from here on, so no short one is missed.
    Path(f"/proc/{served.process.pid}/clear_refs").write_text("5")

    def is_within() -> bool:
        growth.bytes = status_bytes(served, "VmHWM") - before
        return growth.bytes <= allowed_bytes

    def watch() -> None:
        while is_within():
            if done.wait(0.02):
                return
        served.process.kill()

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield growth
    finally:
        done.set()
        watcher.join()
        grown = f"+{growth.bytes / MIB:.0f} MiB, of {allowed_bytes / MIB:.0f} allowed"
        assert growth.bytes <= allowed_bytes and is_within(), grown
        print(grown)
