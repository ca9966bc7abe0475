"""Tensor messages. safetensors' NumPy API has no bf16, and copies every byte twice."""

import json
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollflow.errors import InvalidRequest

# safetensors' name, then PyTorch's, then the NumPy type that holds the bits.
DTYPES = {
    "F32": ("float32", "<f4"),
    "BF16": ("bfloat16", "<i2"),
    "F16": ("float16", "<f2"),
    "I64": ("int64", "<i8"),
    "U8": ("uint8", "u1"),
}
DTYPE_BY_NAME = {name: dtype for dtype, (name, _) in DTYPES.items()}
# safetensors refuses a header of more than 100 MB, so JSON that comes near that goes in a tensor.
MAX_HEADER_BYTES = 99_000_000
JSON_TENSOR = "rollflow.json"
COMPACT: dict[str, Any] = {"ensure_ascii": False, "separators": (",", ":")}


@dataclass(frozen=True)
class Array:
    """A tensor on the host. `dtype` is safetensors' name, and bf16's `bits` are int16."""

    dtype: str
    bits: NDArray[Any]

    @staticmethod
    def of(value: Any) -> "Array":
        """From NumPy, PyTorch or nested lists. Types that messages lack become f32."""
        if is_torch(value):
            import torch

            value = value.detach().cpu()
            if value.dtype == torch.bfloat16:
                return Array("BF16", value.contiguous().view(torch.int16).numpy())
        value = np.asarray(value, order="C")
        if value.dtype.kind not in "biuf" and value.dtype.name != "bfloat16":
            raise InvalidRequest(f"a tensor of {value.dtype} cannot be sent")
        if value.dtype.name == "bfloat16":
            return Array("BF16", value.view("<i2"))
        dtype = DTYPE_BY_NAME.get(value.dtype.name, "F32")
        return Array(dtype, value.astype(DTYPES[dtype][1], copy=False))

    def numpy(self) -> NDArray[Any]:
        """bf16 is widened to an exact f32 copy, which is read-only since a write would be lost."""
        if self.dtype != "BF16":
            return self.bits
        widened = np.asarray(self.bits.astype("<i4") << 16).view("<f4")
        widened.flags.writeable = False
        return widened

    def torch(self) -> Any:
        import torch

        return torch.from_numpy(self.bits).view(getattr(torch, DTYPES[self.dtype][0]))

    def cast(self, dtype: str) -> "Array":
        """Rounds to the nearest value, and a tie to the even one."""
        if dtype == self.dtype:
            return self
        if dtype != "BF16":
            return Array(dtype, self.numpy().astype(DTYPES[dtype][1]))
        words = self.numpy().astype("<f4", copy=False).view("<i4")
        return Array(dtype, ((words + 0x7FFF + ((words >> 16) & 1)) >> 16).astype("<i2"))

    @property
    def nbytes(self) -> int:
        return self.bits.nbytes

    @property
    def bytes(self) -> memoryview:
        return self.bits.reshape(-1).view("u1").data


def is_torch(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def to_jsonable(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.dtype | torch.device):
        return str(value).removeprefix("torch.")
    return value.tolist() if hasattr(value, "tolist") else list(value)


def to_json(fields: Mapping[str, Any]) -> bytes:
    members = []
    for name, value in fields.items():
        try:
            text = json.dumps({name: value}, default=to_jsonable, allow_nan=False, **COMPACT)
            members.append(text[1:-1].encode())
        except (TypeError, ValueError) as error:
            raise InvalidRequest(f"{name} cannot be sent as JSON: {error}", param=name) from None
    return b"{" + b",".join(members) + b"}"


def write(fields: Mapping[str, Any], arrays: Mapping[str, Array]) -> list[memoryview]:
    """The message in pieces, which share the arrays' memory."""
    index: dict[str, Any] = {"__metadata__": {"rollflow": to_json(fields).decode()}}
    pieces = []
    end = 0
    # The widest types come first, so that every tensor is aligned.
    for name, array in sorted(arrays.items(), key=lambda item: -item[1].bits.itemsize):
        offsets = (end, end + array.nbytes)
        index[name] = {"dtype": array.dtype, "shape": array.bits.shape, "data_offsets": offsets}
        end += array.nbytes
        pieces.append(array.bytes)
    header = json.dumps(index, **COMPACT).encode()
    header += b" " * (-len(header) % 8)
    if len(header) > MAX_HEADER_BYTES and JSON_TENSOR not in arrays:
        text = Array("U8", np.frombuffer(to_json(fields), "u1"))
        return write({"json_tensor": JSON_TENSOR}, {**arrays, JSON_TENSOR: text})
    return [memoryview(len(header).to_bytes(8, "little") + header), *pieces]


def read(message: bytearray) -> tuple[dict[str, Any], dict[str, Array]]:
    """The arrays share the message's memory."""
    try:
        base = 8 + int.from_bytes(message[:8], "little")
        if base > len(message):
            raise ValueError("it is cut short, or is not safetensors")
        index = json.loads(message[8:base])
        fields = dict(json.loads(index.pop("__metadata__")["rollflow"]))
        arrays = {}
        offset = 0
        for name, entry in sorted(index.items(), key=lambda item: item[1]["data_offsets"]):
            start, end = entry["data_offsets"]
            if start != offset or not start <= end <= len(message) - base:
                raise ValueError(f"tensor {name} is cut short, or out of its place")
            stored = memoryview(message)[base + start : base + end]
            bits = np.frombuffer(stored, DTYPES[entry["dtype"]][1])
            arrays[name] = Array(entry["dtype"], bits.reshape(entry["shape"]))
            offset = end
        if "json_tensor" in fields:
            fields = dict(json.loads(bytes(arrays.pop(fields["json_tensor"]).bytes)))
        return fields, arrays
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        reason = f"it has no known {error}" if isinstance(error, KeyError) else error
        raise InvalidRequest(f"not a tensor message: {reason}") from None
