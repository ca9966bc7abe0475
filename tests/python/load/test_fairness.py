"""Small requests get their turn, stops are quick, and the server says what state it is in."""

import contextlib
import json
import resource
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from conftest import BINARY
from load_support import language_model, linux_only

from tools.memory_cap import reserved_bytes
from tools.records import twins
from tools.serving import read_status, serving, wait_until

ENDLESS = {"max_new_tokens": 4000, "ignore_eos": True}
QUICK = {"prompts": ["a"], "steps": 1, "width": 16, "height": 16}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    model = language_model(tmp_path_factory.mktemp("language"))
    with serving(BINARY, "--model", str(model)) as served:
        yield served


def prompt(number, length=20):
    return [5 + number % 400, 5 + number // 400] + [7] * length


def test_a_call_at_the_stated_limit_is_served_while_another_runs(text):
    with text.send_raw("/generate", {"input_ids": prompt(0), "sampling_params": ENDLESS}):
        wait_until(lambda: text.load() == (1, 0))
        prompts = [prompt(number, 1) for number in range(1024)]
        call = {"input_ids": prompts, "sampling_params": {"max_new_tokens": 1}}
        assert len(text.http.post("/generate", json=call).raise_for_status().json()) == 1024
        reply = text.http.post("/v1/completions", json={"prompt": prompts, "max_tokens": 1})
        assert len(reply.raise_for_status().json()["choices"]) == 1024
    wait_until(lambda: text.load() == (0, 0))


def test_an_abort_ends_one_prompt_of_a_call_and_leaves_the_other(text):
    params = [ENDLESS, {"max_new_tokens": 5, "ignore_eos": True}]
    call = {"input_ids": [prompt(0), prompt(1)], "rid": ["a", "b"], "sampling_params": params}
    with ThreadPoolExecutor(1) as pool:
        text.http.post("/pause_generation", json={"mode": "in_place"})
        reply = pool.submit(text.http.post, "/generate", json=call)
        wait_until(lambda: text.load() == (0, 2))
        text.http.post("/abort_request", json={"rid": "a"}).raise_for_status()
        text.http.post("/continue_generation")
        reasons = [row["meta_info"]["finish_reason"]["type"] for row in reply.result().json()]
    assert reasons == ["abort", "length"]


@pytest.mark.parametrize("abort", [{"rid": "mine"}, {"abort_all": True}])
def test_an_abort_reaches_a_request_that_is_still_being_read(server, abort):
    body = json.dumps(QUICK | {"id": "mine"}).encode()
    wait_until(lambda: reserved_bytes(server) == 0)
    with server.send_partial("/v1/rollouts", body[:-1], len(body)) as connection:
        wait_until(lambda: reserved_bytes(server) > 0)
        server.http.post("/abort_request", json=abort).raise_for_status()
        connection.sendall(body[-1:])
        assert read_status(connection) == 409
    assert server.http.post("/v1/rollouts", content=body).status_code == 200


def test_tokenizing_leaves_threads_for_control_calls_and_small_requests(text):
    large = {"text": ["ab " * 2000] * 20, "sampling_params": {"max_new_tokens": 1}}
    with contextlib.ExitStack() as stack:
        for _ in range(48):
            stack.enter_context(text.send_raw("/generate", large))
        small = {"input_ids": prompt(0), "sampling_params": {"max_new_tokens": 2}}
        text.http.post("/generate", json=small).raise_for_status()
        text.http.post("/abort_request", json={"rid": "nobody"}).raise_for_status()
        assert sum(text.load()) < 32 * 20
    wait_until(lambda: reserved_bytes(text) == 0)


def test_work_stops_within_a_batch_that_would_take_hours(start, tmp_path):
    served = start(f"--model {twins.build('klein-4b', tmp_path)} --drain-timeout 0.2")
    huge = {"id": "huge", "prompts": ["a"], "width": 8192, "height": 8192, "shift": 3}
    process = psutil.Process(served.process.pid)

    def running():
        connection = served.send_raw("/v1/rollouts", huge)
        used = sum(process.cpu_times()[:2])
        wait_until(lambda: served.load() == (1, 0) and sum(process.cpu_times()[:2]) > used + 0.5)
        return connection

    stops = [
        [("/abort_request", {"rid": "huge"})],
        [("/pause_generation", {}), ("/continue_generation", {})],
        [("/sleep", {"mode": "abort"}), ("/wake_up", {})],
    ]
    for calls in stops:
        with running() as connection:
            for route, body in calls:
                served.http.post(route, json=body).raise_for_status()
            assert read_status(connection) == 409
    running().close()
    served.http.post("/v1/rollouts", json=QUICK).raise_for_status()
    assert served.counter("batches") == 1
    with running() as connection:
        served.process.send_signal(signal.SIGTERM)
        assert read_status(connection) == 409
    assert served.process.wait(60) == 0


def test_an_upload_that_trickles_gets_408_and_frees_its_room(start):
    served = start("--client-timeout 0.5 --max-body-bytes 1MiB")
    with served.send_partial("/v1/rollouts", b" " * 1_000_000, 1 << 20) as connection:
        for _ in range(8):
            time.sleep(0.1)
            connection.sendall(b" ")
        connection.settimeout(0.3)
        assert read_status(connection) == 408
        padded = '{"prompts": ["a"], "steps": 1}' + " " * 500_000
        assert served.http.post("/v1/rollouts", content=padded).status_code == 200


def test_an_engine_that_is_falling_asleep_is_not_ready(start):
    served = start()
    endless = {"prompts": ["a"], "steps": 1000, "samples_per_prompt": 64, "keep": []}

    def state():
        ready = served.http.get("/ready").status_code
        assert ("rollflow_ready 1\n" in served.http.get("/metrics").text) == (ready == 200)
        return served.http.get("/server_info").json()["state"], ready

    assert state() == ("ready", 200)
    with served.send_raw("/v1/rollouts", endless):
        wait_until(lambda: served.load() == (1, 0))
        sleep = served.send_raw("/sleep", {})
        wait_until(lambda: served.http.post("/v1/rollouts", json=QUICK).status_code == 409)
        assert state() == ("falling_asleep", 503)
        assert served.http.get("/is_sleeping").json() == {"is_sleeping": False}
    with sleep:
        assert read_status(sleep) == 200 and state() == ("asleep", 503)


@linux_only
def test_more_clients_than_descriptors_are_all_answered(tmp_path):
    limited = tmp_path / "limited"
    limited.write_text(f'#!/bin/sh\nulimit -n 256\nexec {BINARY} "$@"\n')
    limited.chmod(0o755)
    with serving(limited) as served, contextlib.ExitStack() as stack:
        for _ in range(300):
            connection = stack.enter_context(served.send_raw("/v1/rollouts", QUICK))
            assert read_status(connection) == 200
        # With none left for its own files, it still works on the connections that it has.
        stack.close()
        wait_until(lambda: psutil.Process(served.process.pid).num_fds() < 50)
        served.http.get("/health").raise_for_status()
        psutil.Process(served.process.pid).rlimit(resource.RLIMIT_NOFILE, (3, 256))
        assert served.http.post("/v1/rollouts", json=QUICK).status_code == 200
        for route in ("/metrics", "/v1/loads?include=memory", "/health_generate"):
            assert served.http.get(route).status_code == 200
        assert served.http.post("/sleep").status_code == 503
        assert served.http.get("/ready").status_code == 200
