"""What Miles' command line asks of an engine."""

from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rollflow.errors import InvalidRequest

# These start with `--sglang-`, but are Miles' own, or are replaced by Miles.
NOT_FOR_THE_ENGINE = {
    *("server_concurrency", "router_ip", "router_port"),
    *("host", "num_gpus", "tensor_parallel_size"),
}
DTYPES = {"fp32": "f32", "fp16": "f16"}
SET_BY_MILES = ("model", "model_path", "host", "port", "api_key", "num_gpus", "enable_lora")
VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Settings:
    """`options` are `Engine`'s keywords. SGLang takes the shift at launch, and we in a request."""

    options: dict[str, Any]
    flow_shift: float | None = None

    @classmethod
    def from_arguments(cls, args: Namespace, sglang_defaults: Namespace) -> "Settings":
        check_guidance(args)
        if args.rollout_num_gpus_per_engine > args.num_gpus_per_node:
            raise InvalidRequest("--rollout-num-gpus-per-engine must fit on one node")
        options = changed_sglang_options(args, sglang_defaults) | own_options(args)
        # Without --colocate, Miles always broadcasts the adapter rather than merged weights.
        sends_adapter = args.use_lora and (args.lora_ipc_weight_sync or not args.colocate)
        options |= {
            # Earlier versions of Miles name the engine's model apart from the trainer's.
            "model": getattr(args, "diffusion_model", None) or args.hf_checkpoint,
            "num_gpus": args.rollout_num_gpus_per_engine,
            "enable_lora": bool(sends_adapter),
        }
        return cls(options, args.diffusion_flow_shift)

    def environment(self, first_gpu: int | None, inherited: Mapping[str, str]) -> dict[str, str]:
        """Miles tells Ray to show an engine's actor all GPUs, so its own must be picked out."""
        if first_gpu is None or inherited.get(VISIBLE_GPUS) == "":
            return dict(inherited)
        count = self.options["num_gpus"]
        if VISIBLE_GPUS in inherited:
            visible = [gpu.strip() for gpu in inherited[VISIBLE_GPUS].split(",")]
        else:
            visible = [str(gpu) for gpu in range(first_gpu + count)]
        # Ray gives either the GPU's name in that list, or its position.
        first = visible.index(str(first_gpu)) if str(first_gpu) in visible else first_gpu
        if len(chosen := visible[first : first + count]) < count:
            shown = f"{VISIBLE_GPUS}={inherited[VISIBLE_GPUS]}"
            raise InvalidRequest(f"{shown} does not have {count} GPUs from GPU {first_gpu} on")
        return {**inherited, VISIBLE_GPUS: ",".join(chosen)}


def changed_sglang_options(args: Namespace, defaults: Namespace) -> dict[str, Any]:
    """The engine takes each of these, warns that it has no effect, or refuses it."""
    options = {}
    for key, value in vars(args).items():
        name = key.removeprefix("sglang_")
        if name != key and name not in NOT_FOR_THE_ENGINE and value != getattr(defaults, key, None):
            options[name] = value
    if precision := options.pop("dit_precision", None):
        options["dtype"] = DTYPES.get(precision, precision)
    return options


def own_options(args: Namespace) -> dict[str, Any]:
    """Miles copies each key of its `--custom-config-path` file into `args`."""
    options = getattr(args, "rollflow", None) or {}
    if not isinstance(options, dict):
        raise InvalidRequest("`rollflow` in --custom-config-path must map options to values")
    options = {str(name).replace("-", "_"): value for name, value in options.items()}
    for name in SET_BY_MILES:
        if name in options:
            raise InvalidRequest(f"`{name}` cannot be in --custom-config-path, as Miles sets it")
    return options


def check_guidance(args: Namespace) -> None:
    """Refuses scales with which Miles' trainer would guide differently from the rollout."""
    scale, true_scale = args.diffusion_guidance_scale, args.diffusion_true_cfg_scale
    if true_scale is None:
        if args.diffusion_model_family == "qwen_image" and scale > 1:
            raise InvalidRequest(
                f"pass --diffusion-true-cfg-scale {scale}: rollflow rescales Qwen-Image's guided "
                "prediction as diffusers does, and Miles' trainer does so only with that flag"
            )
        return
    others = {
        "--diffusion-guidance-scale": scale if scale > 1 else None,
        "--diffusion-guidance-scale-2": args.diffusion_guidance_scale_2,
    }
    for flag, other in others.items():
        if other not in (None, true_scale):
            raise InvalidRequest(
                f"{flag} is {other}, but Miles' trainer would use "
                f"--diffusion-true-cfg-scale, which is {true_scale}; make them equal"
            )
