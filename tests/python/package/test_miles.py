"""Miles' calls: SGLang's diffusion rollout, and weights through the front."""

import base64
import io
import math
from pathlib import Path

import msgpack
import pytest
import torch
from conftest import BINARY
from diffusers import QwenImageTransformer2DModel
from PIL import Image
from safetensors.torch import load
from test_payloads import FLAT, bucket
from test_sglang_front import TENSORS, call, fronting, inline, post

import rollflow
from tools.adapters import random_lora
from tools.serving import serving

ASKED = {"prompt": "a red circle", "seed": 0, "num_inference_steps": 5, "guidance_scale": 1}
ASKED |= {"rollout_return_dit_trajectory": True}


@pytest.fixture(scope="module")
def front():
    with fronting("--enable-lora", "--trust-remote-code") as running:
        yield running


def sample(served, **fields):
    def tensor(packed):
        return load(packed["data"])["t"] if packed.get("__tensor__") else packed

    reply = served.http.post("/rollout/generate", json=ASKED | fields)
    assert reply.is_success, reply.text
    return msgpack.unpackb(reply.content, object_hook=tensor)[0]


def data_url(image):
    image.save(file := io.BytesIO(), "png")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


@pytest.mark.parametrize("twin", ["qwen-image"], indirect=True)
def test_qwen_images_reply_goes_straight_into_its_denoiser(twin):
    with serving(BINARY, "--model", twin) as served:
        made = sample(served, width=96, height=64, rollout_return_denoising_env=True)
    path, given = made["dit_trajectory"], made["denoising_env"]["pos_cond_kwargs"]
    assert given["img_shapes"] == [[[1, 4, 6]]]
    assert given["txt_seq_lens"] == [len(given["encoder_hidden_states"])]
    assert torch.allclose(path["timesteps"], 1000 * path["sigmas"]) and len(path["sigmas"]) == 6
    model = QwenImageTransformer2DModel.from_pretrained(twin / "transformer")
    with torch.no_grad():
        velocity = model(
            path["latents"][:5],
            given["encoder_hidden_states"].expand(5, -1, -1),
            timestep=path["timesteps"][:5] / 1000,
            img_shapes=given["img_shapes"] * 5,
        ).sample
    assert (velocity - made["rollout_debug_tensors"]["rollout_model_outputs"]).abs().max() < 2e-4


@pytest.mark.parametrize("with_image", [False, True])
def test_a_stop_ends_on_that_steps_clean_prediction(front, with_image):
    fields = {"rollout_sde_step_indices": [0]}
    if with_image:
        fields["image_path"] = [data_url(Image.new("RGB", (64, 64), "blue"))]
    whole = sample(front, **fields)
    path, velocities = (
        whole["dit_trajectory"],
        whole["rollout_debug_tensors"]["rollout_model_outputs"],
    )
    # An image's usual strength leaves out two steps of the five.
    assert len(whole["rollout_log_probs"]) == len(velocities) == (3 if with_image else 5)
    assert whole["rollout_log_probs"].nonzero().tolist() == [[0]]

    fields |= {"rollout_sde_step_indices": [0, 2], "rollout_return_step_indices": [1, 2, 3]}
    stopped = sample(front, **fields, rollout_stop_step_index=1)["dit_trajectory"]
    assert stopped["latent_step_indices"].tolist() == [1, 2]
    for name in ("sigmas", "timesteps"):
        assert stopped[name].tolist() == [*path[name][:2].tolist(), 0]
    assert torch.equal(stopped["latents"][0], path["latents"][1])
    clean = path["latents"][1] - path["sigmas"][1] * velocities[1]
    assert (stopped["latents"][1] - clean).abs().max() < 1e-5


