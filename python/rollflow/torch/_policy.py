"""Log-probabilities with the engine's values and the trainer's gradients."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rollflow._operations import grammar_of
from rollflow._results import Trajectory, check_trajectory
from rollflow.errors import InvalidRequest
from rollflow.torch._causes import active_dropout, differing_conditions, differing_scale, mismatch
from rollflow.torch._history import FIRST_VERSION, History
from rollflow.torch._language import TokenScorer, causal_lm
from rollflow.torch._precision import coarsest
from rollflow.torch._replayer import Replayer
from rollflow.torch._rules import Scores
from rollflow.torch._scores import Indices, Scorer, index_list
from rollflow.torch._weights import WeightReader, Weights

# The largest `error` of a scorer that each precision explains. `docs/measurements.md` has the
# errors that these are set from.
VELOCITY_LIMITS = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
TOKEN_LIMITS = {torch.float32: 1e-3, torch.float16: 3e-2, torch.bfloat16: 0.15}


class Policy:
    """A trainer's model, whose ratio to a rollout is exactly 1 until its weights change.

    `model` is what `log_probs` takes, or one of transformers' language models. Make the policy once
    the model has its adapter and wrappers, and before its weights first change.

    `engine` is a client or a fleet, which scores trajectories of earlier weights. Without one, they
    are scored with the old adapter, at the cost of a second forward pass.

    `allow_stale` is for rollouts that lag behind the trainer on purpose. `tolerance` replaces the
    limit on how far the trainer's own result may be from the engine's.
    """

    def __init__(
        self,
        model: Any,
        engine: Any = None,
        *,
        allow_stale: bool = False,
        tolerance: float | None = None,
    ) -> None:
        replay = getattr(engine, "replay", None)
        if engine is not None and (replay is None or inspect.iscoroutinefunction(replay)):
            name = type(engine).__name__
            raise InvalidRequest(f"a {name} is not an engine, a blocking client or a fleet")
        if tolerance is not None and not tolerance > 0:
            raise InvalidRequest(f"tolerance must be above 0, not {tolerance}")
        self.model = model
        self.allow_stale = allow_stale
        self.tolerance = tolerance
        # How far the trainer's own result was from the engine's in the last call.
        self.error = 0.0
        self._reader = WeightReader(model, is_llm=causal_lm(model) is not None)
        self._history = History(self._reader, keeps_adapters=engine is None)
        self._replayer = None if engine is None else Replayer(engine, model)

    def log_probs(self, group: Trajectory, steps: Indices = None, **keywords: Any) -> Tensor:
        """`[samples, steps]`, as `group.log_probs`. The keywords are those of `score`."""
        return self.score(group, steps, **keywords).log_probs

    def score(
        self,
        group: Trajectory,
        steps: Indices = None,
        *,
        columns: Indices = None,
        reference: Any = None,
        conditions: Mapping[str, Any] | None = None,
        negative: Mapping[str, Any] | None = None,
    ) -> Scores:
        """Scores the stochastic `steps`, or those in these `columns` of `group.log_probs`.

        `reference` adds the KL divergence from another model, or with True from this one without
        its adapters. `conditions` and `negative` are the trainer's own, if it encodes the prompts.
        """
        scorer = self._scorer(group, self.model, conditions, negative)
        chosen = chosen_columns(scorer, steps, columns)
        self._check_settings(scorer)
        now = self._history.observe()
        origin = self._origin(group, now)
        trainer = scorer.predict(chosen)
        engine = self._engines_scores(scorer, chosen, trainer, now, origin)
        scores: Scores = scorer.anchored(chosen, trainer, engine)
        if reference is None or reference is False:
            return scores
        if reference is True:
            if not now.checksums:
                raise InvalidRequest("the model has no active adapter, so give a reference model")
            with self._reader.running_with(()):
                other = scorer.predict(chosen)
        else:
            with torch.no_grad():
                other = self._scorer(group, reference, conditions, negative).predict(chosen)
        other = shifted(engine, trainer, other)
        return dataclasses.replace(scores, kl=scorer.kl(scores, other), reference=other)

    def _scorer(self, group: Trajectory, model: Any, conditions: Any, negative: Any) -> Any:
        check_trajectory(group)
        if "completions" in group.info:
            if conditions or negative:
                raise InvalidRequest("a language model takes no conditions")
            return TokenScorer(group, model, self._grammar_masks(group))
        scorer = Scorer(group, model, keeps_timesteps=True)
        scorer.replace_conditions(conditions, negative)
        if conditions or negative:
            given = [*(conditions or {}).values(), *(negative or {}).values()]
            dtypes = [torch.as_tensor(tensor).dtype for tensor in given]
            precision = coarsest(scorer.precision, *filter(lambda d: d.is_floating_point, dtypes))
            limit = VELOCITY_LIMITS[self._shared_precision(group, precision)]
            if detail := differing_conditions(scorer, limit):
                raise mismatch("conditions", detail)
        return scorer

    def _grammar_masks(self, group: Trajectory) -> list[Any] | None:
        if not grammar_of(group):
            return None
        if self._replayer is None:
            raise InvalidRequest(
                "the rollout was under a grammar, whose masks only the engine knows. "
                "Give Policy the engine"
            )
        return self._replayer.grammar_masks(group)

    def _check_settings(self, scorer: Any) -> None:
        """These mistakes can be smaller than rounding, so they are looked for directly."""
        if detail := differing_scale(scorer.models, scorer.trajectory):
            raise mismatch("adapter scale", detail)
        for adapter in scorer.trajectory.info["adapters"]:
            if adapter["scale"] != 1:
                detail = f"the rollout scaled {adapter['name']!r} by {adapter['scale']:g}"
                raise mismatch("adapter scale", f"{detail}; put that in the adapter's alpha")
        if detail := active_dropout(scorer.models):
            raise mismatch("model output", detail)

    def _origin(self, group: Trajectory, now: Weights) -> Weights | None:
        origin = self._history.origin(group.info, now)
        if origin == now or (self.allow_stale and (origin or self._replayer)):
            return origin
        version = f"version {group.weight_version!r}"
        if origin is None:
            raise mismatch(
                "stale weights",
                f"this Policy has never seen the model with the weights of {version}. "
                "Sync all that is trained before a rollout, and make the Policy before its weights "
                "change. To score another policy's samples, give an engine and allow_stale=True",
            )
        if self._history.was_stale(group.info, origin):
            raise mismatch(
                "stale weights",
                f"the engine sampled with {version}, which was already older than the model. Sync "
                "before each rollout, or pass allow_stale=True if rollouts are meant to lag",
            )
        return origin

    def _engines_scores(
        self, scorer: Any, columns: list[int], trainer: Scores, now: Weights, origin: Weights | None
    ) -> Scores:
        """What the engine gives, or would give, under the current weights."""
        group = scorer.trajectory
        stored: Scores | None = scorer.stored(group, columns)
        if stored and origin == now:
            return self._checked(scorer, columns, trainer, stored)
        if self._replayer:
            replay = self._replayer.replay(group, now, origin)
            return self._checked(scorer, columns, trainer, scorer.stored(replay, columns), replay)
        if not stored:
            raise InvalidRequest('the trajectory has no velocities: add "velocities" to `outputs`')
        old = self._history.kept.get(origin)
        if old is None or old.base != now.base:
            why = "they are full weights" if origin and origin.base != now.base else "it is too old"
            raise mismatch(
                "stale weights",
                f"the weights have changed since version {group.weight_version!r}, of which there "
                f"is no copy because {why}. Give Policy an engine, to replay with the new ones",
            )
        with self._reader.running_with(old.adapters):
            before = scorer.predict(columns)
        return shifted(self._checked(scorer, columns, before, stored), before, trainer)

    def _checked(
        self, scorer: Any, columns: list[int], trainer: Scores, engine: Scores, result: Any = None
    ) -> Scores:
        """Returns the engine's scores, unless the trainer's are too far from them."""
        result = scorer.trajectory if result is None else result
        precision = self._shared_precision(result, scorer.precision)
        limits = TOKEN_LIMITS if isinstance(scorer, TokenScorer) else VELOCITY_LIMITS
        # The engine's own rounding adds to the trainer's.
        limit = self.tolerance or limits[precision] * (2 if computes_in_bf16(result) else 1)
        self.error = scorer.error(columns, trainer, engine)
        if not self.error <= limit:
            if packed := quantized_types(result):
                raise mismatch(
                    "quantized weights",
                    f"the engine's weights are in {', '.join(packed)}, and the trainer is "
                    f"{self.error:.1e} from it where {precision} explains at most {limit:.1e}. "
                    "Train on the same weights, or give Policy a tolerance that you accept",
                )
            raise mismatch(
                "model output",
                f"the trainer is {self.error:.1e} from the engine, and {precision} explains at "
                f"most {limit:.1e}. Are its base weights those of {result.info['model']} at "
                f"version {result.weight_version!r}, and are the conditions the rollout's?",
            )
        return engine

    def _shared_precision(self, result: Any, trainers: torch.dtype) -> torch.dtype:
        """The coarser of the trainer's precision and the engine's."""
        engine = result.info["engine"]
        # Synced weights are rounded to the checkpoint's dtype, which is most often bf16.
        is_synced = not result.info["adapters"] and result.weight_version != FIRST_VERSION
        dtype = engine.get("dtype") or ("bf16" if is_synced else "f32")
        is_exact = dtype == "f32" and not computes_in_bf16(result)
        return coarsest(trainers, torch.float32 if is_exact else torch.bfloat16)


def computes_in_bf16(result: Any) -> bool:
    engine = result.info["engine"]
    return not engine["device"].startswith("cpu") or engine.get("compute_dtype") == "bf16"


def quantized_types(result: Any) -> list[str]:
    files = result.info.get("weight_files", {}).values()
    types = {name for file in files for name in file["types"]} - {"f32", "bf16", "f16"}
    return sorted(types | {result.info["engine"].get("quantization")} - {None})


def chosen_columns(scorer: Any, steps: Indices, columns: Indices) -> list[int]:
    if steps is not None and columns is not None:
        raise InvalidRequest("give steps or columns, not both")
    chosen: list[int] = (
        scorer.columns_of(steps) if columns is None else index_list("columns", columns, ())
    )
    if others := [column for column in chosen if not 0 <= column < scorer.num_columns]:
        raise InvalidRequest(f"log_probs has {scorer.num_columns} columns, and none is {others[0]}")
    return chosen


@torch.no_grad()
def shifted(engine: Scores, start: Scores, end: Scores) -> Scores:
    """Moves the engine's scores as far as the trainer's move from `start` to `end`."""

    def moved(name: str) -> Any:
        value, before, after = (getattr(scores, name) for scores in (engine, start, end))
        return (
            None if value is None else value.to(before.device) + (after.to(before.device) - before)
        )

    return Scores(moved("log_probs"), moved("means"), end.stds)
