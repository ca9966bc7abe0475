"""Flow-GRPO's own training loop, in bf16 on two ranks of DDP. FLOW_GRPO_CHECKOUT names its code."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

RANKS = 2


def train(twin, folder, names):
    """Returns what the script logs at each update: two epochs, with two updates in each."""
    if not (checkout := os.environ.get("FLOW_GRPO_CHECKOUT")):
        pytest.skip("FLOW_GRPO_CHECKOUT names no checkout of Flow-GRPO")
    (folder / "train.txt").write_text("a red circle\na blue square\na green triangle\n")
    (folder / "test.txt").write_text("a red square\na blue circle\n")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    environment |= {"WORLD_SIZE": str(RANKS), "LOCAL_WORLD_SIZE": str(RANKS)}
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "ACCELERATE_USE_CPU": "1", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, Path(__file__).with_name("flow_grpo_loop.py")]
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in map(str, range(RANKS)):
            rank_environment = environment | {"RANK": rank, "LOCAL_RANK": rank}
            process = subprocess.Popen(
                [*command, checkout, twin, folder, names], env=rank_environment
            )
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        for process in ranks:
            assert process.wait(600) == 0
    updates = [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]
    for name in ("clipfrac", "approx_kl", "kl_loss"):
        print(f"{names}: {name} by update:", *(f"{update[name]:.3g}" for update in updates))
    assert [update["epoch"] for update in updates] == [0, 0, 1, 1]
    return updates


def test_through_policy_nothing_is_clipped_before_an_epochs_first_update(twin, tmp_path):
    updates = train(twin, tmp_path, "compute_log_prob, pipeline_with_logprob")
    # `approx_kl` is the squared difference of log-probabilities, so 0 means ratios of exactly 1.
    assert [(update["clipfrac"], update["approx_kl"]) for update in updates[::2]] == [(0, 0)] * 2
    assert all(update["approx_kl"] > 0 for update in updates[1::2])
    # A new adapter is zero, so the policy starts as the base model. The second epoch's is trained.
    assert updates[0]["kl_loss"] == 0 < updates[2]["kl_loss"]


def test_with_its_own_compute_log_prob_ratios_are_clipped_before_any_update(twin, tmp_path):
    assert train(twin, tmp_path, "pipeline_with_logprob")[0]["clipfrac"] > 0
