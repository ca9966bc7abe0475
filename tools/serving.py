"""Starts `rollflow serve` on a free port, for the tests and the benchmarks."""

import contextlib
import json
import re
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx


@dataclass
class Served:
    process: subprocess.Popen[str]
    port: int
    http: httpx.Client

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def load(self) -> tuple[int, int]:
        """How many requests are running, and how many waiting."""
        load = self.http.get("/v1/loads").json()["loads"][0]
        return load["num_running_reqs"], load["num_waiting_reqs"]

    def send_raw(self, route: str, body: Any) -> socket.socket:
        """Posts JSON on a connection that the caller reads, neglects or drops."""
        data = json.dumps(body).encode()
        return self.send_partial(route, data, len(data))

    def send_partial(
        self, route: str, data: bytes, content_length: int, method: str = "POST"
    ) -> socket.socket:
        """Sends the head of a request, and `data` as the start of its body."""
        head = f"{method} {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {content_length}"
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        connection.sendall(f"{head}\r\n\r\n".encode() + data)
        return connection

    def counter(self, name: str) -> int:
        found = re.search(rf"{name}_total (\d+)", self.http.get("/metrics").text)
        assert found, f"there is no counter {name}"
        return int(found[1])


def post(served: Served, route: str, **fields: Any) -> Any:
    """Returns the JSON of a reply that must be a success."""
    return served.http.post(route, json=fields).raise_for_status().json()


def read_status(connection: socket.socket) -> int:
    return int(connection.recv(len("HTTP/1.1 200"))[-3:])


@contextlib.contextmanager
def serving(binary: Path, *flags: str) -> Iterator[Served]:
    command = [str(binary), "serve", "--port", "0", "--log-level", "warning", *flags]
    with (
        ThreadPoolExecutor() as pool,
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process,
    ):
        try:
            assert process.stdout
            port = int(pool.submit(process.stdout.readline).result(120).rsplit(":", 1)[1])
            url = f"http://127.0.0.1:{port}"
            # There is no TLS, and reading the certificates takes longer than the server's start.
            with httpx.Client(base_url=url, timeout=120, trust_env=False, verify=False) as http:
                yield Served(process, port, http)
        finally:
            process.kill()


def free_port() -> int:
    """For a program that cannot be asked which port it took."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def wait_until(condition: Callable[[], bool], seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"still false after {seconds} s")
        time.sleep(0.005)


def header(message: bytes) -> Any:
    """The JSON of a tensor message."""
    length = int.from_bytes(message[:8], "little")
    return json.loads(json.loads(message[8 : 8 + length])["__metadata__"]["rollflow"])


def replay_drift(served: Served, trajectory: bytes, **query: str) -> float:
    """The largest difference between a trajectory's log-probabilities and its replay's."""
    reply = served.http.post("/v1/replays", params=query, content=trajectory)
    return float(header(reply.raise_for_status().content)["drift"]["max"])


def message(tensors: dict[str, Any], **fields: Any) -> bytes:
    """A tensor message of PyTorch tensors. Sets, as in PEFT's configuration, become lists."""
    from safetensors.torch import save

    metadata = {"rollflow": json.dumps(fields, default=list)}
    return save({name: x.contiguous() for name, x in tensors.items()}, metadata)
