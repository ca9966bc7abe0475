"""SGLang's `lora_merge` updates, whose buckets each replace some layers of one adapter."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from rollflow import Client, _adapters
from rollflow._payloads import NamedTensors
from rollflow.errors import InvalidRequest

ADAPTER_NAME = "default"


@dataclass(frozen=True)
class Layer:
    lora_a: torch.Tensor
    lora_b: torch.Tensor
    alpha: float

    @property
    def rank(self) -> int:
        return len(self.lora_a)


def layers_in(tensors: NamedTensors, alpha: float | None, rank: int | None) -> dict[str, Layer]:
    """Without an alpha the scale is 1."""
    pairs: dict[str, dict[str, torch.Tensor]] = {}
    for name, tensor in tensors:
        layer, _, half = name.removesuffix(".weight").rpartition(".lora_")
        if half not in ("A", "B") or tensor.ndim != 2:
            raise InvalidRequest(f"{name:.200} is not a lora_A or lora_B matrix")
        pairs.setdefault(layer, {})[half] = tensor
    layers = {}
    for layer, pair in pairs.items():
        if len(pair) != 2 or not 0 < len(pair["A"]) == pair["B"].shape[1]:
            raise InvalidRequest(
                f"{layer:.200} needs lora_A and lora_B of one rank in one bucket; "
                "if Miles has split them, raise --update-weight-buffer-size"
            )
        if rank not in (None, found := len(pair["A"])):
            raise InvalidRequest(f"{layer:.200} has rank {found}, not {rank}", param="lora_rank")
        layers[layer] = Layer(pair["A"], pair["B"], found if alpha is None else alpha)
    return layers


def put(client: Client, layers: Mapping[str, Layer], **fields: object) -> str:
    """Loads the layers as the active adapter, and returns the weight version."""
    widest = max(layers.values(), key=lambda layer: layer.rank)
    is_uniform = len({(layer.rank, layer.alpha) for layer in layers.values()}) == 1
    tensors: dict[str, torch.Tensor] = {}
    for name, layer in layers.items():
        lora_a, lora_b = layer.lora_a, layer.lora_b
        if not is_uniform:
            # An adapter has one rank and alpha, so the scale goes into B and zeros fill the rank.
            lora_a = pad(lora_a.float(), (0, 0, 0, widest.rank - layer.rank))
            lora_b = pad(lora_b.float() * (layer.alpha / layer.rank), (0, widest.rank - layer.rank))
        tensors |= {f"{name}.lora_A.weight": lora_a, f"{name}.lora_B.weight": lora_b}
    config = {"r": widest.rank, "lora_alpha": widest.alpha if is_uniform else widest.rank}
    is_llm = client._session.is_llm
    adapter = _adapters.from_tensors(tensors, config, None, is_llm)
    return client._transport.run(_adapters.put(adapter, ADAPTER_NAME, is_llm, **fields))
