"""A diffusion model as UniRL's trainer runs it. The engine must match, or replays drift."""

from dataclasses import dataclass
from typing import Any

import torch

from rollflow.errors import InvalidRequest

QWEN, KLEIN = "QwenImagePipeline", "Flux2KleinPipeline"
WAN, WAN_I2V = "WanPipeline", "WanImageToVideoPipeline"
QWEN_EDIT, Z_IMAGE = "QwenImageEditPlusPipeline", "ZImagePipeline"
PIPELINES = ("StableDiffusion3Pipeline", KLEIN, QWEN, QWEN_EDIT, Z_IMAGE, WAN, WAN_I2V)
KLEIN_LAYERS = (9, 18, 27)
OTHER_CHECKPOINTS = ("vae_ckpt_path", "text_encoder_ckpt_path", "transformer_2_pretrained_path")
DTYPES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
DTYPE_BY_NAME = {
    **dict.fromkeys(("fp32", "float32", "float"), torch.float32),
    **dict.fromkeys(("bf16", "bfloat16"), torch.bfloat16),
    **dict.fromkeys(("fp16", "float16", "half"), torch.float16),
}


def precision(owner: Any, name: str) -> torch.dtype:
    value = getattr(owner, name)
    if dtype := DTYPE_BY_NAME.get(str(value).strip().lower().removeprefix("torch.")):
        return dtype
    raise InvalidRequest(f"{name} is fp32, bf16 or fp16, not {value!r}", param=name)


def server_options(model_config: Any) -> dict[str, Any]:
    path = getattr(model_config, "pretrained_model_ckpt_path", None)
    if not path:
        raise InvalidRequest("the engine needs a `model_config` with pretrained_model_ckpt_path")
    for name in OTHER_CHECKPOINTS:
        if getattr(model_config, name, None) not in (None, path):
            raise InvalidRequest(f"rollflow reads one checkpoint, so not `model_config.{name}`")
    if tuple(getattr(model_config, "qwen3_extraction_layers", KLEIN_LAYERS)) != KLEIN_LAYERS:
        raise InvalidRequest(f"`model_config.qwen3_extraction_layers` must be {KLEIN_LAYERS}")
    if not getattr(model_config, "use_condition_image_prompt", True):
        raise InvalidRequest("`model_config.use_condition_image_prompt` must be true")
    dtype = precision(model_config, "model_precision")
    return {
        "model": path,
        # The trainer rounds a wide checkpoint, and widening a narrow one would change nothing.
        "dtype": None if dtype == torch.float32 else DTYPES[dtype],
        "enable_lora": getattr(model_config, "use_lora", None),
    }


@dataclass(frozen=True)
class Family:
    pipeline: str
    dtype: torch.dtype
    max_sequence_length: int | None
    boundary_ratio: float | None
    guidance_scale_2: float | None

    @staticmethod
    def of(model_info: dict[str, Any], model_config: Any) -> "Family":
        pipeline = model_info["architectures"][0]
        if pipeline not in PIPELINES:
            raise InvalidRequest(f"UniRL's diffusion engine runs {PIPELINES}, not {pipeline}")
        boundary_ratio = getattr(model_config, "boundary_ratio", None)
        if boundary_ratio is None and "boundary_ratio" in model_info["defaults"]:
            raise InvalidRequest("the model has two experts, and `model_config` no boundary_ratio")
        return Family(
            pipeline,
            precision(model_config, "model_precision"),
            getattr(model_config, "max_sequence_length", None),
            boundary_ratio,
            getattr(model_config, "guidance_scale_2", None),
        )

    @property
    def is_video(self) -> bool:
        return self.pipeline in (WAN, WAN_I2V)

    def cfg_scale(self, guidance_scale: float) -> float:
        """Z-Image's scale counts from 0."""
        return guidance_scale + (self.pipeline == Z_IMAGE)

    def timesteps(self, sigmas: torch.Tensor) -> list[float]:
        """Qwen-Image rounds sigma to the trainer's type, and Klein the timestep too."""
        starts = sigmas[:-1]
        if self.pipeline in (QWEN, QWEN_EDIT):
            starts = starts.to(self.dtype).float()
        elif self.pipeline == KLEIN:
            starts = starts.to(self.dtype)
        return (1000 * starts).tolist()

    def boundary(self, sigmas: torch.Tensor) -> float | None:
        """Midway between the sigmas that UniRL gives to different experts.

        UniRL compares sigmas, and the engine compares timesteps, which can round across the ratio.
        """
        if (ratio := self.boundary_ratio) is None:
            return None
        values: list[float] = sigmas.tolist()
        high = min((sigma for sigma in values if sigma >= ratio), default=ratio)
        low = max((sigma for sigma in values if sigma < ratio), default=ratio)
        return (high + low) / 2
