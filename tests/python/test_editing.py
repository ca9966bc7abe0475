"""Edits and masks, through the clients that users have."""

import base64
import io
import json
import subprocess

import numpy as np
import openai
import pytest
import torch
from conftest import BINARY
from PIL import ExifTags, Image

import rollflow
from examples.replay_in_pytorch import denoisers
from rollflow import Trajectory
from rollflow.errors import InvalidRequest
from rollflow.torch import Policy, compare, log_probs
from tools.records import pipelines, twins

PROMPTS = ["a red circle", "two cats"]
SMALL = {"steps": 3, "seed": 3, "rng": "torch", "max_sequence_length": 24}


def for_twins(*names):
    return pytest.mark.parametrize("twin", names, indirect=True)


def picture(width, height, mode="RGB"):
    values = np.random.default_rng(width).integers(0, 256, (height, width, len(mode)), "u1")
    return Image.fromarray(values)


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return "image.png", file.getvalue(), "image/png"


def transparent_in(box, size=(64, 64)):
    mask = Image.new("RGBA", size, "black")
    mask.paste((0, 0, 0, 0), box)
    return mask


def client_of(served):
    return openai.OpenAI(base_url=f"{served.url}/v1", api_key="none", max_retries=0)


def decoded(reply):
    return np.array(Image.open(io.BytesIO(base64.b64decode(reply.data[0].b64_json))))


@for_twins("qwen-image-edit-2511")
def test_openais_edit_takes_several_images_and_a_mask(start, twin):
    served = start(f"--model {twin}")
    images = [picture(64, 64), picture(45, 31), picture(20, 83)]
    fields = SMALL | {"reference_resolution": 64}
    extra = {
        "num_inference_steps": 3,
        "seed": 3,
        "generator_device": "cpu",
        "reference_resolution": 64,
    }
    edit = {"prompt": PROMPTS[0], "image": list(map(png, images)), "extra_body": extra}
    whole = decoded(client_of(served).images.edit(**edit, size="64x32"))
    tensors = {f"image{n}": torch.tensor(np.array(x))[None] for n, x in enumerate(images)}
    request = fields | {"prompts": PROMPTS[:1], "width": 64, "height": 32}
    del request["max_sequence_length"]
    with torch.no_grad():
        expected = pipelines.pixels(pipelines.load(twin), request, **tensors)[0, 0].numpy()
    assert np.abs(whole - 255 * expected).max() < 0.56

    box = (16, 0, 48, 24)
    masked = decoded(client_of(served).images.edit(**edit, mask=png(transparent_in(box))))
    white = Image.new("L", (64, 64))
    white.paste(255, box)
    given = {"image": images[:1], "image_2": images[1:2], "image_3": images[2:], "mask": [white]}
    with rollflow.connect(served.url) as client:
        group = client.rollout(PROMPTS[0], **fields, **given, outputs=["pixels", "conditions"])
    assert np.array_equal(masked, group.pixels[0, 0])
    is_kept = group.latents[0, -1] == group.conditions["image_latent"][0]
    assert np.array_equal(is_kept.all(0), np.array(white)[::8, ::8] == 0)


