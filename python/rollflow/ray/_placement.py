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

# Enough of a bundle's GPU to be told which it is.
SLIVER = 0.001
SGLANG_NAMES = {
    "tensor_parallel_size": "tp_size",
    "tp": "tp_size",
    "sp_degree": "sp_size",
    "ulysses_degree": "sp_size",
    "enable_cfg_parallel": "cfg_parallel",
    "pipeline_parallel_size": "pp_size",
    "model_path": "model",
}


class Group:
    """`engines` that are alike. Other keywords are `Engine`'s, and win over the fleet's.

    Each gets a placement group of its own; or with `colocate`, shares a trainer's, taking one of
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
        self._engines, self._urls, self._options = engines, urls, options
        self._colocate, self._bundles = colocate, bundles


@dataclass
class Placement:
    options: dict[str, Any]
    num_ranks: int
    url: str | None = None
    group: PlacementGroup | None = None
    # A trainer's bundles, of which nothing is reserved. With none, the group is the engine's own.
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
                f"{seconds:g} s; it has {counted(ray.available_resources())} free, of "
                f"{counted(ray.cluster_resources())}"
            )
        if self.shared:
            self.gpus = self.find_gpus(seconds)

    def find_gpus(self, seconds: float) -> str | None:
        """An actor lies in one bundle, so it has to be told the GPUs of its other ranks."""
        assert self.group
        probe, specs = ray.remote(whereabouts), self.group.bundle_specs
        asked = [
            probe.options(
                num_cpus=0,
                num_gpus=SLIVER if specs[at].get("GPU") else 0,
                scheduling_strategy=PlacementGroupSchedulingStrategy(self.group, at),
            ).remote()
            for at in self.shared
        ]
        try:
            nodes, ids = zip(*ray.get(asked, timeout=seconds), strict=True)
        except GetTimeoutError:
            for own in asked:
                ray.cancel(own)
            raise StartFailed(
                f"bundles {list(self.shared)} were full for {seconds:g} s; start the fleet before "
                "the trainer's actors, or have those take less than a whole GPU"
            ) from None
        except RayError as error:
            raise StartFailed(f"bundles {list(self.shared)} cannot be used: {error}") from None
        if len(set(nodes)) > 1:
            raise StartFailed(f"bundles {list(self.shared)} are one engine's, on different nodes")
        gpus = [str(gpu) for own in ids for gpu in own]
        if gpus and len(set(gpus)) != self.num_ranks:
            raise StartFailed(f"bundles {list(self.shared)} lack a GPU for each rank: {gpus}")
        return ",".join(gpus) or None

    def actor_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"num_cpus": self.resources.get("CPU", 0)}
        if self.group:
            at = self.shared[0] if self.shared else 0
            options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(self.group, at)
        return options | {"num_gpus": self.resources.get("GPU", 0)}


def counted(resources: Mapping[str, float]) -> str:
    return " and ".join(f"{resources.get(kind, 0):g} {kind}s" for kind in ("CPU", "GPU"))


def whereabouts() -> tuple[str, list[Any]]:
    return ray.get_runtime_context().get_node_id(), list(ray.get_gpu_ids())


def settled(options: Mapping[str, Any]) -> dict[str, Any]:
    """A worker's folder is not the driver's, so a model's that is here is named in full."""
    own = {SGLANG_NAMES.get(name, name): v for name, v in options.items() if v is not None}
    with contextlib.suppress(KeyError, TypeError):
        if own["model"] != "demo" and os.path.isdir(own["model"]):
            own["model"] = os.path.abspath(own["model"])
    return own


def ranks_of(options: Mapping[str, Any]) -> int:
    """The engine refuses sizes that do not fit together."""
    sizes = {name: options.get(name, 1) for name in ("tp_size", "pp_size", "sp_size", "num_gpus")}
    for name, size in sizes.items():
        check_count(name, size)
    branches = 2 if options.get("cfg_parallel") else 1
    return int(options.get("num_gpus", math.prod(sizes.values()) * branches))


def needs_of(options: dict[str, Any]) -> dict[str, float]:
    """What one engine reserves. It also holds a CPU engine's threads to that."""
    if options.get("nnodes", 1) != 1:
        raise InvalidRequest(
            "an engine on several nodes is started with `rollflow serve`, and attached by `urls`",
            param="nnodes",
        )
    device, ranks = str(options.get("device", "auto")), ranks_of(options)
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
        options = settled(common) | settled(group._options)
        ranks = ranks_of(options)
        if group._urls is not None:
            yield from (Placement(options, ranks, url) for url in group._urls)
            continue
        needs = needs_of(options)
        if (shared := group._colocate) is None:
            yield from (Placement(options, ranks, resources=needs) for _ in range(group._engines))
            continue
        used, count = taken.setdefault(shared.id, set()), group._engines * ranks
        free = [at for at in range(shared.bundle_count) if at not in used]
        chosen = free[:count] if group._bundles is None else list(group._bundles)
        if len(chosen) != count or len(set(chosen) & set(free)) != count:
            raise InvalidRequest(
                f"{group._engines} engines of {ranks} ranks need {count} different bundles of "
                f"{free}, not {chosen}",
                param="bundles",
            )
        used.update(chosen)
        for at in range(0, count, ranks):
            yield Placement(options, ranks, group=shared, shared=chosen[at : at + ranks])
