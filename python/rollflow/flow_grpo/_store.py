"""The latest rollouts. The scripts shuffle bare tensors, so a step is found by its latents."""

import hashlib
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rollflow import _gather
from rollflow._format import TrajectoryData
from rollflow._results import Trajectory
from rollflow.errors import InvalidRequest

# A script trains on one policy's rollouts. The second leaves room for an EMA's or the base model's.
KEPT_POLICIES = 2


class Origin(NamedTuple):
    """The step of a rollout that took one latent to the next."""

    trajectory: Trajectory
    row: int
    # The step's place among the sample's stochastic steps.
    column: int
    # Equal for trajectories that can be joined.
    kind: str
    # As the script's scheduler has it, before any rounding.
    timestep: float


@dataclass(frozen=True)
class Rollout:
    origins: dict[bytes, Origin]
    policy: tuple[str, ...]
    num_bytes: int


def is_condition(name: str) -> bool:
    return name.startswith(("conditions.", "negative."))


def is_prompt(name: str) -> bool:
    return is_condition(name) and ".image_latent" not in name


def kind_of(trajectory: Trajectory) -> str:
    """Leaves out the prompts' lengths, which padding makes equal."""
    settings = _gather.settings(trajectory._data).items()
    return repr([item for item in settings if not is_prompt(item[0].removeprefix("tensor "))])


def key_of(latent: Tensor, following: Tensor) -> bytes:
    return hashlib.sha256(torch.stack([latent, following]).float().numpy().data).digest()


def compacted(parts: Sequence[Trajectory]) -> list[Trajectory]:
    """Copies all but the pixels out of the replies. The parts share one copy of the conditions."""
    kept: list[Trajectory] = []
    for part in parts:
        info, arrays = part._data
        outputs = [name for name in info["request"]["outputs"] if name != "pixels"]
        info = info | {"request": info["request"] | {"outputs": outputs}}
        arrays = {name: array for name, array in arrays.items() if name != "pixels"}
        kept.append(Trajectory(TrajectoryData(info, arrays), "torch")[:])
        first = kept[0]._data.arrays
        kept[-1]._data.arrays.update({name: first[name] for name in filter(is_condition, first)})
    return kept


class Store:
    def __init__(self, max_bytes: int) -> None:
        if not isinstance(max_bytes, int) or max_bytes < 0:
            raise InvalidRequest(f"store_bytes is an integer of 0 or more, not {max_bytes!r}")
        self.max_bytes = max_bytes
        # The newest is first.
        self.rollouts: deque[Rollout] = deque()

    def add(self, parts: Sequence[Trajectory], timesteps: Tensor) -> None:
        """`parts` are one rollout, whole or a few steps at a time."""
        parts = compacted(parts)
        origins = {}
        for part in parts:
            positions, kind = part.positions.tolist(), kind_of(part)
            # All of a rollout's samples have the same window.
            for column, step in enumerate(torch.atleast_2d(part.sde_steps)[0].tolist()):
                start, timestep = positions.index(step), timesteps[step].item()
                for row, latents in enumerate(part.latents):
                    key = key_of(latents[start], latents[start + 1])
                    origins[key] = Origin(part, row, column, kind, timestep)
        sizes = {id(a): a.bits.nbytes for part in parts for a in part._data.arrays.values()}
        checksums = tuple(adapter["checksum"] for adapter in parts[0].info["adapters"])
        policy = checksums or (parts[0].weight_version,)
        self.rollouts.appendleft(Rollout(origins, policy, sum(sizes.values())))

        policies = list(dict.fromkeys(rollout.policy for rollout in self.rollouts))[:KEPT_POLICIES]
        self.rollouts = deque(rollout for rollout in self.rollouts if rollout.policy in policies)
        while sum(rollout.num_bytes for rollout in self.rollouts) > self.max_bytes:
            self.rollouts.pop()

    def find(self, latents: Tensor, following: Tensor) -> list[Origin]:
        """Both have a row for each sample, laid out as a trajectory's."""
        found = []
        for row, key in enumerate(map(key_of, latents.detach().cpu(), following.detach().cpu())):
            origins = (rollout.origins for rollout in self.rollouts)
            if not (origin := next((held[key] for held in origins if key in held), None)):
                raise InvalidRequest(
                    f"sample {row}'s latents are not a stochastic step of a stored rollout. They "
                    "must come unchanged from this process's pipeline_with_logprob, under one of "
                    f"its last {KEPT_POLICIES} policies. If a round's rollouts exceed "
                    f"{self.max_bytes} bytes, call attach(pipeline, store_bytes=...) with more"
                )
            found.append(origin)
        return found
