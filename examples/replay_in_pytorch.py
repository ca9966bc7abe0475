"""Scores a rollflow trajectory in PyTorch, as a trainer would, and prints the drift.

rollflow rollout --prompt "a red circle" -n 4 --sde flow --outputs conditions -o group.safetensors
python examples/replay_in_pytorch.py group.safetensors assets/demo
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoModel

from rollflow import Trajectory
from rollflow.torch import compare


def denoisers(checkpoint: Path, dtype: torch.dtype = torch.float32) -> dict[str, Any]:
    folders = checkpoint.glob("transformer*")
    return {folder.name: AutoModel.from_pretrained(str(folder), dtype=dtype) for folder in folders}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trajectory", type=Path)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--f64", action="store_true", help="take PyTorch's own rounding out")
    args = parser.parse_args()
    models = denoisers(args.checkpoint, torch.float64 if args.f64 else torch.float32)
    print(compare(Trajectory.load(args.trajectory), models))
