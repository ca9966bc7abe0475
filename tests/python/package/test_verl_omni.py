"""The parts of the verl-omni backend that need no verl. The rest is in test_verl_omni_checkout."""

import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from PIL import Image

import rollflow
from rollflow.errors import InvalidRequest
from rollflow.verl_omni._options import QWEN, QWEN_EDIT, SD3, WAN, engine_options
from rollflow.verl_omni._prompts import PromptEncoder, Tokens
from rollflow.verl_omni._samples import Sample
from tools.records import pipelines

PARAMS = {"height": 32, "width": 64, "num_inference_steps": 5, "max_sequence_length": 24}
SCHEDULER = SimpleNamespace(sigmas=torch.linspace(1, 0, 6), timesteps=torch.linspace(1000, 200, 5))


def sample_of(architecture=QWEN, algorithm="flow_grpo", dtype=torch.float32, **params):
    return Sample.of(PARAMS | params, architecture, algorithm, dtype)


@pytest.mark.parametrize("twin", ["qwen-image"], indirect=True)
@torch.no_grad()
def test_qwen_image_has_the_layout_and_values_of_diffusers(twin):
    pipe = pipelines.load(twin)
    ids = pipe.tokenizer(pipe.prompt_template_encode.format("a cat")).input_ids
    model = SimpleNamespace(tokenizer=pipe.tokenizer, extra_tokenizer_map=None)
    grpo = sample_of(sde_window_size=2, sde_window_range=[1, 3], logprobs=True, seed=1)
    nft = sample_of(algorithm="diffusion_nft", logprobs=True, seed=1)
    with rollflow.Engine(twin, tensors="torch") as engine:
        encoder = PromptEncoder(engine.aio, model)
        conditions = asyncio.run(encoder.encode(Tokens(ids), grpo))
        noisy, plain = (
            engine.rollout(**sample.request(SCHEDULER, ids), conditions=conditions)
            for sample in (grpo, nft)
        )
        start = engine.rollout("a cat", height=32, width=64, steps=1, seed=1).latents[:, 0]
        with pytest.raises(InvalidRequest, match="system message"):
            asyncio.run(encoder.encode(Tokens(ids[1:]), grpo))

    embeds, _ = pipe.encode_prompt("a cat")
    path = [pipe._pack_latents(start, *start.shape)]
    for sigma in SCHEDULER.sigmas[:-1]:
        inputs = {"timestep": sigma[None], "img_shapes": [[(1, 2, 4)]]}
        path.append(path[-1] - 0.2 * pipe.transformer(path[-1], embeds, **inputs).sample)
    close = {"atol": 1e-4, "rtol": 1e-4}
    fields = grpo.extra_fields(noisy, SCHEDULER.timesteps)
    torch.testing.assert_close(fields["prompt_embeds"], embeds[0], **close)
    torch.testing.assert_close(fields["all_latents"][0], path[1][0], **close)
    assert len(fields["all_latents"]) == 3 and fields["all_timesteps"].tolist() == [800, 600]
    assert grpo.log_probs(noisy).shape == (2,) and grpo.response(noisy).shape == (3, 32, 64)
    fields = nft.extra_fields(plain, SCHEDULER.timesteps)
    torch.testing.assert_close(fields["latents_clean"], path[-1][0], **close)
    assert torch.equal(fields["train_timesteps"], SCHEDULER.timesteps)
    assert nft.log_probs(plain) is None and "all_latents" not in fields


