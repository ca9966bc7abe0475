"""The front, called as slime and UniRL call SGLang."""

import base64
import contextlib
import hashlib
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
import torch
from broadcaster import described, training
from test_distributed import GROUP, checksum, halves, trained
from test_payloads import FLAT, Calls, bucket, shared, strategy

import rollflow
from tools.adapters import random_lora
from tools.records import twins
from tools.serving import Served, message, wait_until

COMMAND = [sys.executable, "-m", "rollflow.sglang_server", "--port", "0", "--threads", "1"]
GREEDY = {"max_new_tokens": 4, "temperature": 0, "ignore_eos": True}
TENSORS = "/update_weights_from_tensor"


@contextlib.contextmanager
def fronting(*flags):
    with (
        ThreadPoolExecutor(1) as reader,
        subprocess.Popen([*COMMAND, *flags], stdout=subprocess.PIPE, text=True) as process,
    ):
        try:
            url = reader.submit(process.stdout.readline).result(120).strip()
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as http:
                yield Served(process, httpx.URL(url).port, http)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return twins.build("qwen3", tmp_path_factory.mktemp("twin"))


@pytest.fixture(scope="module")
def front(folder):
    flags = ["--enable-lora", "--enable-memory-saver", "--max-body-bytes", "64MiB"]
    with fronting("--model-path", folder, *flags) as running:
        yield running


def post(front, route, **fields):
    return front.http.post(route, json=fields)


def call(front, route, **fields):
    reply = post(front, route, **fields)
    assert reply.status_code == 200, reply.text
    return reply.json()


def held(front):
    (digest,) = call(front, "/get_weights_checksum").values()
    return digest, front.http.get("/get_weight_version").json()["weight_version"]


def scores(front, **fields):
    fields |= {"input_ids": [1, 2, 3], "sampling_params": GREEDY, "return_logprob": True}
    return call(front, "/generate", **fields)["meta_info"]["output_token_logprobs"]


def inline(value):
    return base64.b64encode(pickle.dumps(value)).decode()


def payload(tensors, **fields):
    return {"serialized_named_tensors": [inline(bucket(tensors))], "load_format": FLAT, **fields}


def join(front, trainer):
    assert call(front, "/init_weights_update_group", **trainer.host(GROUP))["success"]
    assert trainer.finish() == "done"


def broadcast(front, trainer, tensors, *, sent=None, dies=False):
    trainer.broadcast(GROUP, (sent or tensors).values(), dies=dies)
    fields = {"group_name": GROUP, "flush_cache": False, "weight_version": "7"}
    return post(front, "/update_weights_from_distributed", **described(tensors), **fields)


def test_broadcasts_in_a_pause_are_one_commit(front, folder):
    weights, before, old = trained(folder, 1.5), held(front), scores(front)
    with training() as trainer:
        join(front, trainer)
        call(front, "/pause_generation")
        assert front.http.get("/flush_cache").status_code == 200
        for half in halves(weights):
            assert broadcast(front, trainer, half).json()["success"]
            assert trainer.finish() == "done"
        assert held(front) == before
        assert call(front, "/continue_generation")["status"] == "ok"
        call(front, "/destroy_weights_update_group", group_name=GROUP)
    assert held(front) == (checksum(weights), "7") and scores(front) != old


@pytest.mark.parametrize("moment", ["in a bucket", "between buckets", "before a rejoin"])
def test_a_trainer_killed_halfway_leaves_the_old_weights(front, folder, moment):
    (first, second), before = halves(trained(folder, 2)), (held(front), scores(front))
    with training() as trainer:
        join(front, trainer)
        call(front, "/pause_generation")
        assert broadcast(front, trainer, first).json()["success"]
        if moment == "in a bucket":
            refusal = broadcast(front, trainer, second, sent=halves(second)[0], dies=True)
            assert (refusal.status_code, refusal.json()["success"]) == (409, False)
        trainer.kill()
    if moment == "before a rejoin":
        call(front, "/destroy_weights_update_group", group_name=GROUP)
    refusal = post(front, "/continue_generation")
    assert refusal.status_code == 409 and "the old weights serve" in refusal.json()["message"]
    assert (held(front), scores(front)) == before


