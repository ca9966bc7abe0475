"""Two engines behind the `sglang-router` package."""

import contextlib
import json
import subprocess
import sys

import httpx
import pytest
from conftest import BINARY, SMOL
from openai import OpenAI
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from tools.serving import free_port, serving, wait_until

CHAT = {"model": SMOL, "messages": [{"role": "user", "content": "Name a colour."}]}
CHAT |= {"max_tokens": 6, "temperature": 0}


@pytest.fixture(scope="module")
def engines(smol_folder):
    flags = ("--model", smol_folder, "--served-model-name", SMOL, "--threads", "1")
    flags += ("--max-total-tokens", "2048")
    with serving(BINARY, *flags) as first, serving(BINARY, *flags) as second:
        yield first, second


@pytest.fixture(scope="module")
def router(engines):
    """One engine is named at the start, and the other registers as a launcher would do it."""
    port = str(free_port())
    command = [sys.executable, "-m", "sglang_router.launch_router", "--policy", "round_robin"]
    command += ["--host", "127.0.0.1", "--port", port, "--worker-urls", engines[0].url]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]

    def healthy():
        assert process.poll() is None
        with contextlib.suppress(httpx.TransportError):
            return sum(worker["is_healthy"] for worker in http.get("/workers").json()["workers"])

    with (
        subprocess.Popen(command) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as http,
    ):
        try:
            wait_until(lambda: healthy() == 1, 120)
            http.post("/workers", json={"url": engines[1].url}).raise_for_status()
            wait_until(lambda: healthy() == 2, 120)
            yield http
        finally:
            process.kill()


def replies(engine, route):
    families = text_string_to_metric_families(engine.http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return sum(
        sample.value
        for sample in samples
        if sample.name.endswith("_total") and sample.labels.get("route") == route
    )


def test_generate_reaches_both_engines_and_keeps_its_log_probs(router, engines):
    sampling = {"max_new_tokens": 6, "sampling_seed": 3}
    fields = {"text": "The sky is", "sampling_params": sampling, "return_logprob": True}
    routed = [router.post("/generate", json=fields).raise_for_status().json() for _ in range(4)]
    assert [replies(engine, "/generate") for engine in engines] == [2, 2]
    direct = engines[0].http.post("/generate", json=fields).json()
    for reply in routed:
        assert reply["text"] == direct["text"] != ""
        scores = reply["meta_info"]["output_token_logprobs"]
        assert scores == direct["meta_info"]["output_token_logprobs"]
    with router.stream("POST", "/generate", json=fields | {"stream": True}) as stream:
        *_, last, end = filter(None, stream.iter_lines())
    assert (json.loads(last[5:])["text"], end) == (direct["text"], "data: [DONE]")


def test_chat_reaches_both_engines_whole_and_streamed(router, engines):
    chat = OpenAI(base_url=f"{router.base_url}/v1", api_key="unused", max_retries=0).chat
    whole = chat.completions.create(**CHAT).choices[0].message.content
    chunks = chat.completions.create(**CHAT, stream=True)
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)
    assert [replies(engine, "/v1/chat/completions") for engine in engines] == [1, 1]
    direct = engines[0].http.post("/v1/chat/completions", json=CHAT).json()
    assert whole == streamed == direct["choices"][0]["message"]["content"] != ""


def test_completions_pass_through(router, engines):
    fields = {"model": SMOL, "prompt": "The sky is", "max_tokens": 4, "seed": 1}
    made = (
        client.post("/v1/completions", json=fields).json() for client in (router, engines[0].http)
    )
    routed, direct = (reply["choices"] for reply in made)
    assert routed == direct
