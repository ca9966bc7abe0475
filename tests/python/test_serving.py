"""The server under load, abuse and shutdown."""

import contextlib
import http.client
import json
import random
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from safetensors.numpy import load

from tools.serving import wait_until

QUICK = {"prompts": ["a red circle"], "steps": 2, "width": 16, "height": 16, "seed": 0}
ENDLESS = {"prompts": ["a red circle"], "steps": 1000, "samples_per_prompt": 64, "keep": []}
LARGE = {"prompts": ["a"], "samples_per_prompt": 64, "width": 256, "height": 256, "steps": 1}
LARGE |= {"shared_noise": True, "pixel_dtype": "f32"}
CONTROL = ("/abort_request", "/pause_generation", "/continue_generation", "/flush_cache")
LIFECYCLE = """/update_weights_from_disk /update_weights_from_tensor /begin_weight_update
/update_weight_version /get_weights_checksum /v1/set_lora /load_lora_adapter /sleep
/release_memory_occupation /resume_memory_occupation /wake_up"""


@pytest.fixture
def pool():
    pool = ThreadPoolExecutor(32)
    yield pool
    pool.shutdown(wait=False)


def roll(served, fields):
    return served.http.post("/v1/rollouts", json=fields)


def bits(reply):
    return {
        name: tensor.tobytes() for name, tensor in load(reply.raise_for_status().content).items()
    }


def test_thirty_two_mixed_requests_get_the_bits_that_they_get_alone(server, pool):
    draw = random.Random(0)
    samplers = [
        {"solver": "dpm2"},
        {"sde": {"rule": "cps"}},
        {"sde": {"steps": [1]}, "shared_noise": True},
    ]
    requests = [
        {
            "prompts": draw.sample(
                ["", "a red circle", "a blue square", "pink"], draw.randint(1, 2)
            ),
            "samples_per_prompt": draw.randint(1, 3),
            "width": 8 * draw.randint(1, 10),
            "height": 8 * draw.randint(1, 10),
            "steps": draw.randint(2, 9),
            "cfg_scale": draw.choice([1, 2.5, 7]),
            "pixel_dtype": "f32",
            "seed": seed,
        }
        | draw.choice(samplers)
        for seed in range(32)
    ]
    alone = [bits(roll(server, fields)) for fields in requests]
    # The pause holds them in the queue, so that they really do run together.
    server.http.post("/pause_generation")
    together = [pool.submit(roll, server, fields) for fields in requests]
    wait_until(lambda: server.load() == (0, 32))
    assert server.http.get("/ready").status_code == 503
    assert server.http.get("/health_generate").status_code == 200
    server.http.post("/continue_generation")
    assert [bits(reply.result()) for reply in together] == alone


def test_an_abort_ends_its_own_request_and_no_other(server, pool):
    mine, other = (pool.submit(roll, server, ENDLESS | {"id": name}) for name in ("a", "b"))
    wait_until(lambda: server.load() == (2, 0))
    assert roll(server, QUICK).status_code == 200
    assert server.http.get("/health_generate").status_code == 200
    assert server.http.post("/flush_cache").status_code == 400
    server.http.post("/abort_request", json={})
    server.http.post("/abort_request", json={"rid": "a"})
    assert mine.result().status_code == 409 and server.load() == (1, 0)
    server.http.post("/pause_generation", json={"mode": "retract"})
    assert server.load() == (0, 1)
    server.http.post("/continue_generation")
    server.http.post("/abort_request", json={"abort_all": True})
    assert other.result().json()["error"]["type"] == "conflict_error"
    assert server.http.get("/flush_cache?timeout=5").status_code == 200


