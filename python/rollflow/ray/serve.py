"""A Ray Serve application with OpenAI's routes, and Ray's routes for sleep."""

import os
import re
import secrets
import warnings
from pathlib import Path
from typing import Any

import ray
from ray import serve

from rollflow._arguments import check_count, key_or_default
from rollflow._engine import check_keywords
from rollflow.errors import InvalidRequest, WrongState
from rollflow.ray._ingress import MAX_REQUESTS, Ingress
from rollflow.ray._placement import normalized, resources_of
from rollflow.ray._replica import Replica

__all__ = ["application"]


def application(
    model: str | os.PathLike[str] | None = None, engines: int = 1, **options: Any
) -> Any:
    """For `serve.run`. Keywords are `Engine`'s. Callers need `api_key`, or `ROLLFLOW_API_KEY`."""
    check_count("engines", engines)
    if not ray.is_initialized():
        raise WrongState("the application is made for a cluster; call ray.init() first")
    options = normalized({"model": model} | options)
    key = _key_of(options)
    needs = resources_of(options)
    for warning in check_keywords(options):
        warnings.warn(warning, stacklevel=2)
    # Each engine takes as many requests as the ingress, so that a wake never queues behind them.
    limits: dict[str, Any] = {"max_ongoing_requests": MAX_REQUESTS}
    limits["max_queued_requests"] = MAX_REQUESTS
    resources = {"num_cpus": needs["CPU"], "num_gpus": needs.get("GPU", 0)}
    replica = serve.deployment(ray_actor_options=resources, **limits)(Replica)
    # A deployment for each, since sleep must reach them all, and a video's id the one that has it.
    replicas = [
        replica.options(name=f"engine-{index}").bind(options, f"rollflow/{secrets.token_hex(16)}")
        for index in range(engines)
    ]
    ingress = serve.deployment(name="ingress", ray_actor_options={"num_cpus": 0}, **limits)(Ingress)
    return ingress.bind(replicas, key)


def _key_of(options: dict[str, Any]) -> str | None:
    """Only the engines read the config file, so a key in it would leave the ingress open."""
    key = key_or_default(options.get("api_key"))
    file = Path(options.get("config", ""))
    if not key and file.is_file() and re.search(rb"(?m)^[^#\n]*api[-_]key", file.read_bytes()):
        raise InvalidRequest("give the key as api_key or ROLLFLOW_API_KEY", param="api_key")
    return key
