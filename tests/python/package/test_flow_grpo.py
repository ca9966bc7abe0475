"""The replacement for Flow-GRPO's sampler. FLOW_GRPO_CHECKOUT names a checkout of its code."""

import ast
import importlib
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model

from rollflow.errors import InvalidRequest
from rollflow.flow_grpo import attach, pipeline_with_logprob
from tools.records import pipelines

SETTINGS = {"num_inference_steps": 10, "guidance_scale": 4.5, "height": 64, "width": 64}
NAMES = "prompt_embeds negative_prompt_embeds pooled_prompt_embeds negative_pooled_prompt_embeds"

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def pipe(twin):
    torch.manual_seed(0)
    pipe = pipelines.load(twin)
    config = LoraConfig(r=4, lora_alpha=8, target_modules=["to_q", "to_v"], init_lora_weights=False)
    pipe.transformer = get_peft_model(pipe.transformer, config)
    return pipe


@pytest.fixture
def theirs(monkeypatch):
    if not (checkout := os.environ.get("FLOW_GRPO_CHECKOUT")):
        pytest.skip("FLOW_GRPO_CHECKOUT names no checkout of Flow-GRPO")
    monkeypatch.syspath_prepend(checkout)
    sampler = importlib.import_module("flow_grpo.diffusers_patch.sd3_pipeline_with_logprob")
    # The script parses flags and loads reward models on import, so its one function is taken out.
    script = ast.parse(Path(checkout, "scripts/train_sd3.py").read_text())
    script.body = [node for node in script.body if getattr(node, "name", "") == "compute_log_prob"]
    names = {"torch": torch, "sde_step_with_logprob": sampler.sde_step_with_logprob}
    exec(compile(script, "train_sd3.py", "exec"), names)
    return SimpleNamespace(
        sample=sampler.pipeline_with_logprob,
        score=names["compute_log_prob"],
        Ema=importlib.import_module("flow_grpo.ema").EMAModuleWrapper,
    )


def encoded(pipe):
    embeddings = pipe.encode_prompt(
        ["a red circle", "a blue square"], None, None, max_sequence_length=16
    )
    return dict(zip(NAMES.split(), embeddings, strict=True))


def sample(pipe, function=pipeline_with_logprob, **more):
    torch.manual_seed(1)
    return function(pipe, **encoded(pipe), **SETTINGS, output_type="pt", **more)


def drift(theirs, pipe, precision=None):
    """As its training loop lays a batch out and scores it."""
    _, latents, scores = sample(pipe)
    latents, given = torch.stack(latents, 1), list(encoded(pipe).values())
    batch = {"latents": latents[:, :-1], "next_latents": latents[:, 1:]}
    batch["timesteps"] = pipe.scheduler.timesteps.repeat(2, 1)
    config = SimpleNamespace(cfg=True, guidance_scale=4.5, noise_level=0.7)
    rest = (
        torch.cat(given[1::-1]),
        torch.cat(given[:1:-1]),
        SimpleNamespace(train=config, sample=config),
    )
    with torch.autocast("cpu", precision, enabled=precision is not None):
        again = [theirs.score(pipe.transformer, pipe, batch, j, *rest)[1] for j in range(10)]
    return (torch.stack(again) - torch.stack(scores)).abs()


def test_its_own_function_scores_our_rollouts_before_and_after_an_ema_swap(theirs, pipe):
    trained = [weight for weight in pipe.transformer.parameters() if weight.requires_grad]
    ema, first = theirs.Ema(trained, device="cpu"), sample(pipe)[0]
    for parameter in trained:
        parameter.mul_(1.5)
    gaps, policy = [drift(theirs, pipe).max()], sample(pipe)[0]
    ema.copy_ema_to(trained)
    gaps.append(drift(theirs, pipe).max())
    print(f"largest drift before and after: {gaps[0]:.1e}, {gaps[1]:.1e}")
    assert max(gaps) <= 2e-6
    assert torch.equal(sample(pipe)[0], first) and not torch.equal(first, policy)


def test_under_autocast_its_old_log_probs_must_be_recomputed(theirs, pipe):
    gaps = drift(theirs, pipe, torch.bfloat16)
    clipped = (gaps > 1e-4).float().mean()
    print(f"drift: mean {gaps.mean():.1e}, max {gaps.max():.1e}; {clipped:.0%} clipped at 1e-4")
    assert clipped > 0


def test_a_seed_gives_its_own_samplers_results(theirs, pipe):
    for ours, expected in zip(sample(pipe), sample(pipe, theirs.sample), strict=True):
        assert (torch.stack(list(ours)) - torch.stack(list(expected))).abs().max() <= 2e-4


def test_without_noise_it_is_diffusers_and_it_syncs_only_changes(pipe):
    engine = attach(pipe)

    def assert_agrees(version):
        ours = sample(pipe, noise_level=0)[0]
        assert (ours - sample(pipe, type(pipe).__call__).images).abs().max() <= 2e-4
        assert (engine.weight_version(), engine.is_sleeping()) == (version, True)

    assert_agrees("1")
    assert_agrees("1")
    for parameter in pipe.transformer.parameters():
        if parameter.requires_grad:
            parameter.data.copy_(-parameter.data.flip(0))
    assert_agrees("2")
    with pipe.transformer.disable_adapter():
        assert_agrees("2")
    pipe.transformer = pipe.transformer.merge_and_unload()
    engine = attach(pipe, dtype="f32")
    assert_agrees("1")
    assert_agrees("1")
    weight = pipe.transformer.proj_out.weight
    weight.data.copy_(weight.data.flip(1))
    assert_agrees("2")


def test_it_returns_what_the_scripts_stack_and_refuses_what_it_lacks(pipe):
    images, latents, scores = pipeline_with_logprob(pipe, "a", num_images_per_prompt=3, **SETTINGS)
    assert [image.size for image in images] == [(64, 64)] * 3
    assert torch.stack(latents, 1).shape == (3, 11, 16, 8, 8)
    assert torch.stack(scores, 1).shape == (3, 10) == (3, len(pipe.scheduler.timesteps))
    with pytest.raises(InvalidRequest, match="joint_attention_kwargs"):
        pipeline_with_logprob(pipe, "a", joint_attention_kwargs={"scale": 0.5})


@pytest.mark.parametrize("noise_level", [0.7, 0])
def test_the_means_are_those_of_flow_grpos_step(pipe, noise_level):
    _, latents, _, means = sample(pipe, noise_level=noise_level, return_prev_sample_mean=True)
    assert len(means) == 10
    embeds, negative, pooled, negative_pooled = encoded(pipe).values()
    x, (sigma, following) = latents[3], pipe.scheduler.sigmas[3:5]
    timesteps = pipe.scheduler.timesteps[3].expand(2)
    unguided = pipe.transformer(x, negative, negative_pooled, timesteps).sample
    v = unguided + 4.5 * (pipe.transformer(x, embeds, pooled, timesteps).sample - unguided)
    variance = noise_level**2 * sigma / (1 - sigma)
    drift = v + variance / (2 * sigma) * (x + (1 - sigma) * v)
    assert (means[3] - (x + drift * (following - sigma))).abs().max() <= 2e-4
