"""The ways in which a bucket of weights reaches the engine."""

import base64
import contextlib
import ctypes
import json
import os
from collections.abc import Mapping
from multiprocessing.shared_memory import SharedMemory
from typing import Any

from rollflow import _message
from rollflow._message import TYPES, Array
from rollflow._operations import Channel
from rollflow._transport import Call, Steps, ask
from rollflow.errors import DiskFull, InvalidRequest

ROUTE = "/update_weights_from_tensor"


def over_http(arrays: Mapping[str, Array]) -> Steps[Any]:
    return json.loads((yield Call("POST", ROUTE, _message.write({}, arrays))))


def through_shared_memory(arrays: Mapping[str, Array]) -> Steps[Any]:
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
        return (yield from ask("POST", ROUTE, {"shared_memory": memory.name}))
    finally:
        memory.close()
        with contextlib.suppress(FileNotFoundError):
            memory.unlink()


def through_cuda_ipc(arrays: Mapping[str, Array], tensors: Mapping[str, Any]) -> Steps[Any]:
    import torch

    if not all(_message.is_torch(own) and own.is_cuda for own in tensors.values()):
        raise InvalidRequest("the cuda_ipc channel needs every tensor on the engine's GPU")
    manifest, parts, end = [], [], 0
    for name, array in arrays.items():
        start, end, dtype = end, end + array.bits.nbytes, TYPES[array.kind][0]
        place = {"shape": array.bits.shape, "dtype": dtype, "start_idx": start, "end_idx": end}
        manifest.append({"name": name} | place)
        parts.append(tensors[name].detach().to(getattr(torch, dtype)).reshape(-1).view(torch.uint8))
    bucket = torch.cat(parts)
    with torch.cuda.device(bucket.device):
        torch.cuda.synchronize()
        shared = export(bucket.data_ptr()) | {"bytes": end}
    return (yield from ask("POST", ROUTE, {"cuda_ipc": shared, "manifest": manifest}))


def export(address: int) -> dict[str, Any]:
    """From the driver, since the layout of PyTorch's own handles is private."""
    driver, base = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64()
    handle = ctypes.create_string_buffer(64)
    status = driver.cuMemGetAddressRange_v2(ctypes.byref(base), None, ctypes.c_uint64(address))
    if status := status or driver.cuIpcGetMemHandle(handle, base):
        raise InvalidRequest(
            f"CUDA cannot share the bucket (error {status}), as happens with expandable segments; "
            'use channel="shared_memory"'
        )
    return {"handle": base64.b64encode(handle.raw).decode(), "offset": address - base.value}


def send(channel: Channel, arrays: Mapping[str, Array], tensors: Mapping[str, Any]) -> Steps[Any]:
    """`tensors` are the same values, where the trainer has them."""
    if channel == "cuda_ipc":
        return through_cuda_ipc(arrays, tensors)
    return through_shared_memory(arrays) if channel == "shared_memory" else over_http(arrays)
