"""Drop-in replacements for Flow-GRPO's samplers and for its scripts' `compute_log_prob`."""

from typing import Any

from torch import Tensor

from rollflow.flow_grpo import _flux, _qwen_image, _sd3, _wan
from rollflow.flow_grpo._link import attach, family_of

__all__ = ["attach", "compute_log_prob", "pipeline_with_logprob", "wan_pipeline_with_logprob"]

_MODULES = {"SD3": _sd3, "FLUX.1": _flux, "Qwen-Image": _qwen_image, "WAN": _wan}


def pipeline_with_logprob(pipeline: Any, *arguments: Any, **keywords: Any) -> Any:
    """Takes and returns what Flow-GRPO's sampler for this pipeline does.

    It wakes the engine, syncs what has changed, rolls out and puts the engine to sleep. Noise is
    drawn as Flow-GRPO draws it, and the pipeline's scheduler is left with these timesteps.
    """
    return _MODULES[family_of(pipeline)].sample(pipeline, *arguments, **keywords)


wan_pipeline_with_logprob = pipeline_with_logprob


def compute_log_prob(
    transformer: Any, pipeline: Any, *arguments: Any, **keywords: Any
) -> tuple[Tensor, ...]:
    """Takes and returns what the function in this pipeline's training script does.

    The values are the engine's, and the gradients the transformer's. The samples must come from
    this process's `pipeline_with_logprob`, in any order and any batches.
    """
    module = _MODULES[family_of(pipeline)]
    results: tuple[Tensor, ...] = module.score(transformer, pipeline, *arguments, **keywords)
    return results
