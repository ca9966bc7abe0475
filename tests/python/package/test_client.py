"""Starting, attaching, errors, and the asyncio twin."""

import asyncio
import http.server
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

import rollflow
from rollflow import errors
from tools.serving import wait_until

SMALL = {"steps": 2, "cfg_scale": 1, "seed": 0}
ENDLESS = {"steps": 1000, "samples_per_prompt": 256, "keep": []}


@pytest.fixture(scope="module")
def engine():
    with rollflow.Engine() as running:
        yield running


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def running(engine):
    return engine.get("/v1/loads")["loads"][0]["num_running_reqs"]


def test_an_engine_is_private_and_its_key_is_not_on_show(engine):
    server = psutil.Process(engine.pid)
    assert engine.url.startswith("http://127.0.0.1:")
    assert engine.api_key not in f"{server.cmdline()} {server.environ()}"
    with pytest.raises(errors.NotAllowed):
        rollflow.connect(engine.url)


def test_closing_or_dropping_an_engine_stops_it():
    with rollflow.Engine() as closed:
        dropped = rollflow.Engine().pid
    assert is_gone(closed.pid) and is_gone(dropped)
    closed.close()
    with pytest.raises(errors.Unavailable, match="closed"):
        closed.wake()


def test_its_asyncio_twin_keeps_an_engine_running():
    twin = rollflow.Engine(device=torch.device("cpu"), dtype=torch.float16).aio
    assert asyncio.run(twin.get("/server_info"))["dtype"] == "f16"
    with pytest.raises(errors.InvalidRequest, match="seed cannot be sent"):
        asyncio.run(twin.rollout("a", seed=object()))


