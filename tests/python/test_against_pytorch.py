"""The built binary against the live reference libraries."""

import subprocess
from pathlib import Path

import pytest
import torch
from conftest import BINARY
from PIL import Image
from safetensors.torch import load_file

from bench.precision import velocity_errors
from examples.replay_in_pytorch import denoisers
from rollflow import Trajectory
from rollflow.torch import log_probs
from tools.records import models, pipelines, twins

ROOT = Path(__file__).parents[2]
DEMO = ROOT / "assets/demo"


@torch.no_grad()
def drift(path, checkpoint, dtype=torch.float32, first_step=0):
    trajectory = Trajectory.load(path, "torch")
    scores = log_probs(trajectory, denoisers(checkpoint, dtype), trajectory.sde_steps[first_step:])
    return (scores - trajectory.log_probs[:, first_step:]).abs()


def roll_out(folder, flags):
    path = folder / "trajectory.safetensors"
    subprocess.run(
        [BINARY, "rollout", "--prompt", "a red circle", "-o", path, *flags.split()], check=True
    )
    return path


@pytest.fixture(scope="module", params=["demo", *models.SD3])
def checkpoint(request, tmp_path_factory):
    if request.param == "demo":
        return DEMO
    return twins.build(request.param, tmp_path_factory.mktemp("twin"))


@pytest.mark.parametrize("rule", ["flow", "dance", "cps"])
@pytest.mark.parametrize(("latent_dtype", "cfg_scale"), [("f32", 1), ("f32", 4.5), ("bf16", 4.5)])
def test_a_pytorch_replay_scores_our_rollout(tmp_path, checkpoint, rule, latent_dtype, cfg_scale):
    flags = f"--model {checkpoint} -n 2 --steps 10 --seed 0 --sde {rule} --outputs conditions"
    flags += f" --latent-dtype {latent_dtype} --cfg-scale {cfg_scale}"
    trajectory = roll_out(tmp_path, flags)
    gaps = drift(trajectory, checkpoint)
    if cfg_scale > 1:
        # On the last step, guidance takes PyTorch's own f32 rounding, which varies with the CPU, to
        # the limit.
        gaps[:, -1:] = drift(trajectory, checkpoint, torch.float64, first_step=-1)
    largest = gaps.max()
    print(f"largest drift {largest:.1e}")
    assert largest <= 2e-6


@pytest.mark.parametrize("twin", [n for n in twins.NAMES if n not in models.SD3], indirect=True)
@pytest.mark.parametrize("rule", ["flow", "dance", "cps"])
def test_each_rule_at_each_familys_default_schedule(tmp_path, monkeypatch, twin, rule):
    if twin.name == "flux.1-fill":
        # PyTorch's exp rounds two of the sinusoids' frequencies the wrong way, and Fill's guidance
        # multiplies them by 30,000. That alone is 4e-6.
        monkeypatch.setattr(torch, "exp", lambda x: x.double().exp().to(x.dtype))
    flags = f"--model {twin} -n 2 --size 96x32 --seed 0 --sde {rule} --outputs conditions"
    flags += f" --max-sequence-length {512 if twin.name == 'wan2.1-i2v-14b' else 24}"
    flags += " --reference-resolution 64" * (twin.name in twins.EDITORS)
    flags += " --frames 5" * twin.name.startswith("wan")
    flags += " --negative blurry" * twin.name.startswith("qwen")
    Image.effect_mandelbrot((64, 64), (-2, -1, 1, 1), 30).save(tmp_path / "image.png")
    for name in twins.input_fields(twin.name, 1, 64, 64).keys() & {"image", "mask"}:
        flags += f" --{name} {tmp_path}/image.png"
    trajectory = roll_out(tmp_path, flags)
    spreads = load_file(trajectory)["latents"].flatten(2).std(2)
    largest = drift(trajectory, twin).max()
    print(f"largest drift {largest:.1e}; deviations {spreads.min():.2f} to {spreads.max():.2f}")
    # A random denoiser adds about its guidance scale. A first step at UniPC's sigma adds hundreds.
    assert spreads.min() > 0.5 and spreads.max() < 10
    assert largest <= 2e-6


@pytest.mark.parametrize(
    "twin", ["sd3.5-medium", "flux.1-dev", "qwen-image", "wan2.1-1.3b"], indirect=True
)
def test_computing_in_bf16_is_no_further_from_f32_than_diffusers_in_bf16(tmp_path, twin):
    flags = f"--model {twin} --compute-dtype bf16 --size 96x32 --frames 1 --steps 2 --seed 0"
    flags += " --cfg-scale 1 --max-sequence-length 24 --sde dance --outputs conditions,velocities"
    errors = velocity_errors(roll_out(tmp_path, flags), twin)
    print(errors)
    assert 1e-5 < errors["rollflow"] <= errors["diffusers"]


def test_diffusers_draws_the_demo_image_from_the_same_seed(tmp_path):
    ours = load_file(roll_out(tmp_path, "--rng torch --seed 7 --pixel-dtype f32"))["pixels"][0]
    generator = torch.Generator().manual_seed(7)
    pipe = pipelines.load(DEMO)
    theirs = pipe("a red circle", num_inference_steps=12, generator=generator, output_type="pt")
    largest = (ours - theirs.images.permute(0, 2, 3, 1)).abs().max()
    print(f"largest difference {largest:.1e}")
    assert largest <= 2e-4
