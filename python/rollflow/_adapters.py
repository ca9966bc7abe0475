"""Sending a trainer's LoRA adapter."""

import hashlib
import json
import math
import re
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Literal
from urllib.parse import quote

from rollflow import _ipc, _message, _models
from rollflow._message import Array
from rollflow._operations import Session
from rollflow._transport import Call, Calls, call_json
from rollflow.errors import InvalidRequest, Mismatch

# The adapter's name, which a `state_dict` has and PEFT's files lack.
ADAPTER_IN_KEY = re.compile(r"(?<=\.lora_[AB])\.([^.]+)(?=\.(?:weight|bias)$)")
# Two components' configurations may differ in these, which do not affect the result.
PER_COMPONENT_KEYS = ("target_modules", "exclude_modules", "base_model_name_or_path", "task_type")

# Makes what an `Adapter` holds of one of the trainer's tensors.
Keep = Callable[[Any], Any]


@dataclass
class Adapter:
    # Each is an `Array`, or for CUDA IPC a tensor on the GPU.
    arrays: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    # What the model really multiplies each layer by. Empty for named tensors.
    scales: dict[str, float] = field(default_factory=dict)

    def with_engine_names(self, is_llm: bool) -> "Adapter":
        """The engine's names for a language model's layers start with its component."""
        prefix = "language_model." if is_llm else ""
        arrays = {prefix + key: array for key, array in self.arrays.items()}
        scales = {prefix + layer: scale for layer, scale in self.scales.items()}
        return Adapter(arrays, self.config, scales)

    def checksum(
        self, scales: Mapping[str, float], content: Callable[[Any], Any] = attrgetter("bytes")
    ) -> str:
        digest = hashlib.sha256()
        for layer in sorted(scales):
            digest.update(layer.encode() + struct.pack("<f", scales[layer]))
            for matrix in "AB":
                digest.update(content(self.arrays[f"{layer}.lora_{matrix}.weight"]))
        for layer in sorted(scales):
            if (bias := self.arrays.get(f"{layer}.lora_B.bias")) is not None:
                digest.update(content(bias))
        return digest.hexdigest()


def as_dict(config: Any) -> dict[str, Any]:
    return dict(config.to_dict() if hasattr(config, "to_dict") else config)


def choose_adapter(model: Any, adapter_name: str | None, sent_as: str | None) -> str:
    modules = _models.components(model).values()
    layers = [lora for module in modules for lora in _models.lora_layers(module)]
    known = sorted({name for lora in layers for name in lora.layer.scaling})
    if not known:
        raise InvalidRequest(
            "the model has no LoRA layers; for full weights, call sync_weights, "
            "and load a LoKr or a LoHa from a file"
        )
    if adapter_name is None:
        active: list[str] = sorted({name for lora in layers for name in lora.active})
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


def from_model(
    model: Any, adapter_name: str, is_llm: bool, check_scales: bool = True, keep: Keep = Array.of
) -> Adapter:
    adapter = Adapter()
    for prefix, module in _models.components(model).items():
        layers = _models.lora_layers(module)
        layers = [lora for lora in layers if adapter_name in lora.layer.scaling]
        if not layers:
            continue
        config = as_dict(_models.peft_configs(module)[adapter_name])
        for key in config.keys() & adapter.config.keys() - set(PER_COMPONENT_KEYS):
            if config[key] != adapter.config[key]:
                raise InvalidRequest(f"the components' adapters differ in {key}")
        adapter.config = config
        state = _models.state_dict(module)
        for lora in layers:
            name = _models.checkpoint_name(prefix + lora.name, is_llm)
            if adapter_name not in lora.layer.lora_A or not lora.target.endswith(".weight"):
                raise InvalidRequest(f"{name} is not a linear layer, and takes no adapter")
            if check_scales:
                check_scale(lora, adapter_name, config)
            adapter.scales[name] = lora.layer.scaling[adapter_name]
            for matrix, tensor in zip("AB", lora.matrices(state, adapter_name), strict=True):
                adapter.arrays[f"{name}.lora_{matrix}.weight"] = keep(tensor)
            if (bias := state.get(f"{lora.name}.lora_B.{adapter_name}.bias")) is not None:
                adapter.arrays[f"{name}.lora_B.bias"] = keep(_models.full_tensor(bias))
    return adapter


