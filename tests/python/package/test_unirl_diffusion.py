"""UniRL's own pipelines, replay stages and loss, on the diffusion engine's rollouts."""

import contextlib
import itertools

import pytest
import torch
import unirl_support as support
from unirl_support import diffusion_engine, diffusion_params, request, rows_of, trainer, twins

from rollflow.errors import InvalidRequest, WrongState
from tools.records.pipelines import with_image_positions

EVERY_FAMILY = twins(*(name for name in support.FAMILIES if name != "qwen3"))
IMAGES = 0.25 + torch.rand(2, 3, 40, 56, generator=torch.Generator().manual_seed(0)) / 2


def request_for(twin, pipeline, params):
    shape = pipeline.latent_shape(model_config=None, sampling_spec=params)
    images = {
        "wan2.2-i2v-a14b": IMAGES,
        # At the video's size, since our CLIP sees the image after it is stretched.
        "wan2.1-i2v-14b": torch.randint(256, (2, 3, 64, 96), generator=torch.manual_seed(0)) / 255,
        "qwen-image-edit-2511": [IMAGES[0], IMAGES[1, :, :, :30]],
    }
    return request(params, images.get(twin.name), shape)


def drift(twin, pipeline, params, rows):
    conditions = support.conditions_class(twin).from_dict(rows.conditions)
    with torch.no_grad():
        replayed = pipeline.diffusion.replay(conditions, segment=rows.segment, params=params)
    gaps = (replayed.log_probs - rows.segment.sde_logp).abs()
    print(f"{twin.name}: drift mean {gaps.mean():.1e}, max {gaps.max():.1e}")
    return gaps


@EVERY_FAMILY
def test_its_replay_agrees_and_its_loss_has_signed_gradients(twin):
    from unirl.algorithms.flowgrpo import FlowGRPO

    second = {"guidance_scale_2": 2.0} if "wan2.2" in twin.name else {}
    pipeline, params = trainer(twin), diffusion_params(init_same_noise=True, **second)
    with diffusion_engine(twin) as engine:
        rows = rows_of(engine.generate(request_for(twin, pipeline, params)))

    assert list(rows.primitives) == ["video" if "wan" in twin.name else "image"]
    assert rows.group_ids == sorted(2 * support.GROUPS)
    assert rows.segment.indices.tolist() == [0, 1, 2, 4, 5, 6]
    assert drift(twin, pipeline, params, rows).max() <= 2e-6
    latents = rows.segment.latents
    assert torch.equal(latents[0, 0], latents[1, 0])
    for one, other in itertools.combinations(latents[:, -1], 2):
        assert (one - other).abs().mean() > 0.01
    loss = FlowGRPO(params=params, pipeline=pipeline, conditions_cls=support.conditions_class(twin))
    support.assert_signed_gradients(loss, pipeline.bundle.transformer, rows)


@EVERY_FAMILY
def test_without_step_noise_it_makes_what_their_own_pipeline_makes(twin):
    pipeline, params = trainer(twin), diffusion_params(sde_indices=[], num_inference_steps=3)
    asked = request_for(twin, pipeline, params)
    with diffusion_engine(twin) as engine:
        ours = rows_of(engine.generate(asked))
    with torch.no_grad(), contextlib.ExitStack() as stack:
        if "edit" in twin.name:
            stack.enter_context(with_image_positions(pipeline.bundle.text_encoder))
        theirs = rows_of(pipeline.generate(asked))

    def close(one, other):
        torch.testing.assert_close(one, other, atol=1e-3, rtol=0)

    assert ours.segment.indices.tolist() == theirs.segment.indices.tolist() == [3]
    assert ours.segment.sde_indices is ours.segment.sde_logp is None
    assert ours.segment.modality == theirs.segment.modality
    assert torch.equal(ours.segment.sigmas, theirs.segment.sigmas)
    assert ours.conditions.keys() == theirs.conditions.keys()
    for name, condition in ours.conditions.items():
        for field, tensor in vars(condition).items():
            if isinstance(tensor, torch.Tensor | list):
                close(tensor, getattr(theirs.conditions[name], field))
    close(ours.segment.latents, theirs.segment.latents)
    (decoded,) = ours.primitives.values()
    (expected,) = theirs.primitives.values()
    for one, other in zip(decoded.to_list(), expected.to_list(), strict=True):
        close(vars(one), vars(other))


