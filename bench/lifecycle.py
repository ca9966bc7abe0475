"""Sleep, wake, syncs and an adapter at real width. It prints JSON.

python -m bench.lifecycle BINARY MODEL
"""

import http.client
import json
import mmap
import socket
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path
from statistics import median
from typing import Any

import psutil
from safetensors.torch import load_file

from bench import model
from tools.adapters import random_lora, shapes_of
from tools.serving import Served, header, message, serving

DENOISER = "transformer/diffusion_pytorch_model.safetensors"
LEAVES = ["to_q", "to_k", "to_v", "to_out.0"]
LEAVES += ["add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"]
ADAPTER_PAIRS = 40


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def fresh(size: int) -> memoryview:
    """New memory in huge pages, which is the quickest kind to fill."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    pages.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(pages)


def fill(read_into: Callable[[memoryview], int | None], size: int) -> None:
    rest = fresh(size)
    while rest:
        rest = rest[read_into(rest) :]


def copy_file(path: Path) -> None:
    with path.open("rb", buffering=0) as file:
        fill(file.readinto, path.stat().st_size)


def copy_over_loopback(data: bytes) -> None:
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as sender,
        listener.accept()[0] as receiver,
    ):
        threading.Thread(target=sender.sendall, args=[data]).start()
        fill(receiver.recv_into, len(data))


def post(served: Served, route: str, body: bytes | dict[str, Any]) -> None:
    connection = http.client.HTTPConnection("127.0.0.1", served.port)
    connection.request("POST", route, body if isinstance(body, bytes) else json.dumps(body))
    if (reply := connection.getresponse()).status != 200:
        raise RuntimeError(reply.read())


def alternate(ours: Callable[[], float], copy: Callable[[], None]) -> list[float]:
    """The medians of turns taken one after the other."""
    turns = [(ours(), timed(copy)) for _ in range(model.REPEATS + 2)]
    return [median(times) for times in zip(*turns, strict=True)]


def sleep(served: Served) -> dict[str, Any]:
    process = psutil.Process(served.process.pid)
    post(served, "/v1/rollouts", model.REQUEST | {"outputs": []})
    awake = process.memory_info().rss
    first = timed(lambda: post(served, "/sleep", {}))
    asleep = [process.memory_info().rss]
    descriptors = Path(f"/proc/{process.pid}/fd").iterdir()
    swap_file = max(descriptors, key=lambda file: file.stat().st_size)

    def wake() -> float:
        seconds = timed(lambda: post(served, "/wake_up", {}))
        post(served, "/v1/rollouts", model.REQUEST | {"outputs": []})
        post(served, "/sleep", {})
        asleep.append(process.memory_info().rss)
        return seconds

    times = alternate(wake, lambda: copy_file(swap_file))
    post(served, "/wake_up", {})
    return {"awake": awake, "asleep": max(asleep), "first sleep": first, "wake": times}


def syncs(served: Served, folder: Path) -> dict[str, list[float]]:
    body = message({f"transformer.{k}": x for k, x in load_file(folder / DENOISER).items()})
    memory = SharedMemory(create=True, size=len(body))
    assert memory.buf is not None
    memory.buf[:] = body

    def ours(route: str, body: bytes | dict[str, Any]) -> Callable[[], float]:
        return lambda: timed(lambda: post(served, f"/update_weights_from_{route}", body))

    disk = {"model_path": str(folder), "target_modules": ["transformer"]}
    try:
        return {
            "from disk": alternate(ours("disk", disk), lambda: copy_file(folder / DENOISER)),
            "from shared memory": alternate(
                ours("tensor", {"shared_memory": memory.name}),
                lambda: copy_file(Path("/dev/shm") / memory.name),
            ),
            "over HTTP": alternate(ours("tensor", body), lambda: copy_over_loopback(body)),
        }
    finally:
        memory.unlink()


def adapter(served: Served, folder: Path) -> float:
    """The median ratio of steps that are taken in turn, with it and without."""
    shapes = shapes_of(load_file(folder / DENOISER), *(f".attn.{leaf}" for leaf in LEAVES))
    lora = random_lora(shapes, rank=32, a_std=0.01, b_std=0.01)
    tensors = {f"transformer.{key}": tensor.bfloat16() for key, tensor in lora.items()}
    body = message(tensors, peft_config={"r": 32, "lora_alpha": 64})
    served.http.put("/v1/adapters/policy", content=body).raise_for_status()

    def step(is_adapted: bool) -> float:
        fields: dict[str, Any] = model.REQUEST | {"outputs": [], "lora": None if is_adapted else []}
        reply = served.http.post("/v1/rollouts", json=fields).raise_for_status()
        return float(header(reply.content)["timings"]["denoise"])

    orders = [(False, True), (True, False)] * (ADAPTER_PAIRS // 2)
    turns = [{is_adapted: step(is_adapted) for is_adapted in order} for order in orders]
    return median(turn[True] / turn[False] for turn in turns)


if __name__ == "__main__":
    binary, folder = map(Path, sys.argv[1:])
    with serving(binary, "--model", str(folder)) as served:
        results = {"syncs": syncs(served, folder)} | sleep(served)
    with serving(binary, "--model", str(folder), "--enable-lora") as served:
        print(json.dumps(results | {"adapter": adapter(served, folder)}))
