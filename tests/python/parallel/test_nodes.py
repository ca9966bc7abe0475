"""Nodes on loopback, and ranks that are lost."""

import contextlib
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from conftest import BINARY
from ranks_support import build, has_ended, process, ranks, results
from safetensors.torch import load_file, save_file

from tools.serving import free_port, wait_until

LONG = {"prompts": ["a red circle"], "samples_per_prompt": 8, "steps": 1000, "seed": 0}


@pytest.fixture
def node():
    """The flags of one of two nodes."""
    address = f"127.0.0.1:{free_port()}"
    return lambda rank: f"--nnodes 2 --node-rank {rank} --dist-init-addr {address}"


@pytest.fixture
def start_both(start, node):
    def both(flags):
        with ThreadPoolExecutor() as pool:
            return list(pool.map(start, [f"{flags} {node(rank)}" for rank in (0, 1)]))

    return both


@pytest.fixture
def errors(node):
    """Starts nodes that are to fail, and returns what each said."""

    def run(*all_flags):
        with contextlib.ExitStack() as stack:
            nodes = []
            for rank, flags in enumerate(all_flags):
                command = [BINARY, "serve", "--port", "0", *f"{node(rank)} {flags}".split()]
                nodes.append(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
                stack.callback(nodes[-1].kill)
            said = [child.communicate(timeout=60)[1] for child in nodes]
            assert all(child.returncode for child in nodes)
            return said

    return run


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("flux.1-dev", "--tp-size 2"),
        ("wan2.2-ti2v-5b", "--num-gpus 4 --sp-size 2"),
        ("qwen3-moe", "--tp-size 2 --ep-size 2 --pp-size 2"),
    ],
)
def test_two_nodes_give_the_bits_of_one_rank(start, start_both, models, name, layout):
    folder = build(name, models)
    first, second = start_both(f"--model {folder} {layout} --dist-key secret")
    assert results(first, folder) == results(start(f"--model {folder}"), folder)
    assert [rank["node"] for rank in ranks(first)] in ([0, 1], [0, 0, 1, 1])
    assert second.http.get("/health").status_code == 200
    for route in ("/server_info", "/v1/models"):
        assert second.http.get(route).status_code == 404
    assert "headless" in second.http.post("/v1/rollouts", json={}).text

    first.process.terminate()
    assert first.process.wait(30) == second.process.wait(30) == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--tp-size 4", "its tp_size is 4, not 2"),
        ("--cfg-parallel", "its cfg_parallel is true, not false"),
        ("--tp-size 2 --dtype f32", "its dtype is f32, not auto"),
        ("--tp-size 2 --model {flux}", "is FluxPipeline, not StableDiffusion3Pipeline"),
        ("--tp-size 2 --model {sd3}", "its model's configuration is"),
    ],
)
def test_a_node_that_disagrees_is_named_at_once(errors, models, flags, cause):
    flags = flags.format(flux=build("flux.1-dev", models), sd3=build("sd3.5-medium", models))
    for said in errors("--tp-size 2", flags):
        assert "node 1 disagrees with node 0" in said and cause in said, said


def test_a_node_with_other_weights_is_named(errors, models, tmp_path):
    ours = build("qwen2.5", models)
    theirs = shutil.copytree(ours, tmp_path / "theirs")
    tuned = {name: 1.25 * x for name, x in load_file(ours / "model.safetensors").items()}
    save_file(tuned, theirs / "model.safetensors")
    for said in errors(f"--tp 2 --model {ours}", f"--tp 2 --model {theirs}"):
        assert "rank 1 (node 1)" in said and "other weights" in said, said


def test_a_node_with_another_key_is_refused_and_an_absent_one_is_named(errors):
    first, second = errors("--tp 2 --dist-key one --dist-timeout 3", "--tp 2 --dist-key other")
    assert "without rank 1 (node 1)" in first and "dist_key" in first and "dist_key" in second
    # When the node calls, and not only once dist_timeout has passed.
    assert "warning: still waiting for rank 1 (node 1); a caller from 127.0.0.1" in first


@pytest.mark.parametrize("fatal_signal", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_rank_fails_its_request_and_health_within_seconds(start, fatal_signal):
    served = start("--tp-size 4")
    others = [process(served, rank) for rank in (1, 2, 3)]
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(served.http.post, "/v1/rollouts", json=LONG)
        wait_until(lambda: served.load() == (1, 0))
        others[1].send_signal(fatal_signal)
        reply = reply.result(20)
    for response in (reply, served.http.get("/health")):
        assert response.status_code == 503 and "rank 2 is lost" in response.text, response.text
    served.process.terminate()
    served.process.wait(30)
    wait_until(lambda: all(map(has_ended, others)), 10)


def test_an_idle_engine_notices_a_lost_node_and_a_node_its_lost_leader(start_both):
    first, second = start_both("--tp-size 2")
    second.process.kill()
    wait_until(lambda: "rank 1 (node 1) is lost" in first.http.get("/health").text, 10)
    first.process.kill()

    first, second = start_both("--tp-size 2")
    first.process.kill()
    assert second.process.wait(10) == 1
    with pytest.raises(httpx.ConnectError):
        second.http.get("/health")


def test_ranks_outlast_a_signal_to_their_group_but_not_their_parent(start):
    served = start("--tp-size 2")
    rank = process(served, 1)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(served.http.post, "/v1/rollouts", json=LONG | {"steps": 10})
        wait_until(lambda: served.load() == (1, 0))
        for pid in (rank.pid, served.process.pid):
            os.kill(pid, signal.SIGTERM)
        assert reply.result(60).status_code == 200
    assert served.process.wait(30) == 0 and has_ended(rank)

    served = start("--tp-size 2")
    rank = process(served, 1)
    served.process.kill()
    wait_until(lambda: has_ended(rank), 10)
