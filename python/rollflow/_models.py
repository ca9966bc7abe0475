"""Reading a trainer's model: its names in the checkpoint, its full tensors and its PEFT layers."""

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
    """The name without what FSDP, DDP, compilation, checkpointing and PEFT add."""
    return WRAPPERS.sub("", name).removeprefix("module.")


def checkpoint_name(name: str, is_llm: bool) -> str:
    """A tensor's name in the engine. A name with no component is the denoiser's."""
    name = unwrapped(name)
    if is_llm:
        return name
    component = COMPONENT.match(name)
    rest = unwrapped(name[component.end() :]) if component else name
    return (EXPERTS.get(component[0], component[0]) if component else "transformer.") + rest


def full_tensor(tensor: Any) -> Any:
    """Gathers an FSDP2 shard, which every rank must do together."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def components(model: Any) -> dict[str, Any]:
    """The modules of a model or a pipeline, by their prefixes. Empty for named tensors."""
    if hasattr(model, "state_dict"):
        return {"": model}
    parts = getattr(model, "components", model)
    if not isinstance(parts, Mapping):
        return {}
    found = {f"{name}.": part for name, part in parts.items() if hasattr(part, "state_dict")}
    others = [name for name, part in parts.items() if part is not None and f"{name}." not in found]
    # A pipeline also has tokenizers and a scheduler.
    if found and others and parts is model:
        raise InvalidRequest(f"{others[0]!r} is not a model, and stands among models")
    return found


def denoisers(model: Any) -> dict[str, Any]:
    """`components` without a pipeline's encoders and VAE."""
    parts = components(model)
    return {name: parts[name] for name in ("", "transformer.", "transformer_2.") if name in parts}


def named_tensors(source: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(source, Iterable) or isinstance(source, str | bytes) or is_torch(source):
        raise InvalidRequest(f"a {type(source).__name__} is neither a model nor named tensors")
    for item in source.items() if isinstance(source, Mapping) else source:
        if not (isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], str)):
            raise InvalidRequest("each tensor needs a name, as `named_parameters()` gives them")
        yield item[0], item[1]


@dataclass(frozen=True)
class LoraLayer:
    """One of PEFT's layers, with the name that it has in its model's `state_dict`."""

    name: str
    layer: Any

    def matrices(self, state: Mapping[str, Any], adapter: str) -> list[Any]:
        keys = (f"{self.name}.lora_{matrix}.{adapter}.weight" for matrix in "AB")
        return [full_tensor(state[key]) for key in keys]

    @property
    def active(self) -> list[str]:
        """The adapters that the layer's forward pass adds."""
        names = [] if self.layer.disable_adapters else self.layer.active_adapters
        return [name for name in names if name in self.layer.scaling]

    @property
    def target(self) -> str:
        """The name of the base tensor."""
        return f"{self.name}.{vars(self.layer).get('parameter_name', 'weight')}"

    def merged_into(self, tensor: Any, state: Mapping[str, Any]) -> Any:
        layer = self.layer
        for adapter in () if layer.merged else self.active:
            is_plain = adapter in layer.lora_A and adapter not in getattr(layer, "lora_variant", ())
            if not is_plain or tensor.ndim != 2 or layer.lora_B[adapter].bias is not None:
                raise InvalidRequest(
                    f"{self.target}: only plain LoRA on a linear layer can be merged here; "
                    "call the model's merge_adapter() first"
                )
            lora_a, lora_b = self.matrices(state, adapter)
            tensor = tensor.float() + layer.scaling[adapter] * (lora_b.float() @ lora_a.float())
        return tensor


def lora_layers(module: Any) -> list[LoraLayer]:
    return [
        LoraLayer(unwrapped(f"{name}.")[:-1], layer)
        for name, layer in module.named_modules()
        # A wrapper forwards attributes, so `vars` tells the layer from its wrappers.
        if "scaling" in vars(layer) and hasattr(layer, "lora_A")
    ]


def state_dict(module: Any) -> dict[str, Any]:
    return {unwrapped(name): tensor for name, tensor in module.state_dict().items()}


def peft_configs(module: Any) -> Mapping[str, Any]:
    configs = (child.peft_config for child in module.modules() if hasattr(child, "peft_config"))
    return next(configs, {})


def effective_state_dict(module: Any, use_adapters: bool) -> dict[str, Any]:
    """Of each module in PEFT's `modules_to_save`, it has only the trained copy or the original."""
    tensors = state_dict(module)
    for name, wrapper in module.named_modules():
        if "modules_to_save" not in wrapper._modules:
            continue
        active = wrapper.active_adapters if use_adapters and not wrapper.disable_adapters else []
        copies = [wrapper.modules_to_save[key] for key in active if key in wrapper.modules_to_save]
        kept = state_dict(copies[0] if copies else wrapper.original_module)
        prefix = unwrapped(f"{name}.")
        tensors = {key: tensor for key, tensor in tensors.items() if not key.startswith(prefix)}
        tensors |= {prefix + key: tensor for key, tensor in kept.items()}
    return tensors


def named_weights(module: Any, merge_lora: bool | None) -> Iterator[tuple[str, Any]]:
    """The base tensors one at a time. `merge_lora` merges the active adapters into them, in f32."""
    tensors = effective_state_dict(module, bool(merge_lora))
    layers = {lora.target: lora for lora in lora_layers(module)}
    if layers and merge_lora is None:
        raise InvalidRequest(
            "the model has an adapter: pass merge_lora=True to merge it, merge_lora=False to "
            "send the base weights alone, or call sync_lora"
        )
    if merge_lora and (missing := sorted(layers.keys() - tensors.keys())):
        raise InvalidRequest(f"an adapter acts on {missing[0]}, which the model's state lacks")
    for name, tensor in tensors.items():
        if LORA_KEY.search(name):
            continue
        tensor = full_tensor(tensor)
        lora = layers.get(name)
        if lora and lora.layer.merged and not merge_lora:
            raise InvalidRequest(f"{name} has an adapter merged into it, so it is not the base's")
        yield name, lora.merged_into(tensor, tensors) if lora and merge_lora else tensor