@pytest.mark.parametrize("restart", ["/pause_generation", "/abort_weight_update"])
def test_a_restarted_sync_commits_only_if_it_sends_all_again(front, folder, restart):
    (stale, rest), before = halves(trained(folder, 5)), held(front)
    call(front, "/pause_generation")
    call(front, TENSORS, **payload(stale))
    call(front, restart)
    call(front, TENSORS, **payload(rest))
    refusal = post(front, "/continue_generation")
    assert refusal.status_code == 409 and "not sent again" in refusal.json()["message"]
    assert held(front) == before

    call(front, "/pause_generation")
    call(front, TENSORS, **payload(stale))
    call(front, restart)
    call(front, TENSORS, **payload(weights := trained(folder, len(restart) / 10)))
    call(front, "/continue_generation")
    assert held(front)[0] == checksum(weights)


def test_an_update_that_was_never_ended_does_not_swallow_later_syncs(front, folder):
    weights, before = trained(folder, 1.2), held(front)
    call(front, "/begin_weight_update")
    call(front, "/pause_generation")
    call(front, TENSORS, **payload(weights))
    refusal = post(front, "/continue_generation")
    assert refusal.status_code == 409 and "/end_weight_update" in refusal.json()["message"]
    assert held(front) == before and len(scores(front)) == 4
    call(front, "/pause_generation")
    call(front, TENSORS, **payload(weights))
    call(front, "/continue_generation")
    assert held(front)[0] == checksum(weights)


def test_the_engines_own_updates_do_not_mix_with_a_pauses_buckets(front, folder):
    (first, second), before = halves(trained(folder, 1.3)), held(front)
    call(front, "/pause_generation")
    call(front, TENSORS, **payload(first))
    assert front.http.post(TENSORS, content=message(second)).status_code == 409
    assert post(front, "/continue_generation").status_code == 409
    assert held(front) == before
    call(front, "/pause_generation")
    call(front, "/update_weights_from_disk", model_path=str(folder), weight_version="disk")
    assert held(front)[1] == "disk"
    call(front, "/continue_generation")


def test_a_colocated_round_through_shared_memory(front, folder):
    weights = trained(folder, 0.5)
    assert front.http.get("/server_info").json()["enable_memory_saver"] is True
    call(front, "/release_memory_occupation")
    call(front, "/resume_memory_occupation", tags=["weights"])
    call(front, "/pause_generation")
    with strategy("file_system"):
        for part in (*halves(weights), {}):
            fields = {"load_format": FLAT, "flush_cache": False, "weight_version": "8"}
            kept = bucket(part)
            call(front, TENSORS, serialized_named_tensors=[shared(kept)], **fields)
    call(front, "/continue_generation")
    call(front, "/resume_memory_occupation", tags=["kv_cache", "cuda_graph"])
    assert held(front) == (checksum(weights), "8") and len(scores(front)) == 4


def test_without_a_pause_a_bucket_commits_itself_unless_an_update_is_open(front, folder):
    weights = trained(folder, 0.7)
    assert call(front, TENSORS, **payload(weights, weight_version=20))["weight_version"] == "20"
    assert held(front) == (checksum(weights), "20")
    first, second = halves(trained(folder, 0.8))
    call(front, "/begin_weight_update")
    call(front, TENSORS, **payload(first))
    assert front.http.post(TENSORS, content=message(second)).status_code == 200
    assert held(front) == (checksum(weights), "20")
    call(front, "/end_weight_update")
    assert held(front) == (checksum(first | second), "21")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"serialized_named_tensors": [inline(Calls(os.getpid))]}, "not a known tensor"),
        ({"serialized_named_tensors": ["", ""]}, "one rank"),
        ({"serialized_named_tensors": [3]}, "cannot be of type"),
        (payload({"lost.weight": torch.ones(2)}), "lost.weight"),
        ({"weight_version": 1.5}, "weight_version"),
        ({"weight_verison": "1"}, "weight_verison"),
        (None, "not JSON"),
    ],
)
def test_one_bad_bucket_drops_the_whole_sync(front, folder, change, words):
    (first, second), before = halves(trained(folder, 4)), held(front)
    call(front, "/pause_generation")
    call(front, TENSORS, **payload(first))
    body = json.dumps(payload(second) | change) if change else "{"
    refusal = front.http.post(TENSORS, content=body, headers={"content-type": "application/json"})
    assert refusal.status_code == 400 and words in refusal.json()["message"]
    assert post(front, TENSORS, **payload(second)).status_code == 409
    assert post(front, "/continue_generation").status_code == 409
    assert held(front) == before and len(scores(front)) == 4


