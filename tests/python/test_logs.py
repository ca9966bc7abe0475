"""What a server logs, what it never logs, and how that reaches Python."""

import json
import logging
import subprocess
import sys

import httpx
import pytest
from conftest import BINARY
from safetensors.torch import load_file

import rollflow
from tools.serving import wait_until

SECRET = "zanzibar"
WEIGHTS = "assets/demo/transformer/diffusion_pytorch_model.safetensors"


@pytest.fixture
def serve():
    processes = []

    def start(*flags):
        command = [BINARY, "serve", "--port", "0", "--api-key", f"key-{SECRET}", *flags]
        processes.append(subprocess.Popen(command, stdout=-1, stderr=-1, text=True))
        return processes[-1], processes[-1].stdout.readline().strip()

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def log_of(process):
    process.terminate()
    return process.communicate(timeout=60)[1]


def test_a_servers_life_is_logged_without_prompts_or_keys(serve, pytestconfig):
    process, url = serve("--log-format", "json", "--log-level", "debug")
    with rollflow.connect(url, api_key=f"key-{SECRET}") as client:
        client.rollout(f"a {SECRET}", steps=2, negative_prompts=[SECRET], id=SECRET)
        weights = load_file(pytestconfig.rootpath / WEIGHTS)
        client.sync_weights(weights, channel="http")
        client.sleep()
        client.wake()
    headers = {"Authorization": f"Bearer key-{SECRET}"}
    with httpx.Client(base_url=url, headers=headers, trust_env=False) as http:
        assert http.get(f"/{SECRET}?{SECRET}").status_code == 404
        assert http.request(SECRET.upper(), "/v1/models").status_code == 405
        body = {"prompt": SECRET, "size": SECRET}
        assert http.post("/v1/images/generations", json=body).status_code == 400
        assert http.get("/v1/models", headers={"Authorization": SECRET}).status_code == 401

    log = log_of(process)
    assert SECRET not in log.lower()
    records = [json.loads(line) for line in log.splitlines()]
    routine = ("request", "ran an encoder")
    events = [record["message"] for record in records if record["message"] not in routine]
    start = ["listening", "loading", "loaded", "ready"]
    assert events == [*start, "weight commit", "sleep", "wake", "shutting down"]
    by_message = {record["message"]: record for record in records}
    assert by_message["loading"]["device"] == "cpu"
    assert by_message["weight commit"]["weight_version"] == "1"
    requests = [(r["route"], r["status"]) for r in records if r["message"] == "request"]
    assert requests[-4:] == [
        ("other", 404),
        ("/v1/models", 405),
        ("/v1/images/generations", 400),
        ("/v1/models", 401),
    ]


@pytest.mark.parametrize("flags, lines", [([], 1), (["--log-level", "warning"], 0)])
def test_a_request_is_one_line_of_text_and_a_probe_none(serve, flags, lines):
    process, url = serve(*flags)
    with httpx.Client(base_url=url, trust_env=False) as http:
        http.get("/health"), http.get("/v1/models"), http.get("/v1/videos")
    log = log_of(process)
    assert log.count("info: request ") == lines
    assert log.count("Z info: request method=GET route=/v1/videos status=401 seconds=") == lines


@pytest.mark.parametrize("line", ["replay absent", "rollout absent -o t", "serve --max-rows 0"])
def test_early_errors_are_json_too(line, tmp_path):
    command = [BINARY, *line.split(), "--log-format", "json"]
    done = subprocess.run(command, capture_output=True, cwd=tmp_path)
    assert (done.returncode, json.loads(done.stderr)["level"]) == (2, "error")


def test_a_log_that_nobody_reads_does_not_stall_the_server(serve):
    _, url = serve()
    with httpx.Client(base_url=url, trust_env=False) as http:
        # Several times what a pipe holds.
        assert {http.get("/v1/videos").status_code for _ in range(2000)} == {401}


def test_an_engines_log_reaches_logging(caplog):
    with caplog.at_level(logging.INFO, "rollflow"), rollflow.Engine(log_level=20) as engine:
        engine.sleep()
        wait_until(lambda: any(text.startswith("sleep ") for text in caplog.messages))
    (loading,) = (record for record in caplog.records if record.message.startswith("loading "))
    assert (loading.name, loading.levelno) == ("rollflow", logging.INFO)
    assert loading.fields["device"] == "cpu"


def test_a_script_that_sets_up_no_logging_sees_the_device_and_no_requests():
    code = "import rollflow\nwith rollflow.Engine() as engine: engine.rollout('a', steps=1)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True)
    assert done.returncode == 0
    assert b"device=cpu" in done.stderr and b"request" not in done.stderr
