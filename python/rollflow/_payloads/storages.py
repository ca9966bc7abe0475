"""A payload's bytes, from wherever its sender left them. Each comes as a flat u8 tensor."""

import contextlib
import multiprocessing
import os
import re
import socket
import struct
from multiprocessing import connection, reduction
from typing import Any

import torch
from torch.multiprocessing import reductions

from rollflow._payloads.pickles import expect
from rollflow.errors import InvalidRequest, Timeout

SENDER_SECONDS = 30
# A payload names sockets and files, and only these kinds are opened.
LISTENER = re.compile(r"/.*/pymp-\w+/(listener|sock)-\w+|\0listener-\d+-\d+", re.ASCII)
MANAGER = re.compile(rb"/.*/torch-shm-dir-\w+/manager\.sock")
SHARED_NAME = re.compile(rb"/torch_\d+_\d+_\d+")
# The count of references that comes before the data in PyTorch's shared files.
HEADER_BYTES = 64
CUDA_HANDLE_BYTES = 64


def expect_count(value: Any, what: str) -> int:
    if type(value) is not int or not 0 <= value < 1 << 62:
        raise InvalidRequest(f"{what} must be a whole number, and not negative or vast")
    return value


def empty_bytes(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def inline(data: memoryview) -> torch.Tensor:
    flat = empty_bytes(len(data))
    flat.numpy().data[:] = data
    return flat


def from_descriptor(address: Any, key: Any, size: int) -> torch.Tensor:
    """PyTorch's default on Linux: the sender hands a descriptor over, once."""
    if not isinstance(address, str) or not LISTENER.fullmatch(address[:256]):
        raise InvalidRequest("the payload names a socket that is not one of multiprocessing's")
    try:
        descriptor = fetch_descriptor(address, expect_count(key, "a descriptor's key"))
    except multiprocessing.AuthenticationError:
        raise InvalidRequest(
            "a CPU tensor's descriptor needs its sender's multiprocessing authkey, which this "
            'process lacks; call torch.multiprocessing.set_sharing_strategy("file_system") there'
        ) from None
    except BlockingIOError:
        raise Timeout(f"a CPU tensor's sender was silent for {SENDER_SECONDS} s") from None
    except (OSError, EOFError, RuntimeError, AssertionError) as error:
        raise InvalidRequest(
            f"a CPU tensor can be read once, on its sender's host, while that runs: {error!r}"
        ) from None
    flat = empty_bytes(size)
    # Read, since a mapping that its owner cuts short is a SIGBUS.
    with open(descriptor, "rb") as file:
        file.seek(0)
        if file.readinto(flat.numpy().data) != size:
            raise InvalidRequest(f"a CPU tensor's shared memory is shorter than {size} bytes")
    return flat


def fetch_descriptor(address: str, key: int) -> int:
    """As `multiprocessing` would, but with a deadline."""
    authkey = multiprocessing.current_process().authkey
    with socket.socket(socket.AF_UNIX) as client:
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            client.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", SENDER_SECONDS, 0))
        client.setblocking(True)
        client.connect(address)
        with connection.Connection(client.detach()) as sender:
            connection.answer_challenge(sender, authkey)
            connection.deliver_challenge(sender, authkey)
            sender.send((key, os.getpid()))
            return int(reduction.recv_handle(sender))


def shared_bytes(name: Any) -> int:
    """How much data one of PyTorch's shared files holds."""
    if not isinstance(name, bytes) or not SHARED_NAME.fullmatch(name):
        raise InvalidRequest("the payload names shared memory that is not PyTorch's")
    with contextlib.suppress(OSError):
        return os.lstat(b"/dev/shm" + name).st_size - HEADER_BYTES
    raise InvalidRequest("the payload's shared memory is gone, or is on another host")


def from_file(manager: Any, name: Any, size: int) -> torch.Tensor:
    """The `file_system` strategy. PyTorch opens it, as the sender's reference must be dropped."""
    if not isinstance(manager, bytes) or len(manager) > 107 or not MANAGER.fullmatch(manager):
        raise InvalidRequest("the payload names a socket that is not PyTorch's")
    if shared_bytes(name) != size:
        raise InvalidRequest(f"a CPU tensor's shared memory does not hold {size} bytes")
    try:
        storage: Any = torch.UntypedStorage._new_shared_filename_cpu(manager, name, size)
    except RuntimeError as error:
        raise InvalidRequest(f"a CPU tensor's shared memory cannot be opened: {error}") from None
    return empty_bytes(0).set_(storage._shared_decref()).clone()


def from_gpu(device: Any, handle: Any, size: int, start: Any, *sharing: Any) -> torch.Tensor:
    """CUDA IPC. This is the sender's own memory, so it must be copied before the reply."""
    if size == 0:
        return empty_bytes(0)
    counters, counter, event, must_wait = sharing
    for cuda_handle in (handle, event) if expect(must_wait, bool, "an event's flag") else (handle,):
        if len(expect(cuda_handle, bytes, "a CUDA handle")) < CUDA_HANDLE_BYTES:
            raise InvalidRequest("a CUDA handle is cut short")
    # PyTorch writes there when it lets the memory go.
    if 8 * (expect_count(counter, "a counter's place") + 1) > shared_bytes(counters):
        raise InvalidRequest("a CUDA tensor's counter lies outside its shared memory")
    layout = (torch.Tensor, (size,), (1,), 0, torch.TypedStorage, torch.uint8)
    place = (gpu_index(device), handle, size, expect_count(start, "a storage's offset"))
    try:
        flat: torch.Tensor = reductions.rebuild_cuda_tensor(*layout, *place, False, *sharing)
    except RuntimeError as error:
        raise InvalidRequest(f"a CUDA tensor cannot be opened: {error}") from None
    return flat


def gpu_index(device: Any) -> int:
    """SGLang sends a UUID, since each process numbers the GPUs in its own way."""
    for index in range(torch.cuda.device_count()):
        if device in (index, str(torch.cuda.get_device_properties(index).uuid)):
            return index
    raise InvalidRequest("the payload is on a GPU that this process cannot see")
