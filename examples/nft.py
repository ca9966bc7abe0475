"""DiffusionNFT (Zheng et al., 2025) on the task of `grpo.py`.

python examples/nft.py --out nft

It needs no log-probabilities and no path, only clean samples and their rewards. The model is pulled
towards the good samples and pushed from the bad ones, relative to the old policy that drew them.
"""

import argparse
import copy
import random
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import rollflow

sys.path.insert(0, str(Path(__file__).parents[1]))
from examples import grpo  # noqa: E402

ROLLOUT = grpo.SAMPLING | {"samples_per_prompt": 16, "keep": []}
# The noise levels that each sample is trained at: the first ones of its schedule, which place it.
TRAINED_STEPS = 4
BETA = 1.0
OLD_DECAY = 0.5


def predict_clean(model: Any, noisy: Tensor, sigma: Tensor, text: dict[str, Tensor]) -> Tensor:
    velocity: Tensor = model(
        hidden_states=noisy,
        timestep=1000 * sigma,
        encoder_hidden_states=text["embeds"].expand(len(noisy), -1, -1),
        pooled_projections=text["pooled"].expand(len(noisy), -1),
    ).sample
    return noisy - sigma.view(-1, 1, 1, 1) * velocity.float()


def weighted_error(predicted: Tensor, clean: Tensor) -> Tensor:
    """The squared error over the absolute one, so that every noise level counts about as much."""
    errors = (predicted - clean).flatten(1)
    return errors.square().mean(1) / errors.detach().abs().mean(1).clamp(min=1e-5)


def nft_loss(
    model: Any, old: Any, group: rollflow.Trajectory, text: dict[str, Tensor], scores: Tensor
) -> Tensor:
    clean = group.latents[:, -1]
    advantages = (scores - scores.mean()) / (scores.std() + 1e-4)
    goodness = 0.5 + 0.5 * advantages.clamp(-1, 1)
    sigma = group.sigmas[torch.randint(TRAINED_STEPS, (len(clean),))]
    noisy = torch.lerp(clean, torch.randn_like(clean), sigma.view(-1, 1, 1, 1))
    with grpo.bf16():
        predicted = predict_clean(model, noisy, sigma, text)
        with torch.no_grad():
            anchor = predict_clean(old, noisy, sigma, text)
    positive = weighted_error(anchor + BETA * (predicted - anchor), clean)
    negative = weighted_error(anchor - BETA * (predicted - anchor), clean)
    return (goodness * positive + (1 - goodness) * negative).mean() / BETA


def train(engine: rollflow.Client, args: argparse.Namespace, log: dict[str, Any]) -> None:
    model = grpo.adapted_demo(args.seed)
    old = copy.deepcopy(model)
    rng = random.Random(args.seed)
    pairs = zip(model.parameters(), old.parameters(), strict=True)
    trained = {weight: lagging for weight, lagging in pairs if weight.requires_grad}
    optimizer = torch.optim.AdamW(list(trained), args.learning_rate)
    length = grpo.SAMPLING["max_sequence_length"]
    texts = {prompt: engine.encode(prompt, max_sequence_length=length) for prompt in grpo.PROMPTS}
    grpo.held_out(engine, model, log, 0)
    for done in range(1, args.rounds + 1):
        start = time.perf_counter()
        prompts = rng.sample(grpo.PROMPTS, grpo.PROMPTS_PER_ROUND)
        engine.wake()
        engine.sync_lora(old)
        means = []
        # One group is trained on while the engine samples the next.
        for index, group in engine.stream(prompts, seed=rng.getrandbits(32), **ROLLOUT):
            scores = grpo.rewards(group)
            nft_loss(model, old, group, texts[prompts[index]], scores).backward()
            means.append(scores.mean().item())
        torch.nn.utils.clip_grad_norm_(list(trained), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            for weight, lagging in trained.items():
                lagging.lerp_(weight, 1 - OLD_DECAY)
        log["rewards"].append(sum(means) / len(means))
        log["seconds"].append(time.perf_counter() - start)
        if done % 20 == 0 or done == args.rounds:
            grpo.held_out(engine, model, log, done)


if __name__ == "__main__":
    grpo.main("nft", argparse.ArgumentParser(description=__doc__), train)