def test_a_stop_at_the_first_step_keeps_the_whole_schedules_noise(front):
    second_sigma = sample(front)["dit_trajectory"]["sigmas"][1]
    debug = sample(front, rollout_stop_step_index=0)["rollout_debug_tensors"]
    expected = 0.7 / math.sqrt(1 - second_sigma)
    assert debug["rollout_noise_std_devs"].item() == pytest.approx(expected, rel=1e-6)
    refusal = post(front, "/rollout/generate", **ASKED, rollout_stop_step_index=5)
    assert refusal.json()["error"]["param"] == "rollout_stop_step_index"


def test_the_output_is_bytes_or_absent_if_asked(front):
    floats = sample(front, rollout_video_dtype="keep")["generated_output"]
    quantized = sample(front, rollout_video_dtype="uint8")["generated_output"]
    assert torch.equal(quantized, (255 * floats).to(torch.uint8))
    fields = {"rollout_return_generated_output": False, "rollout_return_outputs_via_store": False}
    assert sample(front, **fields)["generated_output"] is None


def test_an_image_gives_what_the_edits_route_gives(front):
    url = data_url(Image.radial_gradient("L").resize((64, 64)))
    made = sample(front, image_path=[url], rollout=False)["generated_output"]
    fields = {name: value for name, value in ASKED.items() if not name.startswith("rollout")}
    edit = call(front, "/v1/images/edits", **fields, image=url, response_format="b64_json")
    expected = Image.open(io.BytesIO(base64.b64decode(edit["data"][0]["b64_json"])))
    assert (255 * made).round().byte().permute(1, 2, 0).numpy().tobytes() == expected.tobytes()


def pair(block, rank=2, seed=0):
    """Miles leaves `.weight` out of its names."""
    tensors = random_lora({f"transformer_blocks.{block}.attn.to_v": (128, 128)}, rank, seed=seed)
    return {key.removesuffix(".weight"): tensor for key, tensor in tensors.items()}


def merge(front, tensors, **fields):
    payload = inline({"transformer": bucket(tensors)})
    fields = {
        "serialized_named_tensors": [payload] * 2,
        "payload_gpu_uuids": ["first", "second"],
        "load_format": FLAT,
        "target_modules": ["transformer"],
        "weight_update_mode": "lora_merge",
        "lora_alpha": 4,
    } | fields
    return post(front, TENSORS, **fields)


def assert_merged(front, *scaled_pairs):
    """Against an engine whose weights have W + scale·B·A, as SGLang merges them."""
    folder = Path(__file__).parents[3] / "assets/demo/transformer"
    weights, merged = load(next(folder.glob("*.safetensors")).read_bytes()), {}
    for scale, tensors in scaled_pairs:
        (name, down), (_, up) = tensors.items()
        name = name.replace("lora_A", "weight")
        merged[name] = weights[name].float() + scale * up @ down
    fields = {"prompts": "a red circle", "steps": 2, "cfg_scale": 1, "seed": 0}
    with rollflow.Engine(dtype="f32") as reference:
        reference.sync_weights(merged)
        expected = reference.rollout(**fields).latents
    assert abs(rollflow.connect(front.url).rollout(**fields).latents - expected).max() < 1e-4


def test_lora_merge_buckets_add_up_to_the_adapter(front):
    first = pair(0)
    second = pair(1, seed=1)
    wider = pair(0, rank=8, seed=2)
    for tensors in (first, second):
        assert (
            merge(front, tensors, lora_rank=2, weight_version="7").json()["weight_version"] == "7"
        )
    assert_merged(front, (2, first), (2, second))

    call(front, "/pause_generation")
    assert merge(front, wider, weight_version="8").is_success
    assert front.http.get("/get_weight_version").json()["weight_version"] == "7"
    call(front, "/continue_generation")
    for wrong, cause in [
        ({"lora_rank": 3}, "has rank 2, not 3"),
        ({"payload_gpu_uuids": ["first"]}, "1 entries for 2 payloads"),
        ({"weight_update_mode": "delta"}, "weight_update_mode"),
    ]:
        assert cause in merge(front, pair(1, seed=3), **wrong).json()["message"]
    assert_merged(front, (0.5, wider), (2, second))
