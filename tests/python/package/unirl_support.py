"""UniRL's side of the tests. Importing this skips the module if there is no UniRL."""

import contextlib
import os
import sys
from unittest import mock

import pytest
import torch
from diffusers import AutoencoderKLWan

if "UNIRL_CHECKOUT" in os.environ:
    sys.path.append(os.environ["UNIRL_CHECKOUT"])
else:
    pytest.importorskip("unirl", reason="UniRL is not installed, and UNIRL_CHECKOUT is not set")

from hydra.utils import get_class, instantiate  # noqa: E402
from unirl.models.wan21.wan_video_vae import WanVideoVAE  # noqa: E402
from unirl.types.primitives import Image, Images, Texts  # noqa: E402
from unirl.types.sample import Part, Sample  # noqa: E402
from unirl.types.sampling import ARSamplingParams, DiffusionSamplingParams  # noqa: E402

PROMPTS = ["a red circle", "two small blue squares on grey"]
GROUPS = ["r0:prompt:0", "r0:prompt:1"]
# By twin: UniRL's package, the prefix of its classes' names, and its conditions.
FAMILIES = {
    "sd3.5-medium": ("sd3", "SD3", "sd3.conditions.SD3Conditions"),
    "klein-base-9b": ("flux2_klein", "Flux2Klein", "flux2_klein.conditions.Flux2KleinConditions"),
    "qwen-image": ("qwen_image", "QwenImage", "qwen_image.conditions.QwenImageConditions"),
    "qwen-image-edit-2511": (
        "qwen_image_edit_plus",
        "QwenImageEditPlus",
        "qwen_image_edit_plus.conditions.QwenImageEditPlusConditions",
    ),
    "z-image": ("z_image", "ZImage", "z_image.conditions.ZImageConditions"),
    "wan2.1-i2v-14b": ("wan21", "WAN21", "wan21.conditions.WAN21Conditions"),
    "wan2.1-1.3b": ("wan21", "WAN21", "wan21.conditions.WAN21Conditions"),
    "wan2.2-t2v-a14b": ("wan22", "WAN22", "wan21.conditions.WAN21Conditions"),
    "wan2.2-i2v-a14b": ("wan22", "WAN22", "wan21.conditions.WAN21Conditions"),
    "qwen3": ("qwen3", "Qwen3", "qwen3.conditions.Qwen3ARConditions"),
}


def twins(*names):
    return pytest.mark.parametrize("twin", names, indirect=True)


def model_yaml(twin, **fields):
    package, prefix, _ = FAMILIES[twin.name]
    target = f"unirl.models.{package}.config.{prefix}PipelineConfig"
    defaults = {"pretrained_model_ckpt_path": str(twin), "model_precision": "fp32", "device": "cpu"}
    if twin.name != "qwen3":
        defaults["trajectory_precision"] = "fp32"
    return {"_target_": target} | defaults | fields


def strategy_yaml(rule):
    return {"_target_": f"unirl.sde.kernels.{rule}Strategy"}


class TwinWanVae(torch.nn.Module):
    """UniRL's WAN VAE has the published sizes built in, so diffusers' runs the twin's weights."""

    def __init__(self, folder):
        super().__init__()
        self.vae = AutoencoderKLWan.from_pretrained(folder, subfolder="vae")
        self.mean = torch.tensor(self.vae.config.latents_mean).view(-1, 1, 1, 1)
        self.std = torch.tensor(self.vae.config.latents_std).view(-1, 1, 1, 1)

    def encode(self, video, _scale):
        return (self.vae.encode(video).latent_dist.mode() - self.mean) / self.std

    def decode(self, latents, _scale):
        return self.vae.decode(latents * self.std + self.mean).sample


def load_wan_vae(folder, **_):
    with torch.device("meta"):
        wrapper = WanVideoVAE()
    wrapper.model = TwinWanVae(folder)
    return wrapper


