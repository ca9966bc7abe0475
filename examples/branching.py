"""A rollout that branches, as in tree-shaped GRPO: at each fork, the reddest branch goes on.

python examples/branching.py

Steps keep their numbers and their noise, so each part is the same request with another range of
steps. The path that wins is one that a plain rollout with its seeds gives, bit for bit.
"""

import itertools
import random
from typing import Any

import numpy as np

import rollflow

PROMPT = "a red circle"
FORKS = [0, 2, 4, 8]
BRANCHES = 4
REQUEST: dict[str, Any] = {"steps": FORKS[-1], "cfg_scale": 1, "sde": {"steps": FORKS[:-1]}}

with rollflow.Engine("demo") as engine:
    conditions = engine.encode(PROMPT)
    latents = None
    path = []
    for start, stop in itertools.pairwise(FORKS):
        seeds = [random.getrandbits(32) for _ in range(BRANCHES)]
        branches = engine.rollout(
            conditions=conditions,
            samples_per_prompt=BRANCHES,
            initial_seeds=[0] * BRANCHES,
            initial_latents=latents,
            step_seeds=[[seed] for seed in seeds],
            start_step=start,
            stop_step=stop,
            outputs=["velocities"],
            **REQUEST,
        )
        # Where each branch is heading, by its last velocity.
        clean = branches.latents[:, -1] - branches.sigmas[stop] * branches.velocities[:, -1]
        pixels = engine.decode(clean).astype(float)
        redness = (pixels[..., 0] - pixels[..., 1]).mean((1, 2, 3))
        best = int(redness.argmax())
        print(f"steps {start} to {stop}: redness {redness.round(1)}, so branch {best} goes on")
        latents = branches.latents[best : best + 1, -1]
        path.append(seeds[best])

    plain = engine.rollout(PROMPT, initial_seeds=[0], step_seeds=[path], **REQUEST)
    print("same as a plain rollout:", np.array_equal(plain.pixels, engine.decode(latents)))
