"""GRPO on the demo model: it learns to draw what is asked for in the middle, at one size.

python examples/grpo.py --out grpo

rollflow samples, and PyTorch takes the gradients. The engine's log-probabilities are the old
policy as they are, with no second pass to compute them again.
"""

import argparse
import json
import math
import random
import time
from pathlib import Path
from typing import Any

import torch
from diffusers import SD3Transformer2DModel
from peft import LoraConfig, get_peft_model
from PIL import Image, ImageDraw
from torch import Tensor

import rollflow
from rollflow.torch import log_probs

DEMO = Path(__file__).parents[1] / "assets/demo"
COLOURS = {"red": (219, 36, 36), "green": (36, 173, 56), "blue": (36, 71, 224)}
SHAPES = ("circle", "square", "triangle")
PROMPTS = [f"a {colour} {shape} on white" for colour in COLOURS for shape in SHAPES]
SAMPLING = {"steps": 8, "cfg_scale": 1}
ROLLOUT = SAMPLING | {
    "samples_per_prompt": 16,
    "sde": {"rule": "flow", "steps": [0, 1, 2]},
    "shared_noise": True,
    "outputs": ["pixels", "conditions"],
}
PROMPTS_PER_ROUND = 2
CLIP = 1e-4
ANCHOR_WEIGHT = 0.1
AREA = 700


def outline(shape: str, x: float, y: float, area: float) -> Tensor:
    """The shape's pixels, with this centre of mass and area."""
    rows, columns = torch.meshgrid([torch.arange(64)] * 2, indexing="ij")
    across = (columns - x).abs() / math.sqrt(area)
    down = (rows - y) / math.sqrt(area)
    return {
        "circle": torch.hypot(across, down) < 1 / math.sqrt(math.pi),
        "square": torch.maximum(across, down.abs()) < 0.5,
        "triangle": (2 * across < down + math.sqrt(8) / 3) & (down < math.sqrt(2) / 3),
    }[shape]


def iou(one: Tensor, other: Tensor) -> Tensor:
    return (one & other).sum() / (one | other).sum()


def reward(pixels: Tensor, prompt: str) -> float:
    """How well the asked colour fills the asked outline in the middle, times how true its form is.

    An empty image and a flooded one score next to nothing. Without the second factor, the
    model learns one blob that half fits every outline.
    """
    _, colour, shape, *_ = prompt.split()
    drawn = (pixels - torch.tensor(COLOURS[colour])).float().norm(dim=2) < 110
    if not drawn.any():
        return 0.0
    y, x = drawn.nonzero().float().mean(0).tolist()
    place = iou(drawn, outline(shape, 31.5, 31.5, AREA))
    form = iou(drawn, outline(shape, x, y, int(drawn.sum())))
    return float(place * form**4)


def rewards(group: rollflow.Trajectory) -> Tensor:
    prompts = [group.request["prompts"][index] for index in group.prompt_index]
    return torch.tensor(list(map(reward, group.pixels[:, 0], prompts)))


def anchor_loss(model: Any, group: rollflow.Trajectory) -> Tensor:
    """The distance from the base model on the deterministic steps, with one sample at each.

    The adapter acts there too, where the policy gradient does not look. Left free, outlines smear.
    """
    steps = torch.arange(len(group.sde_steps), len(group.timesteps))
    inputs = {
        "hidden_states": group.latents[steps, steps],
        "timestep": group.timesteps[steps],
        "encoder_hidden_states": group.conditions["embeds"].expand(len(steps), -1, -1),
        "pooled_projections": group.conditions["pooled"].expand(len(steps), -1),
    }
    with torch.no_grad(), model.disable_adapter():
        base = model(**inputs).sample
    return torch.nn.functional.mse_loss(model(**inputs).sample, base)


def update(model: Any, optimizer: torch.optim.Optimizer, group: rollflow.Trajectory) -> Tensor:
    """One step on one prompt's samples. Returns the ratios of new to old probability."""
    scores = rewards(group)
    advantages = ((scores - scores.mean()) / (scores.std() + 1e-4))[:, None]
    ratios = torch.exp(log_probs(group, model) - group.log_probs)
    clipped = ratios.clamp(1 - CLIP, 1 + CLIP)
    loss = torch.maximum(-advantages * ratios, -advantages * clipped).mean()
    (loss + ANCHOR_WEIGHT * anchor_loss(model, group)).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return ratios.detach()


