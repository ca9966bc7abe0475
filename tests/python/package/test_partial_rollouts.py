"""Parts of a rollout give the bits of the whole: ranges of steps, windows, streams and stages."""

import asyncio
import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import rollflow
from examples.replay_in_pytorch import denoisers
from rollflow import Trajectory, errors
from rollflow.torch._scores import Scorer
from tools.records import twins
from tools.serving import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:.*was truncated")
PROMPTS = ["a red circle", "a blue square", "a red circle"]
FIELDS = {"steps": 6, "samples_per_prompt": 2, "seed": 0, "width": 32, "height": 32}
SDE = {"sde": {"steps": [1, 3, 4]}, "outputs": ["pixels", "means", "velocities"]}
WINDOWS = [[0, 1], [3, 4], [1, 3]]
RANDOM = np.random.default_rng(0)


@pytest.fixture(scope="module")
def engine():
    with rollflow.Engine() as running:
        yield running


def contents(group):
    request = {name: value for name, value in group.info["request"].items() if name != "id"}
    return request, {name: (x.shape, x.tobytes()) for name, x in group.tensors.items()}


def assert_parts_equal_the_whole(engine, prompts, cuts, **fields):
    whole = engine.rollout(prompts, **fields)
    parts = [engine.rollout(prompts, **fields, stop_step=cuts[0])]
    for start, stop in itertools.pairwise([*cuts, None]):
        again = {
            "start_step": start,
            "stop_step": stop,
            "initial_latents": parts[-1].latents[:, -1],
        }
        parts.append(engine.rollout(**fields | parts[-1].request | again))
    for name in {"log_probs", "means", "velocities"} & whole.tensors.keys():
        assert np.array_equal(
            np.concatenate([p.tensors[name] for p in parts], 1), whole.tensors[name]
        )
    for part in parts:
        assert np.array_equal(part.latents, whole.latents[:, part.positions - whole.positions[0]])
    assert np.array_equal(parts[-1].pixels, whole.pixels)
    return whole, parts


@pytest.mark.parametrize(
    "more",
    [
        {"shared_noise": True, "latent_dtype": "bf16"},
        {"step_seeds": RANDOM.integers(0, 99, (6, 3)), "skip_layer_guidance": {"layers": [1]}},
        {"step_noise": RANDOM.standard_normal((6, 3, 4, 8, 8), "f4")},
        {"image": RANDOM.integers(0, 256, (3, 32, 32, 3), "u1"), "strength": 0.7},
    ],
)
def test_stopping_and_resuming_changes_no_bit(engine, more, tmp_path):
    whole, parts = assert_parts_equal_the_whole(engine, PROMPTS, [2, 3], **FIELDS | SDE | more)
    assert [part.sde_steps.tolist() for part in parts] == [[1], [], [3, 4]]
    assert (
        sum(part.info["denoiser_evaluations"] for part in parts)
        == whole.info["denoiser_evaluations"]
    )
    parts[2].save(tmp_path / "part")
    assert engine.replay(Trajectory.load(tmp_path / "part")[[4, 1]]).drift.max == 0


@pytest.mark.parametrize(
    "name",
    ["sd3-medium", "flux.1-dev", "klein-4b", "qwen-image", "wan2.2-i2v-a14b", "wan2.2-ti2v-5b"],
)
def test_every_family_encodes_decodes_and_resumes_with_the_same_bits(name, tmp_path):
    folder = twins.build(name, tmp_path)
    size = {"width": 64, "height": 32, "frames": 5 if name.startswith("wan") else 1}
    size["max_sequence_length"] = 8
    has_image = name.startswith(("wan", "klein"))
    image = {"image": RANDOM.integers(0, 256, (2, 32, 64, 3), "u1")} if has_image else {}
    fields = FIELDS | size | SDE | {"cfg_scale": 3, "negative_prompts": ["", "blurry"]}
    with rollflow.Engine(folder) as engine:
        whole, _ = assert_parts_equal_the_whole(engine, PROMPTS[:2], [3], **fields, **image)
        conditions = engine.encode(PROMPTS[:2], **size, **image)
        negative = engine.encode(["", "blurry"], max_sequence_length=8)
        again = engine.rollout(conditions=conditions, negative=negative, **fields)
        assert np.array_equal(again.latents, whole.latents)
        assert np.array_equal(engine.decode(whole.latents[:, -1], **image), whole.pixels)
        assert np.array_equal(
            engine.decode(whole.latents[:, -1], conditions=conditions), whole.pixels
        )
    with torch.no_grad():
        expected = Scorer(again, denoisers(folder)).velocity(torch.tensor([0, 2, 3, 5]))
    assert np.abs(whole.velocities[range(4), [0, 2, 3, 5]] - expected.numpy()).max() <= 2e-4