@pytest.mark.parametrize("twin", ["qwen-image-edit-2511"], indirect=True)
@torch.no_grad()
def test_an_edit_has_the_reference_and_the_embeddings_of_diffusers(twin):
    pipe = pipelines.load(twin)
    image = Image.effect_mandelbrot((96, 64), (-2, -1, 1, 1), 30).convert("RGB")
    picture = "Picture 1: <|vision_start|><|image_pad|><|image_pad|><|vision_end|>"
    ids = pipe.tokenizer(pipe.prompt_template_encode.format(picture + "a cat")).input_ids
    model = SimpleNamespace(tokenizer=pipe.tokenizer, extra_tokenizer_map=None)
    sample = sample_of(QWEN_EDIT, seed=1)
    with rollflow.Engine(twin, tensors="torch") as engine:
        encoder = PromptEncoder(engine.aio, model)
        conditions = asyncio.run(encoder.encode(Tokens(ids, image=image), sample))
        trajectory = engine.rollout(**sample.request(SCHEDULER, ids), conditions=conditions)
    fields = sample.extra_fields(trajectory, SCHEDULER.timesteps)

    with (
        pipelines.with_image_positions(pipe.text_encoder),
        mock.patch.object(pipe.transformer, "forward", side_effect=StopIteration) as forward,
        pytest.raises(StopIteration),
    ):
        pipe(image, "a cat", height=32, width=64)
    theirs = forward.call_args.kwargs
    close = {"atol": 1e-4, "rtol": 1e-4}
    assert fields["img_shapes"] == theirs["img_shapes"][0]
    torch.testing.assert_close(fields["prompt_embeds"], theirs["encoder_hidden_states"][0], **close)
    torch.testing.assert_close(
        fields["condition_image_latents"], theirs["hidden_states"][0, 8:], **close
    )


def test_wan_shares_initial_noise_within_a_prompt_and_an_iteration():
    def seeds(ids, **params):
        return sample_of(WAN, "dance_grpo", **params).request(SCHEDULER, ids)["initial_seeds"]

    assert seeds([1, 2], seed=0) == seeds([1, 2], seed=1)
    assert seeds([1, 3]) != seeds([1, 2]) != seeds([1, 2], global_steps=1)


@pytest.mark.parametrize(
    "params",
    [
        {"sde_type": "ode"},
        {"sde_contiguous": False},
        {"aspect_ratio": "16:9"},
        {"num_frames": 5},
        {"guidance_scale": 4.0},
        {"true_cfg_scale": 4.0, "architecture": SD3},
        {"sample_strategy": "progressive"},
        {"sde_window_range": [2, 6], "sde_window_size": 2},
        {"noise_level": 0.0, "logprobs": True},
        {"eta": 1},
    ],
)
def test_a_sampling_parameter_is_refused_by_name(params):
    with pytest.raises(InvalidRequest, match=f"support {next(iter(params))}="):
        sample_of(**params)


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"rollout.quantization": "fp8"}, "rollout.quantization"),
        ({"rollout.data_parallel_size": 2}, "rollout.data_parallel_size"),
        ({"rollout.dtype": "float16"}, "rollout.dtype"),
        ({"rollout.engine_kwargs": {"rollflow": {"tp_size": 2}}}, "rollflow.tp_size"),
        ({"model.lora_rank": 4}, "rollout.load_format"),
        ({"model.lora": {"merge": True}}, "model.lora.merge"),
        ({"model.algorithm": "dual_grpo"}, "model.algorithm"),
        ({"model.architecture": "LTX2Pipeline"}, "model.architecture"),
        ({"model.architecture": SD3}, "model.extra_tokenizers"),
    ],
)
def test_an_option_is_refused_by_name(changes, name):
    rollout = SimpleNamespace(dtype="bfloat16", load_format="dummy", engine_kwargs={})
    vars(rollout).update(tensor_model_parallel_size=1, gpu_memory_utilization=0.5, enforce_eager=0)
    model = SimpleNamespace(architecture=QWEN, algorithm="flow_grpo", local_path="folder")
    vars(model).update(lora_rank=0, extra_tokenizers=None)
    assert engine_options(rollout, model)["model"] == "folder"
    for path, value in changes.items():
        owner, key = path.split(".")
        setattr(rollout if owner == "rollout" else model, key, value)
    with pytest.raises(InvalidRequest, match=f"{name}="):
        engine_options(rollout, model)
