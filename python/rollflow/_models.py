"""Reading a trainer's model: its published names, its whole tensors and its PEFT layers."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rollflow._message import is_torch
from rollflow.errors import InvalidRequest

WRAPPERS = re.compile(
    r"(?:^|(?<=\.))(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_layer"
    r"|base_model\.model)\."
)
COMPONENT = re.compile(r"(?:transformer(?:_2)?|text_encoder(?:_\d)?|vae|(?:high|low)_noise)\.")
EXPERTS = {"high_noise.": "transformer.", "low_noise.": "transformer_2."}
LORA_KEY = re.compile(r"\.(lora_A|lora_B|lora_embedding_[AB]|lora_magnitude_vector)\.")


def unwrapped(name: str) -> str:
    """Without what FSDP, DDP, compilation, checkpointing and PEFT add."""
    return WRAPPERS.sub("", name).removeprefix("module.")


def published(name: str, is_text: bool) -> str:
    """As the engine names it. With no component, it is the denoiser's."""
    name = unwrapped(name)
    if is_text:
        return name
    start = COMPONENT.match(name)
    rest = unwrapped(name[start.end() :]) if start else name
    return (EXPERTS.get(start[0], start[0]) if start else "transformer.") + rest


def whole(tensor: Any) -> Any:
    """Gathers an FSDP2 shard, which every rank must do together."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def modules(model: Any) -> dict[str, Any]:
    """By the prefix of their names. Empty for named tensors."""
    if hasattr(model, "state_dict"):
        return {"": model}
    parts = getattr(model, "components", model)
    if not isinstance(parts, Mapping):
        return {}
    return {f"{name}.": part for name, part in parts.items() if hasattr(part, "state_dict")}


def named_tensors(source: Any) -> Iterable[tuple[str, Any]]:
    if not isinstance(source, Iterable) or isinstance(source, str | bytes) or is_torch(source):
        raise InvalidRequest(f"a {type(source).__name__} is neither a model nor named tensors")
    return source.items() if isinstance(source, Mapping) else source


@dataclass(frozen=True)
class LoraLayer:
    """One of PEFT's layers, with the name that it has in its model's `state_dict`."""

    name: str
    layer: Any

    def pair(self, state: Mapping[str, Any], adapter: str) -> list[Any]:
        return [whole(state[f"{self.name}.lora_{half}.{adapter}.weight"]) for half in "AB"]

    @property
    def active(self) -> list[str]:
        """The adapters that its forward pass adds."""
        names = [] if self.layer.disable_adapters else self.layer.active_adapters
        return [name for name in names if name in self.layer.scaling]


def lora_layers(module: Any) -> list[LoraLayer]:
    return [
        LoraLayer(unwrapped(f"{name}.")[:-1], layer)
        for name, layer in module.named_modules()
        # A wrapper forwards attributes, so only the layer's own count.
        if "scaling" in vars(layer) and hasattr(layer, "lora_A")
    ]


def state(module: Any) -> dict[str, Any]:
    return {unwrapped(name): tensor for name, tensor in module.state_dict().items()}


def peft_configs(module: Any) -> Mapping[str, Any]:
    return next((own.peft_config for own in module.modules() if hasattr(own, "peft_config")), {})


def weights(module: Any, merge_lora: bool | None) -> Iterator[tuple[str, Any]]:
    """Its base tensors one at a time, with its active adapters merged in f32 if that is asked."""
    tensors = state(module)
    layers = {f"{own.name}.weight": own for own in lora_layers(module)}
    if layers and merge_lora is None:
        raise InvalidRequest(
            "the model has an adapter: pass merge_lora=True to merge it, merge_lora=False to "
            "send the base weights alone, or call sync_lora"
        )
    for name, tensor in tensors.items():
        if LORA_KEY.search(name):
            continue
        tensor, own = whole(tensor), layers.get(name)
        if own and own.layer.merged and not merge_lora:
            raise InvalidRequest(f"{name} has an adapter merged into it, so it is not the base's")
        for adapter in own.active if own and merge_lora and not own.layer.merged else ():
            assert own
            layer = own.layer
            is_plain = adapter in layer.lora_A and adapter not in getattr(layer, "lora_variant", ())
            if not is_plain or tensor.ndim != 2 or layer.lora_B[adapter].bias is not None:
                raise InvalidRequest(f"{name}: only plain LoRA on a linear layer can be merged")
            down, up = own.pair(tensors, adapter)
            tensor = tensor.float() + layer.scaling[adapter] * (up.float() @ down.float())
        yield name, tensor
