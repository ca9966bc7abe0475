"""Exact rollouts of diffusion and language models, for reinforcement learning."""

from rollflow import errors
from rollflow._client import AsyncClient, Client, connect
from rollflow._engine import Engine
from rollflow._external import check_sizes
from rollflow._results import Drift, Replay, Trajectory
from rollflow._weights import WeightUpdate

__all__ = [
    "AsyncClient",
    "Client",
    "Drift",
    "Engine",
    "Replay",
    "Trajectory",
    "WeightUpdate",
    "check_sizes",
    "connect",
    "errors",
]
