"""What engines a fleet has, and where on the cluster each of them runs."""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rollflow._arguments import check_count
from rollflow.errors import InvalidRequest, StartFailed

# A task must reserve some of a bundle's GPU to learn its id.
PROBE_GPU_FRACTION = 0.001
# For the options that placement reads. A test holds them to the binary's table.
OPTION_ALIASES = {
    "tensor_parallel_size": "tp_size",
    "tp": "tp_size",
    "sp_degree": "sp_size",
    "ulysses_degree": "sp_size",
    "enable_cfg_parallel": "cfg_parallel",
    "pipeline_parallel_size": "pp_size",
    "pp": "pp_size",
    "model_path": "model",
}


class Group:
    """`engines` that are alike. Other keywords are `Engine`'s, and win over the fleet's.

    Each gets a new placement group; or with `colocate`, shares a trainer's, taking one of
    its `bundles` for each rank. With `urls` they are running already, and are attached to.
    """

    def __init__(
        self,
        engines: int | None = None,
        *,
        colocate: PlacementGroup | None = None,
        bundles: Sequence[int] | None = None,
        urls: Sequence[str] | None = None,
        **options: Any,
    ) -> None:
        urls = [urls] if isinstance(urls, str) else urls
        engines = (1 if urls is None else len(urls)) if engines is None else engines
        check_count("engines", engines)
        if urls is not None and (len(set(urls)) != engines or len(urls) != engines or colocate):
            raise InvalidRequest("urls names each engine once, and excludes colocate", param="urls")
        if bundles is not None and colocate is None:
            raise InvalidRequest("bundles are those of the placement group in colocate")
        self._engines = engines
        self._urls = urls
        self._options = options
        self._colocate = colocate
        self._bundles = bundles


@dataclass
class Placement:
    options: dict[str, Any]
    num_ranks: int
    url: str | None = None
    group: PlacementGroup | None = None
    # A trainer's bundles, of which nothing is reserved. With none, the engine owns the group.
    shared: Sequence[int] = ()
    resources: dict[str, float] = field(default_factory=dict)
    # As `CUDA_VISIBLE_DEVICES` would list them, where Ray does not set that.
    gpus: str | None = None

    def reserve(self) -> None:
        if self.resources:
            self.group = placement_group([self.resources])

    def release(self) -> None:
        if self.group and not self.shared:
            remove_placement_group(self.group)

    def wait(self, seconds: float) -> None:
        # A second at a time, since Ray's wait lets no signal through.
        if self.group and not any(self.group.wait(1) for _ in range(math.ceil(seconds))):
            raise StartFailed(
                f"Ray found no room for {self.resources or 'the placement group in colocate'} in "
                f"{seconds:g} s; it has {describe(ray.available_resources())} free, of "
                f"{describe(ray.cluster_resources())}"
            )
        if self.shared:
            self.gpus = self.find_gpus(seconds)

    def find_gpus(self, seconds: float) -> str | None:
        """An actor lies in one bundle, so it has to be told the GPUs of its other ranks."""
        assert self.group
        probe = ray.remote(node_and_gpu_ids)
        specs = self.group.bundle_specs
        tasks = [
            probe.options(
                num_cpus=0,
                num_gpus=PROBE_GPU_FRACTION if specs[bundle].get("GPU") else 0,
                scheduling_strategy=PlacementGroupSchedulingStrategy(self.group, bundle),
            ).remote()
            for bundle in self.shared
        ]
        try:
            nodes, ids = zip(*ray.get(tasks, timeout=seconds), strict=True)
        except GetTimeoutError:
            for task in tasks:
                ray.cancel(task)
            raise StartFailed(
                f"bundles {list(self.shared)} were full for {seconds:g} s; start the fleet before "
                "the trainer's actors, or have those take less than a whole GPU"
            ) from None
        except RayError as error:
            raise StartFailed(f"bundles {list(self.shared)} cannot be used: {error}") from None
        if len(set(nodes)) > 1:
            raise StartFailed(f"bundles {list(self.shared)} are one engine's, on different nodes")
        gpus = [str(gpu) for bundle_ids in ids for gpu in bundle_ids]
        if gpus and len(set(gpus)) != self.num_ranks:
            raise StartFailed(f"bundles {list(self.shared)} lack a GPU for each rank: {gpus}")
        return ",".join(gpus) or None

    def actor_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"num_cpus": self.resources.get("CPU", 0)}
        if self.group:
            bundle = self.shared[0] if self.shared else 0
            options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(self.group, bundle)
        return options | {"num_gpus": self.resources.get("GPU", 0)}


