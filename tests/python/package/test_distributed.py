"""Gloo broadcasts from a real trainer's process into a real engine."""

import hashlib
import socket

import pytest
import torch
import torch.distributed as dist
from broadcaster import described, training
from conftest import BINARY
from safetensors.torch import load_file

from rollflow import Engine, errors
from rollflow.distributed import Receiver
from tools.records import twins

GROUP = "slime-pp_0"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return twins.build("qwen3", tmp_path_factory.mktemp("twin"))


@pytest.fixture(scope="module")
def engine(folder):
    with Engine(folder, binary=BINARY, threads=1, max_body_bytes="64MiB") as running:
        yield running


@pytest.fixture(scope="module")
def trainer():
    with training() as running:
        yield running


@pytest.fixture
def receiver(engine):
    receiver = Receiver(engine, timeout=120)
    yield receiver
    receiver.destroy_weights_update_group(GROUP)


def join(receiver, trainer):
    receiver.init_weights_update_group(**trainer.host(GROUP))
    assert trainer.finish() == "done"


def trained(folder, scale):
    return {
        name: scale * tensor for name, tensor in load_file(folder / "model.safetensors").items()
    }


def halves(tensors):
    pairs = list(tensors.items())
    return dict(pairs[: len(pairs) // 2]), dict(pairs[len(pairs) // 2 :])


def checksum(tensors):
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def state(engine):
    sampling = {"max_new_tokens": 4, "temperature": 0, "ignore_eos": True}
    reply = engine.post(
        "/generate", input_ids=[1, 2, 3], sampling_params=sampling, return_logprob=True
    )
    (held,) = engine.post("/get_weights_checksum").values()
    return held, engine.weight_version(), reply["meta_info"]["output_token_logprobs"]


def test_a_broadcast_leaves_the_trainers_checksum(engine, receiver, trainer, folder):
    weights, before = trained(folder, 1.5), state(engine)
    join(receiver, trainer)
    trainer.broadcast(GROUP, weights.values())
    fields = described(weights) | {"group_name": GROUP}
    assert receiver.update_weights_from_distributed(**fields, version="step-1") == "step-1"
    assert trainer.finish() == "done"
    held, version, scores = state(engine)
    assert (held, version) == (checksum(weights), "step-1") and scores != before[2]


def test_staged_buckets_show_only_at_the_commit(engine, receiver, trainer, folder):
    weights, before = trained(folder, 0.5), state(engine)
    join(receiver, trainer)
    update = engine.begin_update()
    for half in halves(weights):
        trainer.broadcast(GROUP, half.values())
        receiver.update_weights_from_distributed(**described(half), group_name=GROUP, update=update)
        assert trainer.finish() == "done"
    assert state(engine) == before
    update.commit()
    assert state(engine)[0] == checksum(weights)


def test_a_trainer_killed_halfway_leaves_the_old_weights(engine, receiver, folder):
    (first, second), before = halves(trained(folder, 2)), state(engine)
    with training() as doomed:
        join(receiver, doomed)
        update = engine.begin_update()
        fields = {"group_name": GROUP, "update": update}
        doomed.broadcast(GROUP, first.values())
        receiver.update_weights_from_distributed(**described(first), **fields)
        assert receiver.has_trainer(GROUP)
        doomed.broadcast(GROUP, halves(second)[0].values(), dies=True)
        with pytest.raises(errors.WrongState, match=f"the broadcast in {GROUP} failed"):
            receiver.update_weights_from_distributed(**described(second), **fields)
        assert doomed.wait() == -9
    with pytest.raises(errors.WrongState, match="dropped"):
        update.commit()
    assert state(engine) == before and not receiver.has_trainer(GROUP)


def test_a_silent_trainer_meets_the_deadline_and_may_join_again(engine, receiver, trainer, folder):
    weights, before = trained(folder, 3), state(engine)
    join(receiver, trainer)
    trainer.broadcast(GROUP, halves(weights)[0].values())
    # Only now, as joining may take longer on a busy machine.
    receiver._timeout = 2
    with pytest.raises(errors.Timeout, match="did not finish in 2 s"):
        receiver.update_weights_from_distributed(**described(weights), group_name=GROUP)
    assert trainer.finish() and state(engine) == before

    receiver._timeout = 120
    join(receiver, trainer)
    trainer.broadcast(GROUP, weights.values())
    receiver.update_weights_from_distributed(**described(weights), group_name=GROUP)
    assert trainer.finish() == "done" and state(engine)[0] == checksum(weights)


def test_joining_a_store_that_never_answers_meets_the_deadline(engine):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        with pytest.raises((errors.Timeout, errors.WrongState), match="joining lost at"):
            receiver, port = Receiver(engine, timeout=0.5), mute.getsockname()[1]
            receiver.init_weights_update_group("127.0.0.1", port, 1, 2, "lost", "gloo")
        assert not receiver.has_trainer("lost")


def test_a_flat_bucket_of_mixed_types_beside_a_default_group(receiver, trainer):
    tensors = {
        "odd": torch.tensor([1.5, 2, 3], dtype=torch.bfloat16),
        "empty": torch.empty(0, 3),
        "unaligned": torch.randn(2, 3),
        "scalar": torch.tensor(7),
    }
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        world = dist.group.WORLD
        join(receiver, trainer)
        flat = torch.cat([tensor.reshape(-1).view(torch.uint8) for tensor in tensors.values()])
        for sent, load_format in ([flat], "flattened_bucket"), (tensors.values(), None):
            trainer.broadcast(GROUP, sent)
            got = receiver.receive(**described(tensors), group_name=GROUP, load_format=load_format)
            torch.testing.assert_close(dict(got), tensors, rtol=0, atol=0)
            assert trainer.finish() == "done"
        receiver.destroy_weights_update_group(GROUP)
        dist.all_reduce(total := torch.ones(1))
        assert dist.group.WORLD is world and total == 1
    finally:
        dist.destroy_process_group()


def test_a_broadcast_that_is_shorter_than_was_said_is_refused(engine, receiver, trainer, folder):
    name, before = "model.norm.weight", state(engine)
    norm = trained(folder, 2)[name]
    join(receiver, trainer)
    trainer.broadcast(GROUP, [norm[:-1]])
    with pytest.raises(errors.InvalidRequest, match="finite|NaN"):
        receiver.update_weights_from_distributed(**described({name: norm}), group_name=GROUP)
    assert trainer.finish() == "done" and state(engine) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dtypes": ["load"]}, "a dtype is one of"),
        ({"shapes": [[-1]]}, "not negative"),
        ({"shapes": [[1 << 20, 1 << 20]]}, "max_body_bytes"),
        ({"names": ["a", "b"]}, "one length"),
        ({"load_format": "presharded"}, "load_format"),
    ],
)
def test_a_refused_bucket_frees_the_trainer(receiver, trainer, change, message):
    tensors = {"a": torch.ones(4)}
    join(receiver, trainer)
    trainer.broadcast(GROUP, tensors.values())
    with pytest.raises(errors.RollflowError, match=message):
        receiver.receive(**described(tensors) | change, group_name=GROUP)
    assert "Error" in trainer.finish()
    with pytest.raises(errors.InvalidRequest, match="there is no group"):
        receiver.receive(**described(tensors), group_name=GROUP)


@pytest.mark.parametrize(
    "change",
    [
        {"master_address": ""},
        {"master_port": "80"},
        {"rank_offset": 0},
        {"rank_offset": 2},
        {"world_size": 1},
        {"group_name": None},
        {"backend": "mpi"},
    ],
)
def test_a_wrong_group_is_refused_by_its_field(receiver, change):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address, port = unused.getsockname()
        fields = {"master_address": address, "master_port": port, "rank_offset": 1}
        fields |= {"world_size": 2, "backend": "gloo"}
        with pytest.raises(errors.InvalidRequest, match=next(iter(change))):
            receiver.init_weights_update_group(**fields | change)