def test_two_hundred_dropped_connections_leave_nothing_behind(start):
    served = start()
    process = psutil.Process(served.process.pid)
    # Each would hold 16 MB if it were kept.
    routes = [
        ("/v1/rollouts", ENDLESS | {"samples_per_prompt": 4, "keep": "all"}),
        (
            "/v1/images/generations",
            {"prompt": "a", "num_inference_steps": 1000, "n": 4, "stream": True},
        ),
        ("/rollout/generate", {"prompt": "a", "num_inference_steps": 1000}),
    ]

    def drop(count):
        for batch in range(count // 5):
            connections = [served.send_raw(*routes[(batch + index) % 3]) for index in range(5)]
            wait_until(lambda: served.load() == (5, 0))
            for connection in connections:
                connection.close()
            wait_until(lambda: served.load() == (0, 0))
        return process.memory_info().rss, process.num_fds()

    (memory, files), (memory_after, files_after) = drop(30), drop(200)
    print(f"resident memory went from {memory >> 20} to {memory_after >> 20} MiB")
    assert memory_after < memory + (64 << 20) and files_after <= files + 1
    assert roll(served, QUICK).status_code == 200


def test_clients_that_stall_are_dropped_and_delay_nobody(start):
    served = start("--client-timeout 1")
    process = psutil.Process(served.process.pid)
    unread = served.send_raw("/v1/rollouts", LARGE)
    assert unread.recv(12) == b"HTTP/1.1 200"
    silent, halting = (socket.create_connection(("127.0.0.1", served.port), 60) for _ in range(2))
    halting.sendall(b"POST /v1/rollouts HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
    assert roll(served, QUICK).status_code == 200
    assert silent.recv(12) == b"" and halting.recv(12) == b"HTTP/1.1 408"
    wait_until(lambda: all(peer.status == psutil.CONN_LISTEN for peer in process.net_connections()))
    assert sum(map(len, iter(lambda: unread.recv(1 << 20), b""))) < 64 * 256 * 256 * 12


@pytest.mark.parametrize(("work", "status"), [(QUICK | {"steps": 400}, 200), (ENDLESS, 409)])
def test_sigterm_finishes_accepted_work_up_to_a_deadline(start, pool, work, status):
    served = start("--drain-timeout " + ("60" if status == 200 else "0.5"))
    served.http.post("/pause_generation")
    reply = pool.submit(roll, served, work)
    wait_until(lambda: served.load() == (0, 1))
    served.http.post("/continue_generation")
    served.process.send_signal(signal.SIGTERM)
    assert reply.result().status_code == status and served.process.wait(60) == 0


def test_sigterm_does_not_wait_for_a_pause_that_nobody_can_lift(start, pool):
    served = start("--drain-timeout 600")
    served.http.post("/pause_generation")
    reply = pool.submit(roll, served, QUICK)
    wait_until(lambda: served.load() == (0, 1))
    served.process.send_signal(signal.SIGTERM)
    assert served.process.wait(60) == 0 and reply.result().status_code == 409


def test_limits_are_refused_by_name(start, pool):
    served = start(
        "--max-body-bytes 20kB --max-rows 8 --max-steps 20 --max-frames 1 --max-pixels 4096"
        " --max-prompt-bytes 1kB --max-reply-bytes 100kB --max-queued-requests 1"
        " --request-timeout 2"
    )
    for limit, fields in {
        "max_body_bytes": {"prompts": ["a" * 30_000]},
        "max_prompt_bytes": {"negative_prompts": ["a" * 3000]},
        "max_rows": {"samples_per_prompt": 2**62},
        "max_steps": {"steps": 21},
        "max_frames": {"frames": 2},
        "max_pixels": {"width": 2**40, "height": 2**40},
        "max_reply_bytes": {"width": 64, "height": 64, "samples_per_prompt": 8},
    }.items():
        reply = roll(served, QUICK | fields)
        assert reply.status_code == 413 and limit in reply.json()["error"]["message"]
    assert served.http.post("/v1/rollouts", content=iter([b" " * 10_000] * 3)).status_code == 413

    repeated = {"prompt": "a", "width": 8, "height": 8, "num_outputs_per_prompt": 2}
    assert served.http.post("/rollout/generate", json=repeated).status_code == 200
    repeated |= {"rollout_return_denoising_env": True, "guidance_scale": 1}
    assert served.http.post("/rollout/generate", json=repeated).status_code == 413

    served.http.post("/pause_generation")
    waiting = pool.submit(roll, served, QUICK)
    wait_until(lambda: served.load() == (0, 1))
    assert roll(served, QUICK).status_code == 429
    assert "request_timeout" in waiting.result().text


@pytest.mark.parametrize(
    ("route", "key", "status"),
    [
        ("/v1/rollouts", "k", 413),
        ("/v1/rollouts", "wrong", 401),
        ("/nowhere", "k", 404),
        ("/flush_cache", "k", 200),
    ],
)
def test_an_unread_body_costs_neither_the_reply_nor_the_connection(start, route, key, status):
    served = start("--max-body-bytes 20kB --api-key k")
    # This client reads nothing until it has sent more than the sockets' buffers hold.
    client = http.client.HTTPConnection("127.0.0.1", served.port, timeout=60)
    client.connect()
    connection = client.sock
    for body in (b" " * (32 << 20), iter([b" " * (1 << 20)] * 32)):
        client.request("POST", route, body, {"Authorization": f"Bearer {key}"})
        reply = client.getresponse()
        reply.read()
        assert reply.status == status and client.sock is connection
    client.close()


@pytest.mark.parametrize("expect", ["", "Expect: 100-continue\r\n"])
def test_a_refused_body_is_not_asked_for_or_awaited_for_ever(start, expect):
    served = start("--max-body-bytes 20kB --client-timeout 1")
    head = f"POST /v1/rollouts HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999\r\n{expect}\r\n"
    with socket.create_connection(("127.0.0.1", served.port), timeout=60) as connection:
        connection.sendall(head.encode())
        assert connection.makefile("rb").read().startswith(b"HTTP/1.1 413")


def test_a_full_and_paused_server_can_still_be_told_to_go_on(start, pool):
    served = start("--max-body-bytes 8KiB --max-connections 2")
    served.http.post("/pause_generation")
    padded = json.dumps(QUICK).ljust(8 << 10)
    held = [pool.submit(served.http.post, "/v1/rollouts", content=padded) for _ in range(2)]
    wait_until(lambda: served.load() == (0, 2))
    assert served.http.post("/v1/rollouts", content=padded).status_code == 429
    assert served.http.post("/continue_generation", json={}).status_code == 200
    assert [reply.result().status_code for reply in held] == [200, 200]


def test_an_unread_reply_holds_the_next_back_until_its_client_is_dropped(start):
    served = start("--memory-budget-bytes 80MB --client-timeout 1")
    with served.send_raw("/v1/rollouts", LARGE) as unread:
        assert unread.recv(12) == b"HTTP/1.1 200"
        assert roll(served, QUICK).status_code == 200
        whole = roll(served, LARGE).raise_for_status().content
        received = 0
        with contextlib.suppress(ConnectionResetError):
            while chunk := unread.recv(1 << 20):
                received += len(chunk)
        assert received < len(whole) / 2


def test_a_probe_is_answered_when_the_last_request_ends_without_another_batch(server, pool):
    before = server.counter("batches")
    fields = {"prompts": ["a"], "samples_per_prompt": 80, "steps": 1, "cfg_scale": 1}
    decoding = pool.submit(roll, server, fields)
    wait_until(lambda: server.counter("batches") != before)
    assert server.http.get("/health_generate").status_code == decoding.result().status_code == 200


def test_a_key_guards_all_but_health(start):
    http = start("--api-key sesame").http
    key = {"Authorization": "Bearer sesame"}
    routes = http.get("/openapi.json", headers=key).json()["paths"]
    routes |= dict.fromkeys(("/openapi.json", "/get_server_info", "/get_model_info"), ["get"])
    for wrong in ({}, {"Authorization": "Bearer sesam"}, {"Authorization": "sesame"}):
        status = {
            route: http.request(method, route, headers=wrong).status_code
            for route, methods in routes.items()
            for method in methods
        }
        unguarded = {route for route in routes if status[route] != 401}
        assert unguarded == {"/health", "/health_generate", "/liveness", "/ready"}
    assert "sesame" not in http.get("/server_info", headers=key).raise_for_status().text


@pytest.mark.parametrize(("flag", "status"), [("", 403), ("--allow-unauthenticated-control", 200)])
def test_off_loopback_control_needs_a_key_or_a_flag(start, flag, status):
    served = start(f"--host 0.0.0.0 {flag}")
    assert [served.http.post(route).status_code for route in CONTROL] == [status] * 4
    for route in LIFECYCLE.split():
        assert (served.http.post(route).status_code == 403) == (status == 403), route
    assert (served.http.put("/v1/adapters/a").status_code == 403) == (status == 403)
    assert roll(served, QUICK).status_code == 200


def test_a_page_on_another_origin_cannot_drive_a_local_server(server):
    def flush(**headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return server.http.get("/flush_cache", headers=headers).status_code

    assert flush(origin="http://elsewhere.example") == flush(origin="null") == 403
    assert flush(sec_fetch_site="cross-site") == flush(sec_fetch_site="same-site") == 403
    assert flush(host="rebound.example", origin="http://rebound.example") == 403
    assert flush(origin=server.url) == flush(sec_fetch_site="same-origin") == 200
    assert flush(host="localhost:1") == 200


@pytest.mark.parametrize("nothing", [None, False, "", [], {}])
def test_an_unsupported_field_may_ask_for_nothing(server, nothing):
    fields = {"prompt": "a", "num_inference_steps": 1, "image_path": nothing}
    assert server.http.post("/v1/images/generations", json=fields).status_code == 200


def test_no_url_is_fetched(server):
    with socket.create_server(("127.0.0.1", 0)) as mock:
        url = f"http://127.0.0.1:{mock.getsockname()[1]}/image.png"
        reply = server.http.post("/rollout/generate", json={"prompt": "a", "image_path": [url]})
        assert reply.json()["error"]["param"] == "image_path"
        mock.setblocking(False)
        with pytest.raises(BlockingIOError):
            mock.accept()
