"""The ways in which a bucket of weights on the host reaches the engine."""

import contextlib
import json
import os
from collections.abc import Mapping
from multiprocessing.shared_memory import SharedMemory
from typing import Any

from rollflow import _message
from rollflow._message import Array
from rollflow._transport import Call, Calls, call_json
from rollflow.errors import DiskFull

ROUTE = "/update_weights_from_tensor"


def over_http(arrays: Mapping[str, Array]) -> Calls[Any]:
    return json.loads((yield Call("POST", ROUTE, _message.write({}, arrays))))


def through_shared_memory(arrays: Mapping[str, Array]) -> Calls[Any]:
    pieces = _message.write({}, arrays)
    # Python's resource tracker removes it even if this process is killed.
    memory = SharedMemory(create=True, size=sum(map(len, pieces)))
    try:
        # Not through its mapping, where running out of room would be a SIGBUS.
        try:
            with open(os.path.join("/dev/shm", memory.name), "r+b") as file:
                file.writelines(pieces)
        except OSError as error:
            raise DiskFull(f"shared memory has no room for a bucket: {error.strerror}") from None
        return (yield from call_json("POST", ROUTE, {"shared_memory": memory.name}))
    finally:
        memory.close()
        with contextlib.suppress(FileNotFoundError):
            memory.unlink()
