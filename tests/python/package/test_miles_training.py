"""Miles' own training loop against rollflow. MILES_CHECKOUT names a checkout of its code."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
THEIR_IMPORT = "from miles.backends.sglang_diffusion_utils.sglang_diffusion_engine import"
# Miles reports the share of ratios outside its clip range, so this bounds the largest drift.
MAX_DRIFT = 2e-6
FLAGS = f"""
    --train-backend fsdp --distributed-backend gloo --colocate --no-offload-train --use-miles-router
    --actor-num-gpus-per-node 1 --rollout-num-gpus 1 --rollout-num-gpus-per-engine 1
    --rollout-function-path miles.rollout.sglang_diffusion_rollout.generate_rollout
    --custom-rm-path miles_support.brightness --input-key input --rollout-parser-num-workers 1
    --num-rollout 2 --rollout-batch-size 2 --n-samples-per-prompt 2 --diffusion-microgroup-size 2
    --num-steps-per-rollout 2 --diffusion-clip-range {MAX_DRIFT}
    --diffusion-forward-dtype fp32 --sglang-dit-precision fp32
    --diffusion-height 32 --diffusion-width 48 --diffusion-num-steps 4
    --diffusion-step-strategy-path miles.rollout.step_strategy_hub.sde_window
    --diffusion-num-sde-steps 4 --eval-interval 2 --skip-eval-before-train
"""
LORA = "--use-lora --lora-rank 4 --lora-alpha 8 --lr 1e-2"
ADAPTER = f"{LORA} --lora-ipc-weight-sync"
SMALL_BUCKETS = "--update-weight-buffer-size 200000"


@pytest.fixture(scope="module")
def miles(tmp_path_factory):
    """A copy, with the one import that a user changes."""
    if not (checkout := os.environ.get("MILES_CHECKOUT")):
        pytest.skip("MILES_CHECKOUT names no checkout of Miles")
    copy = tmp_path_factory.mktemp("miles")
    shutil.copytree(Path(checkout, "miles"), copy / "miles")
    shutil.copy(Path(checkout, "train_diffusion.py"), copy)
    manager = copy / "miles/ray/rollout.py"
    assert manager.read_text().count(THEIR_IMPORT) == 1
    manager.write_text(manager.read_text().replace(THEIR_IMPORT, "from rollflow.miles import"))
    with open(copy / "miles/__init__.py", "a") as package:
        package.write("\nimport miles_support\nmiles_support.install_stand_ins()\n")
    return copy


def train(miles, twin, folder, flags, actors="inline"):
    """Checks two rounds of two optimizer steps each, and returns the log."""
    prompts, config, metrics = (folder / name for name in ("prompts.jsonl", "config.yaml", "log"))
    prompts.write_text('{"input": "a red circle"}\n{"input": "two blue squares on the left"}\n')
    config.write_text("rollflow: {device: cpu, threads: 1, log_level: info}")
    command = [sys.executable, HERE / "miles_support.py", actors, *f"{FLAGS} {flags}".split()]
    command += ["--hf-checkpoint", twin, "--diffusion-model", twin, "--custom-config-path", config]
    command += ["--prompt-data", prompts, "--eval-prompt-data", "test", prompts]
    paths = [miles, HERE, HERE.parents[2], os.environ["PYTHONPATH"]]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        # Otherwise Miles looks for the machine's public address, and listens there.
        "MILES_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "MILES_METRICS_JSONL": str(metrics),
        "MILES_VERIFY_WEIGHT_SYNC": "1",
        "RAY_DEDUP_LOGS": "0",
    }
    # Ray must be able to count a GPU, though nothing uses one.
    del environment["CUDA_VISIBLE_DEVICES"]
    with open(folder / "output", "w+") as output:
        process = subprocess.run(
            command, env=environment, cwd=folder, stdout=output, stderr=output, timeout=600
        )
        output.seek(0)
        log = output.read()
    assert process.returncode == 0, log[-6000:]

    rows = [json.loads(line) for line in metrics.read_text().splitlines()]
    steps = [row for row in rows if row["step_key"] == "train/step"]
    drifts = [step["train/log_prob_mean_abs_diff"] for step in steps]
    print(f"\n{twin.name}: mean drift at each optimizer step:", *(f"{x:.1e}" for x in drifts))
    assert [step["train/clipfrac"] for step in steps[::2]] == [0, 0]
    # One update moves the policy far, so the second round could not agree without its sync.
    assert min(drifts[1::2]) > 20 * MAX_DRIFT
    assert any("eval/test" in row for row in rows)
    assert re.findall(r"rollflow: (sleep|wake)\b", log) == ["sleep", "wake"] * 3
    assert "retrying" not in log
    return log


def test_an_adapter_on_ray(miles, twin, tmp_path):
    flags = (
        f"{ADAPTER} --diffusion-guidance-scale 4.5 --diffusion-kl-beta 0.04 --sglang-vae-slicing"
    )
    log = train(miles, twin, tmp_path, flags, actors="ray")
    assert log.count("rollflow: adapter commit") == 3
    assert "`vae_slicing` is not an option" in log


def test_full_weights_in_several_buckets(miles, twin, tmp_path):
    log = train(miles, twin, tmp_path, f"--lr 1e-3 {SMALL_BUCKETS}")
    assert log.count("rollflow: weight commit") > 3


@pytest.mark.parametrize("twin", ["qwen-image"], indirect=True)
def test_an_adapter_that_the_trainer_merges(miles, twin, tmp_path):
    flags = f"{LORA} {SMALL_BUCKETS} --diffusion-true-cfg-scale 4 --micro-batch-size 4"
    log = train(miles, twin, tmp_path, flags)
    assert re.findall(r"paired_engine_match=(\w+)", log) == ["True"] * 3


@pytest.mark.parametrize("twin", ["wan2.2-t2v-a14b"], indirect=True)
def test_an_adapter_for_each_expert(miles, twin, tmp_path):
    flags = f"""
        {ADAPTER} --update-weight-target-module transformer,transformer_2 --micro-batch-size 1
        --diffusion-output-num-frames 5 --diffusion-guidance-scale-2 3 --diffusion-flow-shift 3
        --diffusion-debug-mode
    """
    log = train(miles, twin, tmp_path, flags)
    assert "log_prob_mean_abs_diff_transformer=" in log
    assert "log_prob_mean_abs_diff_transformer_2=" in log