@mock.patch.object(WanVideoVAE, "load_from_diffusers", load_wan_vae)
def trainer(twin, rule="FlowSDE", **fields):
    """UniRL's pipeline, which holds the models and the replay stage."""
    package, prefix, _ = FAMILIES[twin.name]
    pipeline = get_class(f"unirl.models.{package}.pipeline.{prefix}Pipeline")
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


def diffusion_engine(twin, rule="FlowSDE", engine_kwargs=None, config=None, **fields):
    target = {"_target_": "rollflow.unirl.DiffusionConfig", "engine_kwargs": engine_kwargs or {}}
    return running(
        {
            "_target_": "rollflow.unirl.DiffusionEngine",
            "config": target | (config or {}),
            "model_config": model_yaml(twin, **fields),
            "strategy": strategy_yaml(rule),
        }
    )


def language_engine(twin, **fields):
    config = {"_target_": "rollflow.unirl.LanguageConfig", "pretrained_model_ckpt_path": str(twin)}
    config |= {"samples_pre_expanded": True} | fields
    return running({"_target_": "rollflow.unirl.LanguageEngine", "config": config})


def diffusion_params(**fields):
    defaults = {"num_inference_steps": 6, "height": 64, "width": 96, "num_frames": 5, "eta": 0.7}
    defaults |= {"guidance_scale": 3.0, "sde_indices": [0, 1, 4], "trajectory_precision": "fp32"}
    return DiffusionSamplingParams(samples_per_prompt=2, **defaults | fields)


def language_params(**fields):
    defaults = {"temperature": 0.8, "max_new_tokens": 24, "top_p": 1.0, "top_k": 0}
    return ARSamplingParams(samples_per_prompt=2, **defaults | fields)


def request(params, images=None, latent_shape=None, control=None):
    """Two prompts with their siblings, as UniRL's trainer asks for them."""
    primitives = {"text": Texts(texts=PROMPTS)}
    if images is not None:
        primitives["image"] = Images.from_list([Image(pixels=pixels) for pixels in images])
    if latent_shape:
        params.init_noise_latent_shape = list(latent_shape)
    root = Part.input(GROUPS, primitives=primitives, control=control)
    return Sample(parts=[root]).fork(params.samples_per_prompt, sampling_params=params)


def rows_of(sample):
    """The part that was generated."""
    return sample.parts[-1]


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
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])

    up, down = gradient(1), gradient(-1)
    print(f"gradient norm {up.norm():.1e}")
    assert up.norm() > 1e-4
    assert (up + down).norm() <= 1e-6 * up.norm()


def backend(pipeline, lora=True, learning_rate=1e-3, **fsdp_fields):
    """UniRL's FSDP backend, which needs a process group. Each block is a unit, as in recipes."""
    targets = ["to_q", "to_v", "to_out.0", "q_proj", "v_proj", "o_proj"]
    modules = pipeline.bundle.transformer.modules()
    classes = {type(module).__name__ for module in modules}
    yaml = {
        "_target_": "unirl.train.backend.fsdp.FSDPBackend",
        "block_class_names": [name for name in classes if name.endswith(("Block", "DecoderLayer"))],
        "fsdp_cfg": {"_target_": "unirl.train.configs.FSDPConfig"} | fsdp_fields,
        "optimizer_cfg": {
            "_target_": "unirl.train.backend.base.OptimizerConfig",
            "learning_rate": learning_rate,
            "adam_beta1": 0.9,
            "adam_beta2": 0.999,
            "adam_epsilon": 1e-8,
            "weight_decay": 0.0,
        },
        "scheduler_cfg": {
            "_target_": "unirl.train.backend.base.LrSchedulerConfig",
            "type": "constant",
            "warmup_steps": 0,
            "total_steps": 100,
        },
    }
    if lora:
        config = {"rank": 4, "alpha": 8, "target_modules": targets}
        yaml["lora_cfg"] = {"_target_": "unirl.train.configs.LoraConfig"} | config
    return instantiate(yaml, _convert_="all", _partial_=True)(bundle=pipeline.bundle)
