"""Weight updates, sleep and wake, over HTTP."""

import base64
import hashlib
import itertools
import pickle
import resource
import shutil
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.shared_memory import SharedMemory

import psutil
import pytest
import torch
from safetensors.torch import load, load_file, save_file

from tools.adapters import PEFT_CONFIG, random_lora
from tools.serving import header, message, wait_until

REQUEST = {"prompts": ["a red circle"], "width": 16, "height": 16, "steps": 2, "seed": 0}
REQUEST |= {"pixel_dtype": "f32", "max_sequence_length": 8}
FILE = "transformer/diffusion_pytorch_model.safetensors"
UPDATE = "/update_weights_from_tensor"
EVERYTHING = [{}, {"tags": None}, {"tags": []}]


@pytest.fixture
def served(start, twin):
    return start(f"--model {twin}")


@pytest.fixture(scope="module")
def trained(twin, tmp_path_factory):
    """A checkpoint whose whole denoiser has moved, and that denoiser's tensors."""
    folder = shutil.copytree(twin, tmp_path_factory.mktemp("trained") / "model")
    state = {name: 1.25 * x for name, x in load_file(twin / FILE).items()}
    save_file(state, folder / FILE)
    return folder, {f"transformer.{name}": x for name, x in state.items()}


@pytest.fixture
def expected(start, trained):
    return pixels(start(f"--model {trained[0]}"))


def roll(served, **fields):
    return served.http.post("/v1/rollouts", json=REQUEST | fields)


def pixels(served):
    return load(roll(served).raise_for_status().content)["pixels"].numpy().tobytes()


def post(served, route, **fields):
    return served.http.post(route, json=fields)


def send(served, tensors, **fields):
    return served.http.post(UPDATE, content=message(tensors, **fields))


def version(served):
    return served.http.get("/get_weight_version").json()["weight_version"]


def is_sleeping(served):
    return served.http.get("/is_sleeping").json()["is_sleeping"]


def raw(x):
    return x.reshape(-1).view(torch.uint8)


def flatten(tensors):
    ends = list(itertools.accumulate(x.nbytes for x in tensors.values()))
    manifest = [
        {"name": name, "shape": x.shape, "dtype": str(x.dtype), "numel": x.nbytes}
        | {"start_idx": end - x.nbytes, "end_idx": end}
        for (name, x), end in zip(tensors.items(), ends, strict=True)
    ]
    return torch.cat([raw(x) for x in tensors.values()]), manifest


def halves(tensors):
    items = list(tensors.items())
    return dict(items[::2]), dict(items[1::2])


@pytest.mark.parametrize("way", ["disk", "bare folder", "message", "f32", "bucket", "shared"])
def test_every_way_of_sending_weights_gives_a_fresh_engines_bits(served, trained, expected, way):
    (folder, tensors), before = trained, pixels(served)
    flat, manifest = flatten(tensors)
    if way == "disk":
        reply = post(served, "/update_weights_from_disk", model_path=str(folder), flush_cache=False)
    elif way == "bare folder":
        fields = {"model_path": str(folder / "transformer"), "target_modules": ["transformer"]}
        reply = post(served, "/update_weights_from_disk", **fields)
    elif way == "message":
        reply = send(served, tensors)
    elif way == "f32":
        bare = {name.split(".", 1)[1]: x.float() * (1 + 2**-12) for name, x in tensors.items()}
        reply = send(served, bare, target_modules=["transformer"])
    elif way == "bucket":
        fields = {"load_format": "flattened_bucket", "metadata": manifest}
        reply = send(served, {"flattened_tensor": flat}, **fields)
    else:
        if sys.platform != "linux":
            pytest.skip("shared memory is read only on Linux")
        memory = SharedMemory(create=True, size=len(flat))
        memory.buf[:] = flat.numpy().tobytes()
        reply = post(served, UPDATE, shared_memory=memory.name, manifest=manifest)
        memory.unlink()
    assert reply.json()["success"], reply.text
    assert pixels(served) == expected != before
    assert header(roll(served).content)["weight_version"] == version(served) == "1"