@pytest.mark.parametrize("fields", [{"solver": "unipc", "keep": [1, 2, 5]}, SDE | {"keep": []}])
def test_a_replay_gives_the_velocities_between_kept_positions(engine, fields):
    group = engine.rollout(PROMPTS, **FIELDS | fields | {"outputs": ["velocities"]})
    assert group.velocity_steps.tolist() == ([1, 5] if "solver" in fields else [1, 2, 3, 4, 5])
    replay = engine.replay(group, outputs=["velocities"])
    assert np.array_equal(replay.velocities, group.velocities) and replay.drift.max == 0
    assert np.array_equal(replay.velocity_steps, group.velocity_steps)


@pytest.mark.parametrize("more", [{"keep": [], "seeds": [1, 2] * 3}, {"teacache": 1e6}])
def test_each_prompt_has_what_its_window_gives_alone(engine, more, tmp_path):
    fields = {"outputs": ["pixels", "means"], "seeds": list(range(6)), "seed": None} | more
    group = engine.rollout(PROMPTS, **FIELDS | fields, sde={"steps": WINDOWS})
    assert group.sde_steps.tolist() == WINDOWS
    for index, window in enumerate(WINDOWS):
        part = group[2 * index : 2 * index + 2]
        alone = engine.rollout(**part.request | {"sde": {"steps": window}})
        for name in ("latents", "log_probs", "means", "pixels"):
            assert np.array_equal(part.tensors[name], alone.tensors[name])
        assert np.array_equal(part.step_std[0], alone.step_std)
    Trajectory.concat([group[[5, 2]], group[0]]).save(tmp_path / "joined")
    joined = Trajectory.load(tmp_path / "joined")
    assert joined.sde_steps.tolist() == WINDOWS[::-1]
    replay = engine.replay(joined)
    assert replay.drift.max == 0 and replay.info["denoiser_evaluations"] == 3 * 2 * 2


def test_a_stream_has_the_groups_of_a_plain_rollout(engine):
    fields = FIELDS | {"sde": {"steps": WINDOWS}, "keep": [], "shared_noise": True}
    fields |= {"conditions": engine.encode(PROMPTS), "negative_prompts": ["a", "b", "c"]}
    fields["step_noise"] = RANDOM.standard_normal((6, 2, 4, 8, 8), "f4")
    whole = engine.rollout(**fields)
    expected = {index: contents(whole[2 * index : 2 * index + 2]) for index in range(3)}
    assert {index: contents(group) for index, group in engine.stream(**fields)} == expected

    async def collect():
        return {index: contents(group) async for index, group in engine.aio.stream(**fields)}

    assert asyncio.run(collect()) == expected


@pytest.mark.parametrize("twin", ["qwen3"], indirect=True)
def test_a_language_model_streams_through_a_queue_of_one(twin):
    fields = {"input_ids": [[5, 9], [7], [300]], "samples_per_prompt": 2, "seed": 0, "priority": 1}
    with rollflow.Engine(twin, max_queued_requests=1) as engine:
        whole = engine.rollout(**fields, max_new_tokens=16)
        groups = dict(engine.stream(**fields, max_new_tokens=16))
        with pytest.raises(errors.InvalidRequest, match="language model"):
            engine.encode("a")
    assert contents(Trajectory.concat(groups[index] for index in range(3)))[1] == contents(whole)[1]


def load(engine):
    loads = engine.get("/get_load")
    return sum(entry["num_reqs"] for entry in loads)


def test_a_stream_begins_early_and_ends_with_its_reader_or_an_error(engine):
    long = {"prompts": [str(number) for number in range(500)], "samples_per_prompt": 32, "steps": 1}
    stream = engine.stream(**long, outputs=[])
    assert next(stream)[0] < 8
    stream.close()
    wait_until(lambda: load(engine) == 0)
    time.sleep(0.2)
    assert load(engine) == 0
    stream = engine.stream(**long, outputs=[], id="long")
    next(stream)
    engine.post("/abort_request", rid="long")
    with pytest.raises(errors.WrongState, match="abort"):
        list(stream)