@pytest.mark.parametrize(
    ("rule", "stored"), [("DanceSDE", "fp16"), ("CPSSDE", "fp32"), ("FlowSDE", "bf16")]
)
def test_each_rule_and_stored_type_replays(twin, rule, stored):
    pipeline = trainer(twin, rule)
    params = diffusion_params(trajectory_precision=stored, guidance_scale=1.0)
    with diffusion_engine(twin, rule) as engine:
        rows = rows_of(engine.generate(request_for(twin, pipeline, params)))
    assert rows.segment.latents.dtype.itemsize == (4 if stored == "fp32" else 2)
    assert rows.conditions.keys() == {"text"}
    assert drift(twin, pipeline, params, rows).max() <= 2e-6


@twins("wan2.2-t2v-a14b")
def test_a_sigma_on_the_boundary_goes_to_their_expert(twin):
    config = {"shift": 3.0, "boundary_ratio": 0.9}
    pipeline = trainer(twin, **config)
    params = diffusion_params(num_inference_steps=4, sde_indices=[0, 1, 2])
    with diffusion_engine(twin, **config) as engine:
        rows = rows_of(engine.generate(request_for(twin, pipeline, params)))
    assert rows.segment.sigmas[1] == torch.tensor(0.9)
    assert drift(twin, pipeline, params, rows).max() <= 2e-6


@EVERY_FAMILY
def test_a_trainer_in_bf16_can_replay_it(twin):
    """Prints the figures of docs/measurements.md. UniRL enters autocast only on a GPU."""
    pipeline = trainer(twin, model_precision="bf16")
    stored = "fp16" if "klein" in twin.name or "wan" in twin.name else "bf16"
    params = diffusion_params(
        num_inference_steps=10,
        sde_indices=range(5),
        guidance_scale=1.0,
        trajectory_precision=stored,
    )
    with diffusion_engine(twin, model_precision="bf16") as engine:
        rows = rows_of(engine.generate(request_for(twin, pipeline, params)))
    assert rows.conditions["text"].embeds.dtype == torch.bfloat16
    with torch.autocast("cpu", torch.bfloat16):
        gaps = drift(twin, pipeline, params, rows)
    print(f"past a clip range of 1e-4: {(gaps > 1e-4).float().mean():.0%}")
    assert gaps.max() <= 5e-3


def test_a_shard_has_the_bits_of_the_whole_and_so_does_a_woken_engine(twin):
    asked = request(diffusion_params(), latent_shape=(16, 8, 12))
    with diffusion_engine(twin) as engine:
        whole = rows_of(engine.generate(asked)).segment.latents
        for _ in range(2):
            engine.sleep()
        assert engine.is_offloaded and engine.health_check()
        with pytest.raises(WrongState):
            engine.generate(asked)
        for _ in range(2):
            engine.wake_up()
        assert not engine.is_offloaded
        # A `Sample` is cut between prompts.
        shard = rows_of(engine.generate(asked.slice(1, asked.batch_size))).segment.latents
    assert len(shard) >= 2 and torch.equal(shard, whole[-len(shard) :])
    assert not engine.health_check()


def test_what_it_cannot_do_is_refused_by_name(twin):
    with diffusion_engine(twin) as engine:
        for name, fields in [
            ("taylor_cache_interval", {"taylor_cache_interval": 2}),
            ("distilled_guidance_scale", {"distilled_guidance_scale": 3.0}),
            ("enable_teacache", {"sampler_kwargs": {"enable_teacache": True}}),
            ("scheduler", {"scheduler": object(), "sde_indices": None}),
        ]:
            with pytest.raises(InvalidRequest, match=name):
                engine.generate(request(diffusion_params(**fields)))
        with pytest.raises(InvalidRequest, match="image"):
            engine.generate(request(diffusion_params(), IMAGES))


def test_the_driver_can_dispatch_to_both_engines():
    from unirl.distributed.group.dispatch import DISTRIBUTED_CONFIG_ATTR, Dispatch

    from rollflow.unirl import DiffusionEngine, LanguageEngine

    for engine in (DiffusionEngine, LanguageEngine):
        methods = (engine.generate, engine.sleep, engine.wake_up)
        modes = [getattr(method, DISTRIBUTED_CONFIG_ATTR)["dispatch_mode"] for method in methods]
        assert modes == [Dispatch.DP_SCATTER, Dispatch.BROADCAST, Dispatch.BROADCAST]