def test_wrong_buckets_and_pickles_are_refused(served, trained):
    before, (flat, manifest) = pixels(served), flatten(trained[1])
    for change, cause in [
        ({"start_idx": len(flat), "end_idx": 2**63}, "but the bucket has"),
        ({"start_idx": 0}, "overlap"),
        ({"shape": [2**40, 2**40]}, "which is not"),
        ({"dtype": "torch.int8"}, "must be F32"),
        ({"numel": 1}, "numel"),
        ({"name": manifest[0]["name"]}, "twice"),
        ({"name": "proj_out.bias"}, "no place"),
    ]:
        reply = send(served, {"bucket": flat}, manifest=[*manifest[:-1], manifest[-1] | change])
        assert reply.status_code == 400 and cause in reply.json()["message"], reply.text
    harmless = pickle.dumps({"a": 1})
    wrapped = post(served, UPDATE, serialized_named_tensors=[base64.b64encode(harmless).decode()])
    for reply in (wrapped, served.http.post(UPDATE, content=harmless)):
        assert reply.status_code == 400 and "Python client" in reply.json()["message"]
    ipc = {"handle": base64.b64encode(bytes(64)).decode(), "bytes": 8}
    assert "needs a GPU" in post(served, UPDATE, cuda_ipc=ipc, manifest=[]).text
    assert "not a path" in post(served, UPDATE, shared_memory="../x").text
    assert send(served, {}).json()["success"] is False
    adapter = served.http.put("/v1/adapters/a", content=message({}))
    assert adapter.status_code == 409 and "--enable-lora" in adapter.text
    assert (pixels(served), version(served)) == (before, "0")


def test_buckets_become_visible_together_or_not_at_all(start, twin, trained, expected):
    served = start(f"--model {twin} --weight-update-timeout 2")
    before, (first, second) = pixels(served), halves(trained[1])

    def break_off():
        with served.send_partial(UPDATE, message(second)[:500], 999) as connection:
            connection.shutdown(socket.SHUT_WR)
            connection.recv(1)

    for fault in (
        break_off,
        lambda: time.sleep(3),
        lambda: send(served, {"transformer.proj_out.bias": torch.full((64,), torch.nan)}),
    ):
        post(served, "/begin_weight_update").raise_for_status()
        send(served, first).raise_for_status()
        fault()
        assert send(served, second).status_code == 409
        assert post(served, "/end_weight_update").status_code == 409
        assert (pixels(served), version(served)) == (before, "0")

    for ending, result in (("/abort_weight_update", before), ("/end_weight_update", expected)):
        post(served, "/begin_weight_update").raise_for_status()
        assert post(served, "/begin_weight_update").status_code == 409
        send(served, first).raise_for_status()
        send(served, second, weight_version=41).raise_for_status()
        assert pixels(served) == before
        post(served, ending).raise_for_status()
        assert pixels(served) == result
    assert version(served) == "41" and send(served, first).json()["weight_version"] == "42"
    renamed = post(served, "/update_weight_version", new_version="final")
    assert renamed.json()["new_version"] == "final"
    assert served.http.get("/model_info").json()["weight_version"] == "final"


def test_an_end_that_waits_too_long_can_be_forced(start, twin, trained, expected):
    served = start(f"--model {twin} --weight-update-timeout 2")
    with ThreadPoolExecutor() as pool:
        endless = pool.submit(roll, served, steps=1000, samples_per_prompt=999, keep=[])
        wait_until(lambda: served.load() == (1, 0))
        post(served, "/begin_weight_update")
        send(served, trained[1])
        assert "abort_all_requests" in post(served, "/end_weight_update").json()["message"]
        assert version(served) == "0" and not endless.done()
        post(served, "/end_weight_update", abort_all_requests=True).raise_for_status()
        assert endless.result().status_code == 409
    assert pixels(served) == expected