@pytest.mark.parametrize("twin", ["sd3.5-medium", "qwen3"], indirect=True)
def test_a_higher_priority_finishes_first(twin):
    # Each fills a batch, and the urgent one has more to do.
    if twin.name == "qwen3":
        fields = {"input_ids": [[5]], "samples_per_prompt": 256, "ignore_eos": True}
        lengths = [{"max_new_tokens": 12}, {"max_new_tokens": 16}]
    else:
        fields = {
            "prompts": "a",
            "samples_per_prompt": 16,
            "width": 32,
            "height": 32,
            "outputs": [],
        }
        lengths = [{"steps": 3}, {"steps": 5}]
    finished = []
    with (
        rollflow.Engine(twin, memory_budget_bytes=64 << 20) as engine,
        ThreadPoolExecutor() as pool,
    ):

        def run(priority):
            engine.rollout(**fields | lengths[priority], priority=priority)
            finished.append(priority)

        engine.post("/pause_generation")
        for priority in (0, 1):
            pool.submit(run, priority)
            wait_until(lambda priority=priority: load(engine) == priority + 1)
        engine.post("/continue_generation")
    assert finished == [1, 0]


LATENTS = np.zeros((1, 4, 8, 8), "f4")


@pytest.mark.parametrize(
    ("method", "fields", "param", "words"),
    [
        ("rollout", {"start_step": 2}, "start_step", "initial_latents"),
        ("rollout", {"start_step": 6}, "start_step", "from 0 to 5"),
        ("rollout", {"stop_step": 0}, "stop_step", "from 1 to 6"),
        ("rollout", {"start_step": 3, "stop_step": 3}, "stop_step", "from 4 to 6"),
        ("resume", {"solver": "dpm2"}, "solver", "state from step to step"),
        ("resume", {"teacache": 0.1}, "teacache", "start_step"),
        ("rollout", {"sde": {"steps": [[1], [2]]}}, "sde.steps", "2 lists for 3 prompts"),
        ("rollout", {"sde": {"steps": [[1], [2], []]}}, "sde.steps", "one length"),
        ("rollout", {"sde": {"steps": [[1], [2], [6]]}}, "sde.steps", "has 6"),
        ("rollout", {"sde": {"steps": [1, [2]]}}, "sde.steps", "a list of steps"),
        ("rollout", {"sde": {"steps": WINDOWS}, "stop_step": 2}, "sde.steps", "as many steps"),
        ("rollout", {"keep": [], "outputs": ["velocities"]}, "outputs", "both ends"),
        ("rollout", {"stream": True}, "stream", "method"),
        ("stream", {"steps": 0}, "steps", "from 1"),
        ("stream", {"lora": "absent"}, "lora", "absent"),
        ("encode", {"steps": 4}, "steps", "does not apply to encoding"),
        ("encode", {"latents": LATENTS}, "latents", "only images"),
        ("decode", {"latents": LATENTS[0]}, "latents", r"\[samples, 4, height, width\]"),
        ("decode", {"latents": LATENTS[..., :7]}, "latents", "cannot make 28x32"),
        ("decode", {"latents": LATENTS + np.nan}, "latents", "NaN"),
        ("decode", {"latents": LATENTS, "width": 32}, "width", "does not apply to decoding"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(engine, method, fields, param, words):
    resumed = {"start_step": 2, "initial_latents": LATENTS.repeat(3, 0)}
    calls = {
        "rollout": lambda: engine.rollout(PROMPTS, **FIELDS | fields),
        "resume": lambda: engine.rollout(PROMPTS, **FIELDS | resumed | fields),
        "stream": lambda: list(engine.stream(PROMPTS, **FIELDS | fields)),
        "encode": lambda: engine.encode(PROMPTS, **fields),
        "decode": lambda: engine.decode(**fields),
    }
    with pytest.raises(errors.RollflowError, match=words) as raised:
        calls[method]()
    assert raised.value.param == param


def test_the_streams_frames_are_as_documented(server, tmp_path):
    reply = server.http.post("/v1/rollouts", json=FIELDS | {"prompts": PROMPTS, "stream": True})
    assert reply.headers["content-type"] == "application/x-rollflow-stream"
    rest = reply.content
    prompts = {}
    while rest:
        text, rest = rest.split(b"\n", 1)
        line = json.loads(text)
        (tmp_path / "group").write_bytes(rest[: line["bytes"]])
        prompts[line["index"], line["count"]] = Trajectory.load(tmp_path / "group").request[
            "prompts"
        ]
        rest = rest[line["bytes"] :]
    assert prompts == {(index, 3): [prompt] for index, prompt in enumerate(PROMPTS)}
