"""One server under mixed clients and faults, with every result compared with an idle server's."""

import contextlib
import random
import resource
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from tools.serving import Served, serving, wait_until
from tools.soak.workloads import POLICIES, Workload, version_and_digest

CLIENTS = 4


def expected_digests(binary: Path, workload: Workload, policy: int) -> list[str]:
    """From a new server that has nothing else to do."""
    with serving(binary, *workload.flags) as served:
        update = workload.update(policy, "1")
        served.http.request(*workload.update_route, content=update).raise_for_status()
        replies = (served.http.post(route, json=body) for route, body in workload.requests)
        results = (version_and_digest(reply.raise_for_status()) for reply in replies)
        return [digest for _, digest in filter(None, results)]


class Soak:
    def __init__(
        self, workload: Workload, served: Served, expected: list[list[str]], seed: int
    ) -> None:
        self.workload, self.served, self.expected = workload, served, expected
        self.random, self.process = random.Random(seed), psutil.Process(served.process.pid)
        self.counts: Counter[str] = Counter()
        # Resident bytes and open files, at rest after each round.
        self.usage: list[tuple[int, int]] = []
        self.version = ""
        self.update()

    def post(self, route: str, status: int = 200, **fields: object) -> None:
        reply = self.served.http.post(route, json=fields)
        assert reply.status_code == status, f"{route}: {reply.status_code} {reply.text}"

    def client(self, number: int, seed: int, done: threading.Event) -> Counter[str]:
        rng, counts = random.Random(seed), Counter[str]()
        with httpx.Client(base_url=self.served.url, timeout=120, trust_env=False) as http:
            while not done.wait(rng.random() / 10):
                index = rng.randrange(len(self.workload.requests))
                route, body = self.workload.requests[index]
                name = {"id" if "rollouts" in route else "rid": f"client {number}"}
                reply = http.post(route, json=body | name)
                is_refused = reply.status_code == 409
                if is_refused or not (result := version_and_digest(reply.raise_for_status())):
                    counts["aborted or asleep"] += 1
                    continue
                version, digest = result
                policy = int(version.split()[0])
                assert digest == self.expected[policy][index], f"{body} differs at {version}"
                counts["equal answers"] += 1
        return counts

    def next_update(self, poisoned: bool = False) -> tuple[str, bytes]:
        """A version starts with its policy's number, so that a result says what it must equal."""
        policy = self.random.randrange(POLICIES)
        version = f"{policy} {self.random.getrandbits(32)}"
        return version, self.workload.update(policy, version, poisoned)

    def update(self) -> None:
        self.version, body = self.next_update()
        self.served.http.request(*self.workload.update_route, content=body).raise_for_status()

    def refused_update(self) -> None:
        _, body = self.next_update(poisoned=True)
        reply = self.served.http.request(*self.workload.update_route, content=body)
        assert reply.status_code == 400, reply.text

    def broken_update(self) -> None:
        method, route = self.workload.update_route
        _, body = self.next_update()
        start = body[: self.random.randrange(len(body))]
        self.served.send_partial(route, start, len(body), method).close()

    def dropped_connections(self) -> None:
        with contextlib.ExitStack() as stack:
            for request in self.random.choices(self.workload.requests, k=5):
                stack.enter_context(self.served.send_raw(*request))
            time.sleep(self.random.random() / 10)

    def abort(self) -> None:
        is_all = self.random.random() < 0.2
        self.post(
            "/abort_request", rid=f"client {self.random.randrange(CLIENTS)}", abort_all=is_all
        )

    def pause(self) -> None:
        self.post("/pause_generation", mode=self.random.choice(["abort", "retract", "in_place"]))
        self.random.choice([self.update, self.refused_update])()
        self.post("/continue_generation")

    def sleep(self) -> None:
        self.post("/sleep", mode=self.random.choice(["wait", "abort", "keep"]))
        self.random.choice([self.update, self.refused_update])()
        self.post("/wake_up")

    def full_disk(self) -> None:
        """A limit on the size of its files stands in for one. An update gives it more to write."""
        self.update()
        self.process.rlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
        self.post("/sleep", 507)
        self.process.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        self.served.http.get("/ready").raise_for_status()

    def round(self) -> None:
        faults: list[Callable[[], None]] = [self.update, self.refused_update, self.broken_update]
        faults += [self.dropped_connections, self.abort, self.pause, self.sleep, self.full_disk]
        done = threading.Event()
        with ThreadPoolExecutor(CLIENTS) as pool:
            seeds = [self.random.getrandbits(32) for _ in range(CLIENTS)]
            clients = [pool.submit(self.client, *numbered, done) for numbered in enumerate(seeds)]
            try:
                for fault in self.random.sample(faults, len(faults)):
                    time.sleep(self.random.random() / 2)
                    fault()
                    self.counts[fault.__name__.replace("_", " ")] += 1
                    reported = self.served.http.get("/get_weight_version").json()
                    assert reported["weight_version"] == self.version, fault.__name__
            finally:
                done.set()
            self.counts += sum((client.result() for client in clients), Counter())
        wait_until(lambda: self.served.load() == (0, 0))
        # The harness's own connection is the one that stays.
        wait_until(lambda: len(self.process.net_connections("tcp")) <= 2)
        self.usage.append((self.process.memory_info().rss, self.process.num_fds()))


@contextlib.contextmanager
def soaking(binary: Path, workload: Workload, seed: int) -> Iterator[Soak]:
    expected = [expected_digests(binary, workload, policy) for policy in range(POLICIES)]
    distinct = {digest for digests in expected for digest in digests}
    assert len(distinct) == POLICIES * len(workload.requests)
    with serving(binary, *workload.flags) as served:
        yield Soak(workload, served, expected, seed)
