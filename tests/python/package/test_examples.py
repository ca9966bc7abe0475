"""The examples, in short forms."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

from examples import grpo
from rollflow import Trajectory

EXAMPLES = Path(grpo.__file__).parent


def run(name, *words, folder):
    command = [sys.executable, EXAMPLES / name, *map(str, words)]
    return subprocess.check_output(command, cwd=folder, text=True, timeout=900)


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Runs a script in this process, which has imported PyTorch and diffusers already."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)

    def run_here(name, *words):
        monkeypatch.setattr(sys, "argv", [name, *map(str, words)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    return run_here


@pytest.mark.parametrize("shape", grpo.SHAPES)
def test_the_reward_cannot_be_won_by_flooding_emptying_or_another_shape(shape):
    def score(mask, colour="red"):
        pixels = torch.where(mask[..., None], torch.tensor(grpo.COLOURS[colour]), 240)
        return grpo.reward(pixels.to(torch.uint8), f"a red {shape} on white")

    centred = {name: grpo.outline(name, 31.5, 31.5, grpo.AREA) for name in grpo.SHAPES}
    asked = centred.pop(shape)
    assert score(asked) > 0.85
    assert score(asked & False) == score(asked, "blue") == 0 and score(asked | True) < 0.2
    assert max(map(score, centred.values())) < 0.45


def test_grpo_learns_from_the_engines_log_probs(train, tmp_path):
    train("grpo.py", "--rounds", 10, "--learning-rate", 3e-3)
    log = json.loads((tmp_path / "grpo/log.json").read_text())
    assert log["held_out"]["10"] > log["held_out"]["0"] + 0.03
    assert max(log["first_drift"]) == 0
    assert Image.open(tmp_path / "grpo/grpo.png").width > 900


def test_diffusion_nft_learns_from_clean_samples(train, tmp_path):
    train("nft.py", "--rounds", 6, "--learning-rate", 3e-3)
    log = json.loads((tmp_path / "nft/log.json").read_text())
    assert log["held_out"]["6"] > log["held_out"]["0"] + 0.03


def test_a_branching_rollout_ends_where_a_plain_one_does(tmp_path):
    assert run("branching.py", folder=tmp_path).endswith("same as a plain rollout: True\n")


def test_a_language_model_writes_a_diffusion_models_prompts(tmp_path, smol_folder):
    run("rewrite_then_draw.py", "a box like the sky", "--writer", smol_folder, folder=tmp_path)
    words, images = (
        Trajectory.load(tmp_path / f"rewrites/{name}.safetensors")
        for name in ("rewrites", "images")
    )
    assert images.request["prompts"] == words.texts and all(words.texts)
    assert len(list(tmp_path.glob("rewrites/*.png"))) == len(images) == 8
