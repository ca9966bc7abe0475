"""Trajectories in Python, against safetensors, the binary and the engine's own rules."""

import copy
import itertools
import json
import pickle
import random
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import BINARY
from safetensors import safe_open
from safetensors.torch import load_file

import rollflow
from rollflow import Trajectory
from rollflow._message import Array
from rollflow.errors import InvalidRequest

FORMATS = Path(__file__).parents[2] / "formats"
FIELDS = {"steps": 3, "sde": {"steps": [0, 1]}, "outputs": ["pixels", "conditions", "means"]}
FIELDS |= {"latent_dtype": "bf16", "cfg_scale": 2}


@pytest.fixture(scope="module")
def engine():
    with rollflow.Engine(tensors="torch") as running:
        yield running


@pytest.fixture(scope="module")
def group(engine):
    prompts = ["a red circle", "a blue square"]
    return engine.rollout(prompts, samples_per_prompt=4, shared_noise=True, seed=0, **FIELDS)


def assert_same(one, other):
    assert one.keys() == other.keys()
    for name, tensor in one.items():
        assert tensor.dtype == other[name].dtype and torch.equal(tensor, other[name]), name


def test_bf16_is_kept_through_numpy_files_and_pickles(group, tmp_path):
    plain = group.numpy()
    assert group.latents.dtype == torch.bfloat16 and plain.latents.dtype == np.float32
    assert np.array_equal(plain.latents, group.latents.float())
    pickle.loads(pickle.dumps(plain)).save(path := tmp_path / "t.safetensors")
    assert_same(load_file(path), group.tensors)
    assert Trajectory.load(path).info == group.info
    subprocess.run([BINARY, "replay", path, "--max-drift", "0"], check=True)
    with pytest.raises(IsADirectoryError):
        group.save(tmp_path)
    assert list(tmp_path.iterdir()) == [path]


def test_casts_round_as_pytorch_does():
    ties = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8, 1e-40, -0.0])
    values = torch.cat([torch.randn(10_000, generator=torch.manual_seed(0)), ties])
    types = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
    for source, (kind, target) in itertools.product(types.values(), types.items()):
        ours, theirs = Array.of(values.to(source)).cast(kind), values.to(source).to(target)
        assert bytes(ours.bytes) == theirs.view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize("name", ["trajectory-1", "tokens-1"])
def test_every_format_opens_whole(name):
    path = FORMATS / f"{name}.safetensors"
    assert_same(Trajectory.load(path, "torch").tensors, load_file(path))


def test_any_selection_replays_and_makes_itself_again(engine, group):
    rng = random.Random(0)
    chosen = [[5], [0, 1, 6, 7], [3, 2, 1, 4], *(rng.sample(range(8), n) for n in (2, 5, 8))]
    for rows in chosen:
        part = group[rows]
        assert torch.equal(part.latents, group.latents[rows])
        pooled = [
            trajectory.conditions["pooled"][trajectory.prompt_index] for trajectory in (part, group)
        ]
        assert torch.equal(pooled[0], pooled[1][rows])
        assert engine.replay(part).drift.max == 0
        assert_same(engine.rollout(**part.request).tensors, part.tensors)


def test_rows_are_named_as_in_numpy(group):
    for index in (slice(4, None), group.prompt_index == 1, np.arange(4, 8), range(-4, 0)):
        assert group[index].request["prompts"] == ["a blue square"] and len(group[index]) == 4
    assert torch.equal(Trajectory.concat(list(group)).means, group.means)
    for index, kind in (([1, 1], InvalidRequest), (slice(0), InvalidRequest), (8, IndexError)):
        with pytest.raises(kind):
            group[index]


def test_a_second_axis_is_refused_and_the_request_is_a_copy(group):
    with pytest.raises(IndexError, match="one axis"):
        group[0, 1]
    group.request["seeds"].clear()
    assert len(group) == 8


def test_joining_keeps_rows_with_their_prompts_and_seeds(engine, group):
    other = engine.rollout("a green triangle", samples_per_prompt=2, **FIELDS)
    joined = Trajectory.concat([other, group])
    assert (
        joined.request["prompts"]
        == ["a green triangle"] + ["a red circle"] * 2 + ["a blue square"] * 2
    )
    assert_same(engine.rollout(**joined.request).tensors, joined.tensors)


@pytest.mark.parametrize(
    "change", [{"cfg_scale": 3}, {"latent_dtype": "f32"}, {"outputs": []}, {"shift": 2}]
)
def test_unlike_trajectories_are_not_joined(engine, group, change):
    with pytest.raises(InvalidRequest, match=f"differ in `{next(iter(change))}`"):
        Trajectory.concat([group, engine.rollout("a", **FIELDS | change)])


def test_nor_are_those_of_two_weight_versions(engine, group):
    engine.post("/update_weight_version", new_version="next")
    later = engine.rollout("a", **FIELDS)
    engine.post("/update_weight_version", new_version="0")
    with pytest.raises(InvalidRequest, match="differ in `weight_version`"):
        Trajectory.concat([group, later])


def test_fields_and_tensors_that_python_does_not_know_pass_through(engine, group):
    for value in (1, [1, 2], torch.zeros(2, 2)):
        with pytest.raises(InvalidRequest, match="unknown field `novelty`"):
            engine.rollout("a", novelty=value)
    for value in (torch.zeros(1, 2, 2), [torch.zeros(2, 2)], group[0].images()):
        with pytest.raises(InvalidRequest, match="tensor `?novelty"):
            engine.rollout("a", novelty=value)

    # As a later engine might answer.
    later = copy.deepcopy(group)
    later.info["request"]["novelty"] = [1, 2]
    later._data.arrays["of_samples"] = Array.of(np.arange(8))
    later._data.arrays["of_prompts"] = Array.of(np.arange(2))
    joined = Trajectory.concat([later[6:], later[:2]])
    assert joined.request["novelty"] == [1, 2]
    assert joined.tensors["of_samples"].tolist() == [6, 7, 0, 1]
    assert joined.tensors["of_prompts"].tolist() == [1, 0]


def test_a_damaged_file_is_refused(group, tmp_path):
    group.save(path := tmp_path / "t")
    whole = path.read_bytes()
    with safe_open(path, "pt") as file:
        assert json.loads(file.metadata()["rollflow"]) == group.info
    for data in (b"", whole[:7], whole[:500], whole[:-1], pickle.dumps({}), b"{}" * 9):
        path.write_bytes(data)
        with pytest.raises(InvalidRequest, match="not a tensor message"):
            Trajectory.load(path)


def test_images_are_the_pixels_in_either_type(engine, group):
    floats = engine.rollout(**group.request | {"pixel_dtype": "f32"})
    for trajectory in (group, floats):
        assert np.array_equal(np.stack(trajectory.images()), group.pixels[:, 0])


@pytest.mark.parametrize("twin", ["qwen3"], indirect=True)
def test_tokens_are_sliced_with_their_texts(twin):
    with rollflow.Engine(twin) as engine:
        made = engine.rollout(input_ids=[[1, 2], [3]], samples_per_prompt=2, max_new_tokens=5)
        part = Trajectory.concat([made[3], made[:2]])
        assert part.texts == [made.texts[row] for row in (3, 0, 1)]
        assert engine.replay(part).drift.max == 0
        assert np.array_equal(engine.rollout(**part.request).tokens, made.tokens[[3, 0, 1]])
