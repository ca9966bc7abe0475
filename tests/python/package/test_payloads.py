"""SGLang's pickled payloads. The ones to refuse would do no harm if they ran."""

import base64
import collections
import contextlib
import dataclasses
import io
import os
import pickle
import random
import socket
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.multiprocessing
from torch.multiprocessing import reductions

from rollflow import errors
from rollflow._payloads import pickles, read_named_tensors, storages

FLAT = "flattened_bucket"


@dataclasses.dataclass
class FlattenedTensorMetadata:
    name: str
    shape: torch.Size
    dtype: torch.dtype
    start_idx: int
    end_idx: int
    numel: int


@dataclasses.dataclass
class LocalSerializedTensor:
    values: list[bytes]


def _rebuild_cuda_tensor_modified(*arguments):
    raise AssertionError("a payload's function was called")


class Calls:
    """Pickles as a call."""

    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


def sample():
    whole = torch.arange(24.0).reshape(4, 6)
    return {
        "odd": torch.tensor([1.5, 2, 3], dtype=torch.bfloat16),
        "whole": whole,
        "view": whole[1:, ::2].T,
        "half": torch.nn.Parameter(torch.ones(2, 2, dtype=torch.float16)),
        "empty": torch.empty(0, 3),
        "scalar": torch.tensor(7),
    }


def bucket(tensors):
    parts = [tensor.detach().contiguous().view(-1).view(torch.uint8) for tensor in tensors.values()]
    metadata, end = [], 0
    for (name, tensor), part in zip(tensors.items(), parts, strict=True):
        start, end = end, end + len(part)
        metadata.append(
            FlattenedTensorMetadata(name, tensor.shape, tensor.dtype, start, end, len(part))
        )
    flat = torch.cat(parts) if parts else torch.empty(0, dtype=torch.uint8)
    return {"flattened_tensor": flat, "metadata": metadata}


def shared(value):
    return base64.b64encode(ForkingPickler.dumps(value)).decode()


@contextlib.contextmanager
def strategy(name):
    before = torch.multiprocessing.get_sharing_strategy()
    torch.multiprocessing.set_sharing_strategy(name)
    try:
        yield
    finally:
        torch.multiprocessing.set_sharing_strategy(before)


def by_name(value):
    with strategy("file_system"):
        return shared(value)


def assert_same(named, tensors):
    assert [name for name, _ in named] == list(tensors)
    torch.testing.assert_close(dict(named), dict(tensors), rtol=0, atol=0)


def refusal(value, load_format=None, **limits):
    with pytest.raises(errors.RollflowError) as caught:
        read_named_tensors(pickle.dumps(value), load_format, **limits)
    return str(caught.value)


def laid_out(offset, shape, strides, storage=None):
    storage = storage or torch.ones(4)._typed_storage()
    return [("a", Calls(torch._utils._rebuild_tensor_v2, storage, offset, shape, strides))]


@pytest.mark.parametrize("dump", [pickle.dumps, lambda x: pickle.dumps(x, 5), shared, by_name])
def test_each_form_over_each_transport(dump):
    expected = sample()
    for form in (dict, collections.OrderedDict, lambda tensors: list(tensors.items())):
        assert_same(read_named_tensors(dump(form(sample())), None), expected)
    assert_same(read_named_tensors(dump(bucket(sample())), FLAT), expected)
    assert read_named_tensors(dump(bucket({})), FLAT) == []


def test_payloads_by_module_by_rank_and_from_a_state_dict():
    one = {"weight": torch.randn(2, 2)}
    expected = {"vae.weight": one["weight"]}
    assert_same(read_named_tensors(pickle.dumps({"vae": list(one.items())})), expected)
    assert_same(read_named_tensors(pickle.dumps({"vae": bucket(one)}), FLAT), expected)
    by_rank = [("weight", LocalSerializedTensor([pickle.dumps(one["weight"])]))]
    assert_same(read_named_tensors(pickle.dumps(by_rank)), one)
    state = torch.nn.Linear(2, 2).state_dict()
    assert_same(read_named_tensors(pickle.dumps(state)), state)


@pytest.mark.parametrize("dump", [shared, by_name])
def test_shared_memory_is_copied_and_given_back(dump):
    tensor = torch.ones(8)
    payload = dump({"a": tensor})
    ((_, copy),) = read_named_tensors(payload)
    tensor.zero_()
    del tensor
    assert copy.tolist() == [1] * 8
    assert not [name for name in os.listdir("/dev/shm") if name.startswith(f"torch_{os.getpid()}_")]
    if dump is by_name:
        with pytest.raises(errors.InvalidRequest, match="is gone"):
            read_named_tensors(payload)


