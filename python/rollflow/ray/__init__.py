"""Many engines on a Ray cluster. `rollflow.ray.serve` has the Ray Serve application."""

try:
    import ray  # noqa: F401
except ModuleNotFoundError:
    raise ModuleNotFoundError("Ray is missing; install rollflow[ray]", name="ray") from None

from rollflow.ray._fleet import Fleet, FleetUpdate
from rollflow.ray._placement import Group
from rollflow.ray._pool import EngineInfo

__all__ = ["EngineInfo", "Fleet", "FleetUpdate", "Group"]
