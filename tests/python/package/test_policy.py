"""`Policy`: the engine's values, an f32 trainer's gradients, and no hidden mistake."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import LoraConfig, get_peft_model

import rollflow
from examples import grpo
from examples.replay_in_pytorch import denoisers
from rollflow import _adapters, _ipc
from rollflow.errors import InvalidRequest, Mismatch
from rollflow.torch import Policy, _weights, log_probs, transition
from tools.records import twins

pytestmark = pytest.mark.filterwarnings("ignore:.*was truncated")
PROMPTS = ["a red circle", "a blue square"]
FIELDS = {"width": 64, "height": 32, "steps": 5, "max_sequence_length": 8, "seed": 0}
FIELDS |= {"sde": {"steps": [0, 1, 3]}, "samples_per_prompt": 2, "cfg_scale": 4.5}
FIELDS |= {"outputs": ["conditions", "velocities"]}


def adapted(model, **options):
    torch.manual_seed(0)
    config = LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": ["to_q", "to_v"]} | options)
    return move(get_peft_model(model, config), 0.02)


@torch.no_grad()
def move(model, distance=0.01):
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data.add_(distance * torch.randn_like(weight))
    return model


def gradient(model, loss):
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, trained)])


def bf16():
    return torch.autocast("cpu", torch.bfloat16)


@pytest.fixture(scope="module")
def running(twin):
    with rollflow.Engine(twin, enable_lora=True, tensors="torch") as engine:
        yield engine


@pytest.fixture
def engine(running):
    running.wake()
    return running


@pytest.fixture
def model(twin, engine):
    engine.sync_lora(model := adapted(denoisers(twin)["transformer"]))
    return model


@pytest.mark.parametrize("name", twins.NAMES)
def test_a_bf16_trainers_ratio_is_one_in_any_batch_with_the_engine_asleep(name, tmp_path):
    folder = twins.build(name, tmp_path)
    models = {part: adapted(model) for part, model in denoisers(folder, torch.bfloat16).items()}
    fields = FIELDS | {"frames": 5 if name.startswith("wan") else 1}
    fields |= twins.input_fields(name, 2, 64, 32)
    if name == "wan2.1-i2v-14b":
        fields["max_sequence_length"] = 512
    with rollflow.Engine(folder, enable_lora=True, tensors="torch") as engine:
        engine.sync_lora(models)
        policy = Policy(models, engine)
        groups = [
            engine.rollout(PROMPTS, **fields | {"sde": {"rule": rule, "steps": [0, 4]}})
            for rule in ("flow", "dance", "cps")
        ]
        engine.sleep()
        for group, rows in zip(groups, ([3, 0, 2], [1], [2, 1]), strict=True):
            ratios = torch.exp(policy.log_probs(group[rows]) - group.log_probs[rows])
            assert ratios.requires_grad and (ratios == 1).all()
        print(f"the trainer's own error: {policy.error:.1e}")
        assert engine.is_sleeping() and engine.weight_version() == "1"


def test_an_engine_that_computes_in_bf16_is_no_mismatch_for_an_f32_trainer(twin):
    with rollflow.Engine(twin, compute_dtype="bf16", tensors="torch") as engine:
        group = engine.rollout(PROMPTS, **FIELDS)
        policy = Policy(denoisers(twin), engine)
        assert torch.equal(policy.log_probs(group), group.log_probs)
        assert policy.error > 1e-4


def test_on_the_demo_the_gradient_is_an_f32_trainers():
    model = grpo.adapted_demo(0)
    fields = {"steps": 10, "sde": {}, "cfg_scale": 4.5, "samples_per_prompt": 4, "seed": 0}
    with rollflow.Engine(enable_lora=True, tensors="torch") as engine:
        engine.sync_lora(model)
        outputs = ["conditions", "velocities"]
        group = engine.rollout(PROMPTS[0], **fields, max_sequence_length=16, outputs=outputs)
    advantages = torch.tensor([1.5, -0.5, 0.5, -1.5])[:, None]
    expected = gradient(model, (advantages * log_probs(group, model)).mean())
    with grpo.fast_bf16():
        with bf16():
            scores = Policy(model).log_probs(group)
        found = gradient(model, (advantages * scores).mean())
    cosine = torch.cosine_similarity(found, expected, 0)
    print(f"cosine {cosine:.4f}")
    assert cosine >= 0.98 and abs(found.norm() / expected.norm() - 1) < 0.05


def test_after_an_optimizer_step_it_syncs_and_replays_once(engine, model):
    policy = Policy(model, engine)
    group = engine.rollout(PROMPTS, **FIELDS)
    engine.sleep()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for _ in range(2):
        with bf16():
            policy.log_probs(group).sum().backward()
        optimizer.step()
        before = int(engine.weight_version())
        with bf16():
            found = torch.cat([policy.log_probs(group, step) for step in group.sde_steps], 1)
        gap = (found - log_probs(group, model)).abs().max()
        print(f"from an f32 trainer's: {gap:.1e}")
        assert gap <= 1e-5 < 1e-3 < (found - group.log_probs).abs().max()
        assert engine.is_sleeping() and int(engine.weight_version()) == before + 1
    engine.wake()
    assert engine.replay(group).drift.max == 0, "the rollout's adapter was replaced"


def test_with_no_engine_it_corrects_with_the_old_adapter(engine, model):
    policy = Policy(model)
    group = engine.rollout(PROMPTS, **FIELDS)
    original = copy.deepcopy(model.state_dict())
    move(model)
    found = policy.log_probs(group)
    expected = log_probs(group, model)
    assert (found - expected).abs().max() <= 1e-5 < 1e-3 < (found - group.log_probs).abs().max()
    torch.testing.assert_close(gradient(model, found.sum()), gradient(model, expected.sum()))
    with model.disable_adapter():
        assert (policy.log_probs(group) - log_probs(group, model)).abs().max() <= 1e-5
    # As an EMA swap does, which no version counter sees.
    model.load_state_dict(original)
    with bf16():
        assert torch.equal(policy.log_probs(group), group.log_probs)


def test_a_new_adapter_needs_no_sync_for_the_first_rollout(twin):
    config = LoraConfig(r=4, target_modules=["to_v"])
    model = get_peft_model(denoisers(twin)["transformer"], config)
    with rollflow.Engine(twin, enable_lora=True, tensors="torch") as engine:
        policy = Policy(model, engine)
        group = engine.rollout(PROMPTS, **FIELDS)
        assert torch.equal(policy.log_probs(group), group.log_probs)
        move(model, 0.05)
        assert (policy.log_probs(group) - log_probs(group, model)).abs().max() <= 1e-5
        with pytest.raises(Mismatch, match="stale"):
            Policy(model).log_probs(group)


@pytest.mark.parametrize("merges", [False, True])
def test_full_weights_need_an_engine_once_they_change(twin, merges):
    model = denoisers(twin)["transformer"]
    model = adapted(model) if merges else model
    with rollflow.Engine(twin, dtype="f32", tensors="torch") as engine:
        policy, alone = Policy(model, engine), Policy(model)
        for _ in range(2):
            engine.sync_weights(model, merge_lora=merges)
            group = engine.rollout(PROMPTS, **FIELDS)
            assert torch.equal(policy.log_probs(group), group.log_probs)
            move(model, 1e-3)
            assert (policy.log_probs(group) - log_probs(group, model)).abs().max() <= 1e-5
        if not merges:
            with pytest.raises(Mismatch, match="full weights. Give Policy an engine"):
                alone.log_probs(group)
        move(model, 1e-3)
        with pytest.raises(Mismatch, match="Sync before each rollout"):
            policy.log_probs(engine.rollout(PROMPTS, **FIELDS))


def assert_refused(policy, group, cause, words, **keywords):
    with bf16(), pytest.raises(Mismatch, match=words) as raised:
        policy.log_probs(group, **keywords)
    assert raised.value.cause == cause


def test_other_base_weights_are_refused(engine, model):
    group = engine.rollout(PROMPTS, **FIELDS)
    for weight in model.parameters():
        if not weight.requires_grad:
            weight.data.mul_(1 + 0.2 * torch.randn_like(weight))
    assert_refused(Policy(model, engine), group, "model output", "base weights")
    assert Policy(model, tolerance=10).log_probs(group).equal(group.log_probs)


def test_a_wrong_alpha_and_dropout_are_refused_however_little_they_do(twin, engine, model):
    group = engine.rollout(PROMPTS, **FIELDS)
    other = adapted(denoisers(twin)["transformer"], lora_alpha=9)
    assert_refused(Policy(other, engine), group, "adapter scale", r"by \[2.25\]")
    scaled = engine.rollout(PROMPTS, **FIELDS, lora={"name": "default", "scale": 1.125})
    assert_refused(Policy(other, engine), scaled, "adapter scale", "by 1.125")
    dropping = adapted(denoisers(twin)["transformer"], lora_dropout=0.01)
    assert_refused(Policy(dropping.train(), engine), group, "model output", "drops 0.01")
    assert Policy(dropping.eval()).log_probs(group).equal(group.log_probs)


def test_other_conditions_are_refused(engine, model):
    policy = Policy(model, engine)
    group = engine.rollout(PROMPTS, **FIELDS)
    rounded = {name: tensor.bfloat16() for name, tensor in group.conditions.items()}
    with bf16():
        assert policy.log_probs(group, conditions=rounded).equal(group.log_probs)
    swapped = {name: tensor.flip(0) for name, tensor in rounded.items()}
    assert_refused(policy, group, "conditions", "differs by", conditions=swapped)
    group.conditions.update(swapped)
    assert_refused(policy, group, "model output", "conditions")


def test_a_stale_adapter_is_refused_unless_rollouts_are_meant_to_lag(engine, model):
    policy, lagging = Policy(model, engine), Policy(model, engine, allow_stale=True)
    move(model, 1e-5)
    group = engine.rollout(PROMPTS, **FIELDS)
    assert_refused(policy, group, "stale weights", "Sync before each rollout")
    for late in (Policy(model), Policy(model, engine)):
        assert_refused(late, group, "stale weights", "never seen")
    assert (lagging.log_probs(group) - log_probs(group, model)).abs().max() <= 1e-5


def test_an_adapter_that_came_through_cuda_ipc_is_recognised(engine, model, monkeypatch):
    """Its trajectory names it by a fingerprint, which is put there in the GPU's place."""
    group = engine.rollout(PROMPTS, **FIELDS)
    sent = _adapters.read(model, None, None, None, False, torch.clone).with_engine_names(False)
    group.info["adapters"][0]["checksum"] = sent.checksum(sent.scales, _ipc.word_sums)
    assert_refused(Policy(model), group, "stale weights", "never seen")
    monkeypatch.setattr(_weights, "is_on_gpu", lambda _: True)
    assert torch.equal(Policy(model).log_probs(group), group.log_probs)


