"""A server's own defaults, and adapters that `model` chooses."""

import base64
import io
import json
import subprocess

import openai
import pytest
from conftest import BINARY
from PIL import Image
from safetensors.torch import load_file, save_file

from tools.adapters import random_lora, shapes_of
from tools.records import twins
from tools.serving import header, post, serving, wait_until

PROMPT = "a red circle"
FIELDS = {"num_inference_steps": 3, "guidance_scale": 2.5, "flow_shift": 1.5, "size": "48x32"}
FIELDS |= {"negative_prompt": "a square"}
FLAGS = [word for name, value in FIELDS.items() for word in (f"--default-{name}", str(value))]
FLAGS = [word.replace("_", "-") for word in FLAGS]


def adapter_flags(model, folder):
    """`ink` at scale 0.5, and `oil`."""
    weights = load_file(next((model / "transformer").glob("*.safetensors")))
    shapes = {f"transformer.{name}": shape for name, shape in shapes_of(weights, "to_v").items()}
    for seed, name in enumerate(("ink", "oil")):
        save_file(random_lora(shapes, b_std=0.05, seed=seed), folder / f"{name}.safetensors")
    return ["--lora", f"{folder}/ink.safetensors:0.5", "--lora", f"{folder}/oil.safetensors"]


@pytest.fixture(scope="module")
def adapters(tmp_path_factory, pytestconfig):
    return adapter_flags(pytestconfig.rootpath / "assets/demo", tmp_path_factory.mktemp("adapters"))


@pytest.fixture(scope="module")
def served(adapters):
    with serving(BINARY, *FLAGS, *adapters, "--default-lora", "oil") as running:
        yield running


@pytest.fixture(scope="module")
def plain(adapters):
    with serving(BINARY, *adapters) as running:
        yield running


def client_of(served):
    return openai.OpenAI(base_url=f"{served.url}/v1", api_key="unused", max_retries=0)


def opened(item):
    return Image.open(io.BytesIO(base64.b64decode(item.b64_json)))


def assert_made_with(item, plain, lora, **fields):
    """Compares with a server that has no defaults, and is told everything."""
    image = opened(item)
    seed = json.loads(image.text["rollflow"])["request"]["seed"]
    body = FIELDS | fields | {"seed": seed, "lora": lora}
    expected = client_of(plain).images.generate(prompt=PROMPT, extra_body=body).data[0]
    assert (image.size, image.tobytes()) == (opened(expected).size, opened(expected).tobytes())


CHOICES = [
    ("demo", [{"name": "oil"}]),
    ("demo:ink", [{"name": "ink", "scale": 0.5}]),
    ("ink", [{"name": "ink", "scale": 0.5}]),
    ("demo:", []),
]


def test_openai_gets_the_defaults_and_the_adapter(served, plain):
    client = client_of(served)
    assert [model.id for model in client.models.list()] == ["demo", "demo:ink", "demo:oil"]
    card = client.models.retrieve("demo:ink")
    assert (card.parent, card.scale) == ("demo", 0.5)
    for model, lora in CHOICES:
        assert_made_with(client.images.generate(prompt=PROMPT, model=model).data[0], plain, lora)
    images = {
        client.images.generate(prompt=PROMPT, model=model, extra_body={"seed": 0}).data[0].b64_json
        for model, _ in CHOICES
    }
    assert len(images) == 3


def test_litellm_gets_the_defaults_and_the_adapter(served, plain, monkeypatch):
    # It would otherwise download its table of prices.
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    import litellm

    address = {"api_base": f"{served.url}/v1", "api_key": "unused"}
    for model, lora in CHOICES[:2]:
        reply = litellm.image_generation(prompt=PROMPT, model=f"openai/{model}", **address)
        assert_made_with(reply.data[0], plain, lora)


def test_a_request_overrides_each_default(served, plain):
    overrides = {"num_inference_steps": 2, "guidance_scale": 0, "flow_shift": 3, "size": "32x32"}
    overrides |= {"negative_prompt": "", "true_cfg_scale": 4, "width": 16}
    for name, value in overrides.items():
        reply = client_of(served).images.generate(prompt=PROMPT, extra_body={name: value})
        fields = {"guidance_scale" if name == "true_cfg_scale" else name: value}
        assert_made_with(reply.data[0], plain, [{"name": "oil"}], **fields)


