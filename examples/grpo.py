"""GRPO on the demo model: it learns to draw what is asked for in the middle, at one size.

python examples/grpo.py --out grpo

rollflow samples, and PyTorch takes the gradients in bf16. `Policy` makes the ratio exactly 1, so
the engine's log-probabilities are the old policy's as they are, with no second pass.
"""

import argparse
import contextlib
import json
import math
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from diffusers import SD3Transformer2DModel
from peft import LoraConfig, get_peft_model
from PIL import Image, ImageDraw
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import rollflow
from rollflow.torch import Policy, log_probs

DEMO = Path(__file__).parents[1] / "assets/demo"
COLOURS = {"red": (219, 36, 36), "green": (36, 173, 56), "blue": (36, 71, 224)}
SHAPES = ("circle", "square", "triangle")
PROMPTS = [f"a {colour} {shape} on white" for colour in COLOURS for shape in SHAPES]
# The demo has no T5, whose 256 rows of zeros would be most of the trainer's work.
SAMPLING: dict[str, Any] = {"steps": 8, "cfg_scale": 1, "max_sequence_length": 16}
ROLLOUT = SAMPLING | {
    "samples_per_prompt": 16,
    "sde": {"rule": "flow", "steps": [0, 1, 2]},
    "shared_noise": True,
    "outputs": ["pixels", "conditions", "velocities"],
}
PROMPTS_PER_ROUND = 2
CLIP = 1e-4
ANCHOR_WEIGHT = 0.1
AREA = 700


class FastBf16(TorchDispatchMode):
    """PyTorch's bf16 matmul is slow on a CPU without bf16 instructions. This does what they do with
    the f32 kernels: it multiplies bf16 inputs, sums in f32, and rounds the result."""

    ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
    OPERATIONS = ("mm", "addmm", "bmm", "convolution", ATTENTION, f"{ATTENTION}_backward")

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__
        if name not in self.OPERATIONS or args[0].dtype != torch.bfloat16:
            return op(*args, **kwargs or {})
        result = op(*(x.float() if torch.is_tensor(x) else x for x in args), **kwargs or {})
        if name == self.ATTENTION:
            return result[0].bfloat16(), result[1]
        return result.bfloat16() if torch.is_tensor(result) else tuple(x.bfloat16() for x in result)


def fast_bf16() -> Any:
    has_instructions = torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return contextlib.nullcontext() if has_instructions else FastBf16()


def bf16() -> Any:
    return torch.autocast("cpu", torch.bfloat16)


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
        base = model(**inputs).sample.float()
    return torch.nn.functional.mse_loss(model(**inputs).sample.float(), base)


def update(
    policy: Policy, optimizer: Any, group: rollflow.Trajectory, recomputed: Tensor | None
) -> Tensor:
    """One step on one prompt's samples. Returns the ratios of new to old probability."""
    model = policy.model
    scores = rewards(group)
    advantages = ((scores - scores.mean()) / (scores.std() + 1e-4))[:, None]
    with bf16():
        if recomputed is None:
            ratios = torch.exp(policy.log_probs(group) - group.log_probs)
        else:
            ratios = torch.exp(log_probs(group, model) - recomputed)
        anchor = anchor_loss(model, group)
    clipped = ratios.clamp(1 - CLIP, 1 + CLIP)
    loss = torch.maximum(-advantages * ratios, -advantages * clipped).mean()
    (loss + ANCHOR_WEIGHT * anchor).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return ratios.detach()


def adapted_demo(seed: int) -> Any:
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


def held_out(engine: rollflow.Client, model: Any, log: dict[str, Any], done: int) -> None:
    group = sample(engine, model, PROMPTS, samples_per_prompt=8, seed=2**40, **SAMPLING)
    log["held_out"][done] = rewards(group).mean().item()
    log["images"][1:] = [group.images()]
    print(f"round {done}: held-out reward {log['held_out'][done]:.3f}", flush=True)


def train(engine: rollflow.Client, args: argparse.Namespace, log: dict[str, Any]) -> None:
    model = adapted_demo(args.seed)
    policy = Policy(model, engine)
    rng = random.Random(args.seed)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, args.learning_rate)
    held_out(engine, model, log, 0)
    for done in range(1, args.rounds + 1):
        start = time.perf_counter()
        prompts = rng.sample(PROMPTS, PROMPTS_PER_ROUND)
        batch = sample(engine, model, prompts, seed=rng.getrandbits(32), **ROLLOUT)
        groups = [batch[batch.prompt_index == index] for index in range(len(prompts))]
        with torch.no_grad(), bf16():
            old = [log_probs(group, model) if args.second_pass else None for group in groups]
        ratios = [update(policy, optimizer, *pair) for pair in zip(groups, old, strict=True)]
        log.setdefault("first_drift", []).append((ratios[0] - 1).abs().max().item())
        log["rewards"].append(rewards(batch).mean().item())
        log["seconds"].append(time.perf_counter() - start)
        if done % 20 == 0 or done == args.rounds:
            held_out(engine, model, log, done)
    print(f"before a round's first update, ratios were within {max(log['first_drift']):g} of 1")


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


def main(name: str, parser: argparse.ArgumentParser, train: Callable[..., None]) -> None:
    parser.add_argument("--out", type=Path, default=Path(name))
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    start = time.perf_counter()
    args.out.mkdir(parents=True, exist_ok=True)
    log: dict[str, Any] = {"rewards": [], "held_out": {}, "seconds": [], "images": []}
    engine = rollflow.Engine("demo", enable_lora=True, tensors="torch", device="cpu")
    with engine, fast_bf16():
        train(engine, args, log)
    draw(log).save(args.out / f"{name}.png")
    (args.out / "log.json").write_text(json.dumps({k: log[k] for k in log if k != "images"}))
    print(f"{time.perf_counter() - start:.0f} s; see {args.out / f'{name}.png'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    usual = "for comparison: recompute the old policy in PyTorch, as trainers without Policy do"
    parser.add_argument("--second-pass", action="store_true", help=usual)
    main("grpo", parser, train)
