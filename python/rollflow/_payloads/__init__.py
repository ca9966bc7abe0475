"""SGLang's tensor payloads, which are pickles, read without unpickling them."""

import base64
import io
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from rollflow._arguments import check_load_format
from rollflow._payloads import storages
from rollflow._payloads.pickles import Call, Global, Parser, expect
from rollflow._payloads.storages import expect_count
from rollflow.errors import InvalidRequest, TooLarge

NamedTensors = list[tuple[str, torch.Tensor]]

MAX_BYTES = 16 << 30
MAX_DIMENSIONS = 16
STORAGES = {
    "FloatStorage": torch.float32,
    "BFloat16Storage": torch.bfloat16,
    "HalfStorage": torch.float16,
    "DoubleStorage": torch.float64,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}
DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in STORAGES.values()}
ALLOWED_GLOBALS = {
    "collections": {"OrderedDict"},
    "multiprocessing.resource_sharer": {"DupFd"},
    "torch": {"Size", "Tensor", *STORAGES, *DTYPES},
    "torch._utils": {"_rebuild_tensor_v2", "_rebuild_parameter"},
    "torch.nn.parameter": {"Parameter"},
    "torch.storage": {"TypedStorage", "UntypedStorage", "_load_from_bytes"},
    "torch.multiprocessing.reductions": {
        *("rebuild_tensor", "rebuild_cuda_tensor", "rebuild_typed_storage"),
        *("rebuild_storage_fd", "rebuild_storage_filename", "rebuild_storage_empty"),
    },
}
# SGLang's classes, which move between its modules and which trainers copy into theirs.
FROM_ANY_MODULE = {
    "FlattenedTensorMetadata": "FlattenedTensorMetadata",
    "LocalSerializedTensor": "LocalSerializedTensor",
    "_rebuild_cuda_tensor_modified": "rebuild_cuda_tensor",
}


def first_payload(payloads: Sequence[Any], server_info: Mapping[str, Any]) -> Any:
    """SGLang is sent the same whole tensors for each rank. We need them once."""
    ranks = server_info.get("num_gpus", 1)
    if len(payloads) not in (1, server_info.get("tp_size"), ranks):
        has = "one rank" if ranks == 1 else f"{ranks} ranks"
        raise InvalidRequest(f"the engine has {has}, and was sent {len(payloads)} payloads")
    return payloads[0]


def payload_on_visible_gpu(payloads: Sequence[Any], gpu_uuids: Sequence[Any]) -> Any:
    """Each payload has the same whole tensors, on the GPU that its UUID names."""
    if not payloads or len(gpu_uuids) != len(payloads):
        raise InvalidRequest(
            f"payload_gpu_uuids has {len(gpu_uuids)} entries for {len(payloads)} payloads",
            param="payload_gpu_uuids",
        )
    gpus = range(torch.cuda.device_count())
    visible = {str(torch.cuda.get_device_properties(index).uuid) for index in gpus}
    labelled = zip(payloads, gpu_uuids, strict=True)
    found = (payload for payload, uuid in labelled if str(uuid).removeprefix("GPU-") in visible)
    # Tensors that are inline or in shared memory need no GPU.
    return next(found, payloads[0])


def read_named_tensors(
    serialized: str | bytes, load_format: str | None = None, *, max_bytes: int = MAX_BYTES
) -> NamedTensors:
    """One rank's payload, as a pickle or its base64. The tensors are copies, on the CPU.

    It holds pairs, a dictionary of tensors or a `flattened_bucket`; or one of these for each
    module, whose name then comes before its tensors'.
    """
    check_load_format(load_format)
    expect(serialized, str | bytes, "a payload")
    if isinstance(serialized, str):
        try:
            serialized = base64.b64decode(serialized, validate=True)
        except ValueError:
            raise InvalidRequest("the payload is not base64") from None
    reader = Reader(max_bytes)
    root = reader.parser.parse(io.BytesIO(serialized))
    modules = {"": root}
    if isinstance(root, dict) and root and not any(isinstance(x, Call) for x in root.values()):
        modules = {f"{module}.": content for module, content in root.items()}
    read = reader.bucket if load_format == "flattened_bucket" else reader.pairs
    named = [
        (name if name.startswith(prefix) else prefix + name, tensor)
        for prefix, content in modules.items()
        for name, tensor in read(content)
    ]
    if len({name for name, _ in named}) != len(named):
        raise InvalidRequest("the payload has two tensors with one name")
    return named


