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
    down: torch.Tensor
    up: torch.Tensor
    alpha: float

    @property
    def rank(self) -> int:
        return len(self.down)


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
            raise InvalidRequest(f"{layer:.200} needs lora_A and lora_B of one rank in one bucket")
        if rank not in (None, found := len(pair["A"])):
            raise InvalidRequest(f"{layer:.200} has rank {found}, not {rank}", param="lora_rank")
        layers[layer] = Layer(pair["A"], pair["B"], found if alpha is None else alpha)
    return layers


def put(client: Client, layers: Mapping[str, Layer], **fields: object) -> str:
    """Makes them the active adapter, and returns the weight version."""
    widest = max(layers.values(), key=lambda layer: layer.rank)
    is_uniform = len({(layer.rank, layer.alpha) for layer in layers.values()}) == 1
    tensors: dict[str, torch.Tensor] = {}
    for name, layer in layers.items():
        down, up = layer.down, layer.up
        if not is_uniform:
            # An adapter has one rank and alpha, so the scale goes into B and zeros fill the rank.
            down = pad(down.float(), (0, 0, 0, widest.rank - layer.rank))
            up = pad(up.float() * (layer.alpha / layer.rank), (0, widest.rank - layer.rank))
        tensors |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
    config = {"r": widest.rank, "lora_alpha": widest.alpha if is_uniform else widest.rank}
    is_llm = client._session.is_llm
    adapter = _adapters.from_tensors(tensors, config, None, is_llm)
    return client._transport.run(_adapters.put(adapter, ADAPTER_NAME, is_llm, **fields))
