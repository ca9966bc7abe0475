"""Syncs, adapters and sleep reach every rank, and commit on all or on none."""

import os
import resource
import sys
from pathlib import Path

import pytest
from ranks_support import build, process, results
from safetensors.torch import load_file

from tools.adapters import PEFT_CONFIG, random_lora
from tools.serving import message

CASES = [
    ("sd3.5-medium", "--tp-size 2"),
    ("sd3.5-medium", "--cfg-parallel"),
    ("wan2.1-1.3b", "--sp-size 2"),
    ("qwen3-moe", "--tp-size 2 --ep-size 2"),
    ("qwen2.5", "--pp-size 2"),
]
pytestmark = pytest.mark.parametrize(("name", "layout"), CASES)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it limits another process's files")


class Engine:
    def __init__(self, start, folder, flags):
        self.served, self.folder = start(f"--model {folder} {flags}"), folder
        file = next(folder.glob("transformer/*.safetensors"), folder / "model.safetensors")
        prefix = "transformer." if file.parent != folder else ""
        self.weights = {prefix + name: x for name, x in load_file(file).items()}

    def results(self):
        return results(self.served, self.folder)

    def state(self):
        routes = ("/get_weight_version", "/is_sleeping", "/v1/adapters")
        checksums = self.post("/get_weights_checksum")
        return [checksums.json(), *(self.served.http.get(route).json() for route in routes)]

    def post(self, route, **fields):
        return self.served.http.post(route, json=fields)

    def sync(self, factor):
        body = message({name: factor * x for name, x in self.weights.items()})
        return self.served.http.post("/update_weights_from_tensor", content=body)

    def adapt(self, size):
        """An adapter on every linear layer that takes one."""
        shapes = {
            name: weight.shape
            for name, weight in self.weights.items()
            if weight.ndim == 2 and name.endswith(".weight")
            if "experts" not in name and "embed_tokens" not in name
        }
        body = message(random_lora(shapes, a_std=0.3, b_std=size), peft_config=PEFT_CONFIG)
        return self.served.http.put("/v1/adapters/policy", content=body)

    def sleep(self, level=1):
        return self.post(f"/sleep?level={level}")

    def wake(self):
        return self.post("/wake_up")


def ok(reply):
    assert reply.is_success, reply.text


@pytest.fixture
def engines(start, models, name, layout):
    """Makes one rank and several."""
    folder = build(name, models)
    return lambda flags="": [Engine(start, folder, f"{flags} {sizes}") for sizes in ("", layout)]


def test_syncs_and_sleep_do_what_they_do_on_one_rank(engines):
    alone, divided = engines()
    before = divided.results()
    ok(divided.sync(1))
    assert divided.results() == before
    ok(alone.sync(1.25)), ok(divided.sync(1.25))
    after = alone.results()
    assert divided.results() == after != before and divided.state()[0] == alone.state()[0]

    ok(divided.sleep()), ok(divided.wake())
    assert divided.results() == after
    ok(divided.sleep(level=2)), ok(divided.sync(1)), ok(divided.wake())
    assert divided.results() == before


def test_adapters_do_what_they_do_on_one_rank(engines):
    alone, divided = engines("--enable-lora")
    before = divided.results()
    ok(divided.adapt(0))
    assert divided.results() == before
    ok(alone.adapt(0.1)), ok(divided.adapt(0.1)), ok(divided.sleep()), ok(divided.wake())
    assert divided.results() == alone.results() != before
    ok(divided.served.http.delete("/v1/adapters/policy"))
    assert divided.results() == before


def fails_on_rank_1(engine, change):
    """Makes the change while rank 1 can write no file."""
    state, rank = engine.state(), process(engine.served, 1)
    usual = rank.rlimit(resource.RLIMIT_FSIZE)
    rank.rlimit(resource.RLIMIT_FSIZE, (0, usual[1]))
    reply = change()
    rank.rlimit(resource.RLIMIT_FSIZE, usual)
    assert reply.status_code == 507 and "rank 1: " in reply.text, reply.text
    assert engine.state() == state


@on_linux
@pytest.mark.parametrize("kind", ["sync", "adapt"])
def test_a_failure_on_rank_1_leaves_all_ranks_as_they_were(engines, kind):
    alone, divided = engines("--enable-lora" * (kind == "adapt"))
    before = divided.results()
    fails_on_rank_1(divided, divided.sleep)
    assert divided.results() == before

    ok(divided.sleep())
    fails_on_rank_1(divided, lambda: getattr(divided, kind)(1.25))
    ok(divided.wake())
    assert divided.results() == before
    ok(getattr(alone, kind)(1.25)), ok(getattr(divided, kind)(1.25))
    assert divided.results() == alone.results() != before


@on_linux
def test_a_failed_wake_on_rank_1_leaves_all_asleep(start, models, name, layout, tmp_path):
    divided = Engine(start, build(name, models), f"{layout} --state-dir {tmp_path}")
    before = divided.results()
    ok(divided.sleep())
    open_files = Path(f"/proc/{process(divided.served, 1).pid}/fd").iterdir()
    [swap_file] = (file for file in open_files if os.readlink(file).startswith(str(tmp_path)))
    kept = swap_file.read_bytes()
    swap_file.write_bytes(b"")
    assert "rank 1: " in divided.wake().text
    assert divided.served.http.get("/is_sleeping").json()["is_sleeping"]
    swap_file.write_bytes(kept)
    ok(divided.wake())
    assert divided.results() == before
