"""Registers `rollout.name=rollflow`. VERL_USE_EXTERNAL_MODULES names this module."""

from typing import Any

from verl.workers.rollout.base import _ROLLOUT_REGISTRY
from verl.workers.rollout.replica import RolloutReplicaRegistry


def load_replica() -> Any:
    # Imported lazily: verl imports this module in every process, and before verl-omni.
    from rollflow.verl_omni._replica import Replica

    return Replica


RolloutReplicaRegistry.register("rollflow", load_replica)
# The trainer's side is the one that vLLM-Omni has too. It finds its server by the rollout's name.
_ROLLOUT_REGISTRY["rollflow", "async"] = "verl.workers.rollout.vllm_rollout.ServerAdapter"
