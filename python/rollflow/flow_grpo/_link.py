"""A pipeline's engine, and keeping it up to date with the pipeline's weights."""

import contextlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rollflow import _adapters, _models
from rollflow._client import Client
from rollflow._engine import Engine
from rollflow.errors import InvalidRequest
from rollflow.flow_grpo._batches import Batches
from rollflow.flow_grpo._store import Store
from rollflow.torch import Policy
from rollflow.torch._weights import fingerprint

FAMILIES = {
    "StableDiffusion3Pipeline": "SD3",
    "FluxPipeline": "FLUX.1",
    "FluxKontextPipeline": "FLUX.1 Kontext",
    "QwenImagePipeline": "Qwen-Image",
    "QwenImageEditPipeline": "Qwen-Image-Edit",
    "WanPipeline": "WAN",
}


@dataclass
class Link:
    engine: Client
    store: Store
    batches: Batches = field(default_factory=Batches)
    # The fingerprint of the full weights that were last sent, and the version that they became.
    synced: tuple[bytes, str] | None = None
    # The pipeline's transformer, and its policy.
    policy: tuple[Any, Policy] | None = None

    @contextlib.contextmanager
    def awake(self) -> Iterator[Client]:
        self.engine.wake()
        try:
            yield self.engine
        finally:
            self.engine.sleep()

    def sync(self, model: Any) -> list[dict[str, str]]:
        """Compares contents, as an EMA swap copies in place. Returns the adapters to run with."""
        engine = self.engine
        # A policy must see the weights that each rollout is made with.
        self.policy_of(model)
        layers = _models.lora_layers(model)
        if not layers:
            current = fingerprint(map(_models.full_tensor, model.state_dict().values()))
            if self.synced != (current, engine.weight_version()):
                self.synced = (current, engine.sync_weights(model))
            return []
        listed = engine.get("/v1/adapters")["adapters"]
        loaded = {entry["name"]: entry["checksum"] for entry in listed}
        active = sorted({name for layer in layers for name in layer.active})
        for name in active:
            adapter = _adapters.from_model(model, name, is_llm=False)
            if loaded.get(name) != adapter.checksum(adapter.scales):
                engine.sync_lora(model, name, adapter=name)
        return [{"name": name} for name in active]

    def policy_of(self, transformer: Any) -> Policy:
        if self.policy is None or self.policy[0] is not transformer:
            self.policy = (transformer, Policy(transformer, self.engine))
        return self.policy[1]


LINKS: "weakref.WeakKeyDictionary[Any, Link]" = weakref.WeakKeyDictionary()


def family_of(pipeline: Any) -> str:
    if (class_name := type(pipeline).__name__) not in FAMILIES:
        raise InvalidRequest(
            f"this replaces the samplers of {', '.join(FAMILIES)}, and not that of {class_name}"
        )
    return FAMILIES[class_name]


def attach(
    pipeline: Any, engine: Client | None = None, *, store_bytes: int = 8 << 30, **options: Any
) -> Client:
    """Gives a pipeline an engine, or starts one with these options. The first call does it too.

    At most `store_bytes` of the latest rollouts stay in host memory, for `compute_log_prob`.
    """
    family_of(pipeline)
    if engine and options:
        raise InvalidRequest("give an engine or options for a new one, not both")
    store = Store(store_bytes)
    if engine is None:
        defaults = {
            "model": pipeline.name_or_path,
            "device": str(next(pipeline.transformer.parameters()).device),
            "components": ["transformer", "vae"],
            "enable_lora": bool(_models.lora_layers(pipeline.transformer)),
        }
        if not (defaults | options)["model"]:
            raise InvalidRequest("the pipeline has no path: call attach(pipeline, model=...) first")
        engine = Engine(**defaults | options)
    LINKS[pipeline] = Link(engine, store)
    return engine


def link_of(pipeline: Any) -> Link:
    if pipeline not in LINKS:
        attach(pipeline)
    return LINKS[pipeline]
