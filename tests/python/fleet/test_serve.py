"""The Ray Serve application, whose sleep state must always be its engines'."""

import base64
import contextlib
import functools
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import httpx
import psutil
import pytest
from conftest import BINARY
from fleet_support import cluster, wait_until_busy  # noqa: F401
from openai import OpenAI

import rollflow
from rollflow.ray._placement import normalized, resources_of
from rollflow.ray.serve import application
from tools.serving import free_port, wait_until

KEY = "a-key-that-the-tests-know"
ALL = ["cuda_graph", "kv_cache", "weights"]
CASES = [
    ({}, ALL),
    ({"tags": None}, ALL),
    ({"tags": []}, ALL),
    ({"tags": ["weights"]}, ["weights"]),
]
each_way = pytest.mark.parametrize(("options", "tags"), CASES)


@pytest.fixture(scope="module")
def state_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


@pytest.fixture(scope="module")
def http(state_dir):
    from ray import serve

    port = free_port()
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    try:
        # By default Serve takes 30 s to notice a dead engine.
        watchful = functools.partial(serve.deployment, health_check_period_s=1)
        with mock.patch.object(serve, "deployment", watchful):
            serve.run(application("demo", 2, api_key=KEY, state_dir=state_dir))
        settings = {"headers": {"Authorization": f"Bearer {KEY}"}, "trust_env": False}
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, **settings) as client:
            yield client
    finally:
        serve.shutdown()