def test_a_version_stands_only_for_what_was_synced_as_it(twin):
    model = denoisers(twin)["transformer"]
    policy = Policy(model)
    with rollflow.Engine(twin, tensors="torch") as engine:
        move(model, 1e-4)
        assert_refused(policy, engine.rollout(PROMPTS, **FIELDS), "stale weights", "already older")
        engine.sync_weights(copy.deepcopy(model), version="latest")
        earlier = engine.rollout(PROMPTS, **FIELDS)
        assert torch.equal(policy.log_probs(earlier), earlier.log_probs)
        engine.sync_weights(move(model, 1e-4), version="latest")
        assert_refused(policy, earlier, "stale weights", "Give Policy an engine")
        engine.sync_weights(move(copy.deepcopy(model), 1e-4))
        assert_refused(policy, engine.rollout(PROMPTS, **FIELDS), "stale weights", "never seen")
        policy = Policy(model := adapted(model))
        engine.sync_weights(model, merge_lora=False)
        assert_refused(policy, engine.rollout(PROMPTS, **FIELDS), "stale weights", "never seen")


def test_what_an_adapter_does_not_carry_is_never_taken_for_synced(twin):
    model = adapted(denoisers(twin)["transformer"], lora_bias=True)
    model.proj_out.weight.requires_grad_()
    with rollflow.Engine(twin, enable_lora=True, tensors="torch") as engine:
        policy, alone = Policy(model, engine), Policy(model)
        engine.sync_lora(model)
        engine.post("/update_weight_version", new_version="7")
        group, base = (engine.rollout(PROMPTS, **FIELDS, lora=lora) for lora in (None, []))
        assert_refused(policy, base, "stale weights", "never seen")
        move(model.transformer_blocks)
        for scorer in (policy, alone):
            assert (scorer.log_probs(group) - log_probs(group, model)).abs().max() <= 1e-5
        move(model.proj_out, 1e-5)
        assert_refused(policy, group, "stale weights", "outside the adapter")
        engine.sync_lora(model)
        assert_refused(policy, engine.rollout(PROMPTS, **FIELDS), "stale weights", "already older")


