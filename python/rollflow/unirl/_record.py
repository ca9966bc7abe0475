"""What each sample says about its rollout, and the trajectory that a trainer makes of that.

UniRL cuts, shuffles and joins samples between the engine and the trainer, and a join keeps only the
first part's shared fields. So every row has its own record, as JSON, which no transport looks into.
"""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rollflow import Trajectory
from rollflow._format import PAD_TOKEN, TrajectoryData
from rollflow._message import Array
from rollflow.errors import InvalidRequest
from rollflow.torch._causes import mismatch

INFO_KEYS = ("model", "engine", "weight_version", "adapters")
REQUEST_FIELDS = (
    *("steps", "timesteps", "sde", "cfg_scale", "cfg_scale_2", "boundary_ratio"),
    "temperature",
)


def records(trajectory: Trajectory) -> list[str]:
    info = trajectory.info
    request = {name: value for name, value in info["request"].items() if name in REQUEST_FIELDS}
    record = {key: info[key] for key in INFO_KEYS} | {"request": request}
    return [json.dumps(record)] * len(trajectory)


def records_of(segment: Any) -> Sequence[str]:
    found: Sequence[str] | None = getattr(segment, "engine_records", None)
    if not found:
        raise InvalidRequest(
            f"this {type(segment).__name__} is not as one of rollflow's engines returned it. "
            "rollflow.unirl's algorithms need rollflow.unirl's engine as the recipe's `rollout`"
        )
    return found


def policy_names(segment: Any) -> set[str]:
    """Each engine counts its own versions, so a checksum is the better name."""

    def name(info: dict[str, Any]) -> str:
        checksums = sorted(adapter["checksum"] for adapter in info["adapters"])
        return (
            f"adapter {'+'.join(checksums)}" if checksums else f"version {info['weight_version']}"
        )

    return {name(json.loads(record)) for record in set(records_of(segment))}


def check_one_policy(names: Iterable[str]) -> None:
    if len(listed := sorted(names)) > 1:
        raise mismatch(
            "stale weights",
            f"the batch has samples of {len(listed)} policies, such as {listed[0]} and "
            f"{listed[1]}. Train on one at a time, or use UniRL's own algorithm",
        )


def info_of(segment: Any) -> dict[str, Any]:
    check_one_policy(policy_names(segment))
    info: dict[str, Any] = json.loads(records_of(segment)[0])
    return info


def diffusion_trajectory(segment: Any) -> Trajectory:
    info = info_of(segment)
    if segment.engine_means is None:
        raise InvalidRequest(
            "the segment has no means: it needs SDE steps, and the engine's `config.return_means`"
        )
    tensors = {
        "latents": segment.latents,
        "positions": segment.indices,
        "sigmas": segment.sigmas,
        "timesteps": torch.tensor(info["request"]["timesteps"], dtype=torch.float32),
        "sde_steps": segment.sde_indices,
        "log_probs": segment.engine_log_probs,
        "means": segment.engine_means,
    }
    return trajectory(info, tensors)


def language_trajectory(segment: Any) -> Trajectory:
    def padded(packed: Tensor, value: int) -> Tensor:
        return pad_sequence(list(packed.split(segment.lengths.tolist())), True, value)

    tensors = {
        "tokens": padded(segment.tokens, PAD_TOKEN),
        "lengths": segment.lengths,
        "log_probs": padded(segment.rollout_log_probs, 0),
    }
    return trajectory(info_of(segment), tensors)


def trajectory(info: dict[str, Any], tensors: dict[str, Tensor]) -> Trajectory:
    """Enough of one to be scored. The prompts are left out, since UniRL's stage runs the model."""
    rows = len(tensors["log_probs"])
    # A trajectory counts its samples by their seeds.
    info["request"]["seeds"] = [0] * rows
    tensors = tensors | {"prompt_index": torch.arange(rows)}
    arrays = {name: Array.of(tensor) for name, tensor in tensors.items()}
    return Trajectory(TrajectoryData(info, arrays), "torch")
