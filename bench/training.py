"""The GRPO example's rollouts beside diffusers', its rounds, and a trainer's drift, as JSON.

python -m bench.training BINARY MODEL
"""

import contextlib
import json
import statistics
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from diffusers import SD3Transformer2DModel

import rollflow
from bench import model as real_width
from bench.peer import DTYPES, best_time, load
from examples import grpo
from rollflow.torch import Policy, log_probs, step_log_prob, transition
from rollflow.torch._denoisers import sd3

PROMPTS, REPEATS = grpo.PROMPTS[: grpo.PROMPTS_PER_ROUND], 5
CLIPS = (1e-5, 1e-4, 1e-3)


def sample_with_diffusers(pipe: Any) -> tuple[Any, list[torch.Tensor]]:
    """The same work as one batch, with the adapter where it is and each prompt encoded once."""
    fields: Any = grpo.ROLLOUT
    count, dtype = fields["samples_per_prompt"], pipe.vae.dtype
    embeds, _, pooled, _ = pipe.encode_prompt(
        PROMPTS, None, None, "cpu", count, False, max_sequence_length=fields["max_sequence_length"]
    )
    pipe.scheduler.set_timesteps(fields["steps"])
    sigmas, scores = pipe.scheduler.sigmas, []
    x = torch.randn(len(PROMPTS), 4, 16, 16).repeat_interleave(count, 0)
    for step, t in enumerate(pipe.scheduler.timesteps):
        side = {"embeds": embeds, "pooled": pooled}
        v = sd3(pipe.transformer, x.to(dtype), t.expand(len(x)), side).float()
        if step not in fields["sde"]["steps"]:
            x = x + (sigmas[step + 1] - sigmas[step]) * v
            continue
        mean, std = transition("flow", 0.7, sigmas, step, x, v)
        x = mean + std * torch.randn_like(x)
        scores.append(step_log_prob(x, mean, std, constants=True))
    x = x / pipe.vae.config.scaling_factor + pipe.vae.config.shift_factor
    return pipe.vae.decode(x.to(dtype)).sample, scores


def rollout_phase(binary: str) -> dict[str, float]:
    with rollflow.Engine(binary=binary, enable_lora=True, device="cpu") as engine:
        policy = grpo.adapted_demo(0)
        ours = best_time(REPEATS, lambda: grpo.sample(engine, policy, PROMPTS, **grpo.ROLLOUT))

    def theirs(dtype: str) -> float:
        pipe = load(str(grpo.DEMO), dtype, text_encoder_3=None, tokenizer_3=None)
        pipe.transformer = grpo.adapted_demo(0).to(DTYPES[dtype])
        return best_time(REPEATS, lambda: sample_with_diffusers(pipe))

    return {"rollflow": ours} | {f"diffusers {dtype}": theirs(dtype) for dtype in ("f32", "bf16")}


def rounds(binary: str) -> dict[str, float]:
    """The median round of the GRPO example, with `Policy` and with a second pass, in turn."""
    seconds: dict[str, list[float]] = {"Policy": [], "Second pass": []}
    engine = rollflow.Engine(binary=binary, enable_lora=True, tensors="torch", device="cpu")
    with engine, grpo.fast_bf16(), contextlib.redirect_stdout(sys.stderr):
        for name in [*seconds] * 2:
            args = Namespace(seed=0, rounds=8, learning_rate=1e-3, second_pass=name != "Policy")
            log = {"rewards": [], "held_out": {}, "seconds": seconds[name], "images": []}
            grpo.train(engine, args, log)
    return {name: statistics.median(times) for name, times in seconds.items()}


def drifts(binary: str, folder: Path, **fields: Any) -> dict[str, list[float]]:
    """By the trainer's precision: the mean drift, the largest, `Policy`'s error, and the share of
    the drifts that are past each clip."""
    with rollflow.Engine(folder, binary=binary, tensors="torch", device="cpu") as engine:
        outputs = ["conditions", "velocities"]
        group = engine.rollout(steps=10, sde={}, outputs=outputs, seed=0, **fields)
    denoiser, found = SD3Transformer2DModel.from_pretrained(folder / "transformer"), {}
    for name in ("f32", "bf16 autocast"):
        policy = Policy(denoiser)
        with grpo.fast_bf16(), torch.autocast("cpu", torch.bfloat16, enabled=name != "f32"):
            gaps = (log_probs(group, denoiser) - group.log_probs).abs()
            policy.log_probs(group)
        shares = [(gaps > clip).float().mean().item() for clip in CLIPS]
        found[name] = [gaps.mean().item(), gaps.max().item(), policy.error, *shares]
    return found


if __name__ == "__main__":
    binary, folder = sys.argv[1], Path(sys.argv[2])
    demo: dict[str, Any] = {"prompts": PROMPTS, "samples_per_prompt": 8}
    wide: dict[str, Any] = {"prompts": real_width.PROMPT, "samples_per_prompt": 2}
    wide |= {"width": real_width.SIDE, "height": real_width.SIDE}
    with torch.no_grad():
        seconds = rollout_phase(binary)
        cases = {
            f"{name}, cfg_scale {scale}": drifts(binary, checkpoint, cfg_scale=scale, **fields)
            for name, checkpoint, fields in (
                ("Demo", grpo.DEMO, demo),
                ("Real width", folder, wide),
            )
            for scale in (1, 4.5)
        }
    print(
        json.dumps({"seconds": seconds, "rounds": rounds(binary), "clips": CLIPS, "drifts": cases})
    )
