"""`Policy` under the wrappers that trainers use."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from test_policy import FIELDS, PROMPTS, adapted, move

import rollflow
from examples.replay_in_pytorch import denoisers
from rollflow.torch import Policy, log_probs


def test_two_ranks_train_under_ddp_and_both_fsdps_with_checkpointing(twin, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]), prepend=":")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    script = [sys.executable, Path(__file__).with_name("policy_rank.py"), twin]
    ranks = [
        subprocess.Popen([*script, rank, tmp_path / "store"], stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    try:
        assert [rank.communicate(timeout=900)[0].count("trained") for rank in ranks] == [7, 7]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.parametrize("twin", ["flux.1-dev"], indirect=True)
def test_a_compiled_model_is_compiled_once_and_sees_exact_timesteps(twin):
    model = adapted(denoisers(twin)["transformer"])
    graphs = []
    # The module that turns timesteps into embeddings, and a block that has an adapter.
    for module in (model.time_text_embed, model.transformer_blocks[0].attn.to_q):
        module.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward)
    policy = Policy(model)
    with rollflow.Engine(twin, enable_lora=True, tensors="torch") as engine:
        engine.sync_lora(model)
        group = engine.rollout(PROMPTS, **FIELDS)
    counts = []
    for step in group.sde_steps:
        with torch.autocast("cpu", torch.bfloat16):
            policy.log_probs(group, step)
        counts.append(len(graphs))
        assert policy.error < 0.01
    assert counts[0] == counts[-1] > 0
    move(model)
    assert (policy.log_probs(group) - log_probs(group, model)).abs().max() <= 1e-5
