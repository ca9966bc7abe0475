"""`lora` means the same in `rollout` and in `replay`, however it is written."""

import asyncio

import pytest

import rollflow
from rollflow.errors import InvalidRequest
from tools.adapters import PEFT_CONFIG, random_lora

FIELDS = {"prompts": "a red circle", "steps": 2, "cfg_scale": 1, "sde": {}, "seed": 0}
LAYER = "transformer.transformer_blocks.0.attn.to_v"


@pytest.fixture(scope="module")
def engine():
    with rollflow.Engine(enable_lora=True) as running:
        for seed, name in enumerate(["other", "policy"]):
            tensors = random_lora({LAYER: (128, 128)}, seed=seed)
            running.sync_lora(tensors, name, peft_config=PEFT_CONFIG)
        yield running


@pytest.mark.parametrize("base", [[], (), ""])
def test_nothing_is_the_base_model(engine, base):
    made_by_base = engine.rollout(**FIELDS, lora=base)
    assert made_by_base.info["adapters"] == []
    assert engine.replay(made_by_base, lora=base).drift.max == 0
    group = engine.rollout(**FIELDS)
    for scored in engine.replay(group, lora=base), asyncio.run(engine.aio.replay(group, lora=base)):
        assert scored.info["adapters"] == [] and scored.drift.max > 0


@pytest.mark.parametrize(
    "lora",
    [
        "other",
        ["other"],
        {"name": "other", "scale": 0.5},
        [{"name": "other", "scale": 0}],
        ["policy", {"name": "other", "scale": 0.5}],
    ],
)
def test_a_replay_takes_every_form_that_a_rollout_does(engine, lora):
    group = engine.rollout(**FIELDS, lora=lora)
    assert engine.replay(group, lora=lora).drift.max == 0
    scored = engine.replay(engine.rollout(**FIELDS), lora=lora)
    assert scored.info["adapters"] == group.info["adapters"] and scored.drift.max > 0


@pytest.mark.parametrize("lora", [False, 0, [None]])
def test_no_other_value_passes_for_nothing(engine, lora):
    with pytest.raises(InvalidRequest, match="lora is a name"):
        engine.rollout(**FIELDS, lora=lora)
    with pytest.raises(InvalidRequest, match="lora is a name"):
        engine.replay(engine.rollout(**FIELDS), lora=lora)
