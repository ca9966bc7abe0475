"""OpenAI's and SGLang's clients, and our own routes, against the real binary."""

import base64
import io
import json
import subprocess
import sys
from pathlib import Path

import msgpack
import numpy as np
import openai
import pytest
import torch
from PIL import Image
from prometheus_client.openmetrics.parser import text_string_to_metric_families
from safetensors.torch import load, save

from tools.records import pipelines
from tools.serving import header

PROMPT = "a red circle"


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)


@pytest.fixture(scope="module")
def pipe():
    return pipelines.load(Path(__file__).parents[2] / "assets/demo")


def decode_image(b64):
    return Image.open(io.BytesIO(base64.b64decode(b64)))


def test_openai_makes_images_whose_seeds_make_them_again(client):
    assert [model.id for model in client.models.list()] == ["demo"]
    assert client.models.retrieve("demo").id == "demo"
    habits = {"size": "auto", "quality": "high", "style": "vivid", "user": "u", "moderation": "low"}
    reply = client.images.generate(prompt=PROMPT, model="demo", n=3, background="auto", **habits)
    assert (reply.size, reply.output_format) == ("64x64", "png")
    assert len({item.b64_json for item in reply.data}) == 3
    for item in reply.data:
        again = client.images.generate(prompt=PROMPT, extra_body={"seed": item.seed})
        assert again.data[0].b64_json == item.b64_json


def test_guidance_scale_and_a_cpu_generator_mean_what_they_do_in_diffusers(client, pipe):
    settings = {"guidance_scale": 3.5, "num_inference_steps": 5, "negative_prompt": "a square"}
    extra = settings | {"seed": 7, "generator_device": "cpu"}
    ours = decode_image(
        client.images.generate(prompt=PROMPT, size="48x32", extra_body=extra).data[0].b64_json
    )
    theirs = pipe(
        PROMPT, width=48, height=32, generator=torch.Generator().manual_seed(7), **settings
    )
    assert np.abs(np.asarray(ours).astype(int) - np.asarray(theirs.images[0])).max() <= 1


@pytest.mark.parametrize("kind", ["png", "jpeg", "webp"])
def test_a_url_serves_the_image(server, client, kind):
    settings = {"prompt": PROMPT, "n": 2, "output_format": kind, "extra_body": {"seed": 1}}
    inline = client.images.generate(**settings).data[1].b64_json
    served = server.http.get(client.images.generate(response_format="url", **settings).data[1].url)
    assert served.headers["content-type"] == f"image/{kind}"
    assert served.content == base64.b64decode(inline)
    assert decode_image(inline).format == kind.upper()


def test_the_store_of_images_is_bounded(start):
    http = start("--image-store-bytes 30kB").http
    body = {"prompt": PROMPT, "response_format": "url", "num_inference_steps": 2}
    urls = [
        http.post("/v1/images/generations", json=body).json()["data"][0]["url"] for _ in range(30)
    ]
    assert [http.get(url).status_code for url in (urls[0], urls[-1])] == [404, 200]
    assert http.post("/v1/images/generations", json=body | {"n": 30}).status_code == 413


def test_a_stream_shows_partial_images_and_ends_with_the_same_image(client):
    settings = {"prompt": PROMPT, "extra_body": {"seed": 3}}
    *partials, last = client.images.generate(stream=True, partial_images=2, **settings)
    assert [(event.type, event.partial_image_index) for event in partials] == [
        ("image_generation.partial_image", index) for index in (0, 1)
    ]
    assert last.type == "image_generation.completed"
    assert last.b64_json == client.images.generate(**settings).data[0].b64_json
    final = np.asarray(decode_image(last.b64_json)).astype(int)
    early, late = (
        np.abs(np.asarray(decode_image(event.b64_json)) - final).mean() for event in partials
    )
    assert 0 < late < early


def test_previews_say_their_step_and_are_bounded(client):
    settings = {"prompt": "a", "stream": True, "extra_body": {"num_inference_steps": 5}}
    *partials, _ = client.images.generate(partial_images=4, **settings)
    steps = [(event.step, event.num_inference_steps) for event in partials]
    assert steps == [(step, 5) for step in range(2, 6)]
    *partials, _ = client.images.generate(partial_images=50, **settings)
    assert [event.step for event in partials] == [1, 2, 3, 4, 5]
    with pytest.raises(openai.BadRequestError, match="at most 50"):
        client.images.generate(partial_images=51, **settings)


@pytest.mark.parametrize(
    ("settings", "status", "param"),
    [
        ({"model": "dall-e-3"}, 404, "model"),
        ({"background": "transparent"}, 400, "background"),
        ({"size": "60x61"}, 400, "size"),
        ({"size": "60x61", "stream": True}, 400, "size"),
        ({"size": "100000x100000"}, 413, "size"),
        ({"n": 0}, 400, "n"),
        ({"extra_body": {"mask": "AAAA"}}, 400, "mask"),
        ({"extra_body": {"num_inference_steps": 0}}, 400, "num_inference_steps"),
        ({"extra_body": {"guidance_scale": "high"}}, 400, "guidance_scale"),
        ({"extra_body": {"guidance": 3}}, 400, "guidance"),
    ],
)
def test_openai_raises_errors_that_name_the_field(client, settings, status, param):
    with pytest.raises(openai.APIStatusError) as raised:
        client.images.generate(prompt=PROMPT, **settings)
    assert (raised.value.status_code, raised.value.param) == (status, param)


def sglang_rollout(server, **body):
    def tensor(fields):
        if not fields.get("__tensor__"):
            return fields
        value = load(fields["data"])["t"]
        assert (list(value.shape), str(value.dtype)) == (fields["shape"], fields["dtype"])
        return value

    reply = server.http.post("/rollout/generate", json={"prompt": PROMPT} | body)
    assert reply.headers["content-type"] == "application/msgpack", reply.text
    return msgpack.unpackb(reply.content, object_hook=tensor)


