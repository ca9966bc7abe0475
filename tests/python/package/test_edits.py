"""A write to a trajectory is kept or refused, and a save leaves a readable file or nothing."""

import copy
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import BINARY
from safetensors.torch import load_file

import rollflow
from rollflow import Trajectory
from rollflow.errors import InvalidRequest

FORMATS = Path(__file__).parents[2] / "formats"
TOKENS = FORMATS / "tokens-1.safetensors"


@pytest.fixture(scope="module")
def client(server):
    return rollflow.connect(server.url)


@pytest.fixture(scope="module")
def original(client):
    fields = {"steps": 2, "sde": {}, "outputs": ["pixels", "conditions"], "latent_dtype": "bf16"}
    return client.rollout("a red circle", samples_per_prompt=2, cfg_scale=1, seed=0, **fields)


@pytest.fixture
def group(original):
    return copy.deepcopy(original)


def saved(trajectory, path):
    trajectory.save(path)
    subprocess.run([BINARY, "inspect", path], check=True, capture_output=True)
    return load_file(path)


def test_every_way_of_writing_reaches_the_file_and_the_replay(client, group, original, tmp_path):
    group.log_probs += 1
    group.tensors["log_probs"] = group.log_probs + 1
    group.log_probs[...] += 1
    assert client.replay(group).drift.max == pytest.approx(3)
    group.latents = group.latents / 3
    group.conditions.update(pooled=np.ones_like(group.conditions["pooled"]))
    group.torch().pixels.zero_()
    group.info["reward"] = 0.5
    tensors = saved(group, tmp_path / "t")
    assert torch.equal(tensors["latents"], (original.torch().latents.float() / 3).bfloat16())
    assert torch.allclose(tensors["log_probs"], original.torch().log_probs + 3)
    assert tensors["conditions.pooled"].eq(1).all() and not tensors["pixels"].any()
    assert Trajectory.load(tmp_path / "t").info["reward"] == 0.5


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda group: group.latents.fill(0), "read-only"),
        (lambda group: setattr(group, "latents", group.latents[:1]), "index the trajectory"),
        (lambda group: setattr(group, "means", group.latents), "no tensor means"),
        (lambda group: setattr(group, "pixels", group.pixels / 255), "cannot hold"),
        (lambda group: setattr(group, "rewards", [1, 2]), "would not save"),
        (lambda group: setattr(group, "weight_version", "1"), "weight_version|can't set"),
        (lambda group: group.tensors.update(rewards=np.ones(2)), "no tensor rewards"),
        (lambda group: group.tensors.__delitem__("pixels"), "cannot be removed"),
    ],
)
def test_a_write_that_cannot_be_kept_is_refused(group, write, cause):
    with pytest.raises((ValueError, AttributeError), match=cause):
        write(group)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda group: group.log_probs.fill(np.nan), "log_probs"),
        (lambda group: group.sigmas.fill(1), "sigmas"),
        (lambda group: group.positions.fill(0), "positions"),
        (lambda group: group.info["request"]["prompts"].append("b"), "prompts"),
        (lambda group: group.info["request"].update(shift=9), "shift"),
        (lambda group: group.info["request"].update(note="x"), "note"),
        (lambda group: group.info.update(weight_version=3), "weight_version"),
        (lambda group: group.info.pop("revision"), "revision"),
        (lambda group: group.info["warnings"].append(1), "warnings"),
    ],
)
def test_what_could_not_be_read_again_is_not_saved(group, tmp_path, write, cause):
    write(group)
    with pytest.raises(InvalidRequest, match=cause):
        group.torch().save(tmp_path / "t")
    assert not list(tmp_path.iterdir())


def test_tokens_must_keep_their_padding(tmp_path):
    text = Trajectory.load(TOKENS)
    text.tokens[0, 0] += 1
    assert saved(text, tmp_path / "t")["tokens"][0, 0] == load_file(TOKENS)["tokens"][0, 0] + 1
    text.lengths[0] -= 1
    with pytest.raises(InvalidRequest, match="tensor lengths"):
        text.save(tmp_path / "t")


def test_slices_and_copies_of_dictionaries_share_nothing(group, original):
    part = group[0]
    part.sigmas.fill(0)
    part.info["warnings"].append("mine")
    pickle.loads(pickle.dumps(group.tensors))["log_probs"] = None
    assert np.array_equal(group.sigmas, original.sigmas) and group.info == original.info


def test_json_that_outgrows_the_header_opens_in_python_and_in_the_binary(group, tmp_path):
    # Each quote takes four bytes of the header.
    group.info["warnings"] = ['"' * 25_100_000]
    group.save(path := tmp_path / "t")
    assert {"latents", "rollflow.json"} <= load_file(path).keys()
    read = Trajectory.load(path)
    assert read.info == group.info and read.tensors.keys() == group.tensors.keys()
    replay = subprocess.run([BINARY, "replay", path], capture_output=True, text=True, check=True)
    assert "drift: mean 0, max 0" in replay.stdout


MISHAPS = {
    "kill": ("os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL),
    "term, with no unnamed files": (
        "del os.O_TMPFILE; os.fsync = lambda _: os.kill(os.getpid(), signal.SIGTERM)",
        -signal.SIGTERM,
    ),
    "a size limit": ("resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))", 1),
}


@pytest.mark.parametrize("mishap", MISHAPS)
def test_an_interrupted_save_leaves_the_old_file_and_no_other(tmp_path, mishap):
    (path := tmp_path / "t").write_bytes(b"old")
    code, status = MISHAPS[mishap]
    script = f"import os, resource, signal, sys, rollflow; {code}; "
    script += "rollflow.Trajectory.load(sys.argv[1]).save(sys.argv[2])"
    done = subprocess.run([sys.executable, "-c", script, TOKENS, path], capture_output=True)
    assert done.returncode == status, done.stderr
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with subprocess.Popen(["cat", pipe], stdout=subprocess.PIPE) as reader:
        Trajectory.load(TOKENS).save(pipe)
        (copied := tmp_path / "t").write_bytes(reader.communicate(timeout=10)[0])
    assert pipe.is_fifo() and load_file(copied).keys() == load_file(TOKENS).keys()
