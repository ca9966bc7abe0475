"""Scorers whose forward pass is the `replay` of one of UniRL's stages.

The stage knows how its model is sharded, guided and packed, so a recipe trains as it did before.
"""

import math
from typing import Any

import torch
from torch import Tensor

from rollflow.torch._causes import mismatch
from rollflow.torch._denoisers import z_image
from rollflow.torch._language import TokenScorer
from rollflow.torch._precision import coarsest, exact_timesteps, precision_of
from rollflow.torch._rules import Scores
from rollflow.torch._scores import Scorer
from rollflow.unirl import _record


def compute_dtype(model: Any) -> torch.dtype:
    """The recipe's `fsdp_cfg.param_dtype`, which not every trainer lets its algorithm see."""
    units = (module for module in model.modules() if hasattr(module, "_get_fsdp_state"))
    dtypes = [unit._get_fsdp_state()._mp_policy.param_dtype for unit in units]
    # Without mixed precision, UniRL has cast the frozen weights to it.
    weights = (weight.dtype for weight in model.parameters() if weight.is_floating_point())
    return next(filter(None, dtypes), None) or coarsest(*set(weights))


def stage_precision(stage: Any, dtype: torch.dtype, output: Tensor) -> torch.dtype:
    """A stage enters autocast only on a GPU."""
    return precision_of(output, coarsest(dtype, stage.autocast_dtype) if output.is_cuda else dtype)


def check_same(name: str, trainers: Any, engines: Any) -> None:
    if isinstance(engines, str):
        is_same = trainers == engines
    else:
        is_same = math.isclose(trainers, engines, rel_tol=1e-6)
    if not is_same:
        raise mismatch("schedule", f"the trainer's {name} is {trainers}, and was {engines}")


class DiffusionScorer(Scorer):
    def __init__(
        self, stage: Any, dtype: torch.dtype, conditions: Any, segment: Any, params: Any
    ) -> None:
        model = stage.trainable_module()
        if hasattr(model, "high_noise"):
            model = {"transformer": model.high_noise, "transformer_2": model.low_noise}
        super().__init__(_record.diffusion_trajectory(segment), model)
        check_same("strategy", stage.strategy.canonical_name, self.request["sde"]["rule"])
        check_same("eta", params.eta, self.request["sde"]["noise_level"])
        counts_from_zero = self.experts["transformer."].family is z_image
        scale = self.request["cfg_scale"] - counts_from_zero
        check_same("guidance_scale", params.guidance_scale, scale)
        self.stage = stage
        self.dtype = dtype
        self.inputs = {"conditions": conditions, "segment": segment, "params": params}

    def predict(self, columns: list[int]) -> Scores:
        steps = [self.steps[column] for column in columns]
        # Close timesteps can round to one value, so steps go singly unless the recipe batches them.
        is_batched = getattr(self.stage, "batch_replay_steps", False)
        batches = [steps] if is_batched else [[step] for step in steps]
        means = torch.cat([self.replayed_means(batch) for batch in batches], 1)
        self.dtype = stage_precision(self.stage, self.dtype, means)
        # A step's standard deviation depends on neither the latent nor the velocity.
        zeros = means.new_zeros(len(means), 1)
        stds = [self.step(row, zeros, zeros)[1] for row in self.sde_steps[:, columns].T]
        # The stage's own log-probabilities are rounded to its `logprob_precision`.
        return self.scores(columns, means, torch.stack(stds, 1))

    def replayed_means(self, steps: list[int]) -> Any:
        # The stage chooses the batch, so any row may be at any of these steps.
        with exact_timesteps(self.stage.trainable_module(), list(self.timesteps[steps, None])):
            return self.stage.replay(**self.inputs, step_indices=steps).prev_sample_means

    @property
    def precision(self) -> torch.dtype:
        return self.dtype


class LanguageScorer(TokenScorer):
    def __init__(
        self, stage: Any, dtype: torch.dtype, conditions: Any, segment: Any, temperature: float
    ) -> None:
        super().__init__(_record.language_trajectory(segment), stage.trainable_module(), masks=None)
        check_same("sampling_temperature", temperature or 1.0, self.temperature)
        self.stage = stage
        self.precision = dtype
        self.inputs = {"conditions": conditions, "segment": segment, "temperature": temperature}
        self.is_token = torch.arange(self.num_columns) < self.trajectory.lengths[:, None]

    def predict(self, columns: list[int]) -> Scores:
        packed = self.stage.replay(**self.inputs).float()
        self.precision = stage_precision(self.stage, self.precision, packed)
        padded = packed.new_zeros(self.is_token.shape)
        return Scores(padded.masked_scatter(self.is_token.to(packed.device), packed)[:, columns])
