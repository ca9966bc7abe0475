"""Soaks a diffusion server and a language server with clients that never read, trickle or retry."""

import contextlib
import json
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import httpx

from tools.memory_cap import MIB, capped, reserved_bytes, status_bytes
from tools.records import twins
from tools.serving import Served, read_status, serving, wait_until
from tools.soak.workloads import Request

BUDGET = 64 * MIB
ALLOWED = {200, 408, 409, 413, 429, 503}


@dataclass
class Round:
    statuses: Counter[int]
    # Of each server, at rest.
    resident_bytes: list[int]


def image_requests(number: int) -> list[Request]:
    """Each round has new prompts, so that the caches fill too."""
    prompt, size = f"a red circle {number}", {"width": 128, "height": 128}
    native = {"prompts": [prompt], "samples_per_prompt": 64, "shared_noise": True, "steps": 1}
    compat = {"prompt": prompt, "num_inference_steps": 1, "seed": [1] * 32} | size
    return [
        ("/v1/rollouts", native | size | {"pixel_dtype": "f32"}),
        ("/rollout/generate", compat | {"num_outputs_per_prompt": 32, "rollout": False}),
        ("/v1/images/generations", compat | {"response_format": "url"}),
        ("/v1/images/generations", compat | {"stream": True, "partial_images": 1}),
    ]


def text_requests(number: int) -> list[Request]:
    prompt = [5 + number % 400] * 200
    scored = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 5}
    params = {"n": 16, "max_new_tokens": 16}
    return [
        ("/generate", {"input_ids": prompt, "sampling_params": params, "stream": True} | scored),
        ("/v1/completions", {"prompt": prompt, "n": 256, "max_tokens": 2, "echo": True}),
        ("/tokenize", {"prompt": f"{number} " * 10_000}),
    ]


def never_read(served: Served, request: Request) -> list[int]:
    with served.send_raw(*request) as connection:
        status = read_status(connection)
        time.sleep(1.5)
        return [status]


def trickle(served: Served, request: Request) -> list[int]:
    route, fields = request
    body = json.dumps(fields).encode() + b" " * MIB
    with served.send_partial(route, body, len(body) + 600) as connection:
        connection.settimeout(0.1)
        while True:
            connection.sendall(b" ")
            with contextlib.suppress(TimeoutError):
                return [read_status(connection)]


def retry(served: Served, request: Request) -> list[int]:
    statuses = []
    with httpx.Client(base_url=served.url, trust_env=False) as http:
        for timeout in (0.01, 0.03, 0.1, 120):
            with contextlib.suppress(httpx.TimeoutException):
                statuses.append(http.post(request[0], json=request[1], timeout=timeout).status_code)
    return statuses


def rounds(images: Served, text: Served) -> Iterator[Round]:
    draw = random.Random(0)
    for number in range(sys.maxsize):
        workloads = [(images, image_requests(number)), (text, text_requests(number))]
        with ThreadPoolExecutor(12) as pool:
            clients = [
                pool.submit(client, served, draw.choice(requests))
                for served, requests in workloads
                for client in 2 * [never_read, trickle, retry]
            ]
        statuses = Counter(status for client in clients for status in client.result())
        assert statuses.keys() <= ALLOWED, statuses
        wait_until(lambda: reserved_bytes(images) == reserved_bytes(text) == 0)
        yield Round(statuses, [status_bytes(served, "VmRSS") for served in (images, text)])


@contextlib.contextmanager
def neglected(binary: Path, language_model: Path) -> Iterator[Iterator[Round]]:
    limits = ["--memory-budget-bytes", str(BUDGET), "--client-timeout", "1"]
    language = ["--model", str(language_model), "--max-total-tokens", "16384"]
    with (
        serving(binary, *limits) as images,
        serving(binary, *limits, *language) as text,
        capped(images, 2 * BUDGET),
        capped(text, 2 * BUDGET),
    ):
        yield rounds(images, text)


def main(binary: Path, minutes: float) -> None:
    end = time.monotonic() + 60 * minutes
    history: list[Round] = []
    with (
        tempfile.TemporaryDirectory() as scratch,
        neglected(binary, twins.build("qwen3", Path(scratch))) as soak,
    ):
        while len(history) < 8 or time.monotonic() < end:
            history.append(next(soak))
    print(len(history), "rounds:", dict(sum((done.statuses for done in history), Counter[int]())))
    quarter = len(history) // 4
    for server, name in enumerate(["images", "text"]):
        parts = history[quarter : 2 * quarter], history[-quarter:]
        early, late = (median(done.resident_bytes[server] for done in part) for part in parts)
        print(f"{name}: {early / MIB:.1f} to {late / MIB:.1f} MiB")
        if late > 1.1 * early:
            sys.exit("memory grew")


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]))
