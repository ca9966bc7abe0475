"""A language model rewrites a prompt, and a diffusion model draws each rewrite.

python examples/rewrite_then_draw.py "something round, the colour of the sky"

Both trajectories have log-probabilities, so one reward for an image can train either model.
"""

import argparse
from pathlib import Path

import rollflow

INSTRUCTION = "Rewrite each request as a colour and a shape: circle, square or triangle."
EXAMPLES = {
    "something with three corners, the colour of grass": "a green triangle",
    "a box, the colour of blood": "a red square",
    "a ball, the colour of a banana": "a yellow circle",
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("request")
parser.add_argument("--writer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--painter", default="demo")
parser.add_argument("--out", type=Path, default=Path("rewrites"))
args = parser.parse_args()

turns = [{"role": "system", "content": INSTRUCTION}]
for request, rewrite in EXAMPLES.items():
    turns += [{"role": "user", "content": request}, {"role": "assistant", "content": rewrite}]
turns.append({"role": "user", "content": args.request})

with rollflow.Engine(args.writer) as writer:
    rewrites = writer.rollout(
        messages=[turns], samples_per_prompt=4, max_new_tokens=12, temperature=0.7, seed=0
    )
    # Asleep, it leaves its memory to the painter.
    writer.sleep()
    with rollflow.Engine(args.painter) as painter:
        drawn = painter.rollout(rewrites.texts, samples_per_prompt=2, sde={}, seed=0)

args.out.mkdir(parents=True, exist_ok=True)
rewrites.save(args.out / "rewrites.safetensors")
drawn.save(args.out / "images.safetensors")
for row, image in enumerate(drawn.images()):
    image.save(path := args.out / f"{row}.png")
    print(f"{path}: {rewrites.texts[drawn.prompt_index[row]]!r}")
