"""What today's `save_pretrained` writes is read as the files that it was loaded from are."""

import json
import subprocess

import pytest
import torch
from conftest import BINARY
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tools.records import pipelines, twins

PROMPT = "Two blue cats <think> on the moon!"
IMAGE = "--size 32x32 --steps 2 --max-sequence-length 24 --frames 1 --pixel-dtype f32"
SHARDED = {"max_shard_size": "20KB"}


def roll_out(model, flags):
    path = model / "trajectory.safetensors"
    command = [BINARY, "rollout", "--model", model, "--prompt", PROMPT, "--seed", "1", "-o", path]
    subprocess.run([*command, *flags.split()], check=True)
    return load_file(path)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sd3.5-large", SHARDED | {"variant": "ema"}),
        ("sd3-medium", {}),
        ("flux.1-dev", {"variant": "bf16"}),
        ("klein-4b", SHARDED),
        ("qwen-image", SHARDED | {"variant": "fp32"}),
        ("wan2.2-t2v-a14b", {"variant": "tuned"}),
        ("wan2.2-ti2v-5b", {}),
    ],
)
def test_a_saved_pipeline_gives_the_same_bits(tmp_path, name, options):
    original, saved = twins.build(name, tmp_path), tmp_path / "saved"
    pipelines.load(original).save_pretrained(saved, **options)
    assert torch.equal(roll_out(saved, IMAGE)["pixels"], roll_out(original, IMAGE)["pixels"])


def save_language_model(original, saved, **options):
    model = AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
    model.save_pretrained(saved, **options)
    AutoTokenizer.from_pretrained(original).save_pretrained(saved)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama3", SHARDED | {"variant": "tuned"}),
        ("llama-biased", {}),
        ("qwen2.5", {"variant": "fp16"}),
        ("qwen3", SHARDED),
        ("qwen3-moe", {}),
        ("qwen3-moe", SHARDED | {"save_original_format": False}),
    ],
)
def test_a_saved_language_model_gives_the_same_bits(tmp_path, name, options):
    original, saved = twins.build(name, tmp_path), tmp_path / "saved"
    save_language_model(original, saved, **options)
    ours, theirs = (roll_out(model, "--chat --max-new-tokens 4") for model in (saved, original))
    assert torch.equal(ours["log_probs"], theirs["log_probs"])


@pytest.mark.parametrize("name", ["llama3", "qwen3-moe", "qwen-image", "flux.1-dev"])
def test_an_update_from_a_folder_must_have_the_loaded_configuration(start, tmp_path, name):
    original, saved = twins.build(name, tmp_path), tmp_path / "saved"
    if (original / "model_index.json").exists():
        pipelines.load(original).save_pretrained(saved)
        file, key = saved / "vae/config.json", "scaling_factor" if "flux" in name else "z_dim"
    else:
        save_language_model(original, saved)
        file, key = saved / "config.json", "rms_norm_eps"
    served = start(f"--model {original} --max-total-tokens 1024")

    def update():
        return served.http.post("/update_weights_from_disk", json={"model_path": str(saved)})

    assert update().status_code == 200
    config = json.loads(file.read_text())
    file.write_text(json.dumps(config | {key: 2 * config[key]}))
    refusal = update()
    assert refusal.status_code == 400 and f"{key} is" in refusal.text