def from_tensors(
    source: Any, config: Any, adapter_name: str | None, is_llm: bool, keep: Keep = Array.of
) -> Adapter:
    if config is None:
        raise InvalidRequest("named tensors need a peft_config, for their alpha")
    # A model's `peft_config` has one for each adapter.
    if isinstance(config, Mapping) and all(hasattr(item, "to_dict") for item in config.values()):
        chosen = [item for name, item in config.items() if adapter_name in (None, name)]
        if len(chosen) != 1:
            raise InvalidRequest(f"peft_config is of {list(config)}: choose an adapter of those")
        config = chosen[0]
    adapter = Adapter(config=as_dict(config))
    for name, tensor in _models.named_tensors(source):
        if adapter_name and (found := ADAPTER_IN_KEY.search(name)) and found[1] != adapter_name:
            continue
        key = _models.checkpoint_name(ADAPTER_IN_KEY.sub("", name), is_llm)
        if key in adapter.arrays:
            raise InvalidRequest(f"there are two tensors for {key}; choose an adapter")
        adapter.arrays[key] = keep(_models.full_tensor(tensor))
    return adapter


def read(
    model: Any,
    name: str | None,
    adapter: str | None,
    config: Any,
    is_llm: bool,
    keep: Keep = Array.of,
) -> Adapter:
    if not _models.components(model):
        return from_tensors(model, config, adapter, is_llm, keep)
    if config is not None:
        raise InvalidRequest("a model has its own peft_config; give one only with named tensors")
    return from_model(model, choose_adapter(model, adapter, name), is_llm, keep=keep)


def check_scale(lora: _models.LoraLayer, name: str, config: Mapping[str, Any]) -> None:
    """The engine reads the configuration, which `set_scale` and `set_adapters` do not update."""
    rank = lora.layer.r[name]
    scale = lora.layer.scaling[name]
    alpha = lora.layer.lora_alpha[name] if config.get("alpha_pattern") else config["lora_alpha"]
    configured = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    if not math.isclose(scale, configured, rel_tol=1e-7):
        raise InvalidRequest(
            f"{lora.name} is scaled by {scale:g}, but its configuration says {configured:g}; "
            "reset it, and give the request a scale in `lora`"
        )


def route(name: str) -> str:
    if not name:
        raise InvalidRequest("an adapter's name cannot be empty")
    return "/v1/adapters/" + quote(name, safe="").replace(".", "%2E")


def put(adapter: Adapter, name: str, is_llm: bool, **fields: Any) -> Calls[str]:
    body = _message.write(fields | {"peft_config": adapter.config}, adapter.arrays)
    loaded = json.loads((yield Call("PUT", route(name), body)))
    return verified(adapter, name, is_llm, loaded, attrgetter("bytes"))


def put_from_gpu(adapter: Adapter, name: str, is_llm: bool, **fields: Any) -> Calls[str]:
    if not adapter.arrays:
        raise InvalidRequest("the adapter has no tensors")
    fields["peft_config"] = adapter.config
    loaded = yield from _ipc.send(adapter.arrays, "PUT", route(name), **fields)
    return verified(adapter, name, is_llm, loaded, _ipc.word_sums)


def verified(
    adapter: Adapter, name: str, is_llm: bool, loaded: Any, content: Callable[[Any], Any]
) -> str:
    """The weight version in the engine's reply, if its checksum is the adapter's."""
    # The engine's names may have a further prefix.
    engine_scales = {layer: entry["scale"] for layer, entry in loaded["modules"].items()}
    sent = adapter.with_engine_names(is_llm)
    if all(f"{layer}.lora_A.weight" in sent.arrays for layer in engine_scales):
        is_same = sent.checksum(engine_scales | sent.scales, content) == loaded["checksum"]
    else:
        is_same = 2 * len(engine_scales) == len(sent.arrays)
    if not is_same:
        raise Mismatch(f"the engine's adapter {name!r} is not the model's: their checksums differ")
    return str(loaded["weight_version"])


def sync_lora(
    session: Session,
    model: Any,
    name: str | None = None,
    *,
    adapter: str | None = None,
    peft_config: Any = None,
    version: str | int | None = None,
    activate: bool = True,
    channel: Literal["http", "cuda_ipc"] = "http",
) -> Calls[str]:
    """Loads the model's active adapter, or `adapter`, as `name` or "default". Returns the version.

    `model` is a PEFT or diffusers model, a pipeline, or a dictionary of models by component. With
    a `peft_config` it is named tensors. With `channel="cuda_ipc"` they never leave the GPU.
    """
    if channel not in ("http", "cuda_ipc"):
        raise InvalidRequest(f"an adapter's channel is 'http' or 'cuda_ipc', not {channel!r}")
    is_llm = session.is_llm
    keep, send = (Array.of, put) if channel == "http" else (_ipc.copy_on_gpu, put_from_gpu)
    weights = read(model, name, adapter, peft_config, is_llm, keep)
    name = "default" if name is None else name
    session.watched.has_adapters = True
    return (yield from send(weights, name, is_llm, weight_version=version, activate=activate))


def unload_lora(_: Session, name: str = "default") -> Calls[str]:
    return str((yield from call_json("DELETE", route(name)))["weight_version"])
