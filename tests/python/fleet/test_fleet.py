"""Placing a fleet's engines, and keeping them all in one state."""

import contextlib

import httpx
import numpy as np
import peft
import psutil
import pytest
from broadcaster import described, training
from fleet_support import (
    GROUPS,
    PROMPTS,
    adapter_for,
    cluster,  # noqa: F401
    contents,
    kill,
    weights_of,
)

import rollflow
from rollflow import Engine, errors
from rollflow.ray import Fleet, Group, _pool, _worker
from tools.adapters import random_lora
from tools.records import twins
from tools.serving import wait_until


def checksums(fleet):
    return fleet.post("/get_weights_checksum")


def test_a_mixed_fleet_takes_one_broadcast_and_a_restarted_engine_keeps_it(tmp_path):
    folder = twins.build("qwen3", tmp_path)
    weights = weights_of(folder, 1.5)
    request = {"input_ids": [[1, 2, 3], [4], [5, 6], [7, 8, 9, 10]], "samples_per_prompt": 2}
    request |= {"max_new_tokens": 5, "seed": 0}
    with (
        Engine(folder) as alone,
        Fleet(folder, [Group(tp_size=2), Group(2)]) as fleet,
        training() as trainer,
    ):
        before = fleet.rollout(**request)
        assert contents(before) == contents(alone.rollout(**request))
        alone.sync_weights(weights)
        expected = alone.post("/get_weights_checksum")

        place = trainer.host("sync", fleet.world_size)
        fleet.init_weights_update_group(
            "127.0.0.1", place["master_port"], group_name="sync", backend="gloo"
        )
        assert trainer.finish() == "done"
        trainer.broadcast("sync", weights.values())
        layout = described(weights) | {"group_name": "sync"}
        assert fleet.update_weights_from_distributed(**layout, version=7) == "7"
        assert trainer.finish() == "done" and checksums(fleet) == [expected] * 3

        kill(fleet.engines[0])
        fleet.recover()
        after = fleet.rollout(**request)
        assert checksums(fleet) == [expected] * 3 and after.weight_version == "7"
        assert contents(after) == contents(alone.rollout(**request)) != contents(before)
        with pytest.raises(errors.WrongState, match=r"engines \[0\] are not in the group"):
            fleet.update_weights_from_distributed(**layout)


def test_a_restarted_engine_gets_every_sync_and_no_failed_one(twin):
    with Engine(twin) as alone, Fleet(twin, 2) as fleet:
        subset = dict(list(weights_of(twin, 0.5).items())[:9])
        for target in (alone, fleet):
            target.sync_weights(weights_of(twin, 1.25), bucket_bytes=50_000)
            assert target.sync_weights(subset) == "2"
        with pytest.raises(errors.InvalidRequest, match="absent"):
            fleet.sync_weights(weights_of(twin, 2) | {"absent": np.zeros(1, np.float32)})
        # One dies between the buckets of an update, and the other while all sleep.
        with fleet.begin_update() as update:
            update.add(subset)
            kill(fleet.engines[0])
            assert update.commit() == alone.sync_weights(subset) == "3"
        fleet.sleep()
        kill(fleet.engines[1])
        fleet.wake()
        fleet.recover()
        assert [engine.restarts for engine in fleet.engines] == [1, 1]
        assert checksums(fleet) == [alone.post("/get_weights_checksum")] * 2
        assert {reply["weight_version"] for reply in fleet.get("/get_weight_version")} == {"3"}


def test_a_restarted_engine_gets_the_adapters(twin):
    request = GROUPS | {"width": 32, "height": 32}
    with Engine(twin, enable_lora=True) as alone, Fleet(twin, 2, enable_lora=True) as fleet:
        for target in (alone, fleet):
            target.sync_lora(**adapter_for(twin, 0), name="gone")
            target.sync_lora(**adapter_for(twin, 1))
            target.sync_lora(**adapter_for(twin, 2), name="old", activate=False)
            target.unload_lora("gone")
        kill(fleet.engines[1])
        fleet.recover()
        assert fleet.weight_version() == alone.weight_version()
        found = [fleet.rollout(PROMPTS, **request, lora=name) for name in (None, "old", "")]
        for name, made in zip((None, "old", ""), found, strict=True):
            expected = alone.rollout(PROMPTS, **request, lora=name)
            assert contents(made) == contents(expected)
            assert made.weight_version == expected.weight_version
        assert fleet.get("/get_weight_version") == [alone.get("/get_weight_version")] * 2
        assert len({made.latents.tobytes() for made in found}) == 3


def test_a_replacement_waits_for_memory_is_paused_and_never_lacks_a_change(twin):
    with pytest.warns(UserWarning, match="did you mean `max_rows`"):
        fleet = Fleet(twin, 2, max_rowz=8)
    with fleet:
        fleet.post("/pause_generation")
        fleet.post("/release_memory_occupation", tags=["kv_cache"])
        kill(fleet.engines[1])
        assert fleet.is_sleeping() and fleet.engines[1].restarts == 0
        fleet.wake()
        fleet.recover()
        replacement = psutil.Process(fleet.engines[1].pid)
        (port,) = {
            socket.laddr.port for socket in replacement.net_connections() if not socket.raddr
        }
        assert "paused" in httpx.get(f"http://127.0.0.1:{port}/ready", trust_env=False).text
        with pytest.raises(errors.Unavailable, match="engine 0: .*paused"):
            fleet.get("/ready")
        assert [engine.restarts for engine in fleet.engines] == [0, 1]
        fleet.post("/continue_generation")
        fleet.post("/update_weights_from_disk", model_path=twin, weight_version="disk")
        assert fleet.weight_version() == "disk"
        kill(fleet.engines[0])
        with pytest.raises(errors.Unavailable, match="lack what /update_weights_from_disk changed"):
            fleet.recover()


