"""Drop-in replacements for Flow-GRPO's samplers and for its scripts' `compute_log_prob`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from rollflow.flow_grpo import _flux, _kontext, _qwen_image, _sd3, _wan
from rollflow.flow_grpo._link import attach, family_of

__all__ = ["attach", "compute_log_prob", "pipeline_with_logprob", "wan_pipeline_with_logprob"]


class _Script(NamedTuple):
    sample: Callable[..., Any]
    score: Callable[..., tuple[Tensor, ...]]


_SCRIPTS = {
    "SD3": _Script(_sd3.sample, _sd3.score),
    "FLUX.1": _Script(_flux.sample, _flux.score),
    "FLUX.1 Kontext": _Script(_kontext.sample, _kontext.score),
    "Qwen-Image": _Script(_qwen_image.sample, _qwen_image.score),
    "Qwen-Image-Edit": _Script(_qwen_image.edit, _qwen_image.score),
    "WAN": _Script(_wan.sample, _wan.score),
}


def pipeline_with_logprob(pipeline: Any, *arguments: Any, **keywords: Any) -> Any:
    """Takes and returns what Flow-GRPO's sampler for this pipeline does.

    It wakes the engine, syncs what has changed, rolls out and puts the engine to sleep. Noise is
    drawn as Flow-GRPO draws it, and the pipeline's scheduler is left with these timesteps.
    """
    return _SCRIPTS[family_of(pipeline)].sample(pipeline, *arguments, **keywords)


wan_pipeline_with_logprob = pipeline_with_logprob


def compute_log_prob(
    transformer: Any, pipeline: Any, *arguments: Any, **keywords: Any
) -> tuple[Tensor, ...]:
    """Takes and returns what the function in this pipeline's training script does.

    The values are the engine's, and the gradients the transformer's. The samples must come from
    this process's `pipeline_with_logprob`, in any order and any batches.
    """
    return _SCRIPTS[family_of(pipeline)].score(transformer, pipeline, *arguments, **keywords)