def resolve_global(module: str, name: str) -> str:
    if name in ALLOWED_GLOBALS.get(module, ()) or name in FROM_ANY_MODULE:
        return FROM_ANY_MODULE.get(name, name)
    shown = re.sub(r"[^\w.]", "?", f"{module:.100}.{name:.100}")
    raise InvalidRequest(f"the payload names {shown}, which is not a known tensor constructor")


def parse_dtype(name: str) -> torch.dtype:
    if dtype := DTYPES.get(name.removeprefix("torch.")):
        return dtype
    raise InvalidRequest(f"a dtype is one of {', '.join(DTYPES)}, not {name:.40}")


def dimensions(value: Any, what: str) -> tuple[int, ...]:
    if len(expect(value, list | tuple, what)) > MAX_DIMENSIONS:
        raise InvalidRequest(f"{what} cannot have more than {MAX_DIMENSIONS} dimensions")
    return tuple(expect_count(item, f"each number in {what}") for item in value)


def parse_shape(value: Any) -> tuple[int, ...]:
    sizes = arguments(value, "Size", 1)[0] if isinstance(value, Call) else value
    shape = dimensions(sizes, "a shape")
    # Even with no elements, PyTorch multiplies the other dimensions.
    expect_count(math.prod(filter(None, shape)), "a shape's size")
    return shape


def dtype_of(value: Any) -> torch.dtype:
    return parse_dtype(expect(value, Global, "a dtype").name)


def arguments(node: Any, name: str, length: int) -> tuple[Any, ...]:
    """The first `length` arguments of a call to `name`."""
    if not isinstance(node, Call) or node.name != name or len(node.arguments) < length:
        raise InvalidRequest(f"the payload should have {name} with {length} arguments here")
    return node.arguments[:length]


def attributes(node: Any, name: str, *keys: str) -> list[Any]:
    arguments(node, name, 0)
    if not isinstance(node.state, dict) or not all(key in node.state for key in keys):
        raise InvalidRequest(f"{name} needs {', '.join(keys)}")
    return [node.state[key] for key in keys]


def expect_items(value: Any, length: int, what: str) -> Any:
    if len(expect(value, list | tuple, what)) != length:
        raise InvalidRequest(f"{what} must have {length} parts")
    return value


