"""The parts of the UniRL engines that need no UniRL."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch
from diffusers import SD3Transformer2DModel
from peft import LoraConfig, inject_adapter_in_model
from safetensors.torch import load_file

import rollflow
from rollflow.errors import InvalidRequest, Mismatch, WrongState
from rollflow.unirl import _diffusion, _inputs, _language, _record, _seeds, _sync
from rollflow.unirl._family import KLEIN, QWEN, Family, server_options
from rollflow.unirl._policy import SentWeightReader

SD3 = Family("StableDiffusion3Pipeline", torch.float32, None, None, None)
FLOW = SimpleNamespace(canonical_name="flow")
SIGMAS = torch.tensor([1, 0.9, 0.75, 0.5, 0.25, 0])
IDS = [f"prompt:{group}:sample:{at}" for group in range(2) for at in range(2)]


def params(**fields):
    """A stand-in for UniRL's dataclass, whose defaults are all None."""
    values = {"num_inference_steps": 5, "guidance_scale": 1, "height": 32, "width": 32, "seed": 42}
    values |= {"eta": 0.7, "sde_indices": [1], "trajectory_precision": "fp32"}
    values |= {"logprob_precision": "fp32"} | fields
    names = dict.fromkeys([*_diffusion.USED_PARAMS, *values])
    return dataclasses.make_dataclass("Params", [(name, object, None) for name in names])(**values)


def job(**fields):
    return _diffusion.Job(params(**fields), SIGMAS, ["a", "a", "b", "b"], IDS, list("0011"))


def drawn(seed, like):
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(seed))


@pytest.fixture(scope="module")
def client(twin):
    with rollflow.Engine(twin) as engine:
        yield engine


def test_seeds_are_unirls():
    assert _seeds.keyed_seed(42, "r0:prompt:0:sample:0") == 3030053054570798149
    assert _seeds.step_seed(42, 0, "prompt:0:sample:0") == 5251992150974437467


