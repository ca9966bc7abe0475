"""Holding an external engine to its expected sizes."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from rollflow import check_sizes, errors
from tools.serving import free_port


def free_address():
    return f"127.0.0.1:{free_port()}"


@pytest.fixture
def reporting():
    """Makes a mock of another engine, with that `/server_info`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/server_info?config_format=json" else 404)
            self.end_headers()
            self.wfile.write(json.dumps(server.info).encode())

    def report(info):
        server.info = info
        return f"http://127.0.0.1:{server.server_port}"

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield report
        server.shutdown()


def vllm(**sizes):
    return {"vllm_config": {"parallel_config": sizes}}


def test_ours_on_two_nodes_is_checked_on_the_first_alone(start):
    flags = f"--tp-size 2 --nnodes 2 --dist-init-addr {free_address()} --node-rank"
    with ThreadPoolExecutor() as pool:
        first, headless = pool.map(start, [f"{flags} 0", f"{flags} 1"])
    sizes = {"tp_size": 2, "pp_size": 1, "dp_size": 1, "nnodes": 2}
    assert check_sizes(first.url, **sizes) == sizes
    assert check_sizes(headless.url, **sizes, node_rank=1) == {}
    with pytest.raises(errors.Mismatch, match=f"{first.url} has tp_size=2, not 4; nnodes=2, not 1"):
        check_sizes(first.url, tp_size=4)
    with pytest.raises(errors.NotFound, match=f"{headless.url}.*must be node 0"):
        check_sizes(headless.url, **sizes)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("tp_size", "tensor_parallel_size"),
        ("pp_size", "pipeline_parallel_size"),
        ("dp_size", "data_parallel_size"),
        ("nnodes", "nnodes"),
    ],
)
def test_each_size_is_compared_in_either_form_and_skipped_if_unreported(reporting, ours, theirs):
    expected = {"tp_size": 4, "pp_size": 4, "dp_size": 4, "nnodes": 4}
    for info in ({ours: 4}, vllm(**{theirs: 4}), {ours: 4, "vllm_config": None}):
        url = reporting(info)
        assert check_sizes(url, **expected) == {ours: 4}
        with pytest.raises(errors.Mismatch, match=f"{url} has {ours}=4, not 2"):
            check_sizes(url, **expected | {ours: 2})


@pytest.mark.parametrize(
    "info",
    [{}, [], {"vllm_config": None}, {"vllm_config": "text"}, {"vllm_config": {}}, vllm()]
    + [{"vllm_config": {"parallel_config": None}}],
)
def test_no_sizes_at_all_is_an_error_with_the_address(reporting, info):
    with pytest.raises(errors.Mismatch, match=f"{reporting(info)} reports no parallel sizes"):
        check_sizes(reporting(info))


def test_a_server_that_is_down_or_silent_is_an_error_with_the_address():
    address = free_address()
    with pytest.raises(errors.Unavailable, match=address):
        check_sizes(address)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(errors.Timeout, match=address):
            check_sizes(address, timeout=0.2)


def test_both_forms_must_agree(reporting):
    with pytest.raises(errors.Mismatch, match="tp_size=4, not 2"):
        check_sizes(reporting({"tp_size": 4} | vllm(tensor_parallel_size=2)), tp_size=2)
