"""One-thread engines on a local Ray cluster, and the sizes of what they exchange. It prints JSON.

python -m bench.fleet BINARY MODEL
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from bench import model
from bench.cluster import local_cluster
from bench.lifecycle import LEAVES
from rollflow import Engine, Trajectory, _message, _operations
from rollflow._message import Array
from rollflow.ray import Fleet
from tools.adapters import random_lora
from tools.records import models, published

RANK = 32
# Flow-GRPO's, for SD3.5-medium.
GROUP = {"width": 512, "height": 512, "steps": 10, "cfg_scale": 1, "sde": {"rule": "flow"}}


def seconds(binary: Path, source: str, fields: dict[str, Any]) -> list[float]:
    """The best times of an engine, a fleet of one and a fleet of two, which take turns."""
    options: dict[str, Any] = {"binary": binary, "threads": 1}
    with (
        Engine(source, **options) as alone,
        Fleet(source, 1, **options) as one,
        Fleet(source, 2, **options) as two,
    ):
        best = [float("inf")] * 3
        contenders: list[Engine | Fleet] = [alone, one, two]
        for turn in range(model.REPEATS):
            prompts = [model.numbered_prompt(2 * turn + index) for index in range(2)]
            for index, contender in enumerate(contenders):
                start = time.perf_counter()
                contender.rollout(prompts, **fields)
                best[index] = min(best[index], time.perf_counter() - start)
        return best


def size_of(fields: Any, arrays: dict[str, Array]) -> int:
    return sum(map(len, _message.write(fields, arrays)))


def trajectory_sizes(binary: Path, folder: Path) -> dict[str, int]:
    """Depth does not show in a trajectory, so the cut model's is the whole one's."""

    def size(made: Trajectory) -> int:
        return size_of(made._data.info, dict(made._data.arrays))

    with Engine(folder, binary=binary) as engine:
        fields = GROUP | {"samples_per_prompt": 2, "outputs": ["pixels", "conditions"]}
        two = engine.rollout(model.PROMPT, **fields, latent_dtype="bf16")
    sample = size(two) - size(two[:1])
    request = _operations.request_of(
        model.PROMPT, GROUP | {"seeds": [1 << 52] * 16}, has_alpha=False
    )
    return {
        "A request for 16 samples": size_of(*request),
        "A sample, with bf16 latents and its image": sample,
        "A prompt's conditions, and the header": size(two[:1]) - sample,
    }


def sync_sizes() -> dict[str, int]:
    """Of the whole SD3.5-medium. The zeros are never touched, and so take no memory."""
    shapes = published.stored_shapes(models.MODELS["sd3.5-medium"].components["transformer"])
    weights = {name: Array("BF16", np.zeros(shape, np.uint16)) for name, shape in shapes.items()}
    endings = tuple(f".attn.{leaf}.weight" for leaf in LEAVES)
    attention = {name: shape for name, shape in shapes.items() if name.endswith(endings)}
    adapter = {key: Array.of(tensor) for key, tensor in random_lora(attention, RANK).items()}
    return {
        f"A rank-{RANK} attention adapter in f32": size_of({}, adapter),
        "The denoiser in bf16": size_of({}, weights),
    }


if __name__ == "__main__":
    binary, folder = map(Path, sys.argv[1:])
    real = {name: value for name, value in model.REQUEST.items() if name != "prompts"}
    with local_cluster(cpus=3):
        times = {
            "Real width, 2 prompts × 2": seconds(
                binary, str(folder), real | {"samples_per_prompt": 2}
            ),
            "The demo, 2 prompts × 16": seconds(binary, "demo", {"samples_per_prompt": 16}),
        }
    print(json.dumps({"seconds": times, "bytes": trajectory_sizes(binary, folder) | sync_sizes()}))