def describe(resources: Mapping[str, float]) -> str:
    return " and ".join(f"{resources.get(kind, 0):g} {kind}s" for kind in ("CPU", "GPU"))


def node_and_gpu_ids() -> tuple[str, list[Any]]:
    return ray.get_runtime_context().get_node_id(), list(ray.get_gpu_ids())


def normalized(options: Mapping[str, Any]) -> dict[str, Any]:
    """Resolves aliases. A model's folder is made absolute, since workers run in another one."""
    resolved = {OPTION_ALIASES.get(name, name): v for name, v in options.items() if v is not None}
    with contextlib.suppress(KeyError, TypeError):
        if resolved["model"] != "demo" and os.path.isdir(resolved["model"]):
            resolved["model"] = os.path.abspath(resolved["model"])
    return resolved


def num_ranks_of(options: Mapping[str, Any]) -> int:
    """The engine refuses sizes that do not fit together."""
    sizes = {name: options.get(name, 1) for name in ("tp_size", "pp_size", "sp_size", "num_gpus")}
    for name, size in sizes.items():
        check_count(name, size)
    branches = 2 if options.get("cfg_parallel") else 1
    return int(options.get("num_gpus", math.prod(sizes.values()) * branches))


def resources_of(options: dict[str, Any]) -> dict[str, float]:
    """What one engine reserves. It also holds a CPU engine's threads to that."""
    if options.get("nnodes", 1) != 1:
        raise InvalidRequest(
            "an engine on several nodes is started with `rollflow serve`, and attached by `urls`",
            param="nnodes",
        )
    device = str(options.get("device", "auto"))
    ranks = num_ranks_of(options)
    if device not in ("auto", "cpu", "cuda") or options.get("base_gpu_id"):
        raise InvalidRequest("Ray chooses the GPUs: leave out base_gpu_id and the device's number")
    check_count("threads", threads := options.get("threads", 1))
    if device == "cuda" or device == "auto" and ray.cluster_resources().get("GPU"):
        return {"CPU": ranks * threads, "GPU": ranks}
    options["threads"] = threads
    return {"CPU": ranks * threads}


def placements_of(groups: Sequence[Group], common: Mapping[str, Any]) -> Iterator[Placement]:
    taken: dict[Any, set[int]] = {}
    urls = [url for group in groups for url in group._urls or ()]
    if len(set(urls)) < len(urls):
        raise InvalidRequest("urls names each engine once", param="urls")
    for group in groups:
        options = normalized(common) | normalized(group._options)
        ranks = num_ranks_of(options)
        if group._urls is not None:
            yield from (Placement(options, ranks, url) for url in group._urls)
            continue
        needs = resources_of(options)
        if (shared := group._colocate) is None:
            yield from (Placement(options, ranks, resources=needs) for _ in range(group._engines))
            continue
        used = taken.setdefault(shared.id, set())
        count = group._engines * ranks
        free = [bundle for bundle in range(shared.bundle_count) if bundle not in used]
        chosen = free[:count] if group._bundles is None else list(group._bundles)
        if len(chosen) != count or len(set(chosen) & set(free)) != count:
            raise InvalidRequest(
                f"{group._engines} engines of {ranks} ranks need {count} different bundles of "
                f"{free}, not {chosen}",
                param="bundles",
            )
        used.update(chosen)
        for start in range(0, count, ranks):
            yield Placement(options, ranks, group=shared, shared=chosen[start : start + ranks])
