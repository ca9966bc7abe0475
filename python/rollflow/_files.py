"""Atomic file writes."""

import contextlib
import os
import secrets
import signal
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO


def write(path: str | os.PathLike[str], pieces: Sequence[memoryview]) -> None:
    target = Path(path)
    try:
        if target.exists() and not target.is_file():
            # A pipe or a device, which a rename would replace.
            with target.open("wb") as file:
                file.writelines(pieces)
        else:
            replace(target.resolve(), pieces)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from None


def replace(target: Path, pieces: Sequence[memoryview]) -> None:
    temporary = target.with_name(f".{secrets.token_hex(8)}.tmp")
    with removed_afterwards(temporary):
        unnamed = open_unnamed(target.parent)
        with unnamed or temporary.open("xb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
            if unnamed:
                # Python follows the link only if it is given a descriptor, which this path ignores.
                os.link(f"/proc/self/fd/{file.fileno()}", temporary, src_dir_fd=file.fileno())
        temporary.replace(target)


def open_unnamed(folder: Path) -> BinaryIO | None:
    """A file that is gone however this process ends. Only Linux has them, and not on NFS."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            return open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return None


@contextlib.contextmanager
def removed_afterwards(temporary: Path) -> Iterator[None]:
    """Also on a signal whose default action would end the process without any `finally`."""

    def clean_up_and_die(signum: int, _: object) -> None:
        temporary.unlink(missing_ok=True)
        signal.signal(signum, signal.SIG_DFL)
        signal.raise_signal(signum)

    fatal = []
    if threading.current_thread() is threading.main_thread():
        signums = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
        fatal = [signum for signum in signums if signal.getsignal(signum) == signal.SIG_DFL]
    try:
        for signum in fatal:
            signal.signal(signum, clean_up_and_die)
        yield
    finally:
        temporary.unlink(missing_ok=True)
        for signum in fatal:
            signal.signal(signum, signal.SIG_DFL)