def test_another_process_shares_by_name_but_not_by_descriptor():
    script = """
import base64, sys, torch, torch.multiprocessing
from multiprocessing.reduction import ForkingPickler
for strategy in ("file_descriptor", "file_system"):
    torch.multiprocessing.set_sharing_strategy(strategy)
    print(base64.b64encode(ForkingPickler.dumps({"a": torch.ones(3)})).decode(), flush=True)
sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", script], text=True, **pipes) as sender:
        descriptor, name = (sender.stdout.readline().strip() for _ in range(2))
        with pytest.raises(errors.InvalidRequest, match="authkey.*file_system"):
            read_named_tensors(descriptor)
        assert_same(read_named_tensors(name), {"a": torch.ones(3)})


def test_a_silent_sender_meets_the_deadline(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(storages, "SENDER_SECONDS", 1)
    address = str(tmp_path_factory.mktemp("pymp-") / "listener-a")
    with socket.socket(socket.AF_UNIX) as mute:
        mute.bind(address)
        mute.listen()
        with pytest.raises(errors.Timeout, match="silent"):
            storages.from_descriptor(address, 1, 4)


def test_no_function_is_reached(tmp_path):
    marker = tmp_path / "ran"
    call = Calls(os.mkdir, str(marker))
    saved = io.BytesIO()
    torch.save(call, saved, _use_new_zipfile_serialization=False)
    for value in (
        call,
        [("a", call)],
        laid_out(0, (1,), (1,), Calls(torch.storage._load_from_bytes, saved.getvalue())),
        laid_out(0, (1,), (1,), Calls(torch.storage._load_from_bytes, pickle.dumps(call))),
        [("a", LocalSerializedTensor([pickle.dumps(call)]))],
        [("a", Calls(getattr, torch.Tensor, "mro"))],
        [("a", Calls(torch.load, str(marker)))],
    ):
        assert "not a known tensor constructor" in refusal(value)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("payload", "message"),
    [
        ("not base64!", "not base64"),
        (None, "cannot be of type"),
        (b"", "not a whole pickle"),
        (pickle.dumps([("a", 1)])[:-3], "not a whole pickle"),
        (b"\x80\x04\x8c\x05torch\x8c\x0bTensor.norm\x93.", "torch.Tensor.norm"),
        (b"\x80\x02\x82\x01.", "EXT1"),
        (b"(ibuiltins\nlist\n.", "INST"),
        (b"\x80\x04\x8e" + (1 << 62).to_bytes(8, "little"), "not a whole pickle"),
        (b"\x80\x04})" + b"\x85" * 200_000 + b"Ns.", "a key cannot"),
        (b"\x80\x04ctorch\nTensor\n}b.", "an object cannot"),
        (pickle.dumps([("a", 1)]), "a tensor cannot"),
        (pickle.dumps([("a", torch.ones(1))] * 2), "two tensors"),
        (pickle.dumps(bucket({})), "needs a load_format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_payloads(payload, message):
    with pytest.raises(errors.InvalidRequest, match=message):
        read_named_tensors(payload)


def test_layouts_stay_within_their_storage():
    assert "past the end" in refusal(laid_out(1, (4,), (1,)))
    assert "past the end" in refusal(laid_out(0, (2, 2), (3, 1)))
    assert "not negative" in refusal(laid_out(3, (4,), (-1,)))
    assert "2 parts" in refusal(laid_out(0, (2, 2), (1,)))
    assert "vast" in refusal(laid_out(0, (0, 1 << 40, 1 << 40), (1, 1, 1)))
    assert "larger than" in refusal(laid_out(0, (1 << 40,), (0,)))
    assert "larger than 8 bytes" in refusal({"a": torch.ones(4)[:1]}, max_bytes=8)
    assert "negated" in refusal({"a": torch.ones(4)._neg_view()})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"end_idx": 36}, "outside the bucket"),
        ({"start_idx": 12, "end_idx": 28}, "over another"),
        ({"start_idx": -16}, "not negative"),
        ({"shape": (5,)}, "unlike its shape"),
        ({"dtype": torch.Tensor}, "a dtype is one of"),
    ],
)
def test_manifests_stay_within_their_bucket(change, message):
    flat = bucket({"a": torch.ones(4), "b": torch.ones(4)})
    vars(flat["metadata"][1]).update(change)
    assert message in refusal(flat, FLAT)


def test_only_pytorchs_own_files_and_sockets_are_opened(tmp_path):
    other = bytes(tmp_path / "other")
    manager = bytes(tmp_path / "torch-shm-dir-a/manager.sock")
    for names, message in ((other, b"/torch_1_1_1"), "socket"), ((manager, other), "shared memory"):
        storage = Calls(reductions.rebuild_storage_filename, torch.UntypedStorage, *names, 4)
        assert f"{message} that is not PyTorch's" in refusal(laid_out(0, (1,), (1,), storage))
    with pytest.raises(errors.InvalidRequest, match="not one of multiprocessing's"):
        storages.from_descriptor(other.decode(), 1, 4)


def test_cuda_tensors_are_checked_before_any_handle_is_opened():
    with strategy("file_system"):
        counters = torch.zeros(2, dtype=torch.int64).share_memory_()
        name = counters.untyped_storage()._share_filename_cpu_()[1]

    def on_gpu(size=4, handle=bytes(66), counter=0):
        layout = (torch.Tensor, torch.Size([size]), (1,), 0, torch.TypedStorage, torch.uint8)
        place = ("no-such-uuid", handle, size, 0, False, name, counter, bytes(64), True)
        return Calls(_rebuild_cuda_tensor_modified, *layout, *place)

    assert "cannot see" in refusal({"a": on_gpu()})
    assert "cut short" in refusal({"a": on_gpu(handle=b"short")})
    assert "counter lies outside" in refusal({"a": on_gpu(counter=2)})
    empty = {"flattened_tensor": on_gpu(0, None), "metadata": []}
    assert read_named_tensors(pickle.dumps(empty), FLAT) == []


def test_parsing_is_bounded(monkeypatch):
    monkeypatch.setattr(pickles, "MAX_OPCODES", 1000)
    assert "too many parts" in refusal([None] * 1000)


def test_damaged_payloads_raise_only_our_errors():
    draws, refused = random.Random(0), 0
    originals = [(pickle.dumps(sample()), None), (pickle.dumps(bucket(sample())), FLAT)]
    for original, load_format in originals * 1000:
        damaged = bytearray(original)
        damaged[draws.randrange(len(damaged))] = draws.choice([*original, draws.randrange(256)])
        try:
            read_named_tensors(bytes(damaged), load_format)
        except errors.RollflowError:
            refused += 1
    assert 500 < refused < 2000