def test_sglangs_rollout_holds_what_a_trainer_needs_to_score_it(server, pipe):
    samples = sglang_rollout(
        server,
        seed=5,
        num_inference_steps=4,
        guidance_scale=2.0,
        generator_device="cuda",
        rollout_sde_step_indices=[2, 1],
        rollout_return_dit_trajectory=True,
        rollout_return_denoising_env=True,
        extra_sampling_params={"num_outputs_per_prompt": 2},
    )
    assert [sample["seed"] for sample in samples] == [5, 6]
    for sample in samples:
        path, debug, env = (
            sample[key] for key in ("dit_trajectory", "rollout_debug_tensors", "denoising_env")
        )
        assert sample["generated_output"].shape == (3, 64, 64)
        assert path["latents"].shape == (5, 4, 16, 16)

        def predict(side, path=path, env=env):
            conditions = {name: value.expand(4, *value.shape) for name, value in env[side].items()}
            return pipe.transformer(
                path["latents"][:4], timestep=path["timesteps"][:4], **conditions
            ).sample

        with torch.no_grad():
            velocity = 2 * predict("pos_cond_kwargs") - predict("neg_cond_kwargs")
        assert (velocity - debug["rollout_model_outputs"]).abs().max() < 2e-4
        means = debug["rollout_prev_sample_means"]
        deviations = debug["rollout_noise_std_devs"].view(4, 1, 1, 1)
        assert torch.equal(
            path["latents"][1:], means + deviations * debug["rollout_variance_noises"]
        )
        gaussian = torch.distributions.Normal(means[1:3], deviations[1:3])
        expected = torch.nn.functional.pad(
            gaussian.log_prob(path["latents"][2:4]).mean((1, 2, 3)), (1, 1)
        )
        assert (sample["rollout_log_probs"] - expected).abs().max() < 2e-6


def test_sglangs_rollout_returns_only_what_is_asked_for(server):
    [plain] = sglang_rollout(server, seed=0, num_inference_steps=3, rollout=False)
    for key in ("rollout_log_probs", "rollout_debug_tensors", "dit_trajectory"):
        assert plain[key] is None
    asked = {"rollout_return_dit_trajectory": True, "rollout_return_step_indices": [1]}
    [ode] = sglang_rollout(server, seed=0, num_inference_steps=3, rollout_sde_type="ode", **asked)
    assert torch.equal(ode["generated_output"], plain["generated_output"])
    assert ode["rollout_log_probs"].tolist() == [0, 0, 0]
    assert len(ode["dit_trajectory"]["latents"]) == 1


def test_a_rollout_from_a_tensor_message_replays_exactly(server):
    noise = torch.randn(1, 4, 16, 16)
    fields = {
        "prompts": [PROMPT],
        "samples_per_prompt": 2,
        "steps": 3,
        "sde": {},
        "outputs": ["means"],
    }
    message = save({"initial_latents": noise}, {"rollflow": json.dumps(fields)})
    trajectory = server.http.post("/v1/rollouts", content=message).content
    assert torch.equal(load(trajectory)["latents"][1, 0], noise[0])
    replay = server.http.post("/v1/replays?lora=&outputs=means", content=trajectory).content
    assert header(replay)["drift"]["max"] == 0
    assert torch.equal(load(replay)["means"], load(trajectory)["means"])
    assert server.http.post("/v1/replays?lora=policy", content=trajectory).status_code == 404
    assert server.http.post("/v1/replays", content=trajectory[:-1]).status_code == 400


def test_the_status_routes_answer_in_sglangs_and_vllms_shapes(server):
    def get(route):
        return server.http.get(route).raise_for_status()

    for route in ("/health", "/health_generate", "/ready", "/liveness"):
        assert get(route).json() == {"status": "ok"}
    assert get("/model_info").json() == get("/get_model_info").json()
    assert get("/model_info").json()["architectures"] == ["StableDiffusion3Pipeline"]
    info = get("/server_info").json()
    assert (info["model_path"], info["tp_size"], info["port"]) == ("demo", 1, server.port)
    assert info["config"]["options"]["port"]["source"] == "flag"
    assert get("/get_load").json()[0]["num_tokens"] == 0
    metrics = {
        family.name: family.samples
        for family in text_string_to_metric_families(get("/metrics").text)
    }
    assert metrics["rollflow_denoiser_evaluations"][0].value > 0
    labels = [sample.labels for sample in metrics["rollflow_http_replies"]]
    assert {"route": "/ready", "status": "200"} in labels


@pytest.mark.parametrize("lora", [False, True])
def test_generated_requests_cause_no_server_error(start, tmp_path, monkeypatch, lora):
    monkeypatch.setenv("SCHEMATHESIS_HOOKS", str(Path(__file__).with_name("fuzzing_hooks.py")))
    served = start(f"--max-pixels 4096 --max-steps 16 --max-rows 8 --enable-lora={lora}")
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{served.url}/openapi.json"]
    options = "--checks not_a_server_error --seed 1 --max-examples 60"
    options += " --request-timeout 60 --phases coverage,fuzzing --generation-database none"
    # A pause or a sleep would hold up the other routes, so they have their turn after them.
    late = "path-regex pause_generation|release_memory|/sleep"
    scopes = (
        ["--include-path-regex lora|adapters"]
        if lora
        else [f"--exclude-{late}", f"--include-{late}"]
    )
    for scope in scopes:
        subprocess.run(
            [*command, *options.split(), *scope.split()], check=True, cwd=tmp_path, timeout=900
        )
    assert served.http.get("/health").status_code == 200 and served.load() == (0, 0)
