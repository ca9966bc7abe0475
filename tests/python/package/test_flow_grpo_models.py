"""Each model's sampler and `compute_log_prob` against Flow-GRPO's own, in FLOW_GRPO_CHECKOUT."""

import pytest
import torch
from flow_grpo_support import Script, for_scripts, load_upstream

from rollflow.errors import InvalidRequest


@pytest.fixture
def theirs(name, monkeypatch):
    return load_upstream(name, monkeypatch)


def assert_same(ours, expected, tolerance):
    """In structure, shapes, dtypes and values."""
    torch.testing.assert_close(ours, expected, rtol=0, atol=tolerance, equal_nan=True)


@for_scripts()
def test_a_seed_gives_its_own_samplers_results(theirs, twin, name):
    script = Script(name, twin)
    evaluation = {"determistic": True} if name == "wan2_1" else {"noise_level": 0}
    if "qwenimage" in name or "fast" in name:
        evaluation["sde_window_size"] = 0
    for keywords in ({}, evaluation | {"width": 48}):
        assert_same(script.call(**keywords), script.call(theirs.sample, **keywords), 2e-4)


@for_scripts("wan2_1")
def test_wans_kl_reward_and_arrays_are_its_own(theirs, twin, name):
    script = Script(name, twin)
    # With guidance, its own KL reward fails.
    keywords = {"kl_reward": 1.0, "guidance_scale": 1.0, "output_type": "np"}
    ours, expected = script.call(**keywords), script.call(theirs.sample, **keywords)
    assert_same(ours, expected, 2e-4)
    assert min(map(min, expected[3])) > 0
    torch.testing.assert_close(ours[3], expected[3], rtol=1e-3, atol=0)
    with pytest.raises(InvalidRequest, match="return_pixel_log_prob"):
        script.call(return_pixel_log_prob=True)


@for_scripts()
def test_scores_and_gradients_are_its_own_before_and_after_an_update(theirs, twin, name):
    script = Script(name, twin)
    batch = script.shuffled_batch()
    for _ in ("on policy", "after an update"):
        ours, expected = script.score(batch, 1), script.score(batch, 1, theirs.score)
        assert_same(ours, expected, 2e-4)
        assert_same(ours[1], expected[1], 1e-5)
        gradients = [
            torch.cat([part.flatten() for part in torch.autograd.grad(loss, script.trained)])
            for loss in (ours[1].sum() + ours[2].mean(), expected[1].sum() + expected[2].mean())
        ]
        assert (gradients[0] - gradients[1]).norm() <= 1e-3 * gradients[1].norm()
        with torch.no_grad(), script.pipe.transformer.disable_adapter():
            assert_same(script.score(batch, 1), script.score(batch, 1, theirs.score), 2e-4)
        for weight in script.trained:
            weight.data.mul_(1.1)


@for_scripts("sd3_fast", "flux", "qwenimage", "wan2_1")
def test_a_bf16_trainer_has_ratios_of_one_where_its_own_function_has_not(theirs, twin, name):
    script = Script(name, twin, bf16=True)
    batch = script.shuffled_batch()
    for j, old in enumerate(batch["log_probs"].unbind(1)):
        assert torch.equal(script.score(batch, j)[1], old)
    assert not torch.equal(script.score(batch, j, theirs.score)[1], old)