def test_syncs_in_a_stream_and_between_rollouts_of_one_id_raise_no_alarm(engine, model):
    policy = Policy(model, engine)
    # A stream's groups may be of any version from its start on.
    on_result = engine._session.watched.rollout_begins()
    engine.sync_lora(move(model))
    with ThreadPoolExecutor() as pool:
        group = pool.submit(engine.rollout, PROMPTS, **FIELDS, id="a").result()
    group.info["request"]["id"] = "streamed"
    on_result(group._data)
    for _ in range(2):
        assert (policy.log_probs(group) - log_probs(group, model)).abs().max() <= 1e-5
        move(model)
        engine.rollout(PROMPTS, **FIELDS, id="streamed")


def test_the_kl_term_is_that_of_two_normal_distributions(twin, engine, model):
    group = engine.rollout(PROMPTS, **FIELDS | {"outputs": ["conditions", "means"]})
    base = engine.replay(group, lora=[], means=True).means
    stds = group.step_std.view(-1, 1, 1, 1)
    normals = (torch.distributions.Normal(means, stds) for means in (group.means, base))
    expected = torch.distributions.kl_divergence(*normals).flatten(2).mean(2)
    for reference in (True, denoisers(twin)["transformer"]):
        scores = Policy(model).score(group, reference=reference)
        assert torch.equal(scores.means, group.means) and not scores.reference.means.requires_grad
        torch.testing.assert_close(scores.kl, expected, rtol=1e-3, atol=1e-9)
        assert gradient(model, scores.kl.sum()).any()


