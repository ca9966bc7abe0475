"""Whatever is sent and however its clients behave, the server stays within two budgets."""

import base64
import contextlib
import io
import json
import select
from functools import partial

import httpx
import pytest
from conftest import BINARY
from load_support import REFUSALS, at_once, language_model, linux_only, within_budget
from PIL import Image

from tools.memory_cap import MIB, capped, reserved_bytes
from tools.records import twins
from tools.serving import read_status, replay_drift, wait_until
from tools.soak.neglect import neglected

pytestmark = linux_only

SIBLINGS = {"width": 256, "height": 256}
CHAT = [{"role": "user", "content": "a"}]


@pytest.fixture(scope="module")
def language(tmp_path_factory):
    return language_model(tmp_path_factory.mktemp("language"))


def test_unread_replies_hold_the_queue_back_and_keep_no_small_request_out():
    large = {"prompts": ["a"], "samples_per_prompt": 90, "steps": 1, "cfg_scale": 1} | SIBLINGS
    large |= {"shared_noise": True, "pixel_dtype": "f32"}
    small = {"prompts": ["a"], "steps": 1, "width": 16, "height": 16}
    with within_budget(128) as served, contextlib.ExitStack() as stack:
        served.http.post("/pause_generation", json={"mode": "in_place"})
        unread = [stack.enter_context(served.send_raw("/v1/rollouts", large)) for _ in range(20)]
        wait_until(lambda: served.load() == (0, 20))
        served.http.post("/continue_generation")
        for waiting in (19, 18, 17):
            (answered,) = select.select(unread, [], [], 60)[0]
            assert served.http.post("/v1/rollouts", json=small).status_code == 200
            assert served.load() == (0, waiting) and reserved_bytes(served) > 75 * MIB
            unread.remove(answered)
            answered.close()


def test_replies_that_cannot_fit_are_refused_on_every_route_for_text(language):
    scored = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 20}
    biases = {str(token): 1 for token in range(433)}
    chat = {"messages": CHAT, "n": 60, "max_tokens": 500, "logprobs": True, "top_logprobs": 20}
    requests = [
        ("/v1/completions", {"prompt": [5] * 2000, "n": 4096, "return_token_ids": True}),
        ("/v1/completions", {"prompt": [5] * 2000, "n": 4096, "echo": True, "stream": True}),
        (
            "/v1/completions",
            {"prompt": [[5]] * 1024, "logit_bias": biases, "stop": ["a" * 999] * 200},
        ),
        ("/v1/chat/completions", chat),
        (
            "/generate",
            {"text": "a", "rid": "x" * 32_000, "sampling_params": {"n": 4096, "max_new_tokens": 1}},
        ),
        ("/generate", {"input_ids": [[5] * 500] * 200} | scored),
        ("/generate", {"text": "a", "sampling_params": {"n": 4096, "max_new_tokens": 4000}}),
        ("/v1/rollouts", {"input_ids": [[5] * 4000], "samples_per_prompt": 16384}),
        ("/tokenize", {"prompt": "ab " * 1_400_000}),
        ("/detokenize", {"tokens": [5] * 400_000}),
    ]
    with within_budget(64, "--model", language, "--max-total-tokens", 8192) as served:
        for route, body in requests:
            reply = served.http.post(route, json=body)
            assert reply.status_code == 413 and "memory_budget_bytes" in reply.text, route


