"""Loads on `rollflow serve`. Its clients share the machine's cores with it."""

import contextlib
import http.client
import json
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench import model
from tools.serving import Served, header, serving

CLIENTS, IMAGES_EACH = 8, 40


def http_share(binary: Path, folder: Path) -> float:
    """What a real-width rollout takes beyond the engine's own stages, as a share of those."""
    with serving(binary, "--model", str(folder)) as served:
        shares = []
        for _ in range(model.REPEATS):
            start = time.perf_counter()
            reply = served.http.post("/v1/rollouts", json=model.REQUEST).raise_for_status()
            seconds = time.perf_counter() - start
            shares.append(seconds / sum(header(reply.content)["timings"].values()) - 1)
        return float(max(shares))


def call(connection: http.client.HTTPConnection, method: str, route: str, body: str | None) -> None:
    connection.request(method, route, body)
    reply = connection.getresponse()
    if not reply.read() or reply.status != 200:
        raise RuntimeError(f"{route} answered {reply.status}")


@contextlib.contextmanager
def probing(served: Served) -> Iterator[list[float]]:
    """Times /health a hundred times a second while the block runs."""
    waits: list[float] = []
    done, connection = threading.Event(), http.client.HTTPConnection("127.0.0.1", served.port)

    def probe() -> None:
        while not done.wait(0.01):
            start = time.perf_counter()
            call(connection, "GET", "/health", None)
            waits.append(time.perf_counter() - start)

    with ThreadPoolExecutor(1) as pool:
        prober = pool.submit(probe)
        try:
            yield waits
        finally:
            done.set()
        prober.result()


def throughput(binary: Path) -> tuple[float, list[float]]:
    """Demo images a second for concurrent clients, and the waits for /health meanwhile."""
    with serving(binary) as served, probing(served) as waits:

        def client(index: int) -> None:
            connection = http.client.HTTPConnection("127.0.0.1", served.port)
            for number in range(IMAGES_EACH):
                body = json.dumps({"prompt": model.numbered_prompt(index * IMAGES_EACH + number)})
                call(connection, "POST", "/v1/images/generations", body)

        start = time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(client, range(CLIENTS)))
        return CLIENTS * IMAGES_EACH / (time.perf_counter() - start), waits
