"""UniRL's algorithms, whose unchanged losses get their log-probabilities from `Policy`."""

import dataclasses
import functools
from types import SimpleNamespace
from typing import Any

import torch
from unirl.algorithms import cppo, dppo, drpo, flowdppo, flowgrpo, grpo, gspo
from unirl.models.types.replay_result import ReplayResult

from rollflow import _models
from rollflow.errors import InvalidRequest
from rollflow.unirl._policy import StagePolicy
from rollflow.unirl._scorers import DiffusionScorer, LanguageScorer


class Stage:
    """Stands in for the stage that an algorithm holds."""

    def __init__(self, stage: Any, tolerance: float | None) -> None:
        self.inner = stage
        self.tolerance = tolerance

    @functools.cached_property
    def policy(self) -> StagePolicy:
        """Made for the first batch, since a trainer loads its checkpoint after its algorithm."""
        return StagePolicy(self.inner.trainable_module(), self.tolerance)


class DiffusionStage(Stage):
    def __init__(self, stage: Any, tolerance: float | None) -> None:
        super().__init__(stage, tolerance)
        self.strategy = stage.strategy
        self.needs_reference = False
        self._reference: ReplayResult | None = None

    def replay(
        self, conditions: Any, *, segment: Any, params: Any, step_indices: list[int] | None = None
    ) -> ReplayResult:
        """For a KL term, UniRL turns the adapters off and replays the same steps again. That gets
        the means of `Policy`'s reference, so that the term is 0 while the adapter is."""
        reference, self._reference = self._reference, None
        if reference is not None and not has_active_adapter(self.policy.model):
            return reference
        scorer = DiffusionScorer(self.inner, self.policy.dtype, conditions, segment, params)
        needs_reference = self.needs_reference and torch.is_grad_enabled()
        scores = self.policy.score_with(scorer, step_indices, needs_reference)
        if needs_reference:
            self._reference = self._result(scores.reference)
        return self._result(scores)

    def _result(self, scores: Any) -> ReplayResult:
        log_probs = scores.log_probs.to(self.inner.logprob_dtype)
        return ReplayResult(log_probs=log_probs, prev_sample_means=scores.means)


class LanguageStage(Stage):
    def replay(self, conditions: Any, *, segment: Any, temperature: float = 1.0) -> torch.Tensor:
        scorer = LanguageScorer(self.inner, self.policy.dtype, conditions, segment, temperature)
        log_probs = self.policy.score_with(scorer).log_probs
        return log_probs[scorer.is_token.to(log_probs.device)]


def has_active_adapter(model: Any) -> bool:
    return any(lora.active for lora in _models.lora_layers(model))


class Algorithm:
    """Goes before UniRL's class among the bases. `tolerance` is `Policy`'s."""

    stage_class: type[Stage]
    default_stage_attr: str
    stage: Any

    def __init__(
        self,
        *,
        stage: Any = None,
        pipeline: Any = None,
        stage_attr: str | None = None,
        tolerance: float | None = None,
        **fields: Any,
    ) -> None:
        if stage is None and pipeline is None:
            raise InvalidRequest(f"{type(self).__name__} needs a `stage` or a `pipeline`")
        if stage is None:
            stage = getattr(pipeline, stage_attr or self.default_stage_attr)
        # Not all of UniRL's classes take a `stage`.
        holder = SimpleNamespace(stage=self.stage_class(stage, tolerance))
        super().__init__(**fields | {"pipeline": holder, "stage_attr": "stage"})

    def prepare_segment(self, *, conditions: Any, segment: Any) -> None:
        self.stage.policy.begin_batch(segment)
        super().prepare_segment(conditions=conditions, segment=segment)  # type: ignore[misc]

    def compute_loss_and_backward(self, **arguments: Any) -> Any:
        result = super().compute_loss_and_backward(**arguments)  # type: ignore[misc]
        if not result.has_backward:
            return result
        # The ratio no longer shows how far the trainer is from the engine.
        metrics = {**result.metrics, "engine_error": self.stage.policy.error}
        return dataclasses.replace(result, metrics=metrics)


class DiffusionAlgorithm(Algorithm):
    stage_class = DiffusionStage
    default_stage_attr = "diffusion"
    beta: float

    def __init__(self, **fields: Any) -> None:
        super().__init__(**fields)
        self.stage.needs_reference = self.beta > 0


class LanguageAlgorithm(Algorithm):
    stage_class = LanguageStage
    default_stage_attr = "ar"


class FlowGRPO(DiffusionAlgorithm, flowgrpo.FlowGRPO):  # type: ignore[misc]
    pass


class FlowDPPO(DiffusionAlgorithm, flowdppo.FlowDPPO):  # type: ignore[misc]
    pass


class GRPO(LanguageAlgorithm, grpo.GRPO):  # type: ignore[misc]
    pass


class GSPO(LanguageAlgorithm, gspo.GSPO):  # type: ignore[misc]
    pass


class DPPO(LanguageAlgorithm, dppo.DPPO):  # type: ignore[misc]
    pass


class DRPO(LanguageAlgorithm, drpo.DRPO):  # type: ignore[misc]
    pass


class CPPO(LanguageAlgorithm, cppo.CPPO):  # type: ignore[misc]
    pass