def policy(seed: int) -> Any:
    torch.manual_seed(seed)
    targets = ["to_q", "to_k", "to_v", "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj"]
    config = LoraConfig(r=8, lora_alpha=16, target_modules=targets, init_lora_weights="gaussian")
    return get_peft_model(SD3Transformer2DModel.from_pretrained(DEMO / "transformer"), config)


def sample(engine: rollflow.Client, model: Any, prompts: list[str], **fields: Any) -> Any:
    """On a shared GPU, the engine holds memory only while this runs."""
    engine.wake()
    engine.sync_lora(model)
    trajectory = engine.rollout(prompts, **fields)
    engine.sleep()
    return trajectory


def train(engine: rollflow.Client, seed: int, rounds: int, rate: float) -> dict[str, Any]:
    model = policy(seed)
    rng = random.Random(seed)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate)
    log: dict[str, Any] = {"rewards": [], "held_out": {}, "first_drift": [], "images": []}

    def evaluate(done: int) -> None:
        held_out = sample(engine, model, PROMPTS, samples_per_prompt=8, seed=2**40, **SAMPLING)
        log["held_out"][done] = rewards(held_out).mean().item()
        log["images"][1:] = [held_out.images()]
        print(f"round {done}: held-out reward {log['held_out'][done]:.3f}", flush=True)

    evaluate(0)
    for done in range(1, rounds + 1):
        prompts = rng.sample(PROMPTS, PROMPTS_PER_ROUND)
        batch = sample(engine, model, prompts, seed=rng.getrandbits(32), **ROLLOUT)
        groups = [batch[batch.prompt_index == index] for index in range(len(prompts))]
        ratios = [update(model, optimizer, group) for group in groups]
        log["first_drift"].append((ratios[0] - 1).abs().max().item())
        log["rewards"].append(rewards(batch).mean().item())
        if done % 20 == 0 or done == rounds:
            evaluate(done)
    return log


def draw(log: dict[str, Any]) -> Image.Image:
    """The reward by round, beside the same held-out seeds before and after."""
    page = Image.new("RGB", (1010, 320), "white")
    pen = ImageDraw.Draw(page)
    rounds = len(log["rewards"])

    def point(done: int, reward: float) -> tuple[float, float]:
        return 40 + 340 * done / rounds, 290 - 260 * reward

    for level in (0, 0.25, 0.5, 0.75, 1):
        pen.line([point(0, level), point(rounds, level)], "#ddd")
        pen.text((34, point(0, level)[1]), f"{level:g}", "black", anchor="rm")
    pen.line([point(*pair) for pair in enumerate(log["rewards"], 1)], "#aaa")
    pen.line([point(*pair) for pair in log["held_out"].items()], "#2447e0", 3)
    pen.text((40, 8), "Reward: held-out seeds in blue, training in grey", "black", font_size=13)
    pen.text((380, 298), f"round {rounds}", "black", anchor="ra")
    for top, title, images in zip((8, 166), ("Before", "After"), log["images"], strict=True):
        pen.text((410, top), title, "black", font_size=13)
        for cell in range(2 * len(PROMPTS)):
            column, row = divmod(cell, 2)
            page.paste(images[8 * column + row], (410 + 66 * column, top + 18 + 66 * row))
    return page


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("grpo"))
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    args = parser.parse_args()
    start = time.perf_counter()
    args.out.mkdir(parents=True, exist_ok=True)
    with rollflow.Engine("demo", enable_lora=True, tensors="torch", device="cpu") as engine:
        log = train(engine, args.seed, args.rounds, args.learning_rate)
    draw(log).save(args.out / "grpo.png")
    (args.out / "log.json").write_text(json.dumps({k: log[k] for k in log if k != "images"}))
    print(f"before a round's first update, ratios were within {max(log['first_drift']):.0e} of 1")
    print(f"{time.perf_counter() - start:.0f} s; see {args.out / 'grpo.png'}")
