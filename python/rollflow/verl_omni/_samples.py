"""One sample of verl-omni's: its request to the engine, and the tensors that its trainer reads."""

import hashlib
import random
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import torch

from rollflow.torch._denoisers import patchify
from rollflow.verl_omni._options import QWEN, QWEN_EDIT, SD3, WAN, refusal

RULES = {"sde": "flow", "cps": "cps", "dance_sde": "dance"}
# These train on the final latent alone, and sample without step noise.
FORWARD_PROCESS = ("diffusion_nft", "dpo")
# Only models that the engine lacks read these, so they must keep verl-omni's defaults.
UNUSED = {
    "frame_rate": 24.0,
    "aspect_ratio": None,
    "video_flow_shift": 12.0,
    "sde_contiguous": True,
}
DEFAULT_WINDOW_RANGE = (0, 5)
WAN_FRAMES_PER_LATENT = 4


@dataclass(frozen=True)
class Sample:
    """The agent loop's `sampling_params`, and the model that they are for."""

    architecture: str
    algorithm: str
    dtype: torch.dtype
    height: int
    width: int
    num_inference_steps: int
    max_sequence_length: int
    num_frames: int = 1
    output_type: str = "image"
    true_cfg_scale: float = 1.0
    guidance_scale: float | None = None
    noise_level: float = 1.0
    sde_type: str = "sde"
    sde_window_size: int | None = None
    sde_window_range: Sequence[int] | None = None
    sample_strategy: str = "random"
    iters_per_group: int = 1
    sde_window_seed: int | None = None
    logprobs: bool = False
    global_steps: int = 0
    seed: int = field(default_factory=lambda: secrets.randbits(63))

    @staticmethod
    def of(
        params: Mapping[str, Any], architecture: str, algorithm: str, dtype: torch.dtype
    ) -> "Sample":
        known = {item.name for item in fields(Sample)}
        given = {name: value for name, value in params.items() if value is not None}
        for name in sorted(given.keys() - known):
            if name not in UNUSED:
                raise refusal(name, given[name], "there is no such sampling parameter")
            if (value := given.pop(name)) != UNUSED[name]:
                raise refusal(name, value, f"it must be {UNUSED[name]!r}")
        sample = Sample(architecture, algorithm, dtype, **given)
        sample.check()
        return sample

    def check(self) -> None:
        if self.sde_type not in RULES:
            raise refusal("sde_type", self.sde_type, f"use one of {list(RULES)}")
        if self.output_type not in ("image", "latent", "both"):
            raise refusal("output_type", self.output_type, "use image, latent or both")
        if self.architecture != WAN and self.num_frames != 1:
            raise refusal("num_frames", self.num_frames, "this model makes images")
        if self.architecture == SD3 and self.true_cfg_scale != 1:
            raise refusal("true_cfg_scale", self.true_cfg_scale, "SD3 reads guidance_scale")
        if self.architecture != SD3 and self.guidance_scale not in (None, 1, self.true_cfg_scale):
            raise refusal("guidance_scale", self.guidance_scale, "the trainer reads true_cfg_scale")
        if self.sample_strategy != "random" and self.algorithm != "mix_grpo":
            raise refusal("sample_strategy", self.sample_strategy, "it needs mix_grpo")
        if self.algorithm not in FORWARD_PROCESS:
            self.window()
            if self.logprobs and not self.noise_level:
                raise refusal("noise_level", self.noise_level, "log-probabilities need noise")

    @property
    def is_qwen(self) -> bool:
        return self.architecture in (QWEN, QWEN_EDIT)

    @property
    def cfg_scale(self) -> float:
        scale = self.guidance_scale if self.architecture == SD3 else self.true_cfg_scale
        return max(scale or 1.0, 1.0)

    def window(self) -> range:
        """The steps that the trainer gets. MixGRPO gives all of an iteration's samples the same."""
        steps, size = self.num_inference_steps, self.sde_window_size
        if size is None:
            if steps < 2:
                raise refusal("num_inference_steps", steps, "all but the last are SDE steps")
            return range(steps - 1)
        first, end = self.sde_window_range or DEFAULT_WINDOW_RANGE
        last = end - size
        if size < 1 or not 0 <= first <= last or end > steps:
            reason = f"it must hold a window of {size} steps, and lie within the {steps} steps"
            raise refusal("sde_window_range", [first, end], reason)
        if self.sample_strategy == "progressive":
            start = min(first + self.global_steps // self.iters_per_group * size, last)
        elif self.algorithm == "mix_grpo" and self.sde_window_seed is not None:
            start = random.Random(self.sde_window_seed + self.global_steps).randint(first, last)
        else:
            start = random.Random(self.seed).randint(first, last)
        return range(start, start + size)

    def model_timesteps(self, timesteps: torch.Tensor) -> list[float]:
        """As the trainer's transformer sees them, after FSDP has cast its inputs."""
        if self.architecture == WAN:
            return timesteps.long().tolist()
        if self.is_qwen:
            return ((timesteps / 1000).to(self.dtype).float() * 1000).tolist()
        return timesteps.to(self.dtype).tolist()

    def request(self, scheduler: Any, prompt_ids: Sequence[int]) -> dict[str, Any]:
        """All but the conditions. `scheduler` is the trainer's, with its timesteps set."""
        request: dict[str, Any] = {
            "height": self.height,
            "width": self.width,
            "sigmas": scheduler.sigmas.tolist(),
            "timesteps": self.model_timesteps(scheduler.timesteps),
            "solver": "euler",
            "cfg_scale": self.cfg_scale,
            "seed": self.seed,
            "keep": [self.num_inference_steps],
            "outputs": [] if self.output_type == "latent" else ["pixels"],
        }
        if self.architecture == WAN:
            request["frames"] = self.num_frames - self.num_frames % WAN_FRAMES_PER_LATENT + 1
            # DanceGRPO starts all samples of a prompt from the same noise.
            digest = hashlib.sha256(repr((list(prompt_ids), self.global_steps)).encode()).digest()
            request["initial_seeds"] = [int.from_bytes(digest[:6], "little")]
        if self.algorithm not in FORWARD_PROCESS:
            window = self.window()
            request["keep"] = sorted({*window, window.stop, self.num_inference_steps})
            if self.noise_level:
                sde = {"rule": RULES[self.sde_type], "noise_level": self.noise_level}
                request["sde"] = sde | {"steps": list(window)}
        return request

    def latents(self, trajectory: Any) -> torch.Tensor:
        """Each kept position's. Qwen-Image's trainer takes them packed into patches of 2 by 2."""
        latents: torch.Tensor = trajectory.latents[0]
        if self.is_qwen:
            latents = patchify(latents, 2)
        return latents

    def response(self, trajectory: Any) -> torch.Tensor:
        if self.output_type == "latent":
            return own(self.latents(trajectory)[-1])
        frames = trajectory.pixels[0].permute(0, 3, 1, 2)
        return own(frames if self.architecture == WAN else frames[0])

    def log_probs(self, trajectory: Any) -> torch.Tensor | None:
        is_scored = self.logprobs and self.algorithm not in FORWARD_PROCESS
        return own(trajectory.log_probs[0]) if is_scored else None

    def extra_fields(self, trajectory: Any, timesteps: torch.Tensor) -> dict[str, Any]:
        """The trainer finds a step by its timestep, so these are its scheduler's, unrounded."""
        latents = self.latents(trajectory)
        tensors = self.embeddings(trajectory.conditions, "")
        if self.cfg_scale > 1:
            tensors |= self.embeddings(trajectory.negative, "negative_")
        if self.algorithm in FORWARD_PROCESS or self.output_type == "both":
            tensors["latents_clean"] = latents[-1]
        if self.algorithm == "diffusion_nft":
            tensors["train_timesteps"] = timesteps
        if self.algorithm not in FORWARD_PROCESS:
            window = self.window()
            tensors["all_latents"] = latents[: len(window) + 1]
            tensors["all_timesteps"] = timesteps[window.start : window.stop]
        extras: dict[str, Any] = {name: own(tensor) for name, tensor in tensors.items()}
        if (reference := trajectory.conditions.get("image_latent")) is not None:
            extras["condition_image_latents"] = own(patchify(reference, 2)[0].to(self.dtype))
            grids = (trajectory.latents.shape[-2:], reference.shape[-2:])
            extras["img_shapes"] = [(1, height // 2, width // 2) for height, width in grids]
        return extras

    def embeddings(self, conditions: Mapping[str, Any], prefix: str) -> dict[str, torch.Tensor]:
        """Only Qwen-Image's are without their padding, since the other models attend to it."""
        embeds = conditions["embeds"][0]
        if "mask" in conditions:
            embeds = embeds[conditions["mask"][0].bool()]
        tensors = {
            "prompt_embeds": embeds.to(self.dtype),
            "prompt_embeds_mask": torch.ones(len(embeds), dtype=torch.long),
        }
        if "pooled" in conditions:
            tensors["pooled_prompt_embeds"] = conditions["pooled"][0].to(self.dtype)
        return {prefix + name: tensor for name, tensor in tensors.items()}


def own(tensor: torch.Tensor) -> torch.Tensor:
    """Ray would send all of the storage behind a view."""
    return tensor.clone(memory_format=torch.contiguous_format)
