"""The SGLang front with slow, silent and oversized requests."""

import socket
import time

import httpx
import psutil
import pytest
from test_sglang_front import TENSORS, fronting

from tools.serving import wait_until

HEAD = "POST {} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
# The front answers the first itself, and streams the second to its engine.
ROUTES = [TENSORS, "/v1/rollouts"]


@pytest.fixture(scope="module")
def front():
    with fronting("--client-timeout", "1", "--max-body-bytes", "4MiB") as running:
        yield running


def connect(front):
    return socket.create_connection(("127.0.0.1", front.port), 30)


def test_a_body_that_trickles_and_headers_that_never_end_are_cut_off(front):
    with connect(front) as silent, connect(front) as slow:
        silent.sendall(HEAD.format(TENSORS).encode())
        slow.sendall(f"{HEAD.format(TENSORS)}Content-Length: 1000\r\n\r\n".encode())
        for _ in range(8):
            slow.sendall(b" ")
            time.sleep(0.2)
        slow.setblocking(False)
        assert b" 408 " in slow.recv(100) and silent.recv(1) == b""


@pytest.mark.parametrize("route", ROUTES)
def test_a_body_that_stops_is_a_408(front, route):
    with connect(front) as client:
        client.sendall(f"{HEAD.format(route)}Content-Length: 1000\r\n\r\n{{".encode())
        assert b" 408 " in client.recv(100)


@pytest.mark.parametrize("route", ROUTES)
def test_a_large_body_hears_why_it_is_refused(front, route):
    def status(**headers):
        headers["content-type"] = "application/json"
        options = {"headers": headers, "timeout": 60, "trust_env": False}
        return httpx.post(front.url + route, content=bytes(64 << 20), **options).status_code

    assert status() == 413
    assert status(origin="http://page.example") == 403


def test_a_chunked_body_is_streamed_to_the_engine(front):
    chunks = iter([b'{"prompts": ["a"], ', b'"steps": 1}'])
    assert front.http.post("/v1/rollouts", content=chunks).status_code == 200


def test_a_client_that_hangs_up_at_once_leaves_no_work(front):
    for _ in range(20):
        front.send_raw("/v1/rollouts", {"prompts": ["a"] * 64, "steps": 1000, "keep": []}).close()
    assert front.http.post("/v1/rollouts", json={"prompts": ["a"], "steps": 1}).is_success
    wait_until(lambda: front.load() == (0, 0), 10)


def test_a_client_that_reads_nothing_is_dropped(front):
    # 25 MB of conditions are more than the sockets' buffers hold.
    fields = {"prompts": [f"a {number}" for number in range(256)], "steps": 1, "cfg_scale": 1}
    with front.send_raw("/v1/rollouts", fields | {"outputs": ["conditions"]}) as client:
        assert client.recv(12) == b"HTTP/1.1 200"

        def is_connected():
            connections = psutil.Process(front.process.pid).net_connections()
            return any(connection.raddr == client.getsockname() for connection in connections)

        assert is_connected()
        wait_until(lambda: not is_connected(), 10)
