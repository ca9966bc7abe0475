"""Sending a trainer's LoRA adapter."""

import hashlib
import json
import math
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from rollflow import _message, _models
from rollflow._message import Array
from rollflow._operations import Session
from rollflow._transport import Call, Calls, call_json
from rollflow.errors import InvalidRequest, Mismatch

# The adapter's name, which a `state_dict` has and PEFT's files lack.
ADAPTER_IN_KEY = re.compile(r"(?<=\.lora_[AB])\.([^.]+)(?=\.weight$)")
# Two components' configurations may differ in these, which decide nothing.
INERT = ("target_modules", "exclude_modules", "base_model_name_or_path", "task_type")


@dataclass
class Adapter:
    arrays: dict[str, Array] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    # What the model really multiplies each layer by. Empty for named tensors.
    scales: dict[str, float] = field(default_factory=dict)

    def checksum(self, scales: Mapping[str, float]) -> str:
        digest = hashlib.sha256()
        for layer in sorted(scales):
            digest.update(layer.encode() + struct.pack("<f", scales[layer]))
            for half in "AB":
                digest.update(self.arrays[f"{layer}.lora_{half}.weight"].bytes)
        return digest.hexdigest()


def as_dict(config: Any) -> dict[str, Any]:
    return dict(config.to_dict() if hasattr(config, "to_dict") else config)


def choose(model: Any, adapter_name: str | None, sent_as: str | None) -> str:
    every = [
        own for part in _models.components(model).values() for own in _models.lora_layers(part)
    ]
    known = sorted({name for own in every for name in own.layer.scaling})
    if not known:
        raise InvalidRequest("the model has no LoRA layers; for full weights, call sync_weights")
    if adapter_name is None:
        active: list[str] = sorted({name for own in every for name in own.active})
        if len(active) != 1:
            raise InvalidRequest(f"{len(active)} adapters are active: choose an adapter of {known}")
        if sent_as in known and sent_as not in active:
            raise InvalidRequest(
                f"the active adapter, {active[0]!r}, would be loaded as {sent_as!r}, which is "
                "another of the model's: say with `adapter` which is meant"
            )
        return active[0]
    if adapter_name not in known:
        raise InvalidRequest(f"the model has no adapter {adapter_name!r}, only {known}")
    return adapter_name


def from_model(model: Any, adapter_name: str, is_llm: bool) -> Adapter:
    adapter = Adapter()
    for prefix, module in _models.components(model).items():
        adapted = [own for own in _models.lora_layers(module) if adapter_name in own.layer.scaling]
        if not adapted:
            continue
        config = as_dict(_models.peft_configs(module)[adapter_name])
        for key in config.keys() & adapter.config.keys() - set(INERT):
            if config[key] != adapter.config[key]:
                raise InvalidRequest(f"the components' adapters differ in {key}")
        adapter.config, tensors = config, _models.state_dict(module)
        for own in adapted:
            layer = _models.checkpoint_name(prefix + own.name, is_llm)
            if adapter_name not in own.layer.lora_A or not own.target.endswith(".weight"):
                raise InvalidRequest(f"{layer} is not a linear layer, and takes no adapter")
            check_scale(own, adapter_name, config)
            adapter.scales[layer] = own.layer.scaling[adapter_name]
            for half, tensor in zip("AB", own.pair(tensors, adapter_name), strict=True):
                adapter.arrays[f"{layer}.lora_{half}.weight"] = Array.of(tensor)
    return adapter


def from_tensors(source: Any, config: Any, adapter_name: str | None, is_llm: bool) -> Adapter:
    if config is None:
        raise InvalidRequest("named tensors need a peft_config, for their alpha")
    # A model's `peft_config` has one for each adapter.
    if isinstance(config, Mapping) and all(hasattr(own, "to_dict") for own in config.values()):
        chosen = [own for name, own in config.items() if adapter_name in (None, name)]
        if len(chosen) != 1:
            raise InvalidRequest(f"peft_config is of {list(config)}: choose an adapter of those")
        config = chosen[0]
    adapter = Adapter(config=as_dict(config))
    for name, tensor in _models.named_tensors(source):
        if adapter_name and (own := ADAPTER_IN_KEY.search(name)) and own[1] != adapter_name:
            continue
        key = _models.checkpoint_name(ADAPTER_IN_KEY.sub("", name), is_llm)
        if key in adapter.arrays:
            raise InvalidRequest(f"there are two tensors for {key}; choose an adapter")
        adapter.arrays[key] = Array.of(_models.full_tensor(tensor))
    return adapter


def read(model: Any, name: str | None, adapter: str | None, config: Any, is_llm: bool) -> Adapter:
    if not _models.components(model):
        return from_tensors(model, config, adapter, is_llm)
    if config is not None:
        raise InvalidRequest("a model has its own peft_config; give one only with named tensors")
    return from_model(model, choose(model, adapter, name), is_llm)


def check_scale(own: _models.LoraLayer, name: str, config: Mapping[str, Any]) -> None:
    """The engine goes by the configuration, which `set_scale` and `set_adapters` leave behind."""
    rank, scale = own.layer.r[name], own.layer.scaling[name]
    alpha = own.layer.lora_alpha[name] if config.get("alpha_pattern") else config["lora_alpha"]
    stated = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    if not math.isclose(scale, stated, rel_tol=1e-7):
        raise InvalidRequest(
            f"{own.name} is scaled by {scale:g}, but its configuration says {stated:g}; "
            "reset it, and give the request a scale in `lora`"
        )


def route(name: str) -> str:
    if not name:
        raise InvalidRequest("an adapter's name cannot be empty")
    return "/v1/adapters/" + quote(name, safe="").replace(".", "%2E")


def put(adapter: Adapter, name: str, is_llm: bool, **fields: Any) -> Calls[str]:
    body = _message.write(fields | {"peft_config": adapter.config}, adapter.arrays)
    card = json.loads((yield Call("PUT", route(name), body)))
    # The engine's names have a language model's component, and may add a prefix of their own.
    bound = {layer: own["scale"] for layer, own in card["modules"].items()}
    start = "language_model." if is_llm else ""
    sent = Adapter({start + key: array for key, array in adapter.arrays.items()})
    if all(f"{layer}.lora_A.weight" in sent.arrays for layer in bound):
        scales = bound | {start + layer: scale for layer, scale in adapter.scales.items()}
        is_same = sent.checksum(scales) == card["checksum"]
    else:
        is_same = 2 * len(bound) == len(sent.arrays)
    if not is_same:
        raise Mismatch(f"the engine's adapter {name!r} is not the model's: their checksums differ")
    return str(card["weight_version"])


def sync_lora(
    session: Session,
    model: Any,
    name: str | None = None,
    *,
    adapter: str | None = None,
    peft_config: Any = None,
    version: str | int | None = None,
    activate: bool = True,
) -> Calls[str]:
    """Loads the model's active adapter, or `adapter`, as `name` or "default". Returns the version.

    `model` is a PEFT or diffusers model, a pipeline, or a dictionary of models by component. With
    a `peft_config` it is named tensors.
    """
    own = read(model, name, adapter, peft_config, session.is_llm)
    name = "default" if name is None else name
    return (yield from put(own, name, session.is_llm, weight_version=version, activate=activate))


def unload_lora(_: Session, name: str = "default") -> Calls[str]:
    return str((yield from call_json("DELETE", route(name)))["weight_version"])