def test_noise_is_pytorchs_for_those_seeds_and_siblings_share_their_start(client):
    fields = _diffusion.request(SD3, FLOW, job(init_same_noise=True, sde_indices=[2, 0]))
    rolled = client.rollout(**fields | {"outputs": ["means"]}).torch()
    assert rolled.positions.tolist() == [0, 1, 2, 3, 5]
    assert rolled.info["denoiser_evaluations"] == 2 * (1 + 2 * 4)
    for row, latents in enumerate(rolled.latents):
        start = drawn(_seeds.keyed_seed(42, str(row // 2)), latents[0])
        torch.testing.assert_close(latents[0], start, atol=2e-6, rtol=0)
        for column, step in enumerate([0, 2]):
            noise = (latents[step + 1] - rolled.means[row, column]) / rolled.step_std[column]
            expected = drawn(_seeds.step_seed(42, step, IDS[row]), noise)
            torch.testing.assert_close(noise, expected, atol=1e-5, rtol=0)


def test_equal_initial_latents_are_stored_exactly_and_computed_once(client):
    noise = torch.randn(2, 16, 4, 4).repeat_interleave(2, 0)
    asked = dataclasses.replace(job(sde_indices=[0]), initial_latents=noise)
    rolled = client.rollout(**_diffusion.request(SD3, FLOW, asked)).torch()
    assert torch.equal(rolled.latents[:, 0], noise)
    assert rolled.info["denoiser_evaluations"] == 2 * (1 + 2 * 4)


def test_steps_without_noise_keep_their_positions_and_have_no_log_probs(client):
    made = _diffusion.generate(client, SD3, FLOW, job(eta=0.0))
    assert made.segment["indices"].tolist() == [1, 2, 5] and made.segment["sde_logp"] is None
    assert made.pixels.shape == (4, 1, 3, 32, 32) and len(made.texts["text"]["pooled"]) == 4


def test_a_segment_has_what_policy_needs_and_may_hold_only_one_policy(client):
    asked = job(init_same_noise=True, trajectory_precision="bf16", logprob_precision="bf16")
    rolled = client.rollout(**_diffusion.request(SD3, FLOW, asked)).torch()
    segment = SimpleNamespace(**_diffusion.output(SD3, asked.params, rolled).segment)
    rebuilt = _record.diffusion_trajectory(segment)
    assert len(rebuilt) == 4 and rebuilt.weight_version == rolled.weight_version
    for name in ("latents", "positions", "timesteps", "sde_steps", "log_probs", "means"):
        assert torch.equal(rebuilt.tensors[name], rolled.tensors[name])
    rolled.info["weight_version"] = "later"
    segment.engine_records[3] = _record.records(rolled)[3]
    with pytest.raises(Mismatch, match="2 policies"):
        _record.diffusion_trajectory(segment)


def test_master_weights_have_the_checksum_of_what_unirl_sends(twin):
    model = SD3Transformer2DModel.from_pretrained(twin, subfolder="transformer")
    config = LoraConfig(r=2, target_modules=["to_q"], init_lora_weights=False)
    inject_adapter_in_model(config, model)
    sent = {name: value.bfloat16() for name, value in model.state_dict().items() if "lora_" in name}
    with rollflow.Engine(twin, enable_lora=True) as engine:
        engine.sync_lora(sent, peft_config=config)
        (adapter,) = engine.rollout(**_diffusion.request(SD3, FLOW, job())).info["adapters"]
    assert SentWeightReader(model, torch.bfloat16).read().checksums == (adapter["checksum"],)


def test_a_negative_prompt_reaches_the_conditions(client):
    def negative(**fields):
        made = _diffusion.generate(client, SD3, FLOW, job(guidance_scale=2, **fields))
        return made.texts["negative_text"]["embeds"][0], made.texts["text"]["embeds"][0]

    assert torch.equal(*negative(sampler_kwargs={"negative_prompt": "a"}))
    assert not torch.equal(*negative())


@pytest.mark.parametrize(("rows", "size"), [("aabb", 2), ("abb", 1), ("aaaabb", 2), ("aaa", 3)])
def test_groups_are_as_large_as_the_rows_allow(rows, size):
    assert _inputs.group_size(len(rows), lambda one, other: rows[one] == rows[other]) == size


def test_timesteps_and_experts_follow_the_trainers_rounding():
    narrow = dataclasses.replace(SD3, dtype=torch.bfloat16)
    assert narrow.timesteps(SIGMAS)[1] == 900
    assert dataclasses.replace(narrow, pipeline=QWEN).timesteps(SIGMAS)[1] == 898.4375
    assert dataclasses.replace(narrow, pipeline=KLEIN).timesteps(SIGMAS)[1] == 900
    assert dataclasses.replace(narrow, pipeline=KLEIN).timesteps(SIGMAS)[2] == 752
    # As an f32, 0.9 is a little less than 0.9.
    assert dataclasses.replace(SD3, boundary_ratio=0.9).boundary(SIGMAS) == pytest.approx(0.95)


@pytest.mark.parametrize(
    ("strategy", "fields", "named"),
    [
        (FLOW, {"strength": 0.5}, "sampling.strength"),
        (FLOW, {"sampler_kwargs": {"upscale": 2}}, "sampler_kwargs.upscale"),
        (FLOW, {"trajectory_precision": "fp8"}, "trajectory_precision"),
        (FLOW, {"sde_strategy": SimpleNamespace(canonical_name="cps")}, "sde_strategy"),
        (SimpleNamespace(canonical_name="unipc"), {}, "strategy.unipc"),
        (SimpleNamespace(canonical_name="dpm2"), {}, "has dpm2"),
        (None, {}, "strategy"),
    ],
)
def test_unsupported_sampling_is_refused_by_name(strategy, fields, named):
    with pytest.raises(InvalidRequest, match=named):
        _diffusion.request(SD3, strategy, job(**fields))


def test_misaligned_rows_other_checkpoints_and_chats_without_a_template_are_refused():
    with pytest.raises(InvalidRequest, match="1 prompts for 4"):
        _diffusion.generate(None, SD3, FLOW, dataclasses.replace(job(), prompts=["a"]))
    with pytest.raises(InvalidRequest, match="vae_ckpt_path"):
        server_options(SimpleNamespace(pretrained_model_ckpt_path="a", vae_ckpt_path="b"))
    with pytest.raises(InvalidRequest, match="system_instruction"):
        _language.prompts(_language.Prompting(False, None, {}), "Be brief.", [])


def test_buckets_commit_together_or_not_at_all(client, twin):
    weights = load_file(twin / "transformer/diffusion_pytorch_model.safetensors")
    first, second = (
        [(f"transformer.{name}", 2 * weights[name])]
        for name in ("proj_out.bias", "proj_out.weight")
    )
    buckets = _sync.Buckets(client)

    def checksum():
        return client.post("/get_weights_checksum", module_names=["transformer"])

    before = checksum()
    buckets.add(lambda: first, is_last=False)
    with pytest.raises(InvalidRequest, match="nowhere"):
        buckets.add(lambda: [("nowhere", torch.ones(1))], is_last=True)
    buckets.check_finished()
    buckets.add(lambda: first, is_last=False)
    with pytest.raises(WrongState, match="flush_cache"):
        buckets.check_finished()
    for _ in range(2):
        buckets.add(lambda: first, is_last=False)
    assert checksum() == before and client.weight_version() == "0"
    buckets.add(lambda: second, is_last=True)
    buckets.check_finished()
    together = checksum()
    assert together != before and client.weight_version() == "1"
    client.sync_weights(first + second)
    assert checksum() == together
