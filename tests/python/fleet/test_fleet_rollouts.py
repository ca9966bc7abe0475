"""A fleet answers as one engine does, whatever its engines' sizes and whichever of them die."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from fleet_support import (
    GROUPS,
    PROMPTS,
    cluster,  # noqa: F401
    contents,
    kill,
    wait_until_busy,
)

import rollflow
from rollflow import Engine, errors
from rollflow.ray import Fleet, Group

KEY = "a-key-that-the-tests-know"
# It takes seconds, and keeps little.
LONG = {"samples_per_prompt": 2, "steps": 60, "sde": {"steps": [1, 50]}, "seed": 0}


def client_of(engine):
    process = psutil.Process(engine.pid)
    [port] = (
        socket.laddr.port for socket in process.net_connections() if socket.status == "LISTEN"
    )
    return rollflow.connect(f"127.0.0.1:{port}", api_key=KEY)


@pytest.fixture(scope="module")
def fleet():
    with Fleet("demo", [Group(tp_size=2), Group(2)], api_key=KEY) as running:
        yield running


@pytest.fixture(scope="module")
def alone():
    with Engine("demo") as running:
        yield running


def test_it_reports_each_engines_ranks_and_offset(fleet):
    assert [(engine.num_gpus, engine.rank_offset) for engine in fleet.engines] == [
        (2, 1),
        (1, 3),
        (1, 4),
    ]
    assert fleet.world_size == 5
    assert [reply["tp_size"] for reply in fleet.get("/server_info")] == [2, 1, 1]


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"shared_noise": True, "sde": {"steps": [1]}},
        {"seed": None, "seeds": list(range(10))},
        {"initial_seeds": list(range(10)), "step_seeds": [[at, at + 10, 7] for at in range(10)]},
        {"negative_prompts": PROMPTS[::-1], "cfg_scale": 3},
        {"rng": "torch"},
        {"sde": {"steps": [[0], [1], [0], [1], [1]]}, "keep": [], "stop_step": 2, "priority": 1},
        {"teacache": 0.5, "steps": 8, "sde": None},
        {"prompts": ["the moon"]},
        {"prompts": [*PROMPTS[:4], "very " * 300]},
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_a_rollout_is_that_of_one_engine(fleet, alone, fields):
    fields = {"prompts": PROMPTS} | GROUPS | fields
    assert contents(fleet.rollout(**fields)) == contents(alone.rollout(**fields))


def test_it_streams_replays_encodes_and_decodes_as_one_engine_does(fleet, alone):
    whole = alone.rollout(PROMPTS, **GROUPS, outputs=["pixels", "conditions"])
    groups = dict(fleet.stream(PROMPTS, **GROUPS, outputs=["pixels", "conditions"]))
    joined = rollflow.Trajectory.concat(groups[index] for index in range(len(PROMPTS)))
    assert contents(joined)[1] == contents(whole)[1]
    assert np.array_equal(fleet.replay(whole).log_probs, whole.log_probs)
    assert np.array_equal(fleet.encode(PROMPTS)["embeds"], whole.conditions["embeds"])
    assert np.array_equal(fleet.decode(whole.latents[:, -1]), whole.pixels)


def test_supplied_tensors_follow_their_prompts(fleet, alone):
    first = alone.rollout(PROMPTS, **GROUPS, cfg_scale=1, outputs=["conditions"])
    noise = np.random.default_rng(0).standard_normal(first.latents[:, 0].shape, np.float32)
    for latents in (noise, noise[:5]):
        fields = GROUPS | {"conditions": first.conditions, "initial_latents": latents}
        fields["cfg_scale"] = 1
        assert contents(fleet.rollout(**fields)) == contents(alone.rollout(**fields))


def test_a_seed_that_was_drawn_makes_it_again(fleet, alone):
    drawn = fleet.rollout(PROMPTS, **GROUPS | {"seed": None})
    again = alone.rollout(PROMPTS, **GROUPS | {"seed": drawn.info["request"]["seed"]})
    assert contents(drawn) == contents(again) and alone.replay(drawn).drift.max == 0


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompts": []}, "at least one prompt"),
        ({"negative_prompts": ["x"] * 6}, "negative_prompts has 6 entries"),
        ({"seeds": [1] * 11}, "seeds has 11 entries"),
        ({"samples_per_prompt": 0}, "samples_per_prompt"),
        ({"stepz": 3}, r"engine \d, with prompts .*stepz"),
        ({"novelty": np.zeros((5, 2, 2))}, r"engine \d, with prompts .*tensor `?novelty"),
    ],
)
def test_a_bad_request_is_named_and_costs_no_engine(fleet, fields, cause):
    with pytest.raises(errors.InvalidRequest, match=cause):
        fleet.rollout(**{"prompts": PROMPTS} | GROUPS | fields)
    assert all(engine.is_serving and not engine.restarts for engine in fleet.engines)


def test_sleep_reaches_all(fleet, alone):
    fleet.sleep()
    assert [reply["is_sleeping"] for reply in fleet.get("/is_sleeping")] == [True] * 3
    with pytest.raises(errors.WrongState):
        fleet.rollout(PROMPTS, **GROUPS)
    fleet.wake([])
    assert not fleet.is_sleeping()
    assert contents(fleet.rollout(PROMPTS, **GROUPS)) == contents(alone.rollout(PROMPTS, **GROUPS))


def test_an_engine_killed_in_a_rollout_changes_nothing(fleet, alone):
    victim = fleet.engines[1]
    # First, since on a fast CPU connecting can take as long as the rollout.
    client = client_of(victim)
    with ThreadPoolExecutor() as pool:
        disturbed = pool.submit(fleet.rollout, PROMPTS, **LONG)
        wait_until_busy(client)
        kill(victim)
        assert contents(disturbed.result(120)) == contents(alone.rollout(PROMPTS, **LONG))
    fleet.recover()
    assert [engine.restarts for engine in fleet.engines] == [0, 1, 0]


def test_an_engine_that_loses_a_rank_is_replaced(fleet, alone):
    os.kill(fleet.get("/server_info")[0]["ranks"][1]["pid"], signal.SIGKILL)
    assert contents(fleet.rollout(PROMPTS, **GROUPS)) == contents(alone.rollout(PROMPTS, **GROUPS))
    fleet.recover()
    assert fleet.engines[0].restarts == 1 and fleet.engines[0].is_serving
