"""Weights as UniRL's senders name and bucket them, judged by its replay of the next rollout."""

import base64
import copy
import pickle
from types import SimpleNamespace

import broadcaster
import pytest
import torch
import unirl_support as support
from peft import LoraConfig, inject_adapter_in_model
from test_payloads import FLAT, bucket
from unirl_support import request, rows_of, trainer

from rollflow.errors import RollflowError

EACH_NAMING = support.twins("sd3.5-medium", "wan2.2-t2v-a14b", "qwen3")


@pytest.fixture(autouse=True)
def without_a_gpu(monkeypatch):
    """UniRL's senders move every tensor to one."""
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)
    with torch.no_grad():
        yield


def engine_for(twin, **options):
    start = support.language_engine if twin.name == "qwen3" else support.diffusion_engine
    return start(twin, engine_kwargs=options)


def is_in_step(twin, pipeline, engine):
    """Whether the drift is within its target. If it is not, it must be plainly beyond it."""
    params = support.language_params() if twin.name == "qwen3" else support.diffusion_params()
    rows = rows_of(engine.generate(request(params)))
    segment, conditions = rows.segment, support.conditions_class(twin).from_dict(rows.conditions)
    if twin.name == "qwen3":
        replayed = pipeline.ar.replay(conditions, segment=segment, temperature=params.temperature)
        share = (replayed - segment.log_probs).abs().mean() / 5e-5
    else:
        replayed = pipeline.diffusion.replay(conditions, segment=segment, params=params).log_probs
        share = (replayed - segment.sde_logp).abs().max() / 2e-6
    assert not 1 < share < 10
    return bool(share <= 1)


def nudge(parameters):
    """To values that bf16 holds, as UniRL's are."""
    generator = torch.Generator().manual_seed(0)
    for weight in parameters:
        weight.copy_((weight + 0.05 * torch.randn(weight.shape, generator=generator)).bfloat16())


def backend_of(model):
    """What UniRL's senders read of a trainer's backend."""
    return SimpleNamespace(
        model=model, rollout_adapter_name="default", expert_weight_export_transform=lambda: None
    )


def buckets_of(twin, model):
    from unirl.distributed.weight_sync.full.nccl import NCCLWeightSync

    remap = None if twin.name == "qwen3" else {"*": "transformer.*"}
    sender = NCCLWeightSync(backend=backend_of(model), name_remap=remap)
    sender._bucket_bytes = sum(weight.nbytes for weight in model.parameters()) // 3
    buckets = [(dict(tensors), is_last) for tensors, is_last in sender._iter_buckets()]
    assert len(buckets) >= 3
    return buckets


@EACH_NAMING
def test_their_lora_sender_reaches_a_sleeping_engine(twin):
    from unirl.distributed.weight_sync.lora.local import LocalLoraWeightSync

    pipeline = trainer(twin)
    model, targets = pipeline.bundle.transformer, ["to_q", "to_out.0", "q_proj", "o_proj"]
    config = LoraConfig(r=4, lora_alpha=8, target_modules=targets, task_type="FEATURE_EXTRACTION")
    inject_adapter_in_model(config, model)
    nudge(weight for name, weight in model.named_parameters() if "lora_" in name)
    backend = backend_of(copy.deepcopy(model).bfloat16())
    with engine_for(twin, enable_lora=True) as engine:
        assert not is_in_step(twin, pipeline, engine)
        engine.sleep()
        engine.onload_weights()
        LocalLoraWeightSync(backend=backend, rollout=engine, param_prefix="transformer.").sync()
        engine.wake_up()
        assert is_in_step(twin, pipeline, engine)


@EACH_NAMING
def test_payloads_become_one_commit(twin):
    pipeline = trainer(twin)
    nudge(pipeline.bundle.transformer.parameters())
    with engine_for(twin) as engine:
        assert not is_in_step(twin, pipeline, engine)
        for tensors, is_last in buckets_of(twin, pipeline.bundle.transformer):
            assert engine.client.weight_version() == "0"
            payload = base64.b64encode(pickle.dumps(bucket(tensors))).decode()
            engine.update_weights_from_tensor(
                serialized_named_tensors=[payload], load_format=FLAT, flush_cache=is_last
            )
        assert engine.client.weight_version() == "1" and is_in_step(twin, pipeline, engine)


def test_broadcasts_become_one_commit_and_a_dead_trainer_leaves_the_last(twin):
    pipeline = trainer(twin)
    nudge(pipeline.bundle.transformer.parameters())
    buckets = buckets_of(twin, pipeline.bundle.transformer)

    def receive(tensors, is_last):
        fields = broadcaster.described(tensors) | {"flush_cache": is_last, "track_prefix": ""}
        engine.update_weights_from_distributed(group_name="weight_sync", **fields)

    def send(tensors, is_last):
        sender.broadcast("weight_sync", tensors.values())
        receive(tensors, is_last)
        assert sender.finish() == "done"

    with engine_for(twin) as engine, broadcaster.training() as sender:
        engine.init_weights_update_group(**sender.host("weight_sync"), track_prefix="")
        assert sender.finish() == "done"
        for tensors, is_last in buckets:
            send(tensors, is_last)
        assert engine.client.weight_version() == "1" and is_in_step(twin, pipeline, engine)

        send({name: 2 * tensor for name, tensor in buckets[0][0].items()}, False)
        sender.kill()
        with pytest.raises(RollflowError, match="broadcast"):
            receive(*buckets[1])
        assert engine.client.weight_version() == "1" and is_in_step(twin, pipeline, engine)
        engine.destroy_weights_update_group(group_name="weight_sync")
