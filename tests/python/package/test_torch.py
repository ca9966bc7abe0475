"""Gradients of log-probabilities, and `compare` on planted faults."""

import copy

import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from peft import LoraConfig, get_peft_model

import rollflow
from examples.replay_in_pytorch import denoisers
from rollflow.errors import InvalidRequest
from rollflow.torch import compare, log_probs, step_log_prob, transition
from tools.records import pipelines, twins

FIELDS = {"width": 64, "height": 32, "steps": 5, "sde": {"steps": [0, 1, 3]}, "seed": 0}
FIELDS |= {"outputs": ["conditions"], "max_sequence_length": 8, "samples_per_prompt": 2}
PROMPTS = ["a red circle", "a blue square"]


def adapted(twin, alpha):
    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_alpha=alpha, target_modules=["to_v"], init_lora_weights=False)
    return get_peft_model(denoisers(twin)["transformer"], config)


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    twin = twins.build("sd3.5-medium", tmp_path_factory.mktemp("twin"))
    with rollflow.Engine(twin, enable_lora=True, tensors="torch") as engine:
        engine.sync_lora(model := adapted(twin, 8))
        yield engine, twin, model, engine.rollout(PROMPTS, **FIELDS)


@pytest.mark.parametrize("rule", ["flow", "dance", "cps"])
def test_a_step_is_a_normal_density_with_true_gradients(rule):
    x, v, following = torch.randn(3, 2, 4, dtype=torch.float64, generator=torch.manual_seed(0))
    sigmas = torch.tensor([1, 0.8, 0.5, 0])

    def score(velocity):
        return step_log_prob(
            following, *transition(rule, 0.7, sigmas, 1, x, velocity), constants=True
        )

    normal = torch.distributions.Normal(*transition(rule, 0.7, sigmas, 1, x, v))
    torch.testing.assert_close(score(v), normal.log_prob(following).mean(1))
    assert torch.autograd.gradcheck(score, v.clone().requires_grad_())


def test_a_step_up_the_gradient_makes_a_sample_likelier_to_the_engine(case):
    engine, _, model, group = case
    model = copy.deepcopy(model)
    log_probs(group[0], model, steps=[1]).sum().backward()
    torch.optim.SGD(model.parameters(), 1e-2, maximize=True).step()
    engine.sync_lora(model, "stepped", activate=False)
    assert engine.replay(group, lora="stepped").log_probs[0, 1] > group.log_probs[0, 1]


def test_nothing_differs_when_nothing_does(case):
    engine, twin, model, group = case
    pipe = pipelines.load(twin)
    pipe.transformer = model
    pipe.scheduler.set_timesteps(5)
    encoded = pipe.encode_prompt(PROMPTS, None, None, "cpu", max_sequence_length=8)
    conditions = {"embeds": encoded[0], "pooled": encoded[2].detach().numpy()}
    found = compare(group, pipe, scheduler=pipe.scheduler, conditions=conditions)
    assert (found.cause, found.clones, len(found.drift.per_step)) == (None, [], 3)
    assert found.drift.max <= 2e-6
    skipping = {"cfg_scale": 3, "skip_layer_guidance": {"layers": [1], "stop": 0.5}}
    assert compare(engine.rollout(PROMPTS, **FIELDS | skipping), model).drift.max <= 2e-6


def test_a_wrong_alpha_is_named(case):
    _, twin, _, group = case
    found = compare(group, adapted(twin, 4))
    assert found.cause == "adapter scale" and "[1.0]" in str(found) and "[2.0]" in str(found)


@pytest.mark.parametrize(("shift", "steps"), [(2, 5), (3, 6)])
def test_a_wrong_schedule_is_named_before_all_else(case, shift, steps):
    _, twin, _, group = case
    scheduler = FlowMatchEulerDiscreteScheduler(shift=shift)
    scheduler.set_timesteps(steps)
    assert compare(group, adapted(twin, 4), scheduler=scheduler).cause == "schedule"


@pytest.mark.parametrize("cut", [torch.Tensor.long, torch.Tensor.bfloat16])
def test_rounded_timesteps_are_named_wherever_it_happens(case, cut):
    *_, model, group = case
    assert compare(group, model, timesteps=cut(group.timesteps)).cause == "timestep rounding"

    def round_inside(_, args, keywords):
        return args, keywords | {"timestep": cut(keywords["timestep"])}

    with model.register_forward_pre_hook(round_inside, with_kwargs=True):
        assert compare(group, model).cause == "timestep rounding"


@pytest.mark.parametrize(
    "twin", ["flux.1-dev", "klein-4b", "qwen-image", "wan2.1-1.3b"], indirect=True
)
def test_each_familys_own_rounding_of_timesteps_is_seen(twin):
    with rollflow.Engine(twin) as engine:
        group = engine.rollout("a", **FIELDS, frames=1)
    assert compare(group, denoisers(twin)).cause is None
    # WAN alone keeps them in f32.
    expected = "model output" if twin.name.startswith("wan") else "timestep rounding"
    assert compare(group, denoisers(twin, torch.bfloat16)).cause == expected


def test_swapped_conditions_and_other_weights_are_named(case):
    *_, model, group = case
    tiled = group.conditions["pooled"].repeat(2, 1)
    assert "pooled differs" in compare(group, model, conditions={"pooled": tiled}).detail
    with model.disable_adapter():
        assert compare(group, model).cause == "model output"


def test_dropout_is_named(case):
    *_, model, group = case
    model = copy.deepcopy(model).train()
    model.transformer_blocks[0].attn.to_out[1].p = 0.5
    assert "attn.to_out.1 drops 0.5" in compare(group, model).detail
    assert compare(group, model.eval()).cause is None


def test_cloned_siblings_are_spotted(case):
    engine, _, model, _ = case
    repeated = engine.rollout(
        PROMPTS, **FIELDS, step_seeds=[[1, 2, 3], [4, 5, 6]] + [[7, 8, 9]] * 2
    )
    assert compare(repeated, model).clones == [(2, 3)]
    assert compare(engine.rollout(PROMPTS, **FIELDS, shared_noise=True), model).clones == []


def test_what_cannot_be_scored_says_why(case):
    engine, _, model, group = case
    for change, why in (
        ({"outputs": []}, "conditions"),
        ({"sde": None}, "sde"),
        ({"sde": {"steps": []}}, "sde"),
    ):
        with pytest.raises(InvalidRequest, match=why):
            log_probs(engine.rollout("a", **FIELDS | change), model)
    for steps, why in (([2], "step 2 is not"), (torch.tensor(2), "step 2 is not"), ([], "empty")):
        with pytest.raises(InvalidRequest, match=why):
            log_probs(group, model, steps)
    with pytest.raises(InvalidRequest, match="no conditions.prompt_embeds"):
        compare(group, model, conditions={"prompt_embeds": group.conditions["embeds"]})
    with pytest.raises(InvalidRequest, match="Trajectory.load"):
        engine.replay("group.safetensors")
