"""Scoring a language model's trajectory with a trainer's model."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rollflow._results import Result, Trajectory
from rollflow.errors import InvalidRequest
from rollflow.torch._precision import precision_of
from rollflow.torch._rules import Scores, with_gradient
from rollflow.torch._scores import Indices, index_list

# Below this the engine decodes greedily, and scores at temperature 1.
GREEDY_TEMPERATURE = 1e-6


def causal_lm(model: Any) -> Any:
    """transformers' model under any wrappers, or None. Wrappers only forward its attributes."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    return next((module for module in modules if "lm_head" in module._modules), None)


def masked(logits: Tensor, packed: Tensor) -> Tensor:
    """Leaves each position only the tokens whose bits are set."""
    shifts = torch.arange(8, dtype=torch.uint8, device=logits.device)
    bits = (packed.to(logits.device)[..., None] >> shifts) & 1
    return logits.masked_fill(bits.flatten(1)[:, : logits.shape[1]] == 0, -math.inf)


class TokenScorer:
    """Has the methods of `Scorer` that `Policy` calls. A column is a place in a completion."""

    def __init__(self, trajectory: Trajectory, model: Any, masks: list[Any] | None) -> None:
        """`masks` are those of the rollout's grammar, as `grammar_masks` returns them."""
        self.masks = masks
        self.inner = causal_lm(model)
        if self.inner is None:
            name = type(model).__name__
            raise InvalidRequest(f"the trajectory is a language model's, and {name} has no lm_head")
        self.models = [model]
        self.trajectory = trajectory = trajectory.torch()
        self.request = trajectory.info["request"]
        self.num_columns = trajectory.tokens.shape[1]
        temperature = self.request["temperature"]
        self.temperature = temperature if temperature >= GREEDY_TEMPERATURE else 1.0
        # Of the last forward pass.
        self.precision = torch.float32

    def columns_of(self, steps: Indices) -> list[int]:
        return index_list("steps", steps, range(self.num_columns))

    def predict(self, columns: list[int]) -> Scores:
        trajectory = self.trajectory
        weight = self.inner.lm_head.weight
        prompts = [self.request["input_ids"][index] for index in trajectory.prompt_index.tolist()]
        lengths = trajectory.lengths.clamp(max=max(columns) + 1).tolist()
        completions = [row[:length] for row, length in zip(trajectory.tokens, lengths, strict=True)]
        pairs = list(zip(map(torch.tensor, prompts), completions, strict=True))
        # Attention is causal, so padding on the right needs no mask.
        ids = pad_sequence([torch.cat(pair) for pair in pairs], batch_first=True).to(weight.device)
        logits = self.models[0](input_ids=ids, use_cache=False, return_dict=True).logits
        self.precision = precision_of(logits, weight.dtype)
        rows = []
        for sample, (row, (prompt, completion)) in enumerate(
            zip(logits.unbind(), pairs, strict=True)
        ):
            tokens = completion.to(row.device)
            row = row[len(prompt) - 1 :][: len(tokens)].float()
            if self.masks is not None:
                row = masked(row, torch.as_tensor(self.masks[sample][: len(tokens)]))
            row = self.adjusted(row, prompt.to(row.device), tokens) / self.temperature
            scored = row.gather(1, tokens[:, None])[:, 0] - row.logsumexp(1)
            rows.append(torch.nn.functional.pad(scored, (0, self.num_columns - len(tokens))))
        return Scores(torch.stack(rows)[:, columns])

    def adjusted(self, logits: Tensor, prompt: Tensor, tokens: Tensor) -> Tensor:
        """Applies the request's penalties, biases and bans to one completion's logits."""
        request = self.request
        repetition = request.get("repetition_penalty", 1)
        frequency = request.get("frequency_penalty", 0)
        presence = request.get("presence_penalty", 0)
        if repetition != 1 or frequency or presence:
            chosen = torch.zeros_like(logits).scatter_(1, tokens[:, None], 1)
            counts = chosen.cumsum(0) - chosen
            is_repeat = counts > 0
            if request.get("penalize_prompt", True):
                is_repeat[:, prompt] = True
            penalized = torch.where(logits > 0, logits / repetition, logits * repetition)
            logits = torch.where(is_repeat, penalized, logits)
            logits = logits - frequency * counts - presence * (counts > 0)
        if biases := request.get("logit_bias"):
            ids = tokens.new_tensor([int(token) for token in biases])
            values = logits.new_tensor(list(biases.values()))
            logits = logits + logits.new_zeros(logits.shape[1]).index_add(0, ids, values)
        bans = [
            (len(tokens), request.get("suppress_tokens")),
            (1, request.get("begin_suppress_tokens")),
            (request.get("min_new_tokens", 0), self.trajectory.info.get("stop_tokens")),
        ]
        for length, banned in bans:
            if length and banned:
                is_banned = torch.zeros_like(logits, dtype=torch.bool)
                is_banned[:length, banned] = True
                logits = logits.masked_fill(is_banned, -math.inf)
        return logits

    def stored(self, result: Result, columns: list[int]) -> Scores:
        return Scores(Result(result._data, "torch").log_probs[:, columns])

    def anchored(self, columns: list[int], trainer: Scores, engine: Scores) -> Scores:
        return Scores(with_gradient(engine.log_probs, trainer.log_probs))

    def kl(self, policy: Scores, reference: Scores) -> Tensor:
        """The estimator that GRPO uses, which is never negative."""
        gap = reference.log_probs - policy.log_probs
        return gap.expm1() - gap

    def error(self, columns: list[int], trainer: Scores, engine: Scores) -> float:
        """The mean distance of a token's log-probability from the engine's, at temperature 1. A
        mean of few tokens varies more, so it counts for less."""
        count = int((torch.tensor(columns) < self.trajectory.lengths[:, None]).sum())
        total = (trainer.log_probs.detach().cpu() - engine.log_probs).abs().sum().item()
        return total * min(self.temperature, 1) / max(count + 4 * math.sqrt(count), 1)
