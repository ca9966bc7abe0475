"""One server under mixed clients and mishaps, with every answer held against the lone one."""

import contextlib
import random
import resource
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from tools.serving import Served, serving, wait_until
from tools.soak.subjects import POLICIES, Subject, answer

CLIENTS = 4


def lone_answers(binary: Path, subject: Subject, policy: int) -> list[str]:
    """From a new server that has nothing else to do."""
    with serving(binary, *subject.flags) as served:
        served.http.request(*subject.door, content=subject.update(policy, "1")).raise_for_status()
        replies = (served.http.post(route, json=body) for route, body in subject.asks)
        return [own[1] for reply in replies if (own := answer(reply.raise_for_status()))]


class Trial:
    def __init__(self, subject: Subject, served: Served, lone: list[list[str]], seed: int) -> None:
        self.subject, self.served, self.lone = subject, served, lone
        self.random, self.process = random.Random(seed), psutil.Process(served.process.pid)
        self.counts: Counter[str] = Counter()
        # Resident bytes and open files, at rest after each round.
        self.holdings: list[tuple[int, int]] = []
        self.version = ""
        self.update()

    def post(self, route: str, status: int = 200, **fields: object) -> None:
        reply = self.served.http.post(route, json=fields)
        assert reply.status_code == status, f"{route}: {reply.status_code} {reply.text}"

    def client(self, number: int, seed: int, done: threading.Event) -> Counter[str]:
        own, counts = random.Random(seed), Counter[str]()
        with httpx.Client(base_url=self.served.url, timeout=120, trust_env=False) as http:
            while not done.wait(own.random() / 10):
                at = own.randrange(len(self.subject.asks))
                route, body = self.subject.asks[at]
                name = {"id" if "rollouts" in route else "rid": f"client {number}"}
                reply = http.post(route, json=body | name)
                if reply.status_code == 409 or not (made := answer(reply.raise_for_status())):
                    counts["aborted or asleep"] += 1
                    continue
                policy = int(made[0].split()[0])
                assert made[1] == self.lone[policy][at], f"{body} differs at version {made[0]}"
                counts["equal answers"] += 1
        return counts

    def next_update(self, poisoned: bool = False) -> tuple[str, bytes]:
        """A version starts with its policy's number, so that an answer says what it must equal."""
        policy = self.random.randrange(POLICIES)
        version = f"{policy} {self.random.getrandbits(32)}"
        return version, self.subject.update(policy, version, poisoned)

    def update(self) -> None:
        self.version, body = self.next_update()
        self.served.http.request(*self.subject.door, content=body).raise_for_status()

    def refused_update(self) -> None:
        reply = self.served.http.request(*self.subject.door, content=self.next_update(True)[1])
        assert reply.status_code == 400, reply.text

    def broken_update(self) -> None:
        body, line = self.next_update()[1], " ".join(self.subject.door)
        head = f"{line} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        with socket.create_connection(("127.0.0.1", self.served.port), timeout=60) as connection:
            connection.sendall(head.encode() + body[: self.random.randrange(len(body))])

    def dropped_connections(self) -> None:
        with contextlib.ExitStack() as stack:
            for ask in self.random.choices(self.subject.asks, k=5):
                stack.enter_context(self.served.send_raw(*ask))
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
        mishaps: list[Callable[[], None]] = [self.update, self.refused_update, self.broken_update]
        mishaps += [self.dropped_connections, self.abort, self.pause, self.sleep, self.full_disk]
        done = threading.Event()
        with ThreadPoolExecutor(CLIENTS) as pool:
            seeds = [self.random.getrandbits(32) for _ in range(CLIENTS)]
            clients = [pool.submit(self.client, *own, done) for own in enumerate(seeds)]
            try:
                for mishap in self.random.sample(mishaps, len(mishaps)):
                    time.sleep(self.random.random() / 2)
                    mishap()
                    self.counts[mishap.__name__.replace("_", " ")] += 1
                    reported = self.served.http.get("/get_weight_version").json()
                    assert reported["weight_version"] == self.version, mishap.__name__
            finally:
                done.set()
            self.counts += sum((client.result() for client in clients), Counter())
        wait_until(lambda: self.served.load() == (0, 0))
        # The harness's own connection is the one that stays.
        wait_until(lambda: len(self.process.net_connections("tcp")) <= 2)
        self.holdings.append((self.process.memory_info().rss, self.process.num_fds()))


@contextlib.contextmanager
def trial(binary: Path, subject: Subject, seed: int) -> Iterator[Trial]:
    lone = [lone_answers(binary, subject, policy) for policy in range(POLICIES)]
    assert len({digest for own in lone for digest in own}) == POLICIES * len(subject.asks)
    with serving(binary, *subject.flags) as served:
        yield Trial(subject, served, lone, seed)
