"""Answers a rollout request with diffusers' own pipelines."""

import copy
import inspect
import json
from pathlib import Path
from typing import Any
from unittest import mock

import diffusers
import torch
from diffusers import DPMSolverMultistepScheduler
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from PIL import Image

# The pipeline that takes an image, where that is another one.
WITH_IMAGE = {
    "StableDiffusion3Pipeline": "StableDiffusion3Img2ImgPipeline",
    "FluxPipeline": "FluxImg2ImgPipeline",
    "QwenImagePipeline": "QwenImageImg2ImgPipeline",
    "WanPipeline": "WanImageToVideoPipeline",
}
ARGUMENTS = {
    "prompts": "prompt",
    "negative_prompts": "negative_prompt",
    "steps": "num_inference_steps",
    "frames": "num_frames",
    "cfg_scale_2": "guidance_scale_2",
    "embedded_guidance": "guidance_scale",
    **{name: name for name in ("width", "height", "max_sequence_length", "strength")},
}


def load(folder: Path, **options: Any) -> Any:
    index = json.loads((folder / "model_index.json").read_text())
    options |= {name: None for name, entry in index.items() if entry == [None, None]}
    only_variant = (folder / "text_encoder/model.fp16.safetensors").exists()
    only_variant &= not (folder / "text_encoder/model.safetensors").exists()
    pipe = getattr(diffusers, index["_class_name"]).from_pretrained(
        folder, variant="fp16" if only_variant else None, dtype=torch.float32, **options
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


class FlowDpm2(DPMSolverMultistepScheduler):  # type: ignore[misc]
    """diffusers' DPM-Solver++(2M), held to the checkpoint's sigmas."""

    sigmas_to_follow: torch.Tensor

    def set_timesteps(self, *args: Any, **options: Any) -> None:
        super().set_timesteps(*args, **options)
        self.sigmas = self.sigmas_to_follow
        self.timesteps = 1000 * self.sigmas[:-1]


def scheduler_for(original: Any, request: dict[str, Any]) -> Any:
    shift = {"shift": request["shift"]} if "shift" in request else {}
    scheduler = type(original).from_config(original.config, **shift)
    if request.get("solver") != "dpm2":
        return scheduler
    scheduler.set_timesteps(request["steps"])
    follower = FlowDpm2(prediction_type="flow_prediction", use_flow_sigmas=True)
    follower.sigmas_to_follow = scheduler.sigmas
    return follower


def pixels(pipe: Any, request: dict[str, Any], **tensors: torch.Tensor) -> torch.Tensor:
    """`[samples, frames, height, width, 3]`. Seeds are taken to be PyTorch's."""
    images = [Image.fromarray(x[0].numpy()) for k, x in tensors.items() if k.startswith("image")]
    if images and type(pipe).__name__ in WITH_IMAGE:
        pipe = getattr(diffusers, WITH_IMAGE[type(pipe).__name__]).from_pipe(pipe)
        pipe.set_progress_bar_config(disable=True)
    pipe = copy.copy(pipe)
    pipe.scheduler = scheduler_for(pipe.scheduler, request)

    known = inspect.signature(pipe.__call__).parameters
    names = ARGUMENTS | {
        "cfg_scale": "true_cfg_scale" if "true_cfg_scale" in known else "guidance_scale"
    }
    arguments = {names[field]: value for field, value in request.items() if field in names}
    if images:
        arguments["image"] = images if len(images) > 1 else images[0]
    if skip := request.get("skip_layer_guidance"):
        arguments |= {
            "skip_guidance_layers": skip["layers"],
            "skip_layer_guidance_stop": skip["stop"],
        }
    seeds = request.get("seeds", [request.get("seed", 0)])
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    # diffusers draws an image's latent from the posterior, and we take the posterior's mode.
    with mock.patch.object(
        DiagonalGaussianDistribution, "sample", lambda posterior, *_, **__: posterior.mode()
    ):
        made: torch.Tensor = pipe(
            **arguments,
            latents=tensors.get("initial_latents"),
            generator=generators if len(generators) > 1 else generators[0],
            output_type="pt",
        )[0]
    return (made if made.ndim == 5 else made[:, None]).permute(0, 1, 3, 4, 2)
