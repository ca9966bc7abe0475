"""One rank of a trainer, for `test_policy_wrappers.py`: policy_rank.py FOLDER RANK STORE"""

import copy
import datetime
import sys
from pathlib import Path

import torch
from test_policy import FIELDS, PROMPTS, adapted
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

import rollflow
from examples.replay_in_pytorch import denoisers
from rollflow.torch import Policy, log_probs


def fully_sharded(model, dtype=None):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.transformer_blocks, model):
        fsdp.fully_shard(module, mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(dtype))
    return model


def flat_sharded(model):
    blocks = fsdp.wrap.ModuleWrapPolicy({type(model.transformer_blocks[0])})
    cpu = torch.device("cpu")
    return fsdp.FullyShardedDataParallel(
        model, auto_wrap_policy=blocks, use_orig_params=True, device_id=cpu
    )


def train(engine, plain, model, has_engine):
    """Two updates a step at a time, beside a plain model that has both ranks' samples."""
    policy = Policy(model, engine if has_engine else None)
    engine.sync_lora(model)
    whole = engine.rollout(PROMPTS, **FIELDS | {"sde": {"steps": [0, 3]}, "samples_per_prompt": 1})
    group = whole[rank]
    for update in range(2):
        expected = log_probs(whole, plain)
        expected.mean(0).sum().backward()
        for column, step in enumerate(group.sde_steps):
            scores = policy.score(group, step, reference=True)
            scores.log_probs.sum().backward()
            assert (scores.log_probs - expected[rank, column]).abs().max() <= 1e-5
            assert torch.equal(scores.log_probs[:, 0], group.log_probs[:, column]) == (update == 0)
            assert scores.kl.min() > 0
        for trained in (model, plain):
            torch.optim.SGD(trained.parameters(), 1.0).step()
            trained.zero_grad()
    assert (expected - whole.log_probs).abs().max() > 1e-4


if __name__ == "__main__":
    folder, rank, store = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    deadline = datetime.timedelta(minutes=5)
    torch.distributed.init_process_group("gloo", f"file://{store}", deadline, 2, rank)
    original = adapted(denoisers(folder)["transformer"])
    original.enable_gradient_checkpointing()
    with rollflow.Engine(folder, enable_lora=True, tensors="torch") as engine:
        for wrap in (torch.nn.parallel.DistributedDataParallel, fully_sharded, flat_sharded):
            for has_engine in (True, False):
                train(engine, copy.deepcopy(original), wrap(copy.deepcopy(original)), has_engine)
                print("trained", flush=True)
        # Mixed precision rounds the timestep as well.
        policy = Policy(model := fully_sharded(original, torch.bfloat16), engine)
        engine.sync_lora(model)
        group = engine.rollout(PROMPTS[rank], **FIELDS)
        assert torch.equal(policy.log_probs(group), group.log_probs) and policy.error < 0.01
        print("trained", flush=True)
    torch.distributed.destroy_process_group()