def test_an_adapter_comes_as_tensors(front, folder):
    layer = "model.layers.0.self_attn.q_proj"
    shape = trained(folder, 1)[f"{layer}.weight"].shape
    tensors = random_lora({f"base_model.model.{layer}": shape})
    config, base = {"r": 2, "lora_alpha": 4, "target_modules": ["q_proj"]}, scores(front)
    fields = {"lora_name": "v1", "config_dict": config, "serialized_tensors": inline(tensors)}
    route = "/load_lora_adapter_from_tensors"
    refusal = post(front, route, **fields, expected_checksums=dict.fromkeys(tensors, "0"))
    assert refusal.status_code == 400 and "checksum" in refusal.json()["error_message"]
    sums = {name: hashlib.sha256(tensor.numpy()).hexdigest() for name, tensor in tensors.items()}
    assert list(call(front, route, **fields, expected_checksums=sums)["loaded_adapters"]) == ["v1"]
    with rollflow.connect(front.url) as client:
        client.sync_lora(tensors, "direct", peft_config=config, activate=False)
    assert scores(front) == base != scores(front, lora_path="v1")
    assert scores(front, lora_path="v1") == scores(front, lora_path="direct")


def test_streams_pass_through_and_hanging_up_ends_the_work(front):
    sampling = GREEDY | {"max_new_tokens": 200, "n": 64}
    fields = {"input_ids": [1, 2, 3], "sampling_params": sampling, "stream": True}
    with front.http.stream("POST", "/generate", json=fields) as reply:
        assert next(reply.iter_lines()).startswith("data: {")
    call(front, "/pause_generation")
    with front.send_raw("/generate", fields | {"stream": False}):
        wait_until(lambda: sum(front.load()) > 0)
    wait_until(lambda: sum(front.load()) == 0)
    call(front, "/continue_generation")


@pytest.mark.parametrize("route", ["/pause_generation", "/generate"])
@pytest.mark.parametrize(
    "headers",
    [{"origin": "http://page.example"}, {"sec-fetch-site": "cross-site"}, {"host": "page.example"}],
)
def test_pages_are_refused(front, route, headers):
    assert front.http.post(route, json={}, headers=headers).status_code == 403


def test_a_key_guards_every_route_but_health_and_the_engine_ends_with_the_front():
    with fronting("--api-key", "secret") as front:
        assert front.http.get("/health").status_code == 200
        for route in ("/pause_generation", "/v1/images/generations", TENSORS):
            for wrong in ({}, {"authorization": "Bearer other"}):
                assert front.http.post(route, json={}, headers=wrong).status_code == 401
        front.http.headers["authorization"] = "Bearer secret"
        reply = call(front, "/v1/images/generations", prompt="a circle", response_format="url")
        url = reply["data"][0]["url"]
        assert url.startswith(front.url) and front.http.get(url).content.startswith(b"\x89PNG")
        (engine,) = psutil.Process(front.process.pid).children()
        front.process.send_signal(signal.SIGTERM)
        assert front.process.wait(60) == 0 and not engine.is_running()


def test_neither_a_paused_request_nor_a_join_holds_up_a_stop():
    with (
        fronting("--dtype", "float16", "--drain-timeout", "600") as front,
        socket.create_server(("127.0.0.1", 0)) as silent,
    ):
        assert front.http.get("/server_info").json()["dtype"] == "float16"
        call(front, "/pause_generation")
        group = {"master_address": "127.0.0.1", "master_port": silent.getsockname()[1]}
        group |= {"rank_offset": 1, "world_size": 2, "backend": "gloo"}
        silent.settimeout(60)
        with (
            front.send_raw("/v1/images/generations", {"prompt": "a circle"}),
            front.send_raw("/init_weights_update_group", group),
            silent.accept()[0],
        ):
            wait_until(lambda: sum(front.load()) > 0)
            front.process.terminate()
            assert front.process.wait(60) == 0


def test_the_front_ends_with_its_engine():
    with fronting() as front:
        (engine,) = psutil.Process(front.process.pid).children()
        engine.kill()
        assert front.process.wait(60) == 1


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--host 0.0.0.0", "--allow-unauthenticated-control"),
        ("--max-rowz 1", "--max-rows"),
        ("--config keyed.toml", "--api-key or ROLLFLOW_API_KEY"),
    ],
)
def test_a_wrong_start_says_why(flags, words, tmp_path):
    (tmp_path / "keyed.toml").write_text('api_key = "secret"')
    run = {"capture_output": True, "text": True, "timeout": 120, "cwd": tmp_path}
    done = subprocess.run([*COMMAND, *flags.split()], **run)
    assert done.returncode == 2 and words in done.stderr and "Traceback" not in done.stderr