def test_the_largest_replies_for_text_that_are_taken_fit(language):
    chat = {"messages": CHAT, "max_tokens": 100, "logprobs": True, "top_logprobs": 20}
    requests = [
        (
            "/v1/completions",
            {"prompt": [5] * 2000, "max_tokens": 1, "return_token_ids": True},
            1100,
        ),
        ("/v1/chat/completions", chat | {"ignore_eos": True}, 220),
    ]
    with within_budget(64, "--model", language, "--max-total-tokens", 32768) as served:
        for route, body, count in requests:
            assert served.http.post(route, json=body | {"n": count * 5 // 4}).status_code == 413
            reply = served.http.post(route, json=body | {"n": count, "seed": 1}).json()
            alone = served.http.post(route, json=body | {"seed": reply["choices"][-1]["seed"]})
            assert alone.json()["choices"][0] == reply["choices"][-1] | {"index": 0}


def test_image_routes_count_what_their_replies_are_made_through():
    group = {"prompt": "a", "num_inference_steps": 1, "guidance_scale": 1}
    with within_budget(64) as served:
        # One seed for all, so that the samples cost memory and no work.
        def ask(route, count_name, count, **fields):
            body = group | fields | {count_name: count, "seed": [1] * count}
            return served.http.post(route, json=body).status_code

        rollout = ("/rollout/generate", "num_outputs_per_prompt")
        assert [ask(*rollout, count, rollout_sde_type="ode") for count in (900, 350)] == [413, 200]
        images = ("/v1/images/generations", "n")
        assert [ask(*images, count, **SIBLINGS) for count in (150, 60)] == [413, 200]
        assert ask(*images, 150, stream=True, **SIBLINGS) == 413
        assert ask(*images, 1, width=1024, height=1024) in (400, 413)


@pytest.mark.parametrize("route", ["/generate", "/v1/rollouts"])
def test_large_bodies_of_token_ids_take_about_their_size(start, language, route):
    served = start(f"--model {language}")
    body = json.dumps({"input_ids": [[5] * 5_700_000]}, separators=",:").encode()
    with capped(served, 3 * 8 * len(body)):
        replies = at_once(8, lambda: served.http.post(route, content=body))
    assert all("context length" in reply.text for reply in replies)


def test_no_route_parses_json_that_cannot_fit(language):
    nested = json.dumps({"prompt": "a", "user": [[]] * 2_000_000}, separators=",:").encode()
    message = len(nested).to_bytes(8, "little") + nested
    with within_budget(32, "--model", language, "--enable-lora") as served:
        routes = served.http.get("/openapi.json").json()["paths"]
        for route, methods in routes.items():
            for method in {"post", "put"} & methods.keys():
                body = message if method == "put" else nested
                path = route.replace("{name}", "a")
                replies = at_once(3, partial(served.http.request, method, path, content=body))
                statuses = [reply.status_code for reply in replies]
                # These two read no body.
                is_blind = route in ("/flush_cache", "/load_lora_adapter_from_tensors")
                assert is_blind or set(statuses) <= REFUSALS, route


def impatiently(served, route, **request):
    """Five clients that give up and try again, and then one that waits."""

    def retry():
        for _ in range(3):
            with contextlib.suppress(httpx.TimeoutException):
                served.http.post(route, timeout=0.15, **request)

    at_once(5, retry)
    return served.http.post(route, **request)


def test_decoding_keeps_its_turn_and_its_memory_when_its_client_leaves():
    file = io.BytesIO()
    Image.new("RGB", (3000, 2400), "red").save(file, "JPEG")
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    body = {"prompt": "a", "image": url, "num_inference_steps": 2}
    with within_budget(64) as served:
        assert impatiently(served, "/v1/images/edits", json=body).status_code == 200


def test_tokenizing_keeps_its_turn_and_its_memory_when_its_client_leaves(language):
    with within_budget(64, "--model", language) as served:
        assert impatiently(served, "/tokenize", json={"prompt": "ab " * 100_000}).status_code == 200


def test_videos_that_nobody_fetches_stay_within_a_share_of_the_budget(tmp_path):
    with within_budget(32, "--model", twins.build("wan2.1-1.3b", tmp_path)) as served:
        assert served.http.get("/server_info").json()["video_store_bytes"] == 4 * MIB
        video = {
            "prompt": "a " * 16_000,
            "size": "16x16",
            "num_frames": 1,
            "num_inference_steps": 1,
        }
        video |= {"guidance_scale": 1, "max_sequence_length": 8}
        made = [served.http.post("/v1/videos", json=video).json()["id"] for _ in range(90)]
        wait_until(
            lambda: served.http.get(f"/v1/videos/{made[-1]}").json()["status"] == "completed"
        )
        assert served.http.get(f"/v1/videos/{made[0]}").status_code == 404
        too_long = {"prompt": "a", "size": "512x512", "num_frames": 81}
        assert served.http.post("/v1/videos", json=too_long).status_code == 413


def test_a_trajectory_that_fits_the_budget_can_be_replayed():
    group = {"prompts": ["a"], "samples_per_prompt": 30, "steps": 2, "cfg_scale": 1} | SIBLINGS
    group |= {"seeds": [1] * 30, "sde": {}, "pixel_dtype": "f32"}
    with within_budget(48) as served:
        trajectory = served.http.post("/v1/rollouts", json=group).raise_for_status().content
        assert len(trajectory) > 25 * MIB
        assert replay_drift(served, trajectory) == 0


def test_idle_connections_do_not_keep_the_buffers_of_large_requests(language):
    body = {"tokens": [5]}
    padded = json.dumps(body).encode() + b" " * 300_000
    with within_budget(32, "--model", language) as served, contextlib.ExitStack() as stack:
        for _ in range(500):
            connection = served.send_partial("/detokenize", padded, len(padded))
            stack.enter_context(connection)
            assert read_status(connection) == 200


def test_the_memory_of_a_call_is_linear_in_its_prompts_and_biases(start, language):
    served = start(f"--model {language} --threads 1")

    def cost(prompts, biases):
        params = {"max_new_tokens": 1, "logit_bias": {str(token): 1 for token in range(biases)}}
        body = {"input_ids": [[5]] * prompts, "sampling_params": [params] * prompts}
        with served.send_raw("/generate", body):
            wait_until(lambda: served.load() == (0, prompts))
            held = reserved_bytes(served)
        wait_until(lambda: reserved_bytes(served) == 0)
        return held

    served.http.post("/pause_generation", json={"mode": "in_place"})
    base = cost(100, 40)
    assert 9 * base < cost(1000, 40) < 11 * base and cost(100, 400) < 11 * base


def test_clients_that_never_read_trickle_or_retry_leave_nothing_behind(language):
    with neglected(BINARY, language) as rounds:
        assert all(next(rounds).statuses.keys() >= {200, 408} for _ in range(2))
