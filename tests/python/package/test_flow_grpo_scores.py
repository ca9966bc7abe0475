"""`compute_log_prob` and the further models, as far as they can be tested without Flow-GRPO."""

import copy

import pytest
import torch
from flow_grpo_support import GUIDANCE, SIZE, STEPS, Script, for_scripts
from torch.distributions import Normal

from rollflow.errors import InvalidRequest, Mismatch
from rollflow.flow_grpo import attach


def expected_step(script, batch, j, g):
    """The mean and the log-probability of an SDE step with diffusion `g(sigma)`, in f32."""
    model, x = script.pipe.transformer, batch["latents"][:, j]
    velocities = []
    for side in ("negative_", ""):
        keywords = {"encoder_hidden_states": batch[f"{side}prompt_embeds"].float()}
        if script.family == "sd3":
            keywords["pooled_projections"] = batch[f"{side}pooled_prompt_embeds"].float()
        velocities.append(model(hidden_states=x, timestep=batch["timesteps"][:, j], **keywords)[0])
    v = torch.lerp(*velocities, GUIDANCE)
    sigma, following = script.pipe.scheduler.sigmas[j : j + 2]
    mean = x + (v + g(sigma) ** 2 / (2 * sigma) * (x + (1 - sigma) * v)) * (following - sigma)
    density = Normal(mean, g(sigma) * (sigma - following).sqrt())
    return mean, density.log_prob(batch["next_latents"][:, j]).flatten(1).mean(1)


def flow(sigma):
    return 0.7 * (sigma / (1 - sigma)).sqrt()


def assert_step(script, batch, g=flow, **keywords):
    with torch.no_grad():
        _, log_probs, means, std_dev_t, *_ = script.score(batch, 1, **keywords)
        expected_means, expected = expected_step(script, batch, 1, g)
    assert (log_probs - expected).abs().max() <= 1e-5
    assert (means - expected_means).abs().max() <= 2e-4
    assert (std_dev_t - g(script.pipe.scheduler.sigmas[1])).abs().max() <= 1e-6


@for_scripts("sd3_fast", "flux", "flux_kontext", "qwenimage", "qwenimage_edit", "wan2_1")
def test_a_bf16_trainer_has_ratios_of_one_in_one_batch_of_shuffled_samples(twin, name):
    script = Script(name, twin, bf16=True)
    batch, batch_sizes = script.shuffled_batch(), []
    script.transformer.register_forward_hook(lambda _, __, out: batch_sizes.append(len(out[0])))
    for j, old in enumerate(batch["log_probs"].unbind(1)):
        log_probs = script.score(batch, j)[1]
        assert torch.equal(log_probs, old)
    assert set(batch_sizes) == {3}
    assert all(part.any() for part in torch.autograd.grad(log_probs.sum(), script.trained))


@for_scripts("sd3")
def test_a_bf16_trainer_has_f32_values_after_updates_and_without_its_adapter(twin, name):
    script = Script(name, twin, bf16=True)
    engine, batch = attach(script.pipe), script.shuffled_batch()
    saved = [weight.clone() for weight in script.trained]
    for weight in script.trained:
        weight.data.mul_(1.5)
    assert_step(script, batch)
    with script.pipe.transformer.disable_adapter():
        assert_step(script, batch)
    # An evaluation with an EMA's weights, which are then swapped out again.
    script.call(noise_level=0)
    for weight, before in zip(script.trained, saved, strict=True):
        weight.data.copy_(before)
    assert torch.equal(script.score(batch, 1)[1], batch["log_probs"][:, 1])
    assert engine.is_sleeping()

    # A sample's steps may be shuffled too.
    order = torch.arange(3)[:, None], torch.tensor([[2, 0], [1, 3], [2, 1]])
    batch |= {k: batch[k][order] for k in ("latents", "next_latents", "log_probs", "timesteps")}
    assert torch.equal(script.score(batch, 0)[1], batch["log_probs"][:, 0])


@for_scripts("sd3")
def test_full_weights_are_followed_and_a_reference_model_scores_by_itself(twin, name):
    script = Script(name, twin, lora=False)
    attach(script.pipe, dtype="f32")
    batch, reference = script.shuffled_batch(), copy.deepcopy(script.transformer)
    script.pipe.transformer.proj_out.weight.data.mul_(1.1)
    assert_step(script, batch)
    with torch.no_grad():
        old = script.score(batch, 1, transformer=reference)[1]
    assert (old - batch["log_probs"][:, 1]).abs().max() <= 1e-5
    with pytest.raises(InvalidRequest, match="only pipeline.transformer"):
        script.score(batch, 1, transformer=reference)
    batch = script.sample(seed=2)
    assert torch.equal(script.score(batch, 1)[1], batch["log_probs"][:, 1])


@for_scripts("sd3")
def test_it_names_what_differs_and_keeps_only_the_latest_rollouts(twin, name):
    script = Script(name, twin)
    engine, batch = attach(script.pipe), script.sample()
    for changed, error, cause in (
        ("next_latents", InvalidRequest, "not a stochastic step of a stored rollout"),
        ("timesteps", Mismatch, "^schedule"),
        ("negative_prompt_embeds", Mismatch, "^conditions"),
    ):
        with pytest.raises(error, match=cause):
            script.score(batch | {changed: 1.1 * batch[changed]}, 1)
    script.config.sample.noise_level = 0.8
    with pytest.raises(Mismatch, match="noise_level 0.8, and the rollout had 0.7"):
        script.score(batch, 1)
    script.config.sample.noise_level = 0.7
    with pytest.raises(InvalidRequest, match="beyond the 4 steps"):
        script.call(sde_window_size=2)

    for _ in range(2):
        script.score(batch, 1)
        script.trained[0].data.mul_(1.1)
        script.sample()
    with pytest.raises(InvalidRequest, match="last 2 policies"):
        script.score(batch, 1)
    # A rollout is about 130 kB.
    attach(script.pipe, engine, store_bytes=200_000)
    first, second = script.sample(seed=1), script.sample(seed=2)
    script.score(second, 1)
    with pytest.raises(InvalidRequest, match="store_bytes"):
        script.score(first, 1)


@for_scripts("wan2_1")
def test_wans_noise_level_follows_sigma(twin, name):
    script = Script(name, twin)
    batch = script.sample()
    assert_step(script, batch, lambda sigma: script.pipe.scheduler.sigmas[1] * sigma)


@for_scripts("flux", "qwenimage")
def test_without_noise_packed_models_are_diffusers(twin, name):
    script = Script(name, twin)
    results = script.call(noise_level=0)
    keywords = {"num_inference_steps": STEPS, "height": SIZE, "width": SIZE, "output_type": "pt"}
    if name == "flux":
        keywords |= script.embeddings(("a cat", "a red hat")) | {"guidance_scale": GUIDANCE}
    else:
        keywords |= {key: results[key] for key in results if "prompt" in key}
        keywords["true_cfg_scale"] = GUIDANCE
    torch.manual_seed(1)
    expected = script.pipe(**keywords).images
    assert (results[0 if name == "flux" else "images"] - expected).abs().max() <= 2e-4
