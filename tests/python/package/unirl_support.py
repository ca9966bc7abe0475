"""UniRL's side of the tests. Importing this skips the module unless UNIRL_CHECKOUT is set."""

import contextlib
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

if "UNIRL_CHECKOUT" not in os.environ:
    pytest.skip("UNIRL_CHECKOUT is not set (see docs/development.md)", allow_module_level=True)
CHECKOUT = Path(os.environ["UNIRL_CHECKOUT"])
if not (CHECKOUT / "unirl").is_dir():
    raise FileNotFoundError(f"UNIRL_CHECKOUT is {CHECKOUT}, which has no folder `unirl`")
sys.path.append(str(CHECKOUT))

from hydra.utils import get_class, instantiate  # noqa: E402
from unirl.types.primitives import Image, Images, Texts  # noqa: E402
from unirl.types.sampling import ARSamplingParams, DiffusionSamplingParams  # noqa: E402

HAS_SAMPLES = (CHECKOUT / "unirl/types/sample.py").exists()
PROMPTS = ["a red circle", "two small blue squares on grey"]
GROUPS = ["prompt:0", "prompt:1"]
# By twin: UniRL's package, the start of its classes' names, and its conditions.
FAMILIES = {
    "sd3.5-medium": ("sd3", "SD3", "sd3.conditions.SD3Conditions"),
    "klein-base-9b": ("flux2_klein", "Flux2Klein", "flux2_klein.conditions.Flux2KleinConditions"),
    "qwen-image": ("qwen_image", "QwenImage", "qwen_image.conditions.QwenImageConditions"),
    "wan2.2-t2v-a14b": ("wan22", "WAN22", "wan21.conditions.WAN21Conditions"),
    "wan2.2-i2v-a14b": ("wan22", "WAN22", "wan21.conditions.WAN21Conditions"),
    "qwen3": ("qwen3", "Qwen3", "qwen3.conditions.Qwen3ARConditions"),
}


def twins(*names):
    return pytest.mark.parametrize("twin", names, indirect=True)


def model_yaml(twin, **fields):
    package, start, _ = FAMILIES[twin.name]
    target = f"unirl.models.{package}.config.{start}PipelineConfig"
    own = {"pretrained_model_ckpt_path": str(twin), "model_precision": "fp32", "device": "cpu"}
    if twin.name != "qwen3":
        own["trajectory_precision"] = "fp32"
    return {"_target_": target} | own | fields


def strategy_yaml(rule):
    return {"_target_": f"unirl.sde.kernels.{rule}Strategy"}


def trainer(twin, rule="FlowSDE", **fields):
    """UniRL's own pipeline, which holds the models and the replay stage."""
    package, start, _ = FAMILIES[twin.name]
    pipeline = get_class(f"unirl.models.{package}.pipeline.{start}Pipeline")
    extra = {} if twin.name == "qwen3" else {"strategy": instantiate(strategy_yaml(rule))}
    return pipeline.from_config(instantiate(model_yaml(twin, **fields)), **extra)


def conditions_class(twin):
    return get_class(f"unirl.models.{FAMILIES[twin.name][2]}")


@contextlib.contextmanager
def running(yaml):
    engine = instantiate(yaml, _convert_="all")
    try:
        yield engine
    finally:
        engine.shutdown()


def diffusion_engine(twin, rule="FlowSDE", engine_kwargs=None, **fields):
    config = {"_target_": "rollflow.unirl.DiffusionConfig", "engine_kwargs": engine_kwargs or {}}
    return running(
        {
            "_target_": "rollflow.unirl.DiffusionEngine",
            "config": config,
            "model_config": model_yaml(twin, **fields),
            "strategy": strategy_yaml(rule),
        }
    )


def language_engine(twin, **fields):
    config = {"_target_": "rollflow.unirl.LanguageConfig", "pretrained_model_ckpt_path": str(twin)}
    config |= {"samples_pre_expanded": True} | fields
    return running({"_target_": "rollflow.unirl.LanguageEngine", "config": config})


def diffusion_params(**fields):
    own = {"num_inference_steps": 6, "height": 64, "width": 96, "num_frames": 5, "eta": 0.7}
    own |= {"guidance_scale": 3.0, "sde_indices": [0, 1, 4], "trajectory_precision": "fp32"}
    return DiffusionSamplingParams(samples_per_prompt=2, **own | fields)


def language_params(**fields):
    own = {"temperature": 0.8, "max_new_tokens": 24, "top_p": 1.0, "top_k": 0}
    return ARSamplingParams(samples_per_prompt=2, **own | fields)


def request(params, pictures=None, latent_shape=None, control=None, expand=True):
    """Two prompts with their siblings, as the checkout's trainer would ask for them."""
    primitives, size = {"text": Texts(texts=PROMPTS)}, params.samples_per_prompt
    if pictures is not None:
        primitives["image"] = Images.from_list([Image(pixels=own) for own in pictures])
    if HAS_SAMPLES:
        from unirl.types.sample import Part, Sample

        if latent_shape:
            params.init_noise_latent_shape = list(latent_shape)
        root = Part.input(GROUPS, primitives=primitives, control=control)
        return Sample(parts=[root]).fork(size, sampling_params=params)
    from unirl.types.prompts import RolloutInputs
    from unirl.types.rollout_req import RolloutReq

    inputs = RolloutInputs(primitives=primitives, sample_ids=GROUPS, group_ids=GROUPS)
    inputs = inputs.expand(size if expand else 1)
    keys = inputs.group_ids if getattr(params, "init_same_noise", False) else inputs.sample_ids
    return RolloutReq(
        sample_ids=inputs.sample_ids,
        group_ids=inputs.group_ids,
        primitives=inputs.primitives,
        sampling_params=params,
        stage_config=control or {},
        init_noise_group_ids=[f"r3:{key}" for key in keys] if latent_shape else [],
        init_noise_latent_shape=latent_shape and list(latent_shape),
    )


def rows_of(response):
    """What was generated, the same from either interface."""
    if HAS_SAMPLES:
        rows = response.parts[-1]
        ((name, decoded),), groups = rows.primitives.items(), rows.group_ids
    else:
        ((name, rows),) = response.tracks.items()
        decoded, groups = rows.decoded, rows.parent_ids
    fields = {name: getattr(rows, name) for name in ("sample_ids", "segment", "conditions")}
    return SimpleNamespace(name=name, decoded=decoded, group_ids=groups, **fields)


def assert_signed_gradients(algorithm, model, rows):
    """Siblings with opposite advantages would cancel if they were clones."""

    def gradient(sign):
        model.zero_grad()
        result = algorithm.compute_loss_and_backward(
            conditions=rows.conditions,
            segment=rows.segment,
            advantages=sign * torch.tensor([1.0, -1.0, 1.0, -1.0]),
            training_progress=0.0,
            loss_scale=1.0,
        )
        assert result.metrics["clip_fraction"] == 0
        return torch.cat([own.grad.flatten() for own in model.parameters() if own.grad is not None])

    up, down = gradient(1), gradient(-1)
    print(f"gradient norm {up.norm():.1e}")
    assert up.norm() > 1e-4
    assert (up + down).norm() <= 1e-6 * up.norm()