def test_an_edit_keeps_its_images_size_and_a_rollout_the_models_defaults(served, plain):
    file = io.BytesIO()
    Image.new("RGB", (32, 64), "red").save(file, "PNG")
    edited = client_of(served).images.edit(prompt=PROMPT, image=file.getvalue(), model="ink")
    settings = json.loads(opened(edited.data[0]).text["rollflow"])
    assert (edited.size, settings["request"]["steps"]) == ("32x64", 3)
    fields = {"prompts": [PROMPT], "seed": 0, "id": "a", "lora": [], "outputs": []}
    ours, theirs = (each.http.post("/v1/rollouts", json=fields).content for each in (served, plain))
    assert header(ours)["request"] == header(theirs)["request"]


def test_model_info_shows_them(served, plain):
    info = served.http.get("/model_info").json()
    expected = {"steps": 3, "guidance_scale": 2.5, "cfg_scale": 2.5, "shift": 1.5, "width": 48}
    expected |= {"height": 32, "negative_prompt": "a square", "lora": [{"name": "oil", "scale": 1}]}
    assert {name: info["defaults"][name] for name in expected} == expected
    unchanged = plain.http.get("/model_info").json()["defaults"]
    assert unchanged | info["model_defaults"] == unchanged and info["weight_version"] == "0"


def test_a_wrong_model_is_refused_with_the_right_ones(served):
    for fields, status, param, cause in [
        ({"model": "demo:chalk"}, 404, "model", "demo, demo:ink, demo:oil"),
        ({"model": "ink", "lora": []}, 400, "lora", "model names an adapter"),
    ]:
        reply = served.http.post("/v1/images/generations", json={"prompt": PROMPT} | fields)
        assert (reply.status_code, reply.json()["error"]["param"]) == (status, param)
        assert cause in reply.text


def test_a_video_gets_the_defaults_and_the_adapter(start, tmp_path):
    model = twins.build("wan2.1-1.3b", tmp_path)
    flags = [*FLAGS, *adapter_flags(model, tmp_path), "--default-lora", "none"]
    served = start(
        f"--model {model} --served-model-name wan {' '.join(flags).replace('a sq', 'sq')}"
    )

    def video(**fields):
        job = post(served, "/v1/videos", prompt=PROMPT, num_frames=5, seed=0, **fields)
        route = f"/v1/videos/{job['id']}"
        wait_until(lambda: served.http.get(route).json()["status"] == "completed")
        return served.http.get(f"{route}/content").content

    told = video(**FIELDS | {"negative_prompt": "square"}, lora={"name": "ink", "scale": 0.5})
    assert video(model="wan:ink") == told != video(model="wan")
    assert video(model="wan:ink", num_inference_steps=2) != told


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--default-size 50x50", "default_size: this model cannot make 50x50"),
        ("--default-size big", "WIDTHxHEIGHT"),
        ("--default-num-inference-steps 9 --max-steps 8", "above max_steps"),
        ("--default-flow-shift 0", "above 0"),
        ("--default-guidance-scale nan", "0 or more"),
        ("--default-lora chalk", "default_lora: there is no lora adapter `chalk`"),
    ],
)
def test_a_default_that_no_request_could_use_stops_the_server(flags, cause):
    command = [BINARY, "serve", "--port", "0", *flags.split()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2 and cause in done.stderr, done.stderr


def test_progress_comes_without_previews(plain):
    body = {"prompt": PROMPT, "num_inference_steps": 8, "stream": True, "stream_progress": True}
    lines = plain.http.post("/v1/images/generations", json=body).text.splitlines()
    *reports, last = (json.loads(line[6:]) for line in lines if line.startswith("data: "))
    shares = [report["progress"] for report in reports]
    assert shares and shares == sorted(shares) and 0 <= shares[0] <= shares[-1] <= 1
    assert last["type"] == "image_generation.completed"