def test_checksums_are_those_that_a_trainer_computes(served, trained):
    state = {name.split(".", 1)[1]: x for name, x in sorted(trained[1].items())}
    whole = hashlib.sha256(
        b"".join(k.encode() + raw(x).numpy().tobytes() for k, x in state.items())
    )
    per_tensor = {
        name: hashlib.sha256(f"{x.dtype}{tuple(x.shape)}".encode() + raw(x).numpy().tobytes())
        for name, x in state.items()
    }
    fields = {
        "expected_named_tensors_sha256": {k: digest.hexdigest() for k, digest in per_tensor.items()}
    }

    def matches():
        sums = post(served, "/get_weights_checksum", module_names=["transformer"]).json()
        checked = post(served, f"{UPDATE}_checker", target_module="transformer", **fields).json()
        return [sums == {"transformer": whole.hexdigest()}, checked["success"]]

    assert matches() == [False, False]
    send(served, trained[1])
    assert matches() == [True, True]
    post(served, "/sleep")
    assert matches() == [True, True]


@pytest.mark.parametrize("mutated", ["adapter", "weights"])
def test_nine_cycles_over_the_ways_to_say_everything(start, twin, trained, mutated):
    served = start(f"--model {twin} --enable-lora={mutated == 'adapter'}")
    base = pixels(served)
    if mutated == "adapter":
        lora = random_lora({"transformer.proj_out": (64, 36)}, b_std=0.01)
        served.http.put("/v1/adapters/a", content=message(lora, peft_config=PEFT_CONFIG))
    else:
        send(served, trained[1])
    before = pixels(served)
    assert before != base
    routes = [("/release_memory_occupation", "/resume_memory_occupation"), ("/sleep", "/wake_up")]
    for (sleep, wake), down, up in itertools.product(routes, EVERYTHING, EVERYTHING):
        for _ in range(2):
            post(served, sleep, **down).raise_for_status()
        assert is_sleeping(served) and roll(served).status_code == 409
        statuses = [served.http.get(f"/{route}").status_code for route in ("health", "ready")]
        assert statuses == [200, 503]
        for _ in range(2):
            post(served, wake, **up).raise_for_status()
        assert not is_sleeping(served) and pixels(served) == before


def test_tags_wake_one_at_a_time_and_level_two_lists_what_it_lost(served, trained, expected):
    first, second = halves(trained[1])
    send(served, trained[1])
    assert post(served, "/release_memory_occupation", tags=["wieghts"]).status_code == 400
    assert post(served, "/wake_up?tags=all").status_code == 400 and not is_sleeping(served)
    post(served, "/sleep?level=2").raise_for_status()
    send(served, first).raise_for_status()
    post(served, "/wake_up?tags=weights").raise_for_status()
    assert is_sleeping(served) and roll(served).status_code == 409
    post(served, "/wake_up?tags=kv_cache&tags=cuda_graph").raise_for_status()
    refusal = roll(served)
    assert not is_sleeping(served) and served.http.get("/ready").status_code == 503
    assert refusal.status_code == 409 and f"({len(second)} of transformer)" in refusal.text
    send(served, second).raise_for_status()
    assert pixels(served) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="it sets another process's limits")
def test_sleep_survives_a_full_disk_a_lost_caller_and_a_lost_checkpoint(start, twin, tmp_path):
    folder = shutil.copytree(twin, tmp_path / "model")
    served = start(f"--model {folder} --state-dir {tmp_path / 'state'}")
    before, process = pixels(served), psutil.Process(served.process.pid)
    shutil.rmtree(folder)
    process.rlimit(resource.RLIMIT_FSIZE, (1 << 19, resource.RLIM_INFINITY))
    assert post(served, "/release_memory_occupation").status_code == 507
    assert not is_sleeping(served) and pixels(served) == before
    process.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)

    with served.send_raw(
        "/v1/rollouts", REQUEST | {"steps": 1000, "samples_per_prompt": 999, "keep": []}
    ):
        wait_until(lambda: served.load() == (1, 0))
        with served.send_raw("/sleep", {}):
            wait_until(lambda: roll(served).status_code == 409)
        assert not is_sleeping(served)
    wait_until(lambda: is_sleeping(served))
    assert not any((tmp_path / "state").iterdir())
    post(served, "/wake_up")
    assert pixels(served) == before