def test_it_outlives_its_thread_and_a_fork_but_not_its_killed_owner():
    script = """
import os, sys, time, rollflow
from concurrent.futures import ThreadPoolExecutor
with ThreadPoolExecutor() as pool:
    engine = pool.submit(rollflow.Engine).result()
if not os.fork():
    sys.exit(engine.close())
os.wait()
if not (lingering := os.fork()):
    time.sleep(120)
    os._exit(0)
time.sleep(0.5)
print(engine.pid, lingering, engine.weight_version(), flush=True)
time.sleep(120)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as owner:
        server, lingering, version = map(int, owner.stdout.readline().split())
        owner.kill()
        try:
            wait_until(lambda: is_gone(server))
        finally:
            os.kill(lingering, signal.SIGKILL)
    assert version == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model": "/no/such/folder"}, "/no/such/folder"),
        ({"threads": 0}, "threads must be a whole number"),
        ({"quantization": "awq"}, "quantization must be one of none, fp8, int8"),
        ({"thraeds": 1, "strict_config": True}, "did you mean `threads`"),
        ({"binary": "/no/such/binary"}, "cannot be run"),
        ({"binary": "false"}, "status 1"),
    ],
)
def test_a_failed_start_is_raised_with_its_cause(options, cause):
    with pytest.raises(errors.StartFailed, match=cause):
        rollflow.Engine(**options)


def test_a_start_has_a_deadline(tmp_path):
    (silent := tmp_path / "silent").write_text("#!/bin/sh\nexec sleep 60\n")
    silent.chmod(0o700)
    with pytest.raises(errors.StartFailed, match="not ready in 0.2 s"):
        rollflow.Engine(binary=silent, start_timeout=0.2)


def test_keywords_win_over_variables_and_files_and_a_stray_one_warns(monkeypatch, tmp_path):
    (file := tmp_path / "a.toml").write_text("max_rows = 5\nmax_steps = 6\nport = 1")
    monkeypatch.setenv("ROLLFLOW_MAX_ROWS", "7")
    monkeypatch.setenv("ROLLFLOW_API_KEY", "another")
    with pytest.warns(UserWarning, match="attention_backend"):
        engine = rollflow.Engine(model_path="demo", config=file, max_rows=8, attention_backend="a")
    info = engine.get("/server_info")
    assert (info["max_rows"], info["max_steps"]) == (8, 6)


@pytest.mark.parametrize("info", [{"version": "0.5.19"}, {"rollflow_protocol": 2}, "<html>"])
def test_another_kind_of_server_fails_at_connect(info):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(info).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as mock:
        threading.Thread(target=mock.handle_request, daemon=True).start()
        with pytest.raises(errors.Mismatch, match=str(mock.server_port)):
            rollflow.connect(f"127.0.0.1:{mock.server_port}")


def test_connect_checks_what_is_expected_and_names_an_absent_server(engine):
    rollflow.connect(engine.url, api_key=engine.api_key, model="demo", enable_lora=False)
    with pytest.raises(errors.Mismatch, match="enable_lora=False, not True"):
        rollflow.connect(engine.url, api_key=engine.api_key, enable_lora=True)
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        port = unheard.getsockname()[1]
        with pytest.raises(errors.Unavailable, match=str(port)):
            rollflow.connect(f"http://127.0.0.1:{port}", wait=0.3)


@pytest.mark.parametrize(
    ("fields", "kind", "text"),
    [
        ({"guidance_scale": 3}, errors.InvalidRequest, "cfg_scale"),
        ({"cfg_scale": float("nan")}, errors.InvalidRequest, "JSON"),
        ({"initial_latents": [np.zeros(2), np.zeros(3)]}, errors.InvalidRequest, "initial_latents"),
        ({"conditions": np.zeros(2)}, errors.InvalidRequest, "dictionary"),
        ({"lora": [{"name": "absent"}]}, errors.NotFound, "absent"),
        ({"samples_per_prompt": 20_000}, errors.TooLarge, "max_rows"),
    ],
)
def test_errors_are_typed_and_cross_processes(engine, fields, kind, text):
    with pytest.raises(kind, match=text) as caught:
        engine.rollout("a", **fields)
    again = pickle.loads(pickle.dumps(caught.value))
    assert (type(again), again.args, vars(again)) == (kind, caught.value.args, vars(caught.value))


def test_sleep_is_whatever_the_server_says(engine):
    other = rollflow.connect(engine.url, api_key=engine.api_key)
    before = engine.rollout("a red circle", **SMALL)
    for tags in (None, [], "weights"):
        other.sleep(tags)
        assert engine.is_sleeping()
        with pytest.raises(errors.WrongState, match="asleep"):
            engine.rollout("a")
        engine.wake([])
        assert not other.is_sleeping()
    with pytest.raises(errors.InvalidRequest):
        engine.sleep(["nonsense"])
    assert np.array_equal(engine.rollout("a red circle", **SMALL).latents, before.latents)


def test_threads_and_tasks_get_the_lone_answers(engine):
    prompts = ["a red circle", "a blue square", "a green triangle"]
    alone = [engine.rollout(prompt, sde={}, **SMALL) for prompt in prompts]

    async def together():
        made = await asyncio.gather(*(engine.aio.rollout(p, sde={}, **SMALL) for p in prompts))
        assert (await engine.aio.replay(made[0])).drift.max == 0
        return made

    with ThreadPoolExecutor() as pool:
        threaded = list(pool.map(lambda p: engine.rollout(p, sde={}, **SMALL), prompts))
    for others in (threaded, asyncio.run(together()), asyncio.run(together())):
        assert all(np.array_equal(a.pixels, b.pixels) for a, b in zip(alone, others, strict=True))


def test_a_cancelled_or_timed_out_call_ends_its_work(engine):
    async def cancel():
        task = asyncio.create_task(engine.aio.rollout("a", **ENDLESS))
        await asyncio.to_thread(wait_until, lambda: running(engine) == 1)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(cancel())
    wait_until(lambda: running(engine) == 0)
    with pytest.raises(errors.Timeout):
        rollflow.connect(engine.url, api_key=engine.api_key, timeout=0.3).rollout("a", **ENDLESS)
    wait_until(lambda: running(engine) == 0)


def test_tensors_are_taken_as_people_have_them(engine):
    noise = torch.randn(1, 16, 16, 4).bfloat16().permute(0, 3, 1, 2).requires_grad_()
    values = noise.detach().double().numpy()
    for form in (noise, list(noise), values, values.astype(">f4"), values.tolist()):
        made = engine.rollout(("a",), initial_latents=form, sigmas=torch.tensor([1, 0.5, 0]))
        assert np.array_equal(made.latents[:, 0], values)
    image = made.images()[0]
    edits = [
        engine.rollout("a", image=form, strength=np.float32(0.5), **SMALL)
        for form in ([image.convert("RGBA")], made.pixels[:, 0])
    ]
    assert np.array_equal(edits[0].pixels, edits[1].pixels)
