"""A real Ray cluster, and what a fleet's answers are compared by."""

import contextlib
import json
import os
import signal

import pytest
import torch
from safetensors.torch import load_file

from bench.cluster import local_cluster
from rollflow.errors import RollflowError
from tools.adapters import PEFT_CONFIG, random_lora, shapes_of
from tools.serving import wait_until

PROMPTS = ["a red circle", "a blue square", "a green triangle", "a yellow circle", "the moon"]
GROUPS = {"samples_per_prompt": 2, "steps": 3, "sde": {"rule": "flow"}, "seed": 0}


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with local_cluster(cpus=16) as address:
        yield address


def contents(trajectory):
    """All but what differs between any two calls."""
    info = json.loads(json.dumps(trajectory.info))
    for name in ("timings", "work", "weight_version"):
        info.pop(name, None)
    info["request"].pop("id")
    assert all(array.flags.writeable for array in trajectory.tensors.values())
    tensors = trajectory.torch().tensors
    return info, {k: x.reshape(-1).view(torch.uint8).numpy().tobytes() for k, x in tensors.items()}


def weights_of(folder, scale):
    file = next(folder.glob("transformer/*.safetensors"), folder / "model.safetensors")
    return {name: scale * x for name, x in load_file(file).items()}


def adapter_for(folder, seed):
    """The keywords of `sync_lora`."""
    tensors = random_lora(shapes_of(weights_of(folder, 1), "to_q"), seed=seed)
    return {"model": tensors, "peft_config": PEFT_CONFIG}


def wait_until_busy(client):
    def is_busy():
        with contextlib.suppress(RollflowError):
            return client.get("/v1/loads")["loads"][0]["num_running_reqs"] > 0

    wait_until(is_busy)


def kill(engine):
    os.kill(engine.pid, signal.SIGKILL)