class Reader:
    """Makes tensors from the parsed calls. None of it recurses, so a cycle is only an error."""

    def __init__(self, max_bytes: int) -> None:
        self.parser = Parser(resolve_global)
        self.max_bytes = max_bytes
        # Counted apart, as tensors may be many views of one storage.
        self.spent = {"storages": 0, "tensors": 0, "pickles": 0}
        # Tensors share storages, and a descriptor is handed over only once.
        self.opened: dict[Call, tuple[torch.Tensor, torch.dtype]] = {}

    def spend(self, account: str, size: int) -> int:
        self.spent[account] += size
        if self.spent[account] > self.max_bytes:
            raise TooLarge(f"the payload's {account} are larger than {self.max_bytes} bytes")
        return size

    def pairs(self, node: Any) -> NamedTensors:
        if isinstance(node, dict) and "flattened_tensor" in node:
            raise InvalidRequest("this payload needs a load_format of flattened_bucket")
        items = node.items() if isinstance(node, dict) else expect(node, list | tuple, "a payload")
        pairs = (expect_items(item, 2, "a named tensor") for item in items)
        return [(expect(name, str, "a name"), self.tensor(tensor)) for name, tensor in pairs]

    def bucket(self, node: Any) -> NamedTensors:
        if not isinstance(node, dict) or not node.keys() >= {"flattened_tensor", "metadata"}:
            raise InvalidRequest("a flattened_bucket needs flattened_tensor and metadata")
        flat = self.tensor(node["flattened_tensor"])
        if flat.ndim != 1:
            raise InvalidRequest("flattened_tensor must have one dimension")
        # A bucket that is not u8 has its tensors' dtype, and its offsets count elements.
        unit = flat.itemsize
        named = []
        offset = 0
        flat = flat.contiguous().view(torch.uint8) if len(flat) else storages.empty_bytes(0)
        for entry in expect(node["metadata"], list | tuple, "metadata"):
            keys = ("name", "shape", "dtype", "start_idx", "end_idx")
            name, shape, dtype, start, end = attributes(entry, "FlattenedTensorMetadata", *keys)
            expect(name, str, "a name")
            shape = parse_shape(shape)
            dtype = dtype_of(dtype)
            start = unit * expect_count(start, "start_idx")
            end = unit * expect_count(end, "end_idx")
            if not offset <= start <= end <= len(flat):
                raise InvalidRequest(f"{name:.200} lies outside the bucket, or over another tensor")
            if end - start != math.prod(shape) * dtype.itemsize:
                raise InvalidRequest(f"{name:.200} has {end - start} bytes, unlike its shape")
            part = flat[start:end]
            offset = end
            is_aligned = part.storage_offset() % dtype.itemsize == 0
            named.append((name, (part if is_aligned else part.clone()).view(dtype).view(shape)))
        return named

    def tensor(self, node: Any) -> torch.Tensor:
        if expect(node, Call, "a tensor").name == "LocalSerializedTensor":
            (ranks,) = attributes(node, node.name, "values")
            node = self.parser.parse(self.nested(expect_items(ranks, 1, "a list for one rank")[0]))
        if expect(node, Call, "a tensor").name == "_rebuild_parameter":
            (node,) = arguments(node, node.name, 1)
        match expect(node, Call, "a tensor").name:
            case "rebuild_cuda_tensor":
                _, shape, strides, offset, _, dtype, *shared = arguments(node, node.name, 15)
                device, handle, size, start, _, *sharing = shared
                dtype = dtype_of(dtype)
                size = expect_count(size, "a size")
                flat = storages.from_gpu(device, handle, size, start, *sharing)
            case "rebuild_tensor":
                _, storage, layout = arguments(node, node.name, 3)
                offset, shape, strides, _ = expect_items(layout, 4, "a layout")
                storage, dtype = arguments(storage, "rebuild_typed_storage", 2)
                dtype = dtype_of(dtype)
                flat, _ = self.storage(storage)
            case _:
                storage, offset, shape, strides = arguments(node, "_rebuild_tensor_v2", 4)
                if any(node.arguments[6:]):
                    raise InvalidRequest("a negated or conjugate view must be resolved first")
                flat, dtype = self.storage(storage)
        return self.view(flat, dtype, offset, shape, strides)

    def view(
        self, flat: torch.Tensor, dtype: torch.dtype, offset: Any, shape: Any, strides: Any
    ) -> torch.Tensor:
        offset = expect_count(offset, "an offset")
        shape = parse_shape(shape)
        strides = expect_items(dimensions(strides, "the strides"), len(shape), "the strides")
        if not self.spend("tensors", math.prod(shape) * dtype.itemsize):
            return torch.empty(shape, dtype=dtype, device="cpu")
        last = offset + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        if (last + 1) * dtype.itemsize > len(flat):
            raise InvalidRequest(f"a tensor of shape {shape} reaches past the end of its storage")
        part = flat[offset * dtype.itemsize : (last + 1) * dtype.itemsize]
        if part.is_cuda:
            self.spend("storages", len(part))
        return part.cpu().view(dtype).as_strided(shape, strides)

    def storage(self, node: Any) -> tuple[torch.Tensor, torch.dtype]:
        if expect(node, Call, "a storage") not in self.opened:
            is_inline = node.name == "_load_from_bytes"
            self.opened[node] = self.inline(node) if is_inline else (self.shared(node), torch.uint8)
        return self.opened[node]

    def shared(self, node: Call) -> torch.Tensor:
        if node.name == "rebuild_storage_empty":
            return storages.empty_bytes(0)
        if node.name == "rebuild_storage_filename":
            _, manager, name, size = arguments(node, node.name, 4)
            self.spend("storages", expect_count(size, "a size"))
            return storages.from_file(manager, name, size)
        _, descriptor, size = arguments(node, "rebuild_storage_fd", 3)
        address, key = expect_items(attributes(descriptor, "DupFd", "_id")[0], 2, "a descriptor")
        self.spend("storages", expect_count(size, "a size"))
        return storages.from_descriptor(address, key, size)

    def inline(self, node: Call) -> tuple[torch.Tensor, torch.dtype]:
        """`torch.save`'s old format: five pickles, a count of elements, and their bytes."""
        (data,) = arguments(node, node.name, 1)
        stream = self.nested(data)
        _, _, _, saved, _ = (self.parser.parse(stream) for _ in range(5))
        _, kind, _, _, length = arguments(saved, "persistent", 5)
        if not (dtype := STORAGES.get(expect(kind, Global, "a storage's type").name)):
            raise InvalidRequest(f"{kind.name} is not a type of storage")
        body = memoryview(data)[stream.tell() + 8 :]
        if self.spend("storages", len(body)) != expect_count(length, "a size") * dtype.itemsize:
            raise InvalidRequest("an inline storage is not as long as it says")
        return storages.inline(body), dtype

    def nested(self, data: Any) -> io.BytesIO:
        self.spend("pickles", len(expect(data, bytes, "a nested pickle")))
        return io.BytesIO(data)