def test_a_fleet_with_no_restarts_goes_on_until_none_is_left():
    with Fleet("demo", 2, max_restarts=0) as fleet:
        before, (first, second) = fleet.rollout(PROMPTS, **GROUPS), fleet.engines
        kill(first)
        assert contents(fleet.rollout(PROMPTS, **GROUPS)) == contents(before)
        kill(second)
        with pytest.raises(errors.Unavailable, match="no engine left: engine 0: .*engine 1: "):
            fleet.rollout(PROMPTS, **GROUPS)


def test_a_colocated_fleet_leaves_the_trainer_its_bundles_and_closing_frees_all():
    import ray
    from ray.util import placement_group, remove_placement_group
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy as InGroup

    def free_cpus():
        return ray.available_resources().get("CPU")

    wait_until(lambda: free_cpus() == 16)
    group = placement_group([{"CPU": 1}] * 2)
    with Fleet("demo", [Group(tp_size=2, colocate=group), Group()]) as fleet:
        task = ray.remote(lambda: "trained").options(scheduling_strategy=InGroup(group))
        assert ray.get(task.remote(), timeout=60) == "trained"
        wait_until(lambda: free_cpus() == 13)
        processes = [psutil.Process(engine.pid) for engine in fleet.engines]
        assert len(fleet.rollout(PROMPTS, **GROUPS)) == 10
    assert not any(process.is_running() for process in processes)
    wait_until(lambda: free_cpus() == 14)
    remove_placement_group(group)
    with pytest.raises(errors.Unavailable, match="closed"):
        fleet.wake()


def test_attached_engines_are_held_to_their_own_sizes_and_outlive_the_fleet(start):
    wide, narrow = start("--tp-size 2"), start()
    with Fleet(groups=[Group(urls=[wide.url], tp_size=2), Group(urls=[narrow.url])]) as fleet:
        expected = rollflow.connect(narrow.url).rollout(PROMPTS, **GROUPS)
        assert contents(fleet.rollout(PROMPTS, **GROUPS)) == contents(expected)
    with pytest.raises(errors.Mismatch, match=f"engine 1: {narrow.url} has tp_size=1, not 2"):
        Fleet(groups=[Group(urls=[wide.url, narrow.url], tp_size=2)])
    assert wide.http.get("/health").is_success and narrow.http.get("/health").is_success


def test_attached_engines_must_have_equal_weights_and_a_dead_one_blocks_no_sleep(twin):
    with Engine(twin, api_key="key") as first, Engine(twin, api_key="key") as second:
        groups = [Group(urls=[first.url, second.url], api_key="key")]
        second.sync_weights(weights_of(twin, 2), version="0")
        with pytest.raises(errors.Mismatch, match="different weights"):
            Fleet(groups=groups)
        first.sync_weights(weights_of(twin, 2), version="0")
        with Fleet(groups=groups) as fleet:
            second.close()
            fleet.get("/health")
            fleet.sleep()
            assert first.is_sleeping()


def test_a_frozen_engines_work_goes_to_another_and_workers_need_no_peft(monkeypatch):
    class ImpatientWorker(_worker.Worker):
        def __init__(self):
            super().__init__()
            _worker.WATCH_SECONDS = 1
            _worker.HEALTH_SECONDS = 5

    monkeypatch.setattr(_pool, "Worker", ImpatientWorker)
    config = peft.LoraConfig(r=2, target_modules=["to_q"])
    tensors = random_lora({"transformer.transformer_blocks.0.attn.to_q": (128, 128)}, b_std=0)
    with Fleet("demo", 2, enable_lora=True, max_restarts=0) as fleet:
        fleet.sync_lora(tensors, peft_config=config)
        engine = psutil.Process(fleet.engines[0].pid)
        assert not any("libtorch" in region.path for region in engine.parent().memory_maps())
        expected = contents(fleet.rollout(PROMPTS, **GROUPS))
        engine.suspend()
        try:
            assert contents(fleet.rollout(PROMPTS, **GROUPS)) == expected
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                engine.kill()


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"groups": 0}, "engines is a whole number"),
        ({"groups": []}, "groups is a number"),
        ({"groups": [Group(urls="127.0.0.1:1")] * 2}, "each engine once"),
        ({"base_gpu_id": 1}, "Ray chooses the GPUs"),
        ({"nnodes": 2}, "attached by `urls`"),
        ({"tp_size": 3}, "engine 0: .*tp_size 3 does not divide"),
        ({"threads": 17, "start_timeout": 1}, "Ray found no room .* of 16 CPUs"),
    ],
)
def test_a_fleet_that_cannot_start_says_why(keywords, cause):
    with pytest.raises(errors.RollflowError, match=cause), contextlib.closing(Fleet(**keywords)):
        pass
