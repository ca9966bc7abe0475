"""The server's weight-sync state machine, driven by the events that the front ends report."""

import time

import httpx
import pytest
from safetensors.torch import load_file

import rollflow
from rollflow._sync_events import SyncEvents
from rollflow.errors import InvalidRequest, WrongState


@pytest.fixture
def engine(twin):
    with rollflow.Engine(twin, weight_update_timeout=3) as engine:
        yield engine


@pytest.fixture
def buckets(twin):
    weights = load_file(twin / "transformer/diffusion_pytorch_model.safetensors")
    return [[(name, 2 * weights[name])] for name in ("proj_out.bias", "proj_out.weight")]


def add(events, bucket, is_last=False, **options):
    events.upload(bucket)
    return events.send("bucket_end", is_last=is_last, options=options)


def test_the_rest_of_an_expired_sync_is_not_committed(engine, buckets):
    events = SyncEvents(engine, "unirl")
    add(events, buckets[0])
    time.sleep(4)
    with pytest.raises(WrongState, match="weight_update_timeout"):
        add(events, buckets[1], is_last=True)
    events.fail("it expired", events.sync_id)
    assert engine.weight_version() == "0"
    add(events, buckets[0], weight_version=5)
    assert add(events, buckets[1], is_last=True)["weight_version"] == "5"


def test_a_half_uploaded_bucket_is_not_committed(engine, buckets):
    events = SyncEvents(engine, "sglang")
    events.send("pause")
    events.upload(buckets[0])
    with pytest.raises(WrongState, match="still arriving"):
        events.send("continue")
    with pytest.raises(WrongState, match="one of its buckets failed"):
        add(events, buckets[1])
    assert engine.weight_version() == "0"


def test_a_failure_reaches_only_its_own_sync_and_keeps_its_cause(engine, buckets):
    events = SyncEvents(engine, "sglang")
    events.send("pause")
    earlier = add(events, buckets[0])["sync_id"]
    events.send("pause")
    add(events, buckets[0])
    events.fail("the earlier trainer has ended", earlier)
    assert events.send("continue")["weight_version"] == "1"

    events.send("pause")
    events.fail("the first cause")
    events.fail("a later cause")
    with pytest.raises(WrongState, match="the first cause"):
        events.send("continue")
    assert not add(events, [])["is_staging"] and engine.weight_version() == "1"


@pytest.mark.parametrize("adapter_first", [False, True])
def test_weights_and_adapter_layers_do_not_mix(engine, buckets, adapter_first):
    def add_layer():
        events.start_bucket(["proj_out"], is_adapter=True)
        events.send("bucket_end", is_last=False, options={})

    events = SyncEvents(engine, "sglang")
    events.send("pause")
    steps = [lambda: add(events, buckets[0]), add_layer]
    first, second = reversed(steps) if adapter_first else steps
    first()
    for refused in (second, lambda: events.send("continue")):
        with pytest.raises(WrongState, match="both full weights and lora_merge"):
            refused()
    assert engine.weight_version() == "0"


def test_events_need_the_key_and_a_known_name(engine):
    url = f"{engine.url}/weight_sync_event"
    assert httpx.post(url, json={"event": "pause"}, trust_env=False).status_code == 401
    with pytest.raises(InvalidRequest, match="nap"):
        engine.post("/weight_sync_event", event="nap")
