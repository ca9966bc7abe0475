"""Joins the samples of a script's training batch into a trajectory."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rollflow._message import Array
from rollflow._results import Replay, Trajectory
from rollflow.flow_grpo._store import Origin, is_prompt


@dataclass
class Batch:
    trajectory: Trajectory
    # What Qwen-Image's conditions are padded to.
    length: int | None
    # The base model's scores, once they have been asked for.
    base: Replay | None = None


def padded(condition: Tensor, length: int | None) -> Tensor:
    if length is None:
        return condition
    padding = condition.new_zeros(len(condition), length - condition.shape[1], *condition.shape[2:])
    return torch.cat([condition, padding], 1)


def batch_of(origins: Sequence[Origin], length: int | None) -> Batch:
    samples = [origin.trajectory[origin.row] for origin in origins]
    if length is not None:
        length = max(length, *(sample.conditions["mask"].shape[1] for sample in samples))
        for arrays in (sample._data.arrays for sample in samples):
            for name in filter(is_prompt, list(arrays)):
                arrays[name] = Array.of(padded(arrays[name].torch(), length))
    return Batch(Trajectory.concat(samples), length)


class Batches:
    """Keeps those of the last call, since a script asks for the same samples at each step."""

    def __init__(self) -> None:
        self.last: dict[object, Batch] = {}

    def join(self, groups: Sequence[Sequence[Origin]], length: int | None) -> list[Batch]:
        """`length` is that of the script's masks, if its conditions have any."""
        keys = [
            (length, *((origin.trajectory, origin.row) for origin in group)) for group in groups
        ]
        self.last = {
            key: self.last.get(key) or batch_of(group, length)
            for key, group in zip(keys, groups, strict=True)
        }
        return [self.last[key] for key in keys]
