"""verl-omni's `actor_rollout_ref` configuration as the engine's options."""

from collections.abc import Mapping
from typing import Any

import torch

from rollflow.errors import InvalidRequest

SD3, QWEN, WAN = "StableDiffusion3Pipeline", "QwenImagePipeline", "WanPipeline"
QWEN_EDIT = "QwenImageEditPlusPipeline"
# The first of each family is the one whose training adapter has the rollout's schedule.
ALGORITHMS = {
    SD3: ("flow_grpo",),
    QWEN: ("flow_grpo", "mix_grpo", "diffusion_nft", "dpo"),
    QWEN_EDIT: ("flow_grpo",),
    WAN: ("dance_grpo",),
}
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
# Options that the engine cannot follow, with the only value that each may have.
FIXED = {
    "rollout.data_parallel_size": 1,
    "rollout.pipeline_model_parallel_size": 1,
    "rollout.expert_parallel_size": 1,
    "rollout.quantization": None,
    "rollout.cudagraph_capture_sizes": None,
    "rollout.scheduling_policy": "fcfs",
    "rollout.external_lib": None,
    "rollout.llm_calculate_log_probs": False,
    "rollout.enable_rollout_routing_replay": False,
    "rollout.multi_turn.enable": False,
    "rollout.prometheus.enable": False,
    "rollout.profiler.enable": False,
    "model.config_path": None,
    "model.transformer_subfolder": "transformer",
    "model.lora.merge": False,
}


def refusal(name: str, value: Any, reason: str) -> InvalidRequest:
    return InvalidRequest(f"rollflow does not support {name}={value!r}: {reason}", param=name)


def lookup(config: Any, path: str) -> Any:
    for key in path.split("."):
        config = config.get(key) if isinstance(config, Mapping) else getattr(config, key, None)
    return config


def check_config(rollout: Any, model: Any) -> None:
    for name, allowed in FIXED.items():
        if (value := lookup({"rollout": rollout, "model": model}, name)) not in (None, allowed):
            raise refusal(name, value, f"it must be {allowed!r}")
    if model.architecture not in ALGORITHMS:
        raise refusal("model.architecture", model.architecture, f"use one of {list(ALGORITHMS)}")
    if model.algorithm not in (algorithms := ALGORITHMS[model.architecture]):
        raise refusal("model.algorithm", model.algorithm, f"use one of {list(algorithms)}")
    if rollout.dtype not in DTYPES:
        raise refusal("rollout.dtype", rollout.dtype, f"use one of {list(DTYPES)}")
    if model.lora_rank > 0 and "dummy" in rollout.load_format:
        reason = "an engine that takes adapters reads the base weights itself, so use safetensors"
        raise refusal("rollout.load_format", rollout.load_format, reason)
    tokenizers = list(model.extra_tokenizers or ())
    if model.architecture == SD3 and not {"clip", "t5"} <= set(tokenizers):
        raise refusal("model.extra_tokenizers", tokenizers, "SD3 needs `clip` and `t5`")


def engine_options(rollout: Any, model: Any) -> dict[str, Any]:
    check_config(rollout, model)
    required = {
        "model": model.local_path,
        "tp_size": rollout.tensor_model_parallel_size,
        "enable_lora": model.lora_rank > 0,
        "dtype": rollout.dtype,
        "tensors": "torch",
    }
    given = dict(rollout.engine_kwargs.get("rollflow") or {})
    for name in given.keys() & required.keys():
        reason = "it follows from verl-omni's own options"
        raise refusal(f"rollout.engine_kwargs.rollflow.{name}", given[name], reason)
    defaults = {
        "mem_fraction_static": rollout.gpu_memory_utilization,
        "disable_cuda_graph": rollout.enforce_eager or None,
        "strict_config": True,
    }
    return defaults | given | required