def engine_processes():
    """Those under this process's cluster."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.cmdline()[:2] == [str(BINARY), "serve"]:
                found.append(process)
    return found


@pytest.fixture
def engines(http):
    """Clients that ask them directly. All are awake again after the test."""
    sockets = (socket for process in engine_processes() for socket in process.net_connections())
    ports = [socket.laddr.port for socket in sockets if socket.status == "LISTEN"]
    assert len(ports) == 2
    yield [rollflow.connect(f"127.0.0.1:{port}", api_key=KEY) for port in ports]
    http.post("/wakeup").raise_for_status()


def tracked(http):
    state = http.get("/is_sleeping").raise_for_status().json()
    assert state["is_sleeping"] == bool(state["tags"])
    return state["tags"]


def true_tags(engines):
    return sorted(
        {tag for engine in engines for tag in engine.get("/server_info")["sleeping_tags"]}
    )


def change(http, route, options, **settings):
    return http.post(route, json={"model": "demo", "options": options}, **settings)


def others(tags):
    return [tag for tag in ALL if tag not in tags]


@each_way
def test_an_acknowledgement_changes_the_tags(http, engines, options, tags):
    change(http, "/sleep", options).raise_for_status()
    assert tracked(http) == tags and all(true_tags([engine]) == tags for engine in engines)
    change(http, "/sleep", {}).raise_for_status()
    change(http, "/wakeup", options).raise_for_status()
    assert tracked(http) == true_tags(engines) == others(tags)


@each_way
def test_an_error_leaves_the_tags_true(http, engines, options, tags):
    assert change(http, "/sleep", options | {"level": 9}).status_code == 400
    assert tracked(http) == true_tags(engines) == []
    change(http, "/sleep", {}).raise_for_status()
    assert change(http, "/wakeup", options | {"unknown": 1}).status_code == 400
    assert tracked(http) == true_tags(engines) == ALL


@each_way
def test_a_cancellation_leaves_the_tags_true(http, engines, options, tags):
    def hang_up_on(route):
        before, processes = tracked(http), engine_processes()
        for process in processes:
            process.suspend()
        try:
            with pytest.raises(httpx.ReadTimeout):
                change(http, route, options, timeout=0.5)
            assert tracked(http) == before
        finally:
            for process in processes:
                process.resume()

    hang_up_on("/sleep")
    wait_until(lambda: tracked(http) == tags == true_tags(engines[:1]) == true_tags(engines[1:]))
    change(http, "/sleep", {}).raise_for_status()
    hang_up_on("/wakeup")
    wait_until(lambda: tracked(http) == true_tags(engines) == others(tags))


def test_openais_client_gets_the_engines_image(http, engines):
    fields = {"prompt": "a red circle", "seed": 3}
    direct = engines[0].post("/v1/images/generations", **fields, response_format="b64_json")
    openai = OpenAI(base_url=f"{http.base_url}/v1", api_key=KEY, max_retries=0)
    assert [model.id for model in openai.models.list()] == ["demo"]
    assert openai.models.retrieve("demo").id == "demo"
    # Each engine makes one, and is found again by its address.
    for _ in range(2):
        made = openai.images.generate(
            prompt="a red circle", extra_body=fields, response_format="url"
        )
        assert http.get(made.data[0].url).content == base64.b64decode(direct["data"][0]["b64_json"])


def test_a_key_from_a_variable_or_a_file_never_leaves_the_ingress_open(monkeypatch, tmp_path):
    (file := tmp_path / "options.toml").write_text(f'api_key = "{KEY}"')
    with pytest.raises(rollflow.errors.InvalidRequest, match="ROLLFLOW_API_KEY"):
        application("demo", config=file)
    monkeypatch.setenv("ROLLFLOW_API_KEY", KEY)
    assert application("demo")._bound_deployment.init_args[1] == KEY


def test_urls_name_the_host_that_a_proxy_forwards(http):
    fields = {"prompt": "a", "num_inference_steps": 1, "response_format": "url"}
    reply = http.post("/v1/images/generations", json=fields, headers={"X-Forwarded-Host": "a.test"})
    assert reply.json()["data"][0]["url"].startswith("http://a.test/")


@pytest.mark.parametrize(
    "size", [{"tp": 2}, {"sp_degree": 2}, {"ulysses_degree": 2}, {"enable_cfg_parallel": True}]
)
def test_every_spelling_of_a_size_reserves_its_ranks(size):
    assert resources_of(normalized(size)) == {"CPU": 2}


def test_bad_calls_are_refused(http, engines):
    assert http.get("/v1/models", headers={"Authorization": "Bearer other"}).status_code == 401
    assert http.post("/update_weights_from_disk", json={}).status_code == 404
    for page in ({"origin": "http://page.example"}, {"sec-fetch-site": "cross-site"}):
        assert http.post("/v1/images/generations", json={}, headers=page).status_code == 403
    assert http.post("/sleep", json={"model": "other"}).status_code == 404
    assert http.post("/sleep", json={"tags": ["weights"]}).status_code == 400
    assert change(http, "/sleep", {"tags": ["wieghts"]}).status_code == 400
    assert http.post("/v1/images/generations", json={"prompt": 1}).status_code == 400
    assert tracked(http) == []


def test_a_caller_that_hangs_up_ends_its_work(http, engines):
    fields = {"prompt": "a red circle", "n": 10, "num_inference_steps": 1000}
    with ThreadPoolExecutor() as pool:
        calls = [
            pool.submit(http.post, "/v1/images/generations", json=fields, timeout=3)
            for _ in engines
        ]
        for engine in engines:
            wait_until_busy(engine)
        assert all(isinstance(call.exception(), httpx.ReadTimeout) for call in calls)
    loads = lambda: [engine.get("/v1/loads")["loads"][0] for engine in engines]  # noqa: E731
    wait_until(lambda: not any(load["num_running_reqs"] for load in loads()), 10)


def test_a_mistyped_option_warns_the_driver():
    with pytest.warns(UserWarning, match="did you mean `enable_lora`"):
        application("demo", enable_lorra=True)


def test_dead_engines_are_replaced_but_take_no_memory_until_the_wake(http):
    def can_draw():
        fields = {"prompt": "a", "num_inference_steps": 1}
        return http.post("/v1/images/generations", json=fields).status_code

    change(http, "/sleep", {}).raise_for_status()
    dead = engine_processes()
    replicas = [process.parent() for process in dead]
    # One loses its engine, and the other its whole replica.
    os.kill(dead[0].pid, signal.SIGKILL)
    os.kill(replicas[1].pid, signal.SIGKILL)
    wait_until(lambda: not any(process.is_running() for process in replicas), 90)
    wait_until(lambda: all(http.get("/v1/models").is_success for _ in range(2)), 60)
    assert tracked(http) == ALL and can_draw() == 409 and not engine_processes()
    assert change(http, "/sleep", {"level": 9}).status_code == 400
    change(http, "/wakeup", {"tags": ["weights"]}).raise_for_status()
    assert tracked(http) == others(["weights"]) and not engine_processes()
    change(http, "/wakeup", {}).raise_for_status()
    assert tracked(http) == [] and len(engine_processes()) == 2
    assert [can_draw(), can_draw()] == [200, 200]
