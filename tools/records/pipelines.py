"""Answers a rollout request with diffusers' own pipelines."""

import contextlib
import copy
import inspect
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import diffusers
import torch
import transformers
from diffusers import DPMSolverMultistepScheduler
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from PIL import Image

# The pipeline that takes an image, where that is another one.
WITH_IMAGE = {
    "StableDiffusion3Pipeline": "StableDiffusion3Img2ImgPipeline",
    "FluxPipeline": "FluxImg2ImgPipeline",
    "QwenImagePipeline": "QwenImageImg2ImgPipeline",
    "WanPipeline": "WanImageToVideoPipeline",
    "ZImagePipeline": "ZImageImg2ImgPipeline",
}
WITH_MASK = {
    "StableDiffusion3Pipeline": "StableDiffusion3InpaintPipeline",
    "FluxPipeline": "FluxInpaintPipeline",
    "QwenImagePipeline": "QwenImageInpaintPipeline",
    "QwenImageEditPipeline": "QwenImageEditInpaintPipeline",
    "ZImagePipeline": "ZImageInpaintPipeline",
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
    if index["_class_name"] == "Flux2Pipeline":
        pipe.tokenizer.tokenizer = mistral_tokenizer(folder / "tokenizer")
    return pipe


def mistral_tokenizer(folder: Path) -> Any:
    """transformers 4, which FLUX.2 was made with, pads a Llama tokenizer on the left by default."""
    return transformers.TokenizersBackend.from_pretrained(folder, padding_side="left")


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


def with_image_positions(encoder: Any) -> contextlib.AbstractContextManager[Any]:
    """Without the tokens' types, transformers 5 numbers an image's tokens like text."""
    encode = encoder.forward

    def with_types(**inputs: Any) -> Any:
        is_image = inputs["input_ids"] == encoder.config.image_token_id
        return encode(**inputs, mm_token_type_ids=is_image.int())

    return mock.patch.object(encoder, "forward", with_types)


@contextlib.contextmanager
def corrected(pipe: Any, request: dict[str, Any]) -> Iterator[None]:
    """Mends diffusers' known faults, and gives it the choices that are ours."""
    name = type(pipe).__name__
    module = sys.modules[type(pipe).__module__]
    with contextlib.ExitStack() as stack:

        def patch(owner: Any, attribute: str, value: Any) -> None:
            stack.enter_context(mock.patch.object(owner, attribute, value))

        # diffusers draws an image's latent from the posterior, and we take the posterior's mode.
        patch(DiagonalGaussianDistribution, "sample", lambda posterior, *_, **__: posterior.mode())
        resolution = request.get("reference_resolution", 1024)
        if name.startswith("QwenImageEdit"):

            def resized(area: int, ratio: float, fit: Any = module.calculate_dimensions) -> Any:
                return fit(resolution**2 if area == 1024**2 else area, ratio)

            stack.enter_context(with_image_positions(pipe.text_encoder))
            patch(module, "calculate_dimensions", resized)
        elif name == "FluxKontextPipeline":
            sizes = module.PREFERRED_KONTEXT_RESOLUTIONS
            scaled = [tuple(side * resolution / 1024 for side in size) for size in sizes]
            resize = pipe.image_processor.resize
            patch(module, "PREFERRED_KONTEXT_RESOLUTIONS", scaled)
            patch(
                pipe.image_processor, "resize", lambda x, h, w, **k: resize(x, int(h), int(w), **k)
            )
            preprocess = pipe.image_processor.preprocess
            patch(pipe.image_processor, "preprocess", lambda x, h, w: preprocess(x, int(h), int(w)))
        elif name == "StableDiffusion3InpaintPipeline":
            decode, shift = pipe.vae.decode, pipe.vae.config.shift_factor
            patch(pipe.vae, "decode", lambda latents, **options: decode(latents + shift, **options))
        yield


def pixels(pipe: Any, request: dict[str, Any], **tensors: torch.Tensor) -> torch.Tensor:
    """`[samples, frames, height, width, channels]`. Seeds are taken to be PyTorch's."""
    images = [Image.fromarray(x[0].numpy()) for k, x in tensors.items() if k.startswith("image")]
    variants = WITH_MASK if "mask" in tensors else WITH_IMAGE
    if images and type(pipe).__name__ in variants:
        pipe = getattr(diffusers, variants[type(pipe).__name__]).from_pipe(pipe)
        pipe.set_progress_bar_config(disable=True)
    pipe = copy.copy(pipe)
    pipe.scheduler = scheduler_for(pipe.scheduler, request)

    known = inspect.signature(pipe.__call__).parameters
    names = ARGUMENTS | {
        "cfg_scale": "true_cfg_scale" if "true_cfg_scale" in known else "guidance_scale"
    }
    # Z-Image's pipeline overwrites the prompts in the list that it is given.
    arguments = {names[name]: copy.copy(value) for name, value in request.items() if name in names}
    if images:
        arguments["image"] = images if len(images) > 1 else images[0]
    if "mask" in tensors:
        arguments["mask_image"] = tensors["mask"][:1]
        arguments["strength"] = request.get("strength", 1.0)
    if "ZImage" in type(pipe).__name__ and "cfg_scale" in request:
        arguments["guidance_scale"] -= 1
    if "max_area" in known:
        arguments["max_area"] = request["width"] * request["height"]
    if "output_resolution" in known:
        arguments["output_resolution"] = request.get("reference_resolution", 1024)
    if skip := request.get("skip_layer_guidance"):
        arguments |= {
            "skip_guidance_layers": skip["layers"],
            "skip_layer_guidance_stop": skip["stop"],
        }
    seeds = request.get("seeds", [request.get("seed", 0)])
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    with corrected(pipe, request):
        made: torch.Tensor = pipe(
            **arguments,
            latents=tensors.get("initial_latents"),
            generator=generators if len(generators) > 1 else generators[0],
            output_type="pt",
        )[0]
    return (made if made.ndim == 5 else made[:, None]).permute(0, 1, 3, 4, 2)