@for_twins("qwen-image-edit-2511")
def test_a_wrong_edit_gets_a_400_that_names_the_cause(start, twin):
    client, image = client_of(start(f"--model {twin}")), png(picture(64, 64))
    with pytest.raises(openai.BadRequestError, match="needs an image to edit"):
        client.images.generate(prompt="a")
    for fields, cause in [
        ({"image": 7 * [image]}, "at most 6 images, not 7"),
        ({"mask": png(transparent_in((0, 0, 8, 8), (32, 64)))}, "32x64, but its image is 64x64"),
        ({"mask": png(Image.new("RGBA", (64, 64), "black"))}, "empty"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            client.images.edit(**{"prompt": "a", "image": image} | fields)


@for_twins("qwen-image-edit", "qwen-image-2.1", "wan2.1-i2v-14b")
def test_a_group_of_16_runs_the_vision_tower_and_the_vae_encoder_once(twin, tmp_path):
    picture(32, 32).save(image := tmp_path / "image.png")
    flags = f"--model {twin} --image {image} --prompt cat -n 16 --size 32x32 --frames 1 --steps 2"
    flags += f" --cfg-scale 3 --log-level debug --log-format json -o {tmp_path}/group.safetensors"
    flags += " --reference-resolution 32" * (twin.name in twins.EDITORS)
    done = subprocess.run(
        [BINARY, "rollout", *flags.split()], capture_output=True, text=True, timeout=60
    )
    assert len(Trajectory.load(tmp_path / "group.safetensors")) == 16
    lines = [json.loads(line) for line in done.stderr.splitlines() if "ran an encoder" in line]
    assert sorted(line["encoder"] for line in lines) == ["text", "text", "vae", "vision"]


@for_twins("sd3.5-medium", "flux.1-dev", "qwen-image", "z-image", "qwen-image-edit")
def test_a_masked_rollout_replays_exactly_and_in_pytorch(twin, tmp_path):
    masks = np.random.default_rng(0).random((2, 32, 64)) < [[[0.2]], [[0.7]]]
    fields = SMALL | {"image": 2 * [picture(64, 32)], "mask": masks, "samples_per_prompt": 2}
    fields |= {"steps": 6, "strength": 0.7, "cfg_scale": 3, "outputs": ["conditions", "means"]}
    models = denoisers(twin)
    with rollflow.Engine(twin, tensors="torch") as engine:
        for rule in ("flow", "dance", "cps"):
            engine.rollout(PROMPTS, **fields, sde={"rule": rule})[[3, 0]].save(tmp_path / "group")
            group = Trajectory.load(tmp_path / "group", "torch")
            assert np.array_equal(group.latent_mask, masks[::-1, ::8, ::8])
            assert engine.replay(group).drift.max == 0
            gap = (log_probs(group, models) - group.log_probs).abs().max()
            print(f"largest drift {gap:.1e}")
            assert gap <= 2e-6 and compare(group, models).cause is None
        assert torch.equal(engine.rollout(**group.request).latents, group.latents)

        other = denoisers(twin)
        next(other["transformer"].parameters()).data.mul_(1.5)
        scores = Policy(models, engine).score(group, reference=other)
    assert torch.equal(scores.log_probs, group.log_probs)
    squares = (scores.means - scores.reference.means)[0, 0].square()
    is_sampled = group.latent_mask[0].bool()
    assert not squares[:, ~is_sampled].any() and scores.kl[0, 0] > 0
    torch.testing.assert_close(scores.kl[0, 0], squares[:, is_sampled].mean())


@for_twins("qwen-image-2.1")
def test_pillows_alpha_reaches_a_model_that_has_it_and_never_a_mask(twin):
    image = picture(32, 32, "RGBA")
    fields = SMALL | {"reference_resolution": 32}
    with rollflow.Engine(twin) as engine:
        group = engine.rollout("a cat", image=[image], **fields)
        assert np.array_equal(group.request["image"][0], image)
        assert group.images()[0].mode == "RGBA"
        with pytest.raises(InvalidRequest, match="mask: it has transparent parts"):
            engine.rollout("a cat", image=[image], mask=[image], **fields)


def test_pillow_images_give_the_pixels_of_their_files(tmp_path):
    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    picture(32, 16).save(tmp_path / "turned.png", exif=turned)
    Image.fromarray(np.arange(512, dtype="u2").reshape(16, 32) * 120).save(tmp_path / "deep.png")
    picture(32, 16, "RGBA").save(tmp_path / "clear.png")
    with rollflow.Engine() as engine:
        for file in tmp_path.glob("*.png"):
            made = tmp_path / "made.safetensors"
            command = [BINARY, "rollout", "--prompt=a", "--steps=2", "--image", file, "-o", made]
            subprocess.run(command, check=True, timeout=60)
            ours = engine.rollout(PROMPTS, image=Image.open(file), steps=1).tensors["image"]
            assert np.array_equal(ours[1], Trajectory.load(made).tensors["image"][0]), file.name

        halves = Image.fromarray((np.arange(512).reshape(16, 32) < 256).astype("f4"))
        assert engine.rollout("a", image=picture(32, 16), mask=halves).latent_mask.mean() == 0.5
        with pytest.raises(InvalidRequest, match=r"image: .*\(16, 16, 3\), \(16, 32, 3\)"):
            engine.rollout(PROMPTS, image=[picture(16, 16), picture(32, 16)])


@for_twins("qwen-image-2.1")
def test_a_references_default_size_counts_against_max_pixels(twin):
    fields = SMALL | {"image": picture(32, 32), "width": 32, "height": 32}
    with rollflow.Engine(twin, max_pixels=512**2) as engine:
        with pytest.raises(rollflow.errors.RollflowError, match="resized reference"):
            engine.rollout("a", **fields)
        assert len(engine.rollout("a", **fields, reference_resolution=32)) == 1