def test_each_prompt_is_scored_in_its_own_window(engine, model):
    windows = {"sde": {"steps": [[0, 1], [1, 3]]}, "keep": []}
    group = engine.rollout(PROMPTS, **FIELDS | windows)
    assert (log_probs(group, model) - group.log_probs).abs().max() <= 2e-6
    policy = Policy(model, engine)
    scores = policy.score(group[[3, 0]], columns=1)
    assert torch.equal(scores.log_probs, group.log_probs[[3, 0], 1:])
    x, v = group.latents[3:, 3], group.velocities[3:, 3]
    assert torch.equal(scores.means[:1, 0], transition("flow", 0.7, group.sigmas, 3, x, v)[0])
    assert torch.equal(policy.log_probs(group[2:], 3), group.log_probs[2:, 1:])
    with pytest.raises(InvalidRequest, match="choose by `columns`"):
        policy.log_probs(group, 1)
    move(model)
    assert (policy.log_probs(group) - log_probs(group, model)).abs().max() <= 1e-5


def test_it_says_what_it_needs(engine, model):
    group = engine.rollout(PROMPTS, **FIELDS | {"outputs": ["conditions"]})
    engine.sync_lora(move(copy.deepcopy(model)))
    assert Policy(model, engine).log_probs(group).equal(group.log_probs)
    for words, keywords in [
        ('add "velocities"', {}),
        ("step 2 is not", {"steps": 2}),
        ("none is 3", {"columns": [3]}),
        ("whole number", {"steps": [True, False]}),
        ("whole number", {"steps": "01"}),
        ("whole number", {"columns": slice(1)}),
        ("not both", {"steps": 0, "columns": 0}),
    ]:
        with pytest.raises(InvalidRequest, match=words):
            Policy(model).log_probs(group, **keywords)
    for other in (engine.url, engine.aio):
        with pytest.raises(InvalidRequest, match="is not an engine"):
            Policy(model, other)
