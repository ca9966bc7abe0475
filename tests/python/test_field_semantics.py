"""A field has one meaning, and on a compatible route that of SGLang or OpenAI."""

import json
import shutil

import pytest
import torch
from conftest import BINARY
from safetensors.torch import load
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.generation import RepetitionPenaltyLogitsProcessor

import rollflow
from tools.adapters import PEFT_CONFIG, random_lora
from tools.records import twins
from tools.serving import header, message, post, replay_drift, serving

PROMPT = [7 * index % 400 for index in range(60)]
ASK = [{"role": "user", "content": "a"}]
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.content }}"
TEMPLATE += "{{ m.tool_calls | default('') }}<|im_end|>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<|im_start|>{% endif %}{{ extra }}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = twins.build("qwen3", tmp_path_factory.mktemp("language"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def text(folder):
    with serving(BINARY, "--model", str(folder), "--enable-lora") as served:
        yield served


@pytest.fixture(scope="module")
def model(folder):
    with torch.no_grad():
        yield AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def greedy(served, **fields):
    """The tokens from each route that takes ids."""
    common = {"temperature": 0} | fields
    params = common | {"max_new_tokens": 12}
    openai = common | {"max_tokens": 12, "return_token_ids": True}
    native = served.http.post("/v1/rollouts", json=params | {"input_ids": [PROMPT]})
    sglang = post(served, "/generate", input_ids=PROMPT, sampling_params=params)
    completion = post(served, "/v1/completions", prompt=PROMPT, **openai)
    chat = post(served, "/v1/chat/completions", messages=ASK, input_ids=PROMPT, **openai)
    return {
        "generate": sglang["output_ids"],
        "completions": completion["choices"][0]["token_ids"],
        "chat": chat["choices"][0]["token_ids"],
        "native": load(native.raise_for_status().content)["tokens"][0].tolist(),
    }


def generated(model, **options):
    ids = model.generate(torch.tensor([PROMPT]), max_new_tokens=12, do_sample=False, **options)
    return ids[0, len(PROMPT) :].tolist()


def test_the_repetition_penalty_counts_the_completion_on_sglangs_routes(text, model):
    penalty = RepetitionPenaltyLogitsProcessor(0.5, prompt_ignore_length=len(PROMPT))
    completion_only = generated(model, logits_processor=[penalty])
    with_prompt = generated(model, repetition_penalty=0.5)
    assert completion_only != with_prompt
    made = greedy(text, repetition_penalty=0.5)
    assert made.pop("native") == with_prompt and list(made.values()) == [completion_only] * 3
    for flag, expected in [(True, with_prompt), (False, completion_only)]:
        made = greedy(text, repetition_penalty=0.5, penalize_prompt=flag)
        assert list(made.values()) == [expected] * 4


def test_a_checkpoints_generation_config_is_obeyed_or_refused(start, text, folder, model, tmp_path):
    def served_with(**config):
        changed = shutil.copytree(folder, tmp_path / str(len(list(tmp_path.iterdir()))))
        (changed / "generation_config.json").write_text(json.dumps(config))
        return start(f"--model {changed}")

    plain = generated(model)
    first = generated(model, begin_suppress_tokens=plain[:1])
    config = {"begin_suppress_tokens": plain[:1], "suppress_tokens": first[1:2]}
    config["bad_words_ids"] = [generated(model, **config)[3:4]]
    served = served_with(**config)
    assert list(greedy(served).values()) == [generated(model, **config)] * 4
    unsuppressed = greedy(served, suppress_tokens=[], begin_suppress_tokens=[])
    assert list(unsuppressed.values()) == [plain] * 4
    # A trajectory that was made without them is replayed without them.
    request = {"input_ids": [PROMPT], "temperature": 0, "max_new_tokens": 12}
    for maker in (text, served):
        trajectory = maker.http.post("/v1/rollouts", json=request).content
        assert replay_drift(served, trajectory) == 0

    chat = {"messages": ASK, "input_ids": PROMPT, "return_token_ids": True}
    for length in ({"max_new_tokens": 12}, {"max_length": len(PROMPT) + 12}):
        served = served_with(do_sample=False, repetition_penalty=0.5, num_beams=1, **length)
        tokens = post(served, "/v1/chat/completions", **chat)["choices"][0]["token_ids"]
        assert tokens == generated(model, repetition_penalty=0.5)
    reply = post(served, "/v1/chat/completions", **chat, penalize_prompt=False)
    penalty = RepetitionPenaltyLogitsProcessor(0.5, prompt_ignore_length=len(PROMPT))
    assert reply["choices"][0]["token_ids"] == generated(model, logits_processor=[penalty])
    for key, value in [("num_beams", 4), ("no_repeat_ngram_size", 2), ("bad_words_ids", [[1, 2]])]:
        reply = served_with(**{key: value}).http.post("/v1/chat/completions", json=chat)
        assert reply.status_code == 400 and key in reply.text


def test_numbers_and_an_open_turn_reach_the_template_on_every_route(text, folder):
    call = {"name": "set", "arguments": {"celsius": 20.0, "eps": 1e-07}}
    turns = [*ASK, {"role": "assistant", "content": "It is", "tool_calls": [call]}]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    forms = [
        ({"chat_template_kwargs": {"extra": 2.0}}, {"add_generation_prompt": True, "extra": 2.0}),
        (
            {"chat_template_kwargs": {"continue_final_message": True}},
            {"continue_final_message": True},
        ),
        ({"continue_final_message": True}, {"continue_final_message": True}),
    ]
    for fields, options in forms:
        expected = tokenizer.apply_chat_template(turns, **options).input_ids
        assert post(text, "/tokenize", messages=turns, **fields)["tokens"] == expected
        # A whole number as a float takes the lenient way through the parser.
        for count in (1, 1.0):
            chat = {"messages": turns, "max_tokens": count, "return_token_ids": True} | fields
            choice = post(text, "/v1/chat/completions", **chat)["choices"][0]
            assert choice["prompt_token_ids"] == expected
            native = text.http.post(
                "/v1/rollouts", json={"messages": [turns], "max_new_tokens": count} | fields
            )
            assert header(native.content)["request"]["input_ids"] == [expected]


def test_a_past_calls_arguments_are_json_text_on_openais_route(text, folder):
    def turns(arguments):
        call = {"type": "function", "function": {"name": "set", "arguments": arguments}}
        return [*ASK, {"role": "assistant", "content": "", "tool_calls": [call]}]

    tokenizer = AutoTokenizer.from_pretrained(folder)
    expected = tokenizer.apply_chat_template(turns({"celsius": 20.0}), add_generation_prompt=True)
    sent = turns('{"celsius":20.0}')
    reply = post(text, "/v1/chat/completions", messages=sent, max_tokens=1, return_token_ids=True)
    assert reply["choices"][0]["prompt_token_ids"] == expected.input_ids
    assert post(text, "/tokenize", messages=sent)["tokens"] == expected.input_ids


def test_flags_that_clients_always_send_are_accepted(text, server):
    flags = {"tool_choice": "auto", "tools": [], "store": True, "modalities": ["text"], "top_k": 0}
    chat = {"messages": ASK, "max_tokens": 1, "seed": -1} | flags
    seeds = {post(text, "/v1/chat/completions", **chat)["choices"][0]["seed"] for _ in range(2)}
    image = {"prompt": "a", "size": "16x16", "num_inference_steps": 1, "safety_identifier": "u"}
    seeds |= {
        post(server, "/v1/images/generations", seed=-1, **image)["data"][0]["seed"]
        for _ in range(2)
    }
    assert len(seeds) == 4
    for asking in (
        {"tool_choice": "required"},
        {"modalities": ["audio"]},
        {"seed": -2},
        {"lora": False},
    ):
        reply = text.http.post("/v1/chat/completions", json=chat | asking)
        assert reply.json()["error"]["param"] in asking


def test_an_empty_list_of_adapters_is_the_base_model_on_every_route(start, folder, model):
    served = start(f"--model {folder} --enable-lora")
    body = message(random_lora({"lm_head": (433, 32)}), peft_config=PEFT_CONFIG)
    served.http.put("/v1/adapters/policy", content=body).raise_for_status()
    base, fields = generated(model), {"temperature": 0, "max_new_tokens": 12}
    assert base not in greedy(served).values()
    reply = post(served, "/generate", input_ids=PROMPT, sampling_params=fields, lora=[])
    assert reply["output_ids"] == base
    ask = {"prompt": PROMPT, "temperature": 0, "max_tokens": 12, "return_token_ids": True}
    assert post(served, "/v1/completions", lora=[], **ask)["choices"][0]["token_ids"] == base
    trajectory = served.http.post(
        "/v1/rollouts", json=fields | {"input_ids": [PROMPT], "lora": []}
    ).content
    assert header(trajectory)["weight_version"] == "0"
    for lora, is_base in [
        ("[]", True),
        ('[{"name": "policy", "scale": 0}]', True),
        ("policy", False),
    ]:
        assert (replay_drift(served, trajectory, lora=lora) == 0) == is_base


@pytest.mark.parametrize("twin", ["klein-4b"], indirect=True)
def test_a_distilled_model_ignores_guidance_scale_as_diffusers_does(start, twin):
    served = start(f"--model {twin}")
    ask = {"prompt": "a", "size": "32x32", "seed": 1, "max_sequence_length": 16}
    plain, ignored, guided = (
        post(served, "/v1/images/generations", **ask, **scale)
        for scale in ({}, {"guidance_scale": 4}, {"true_cfg_scale": 4})
    )
    assert plain["data"] == ignored["data"] != guided["data"]
    assert not plain["warnings"] and "guidance_scale is ignored" in ignored["warnings"][0]


def test_a_true_cfg_scale_below_one_gives_way_to_guidance_scale(server):
    ask = {"prompt": "a", "seed": 1, "num_inference_steps": 2}
    route = "/v1/images/generations"
    both = post(server, route, **ask, guidance_scale=3, true_cfg_scale=-1)
    assert both["data"] == post(server, route, **ask, guidance_scale=3)["data"]
    alone = server.http.post(route, json=ask | {"true_cfg_scale": -1})
    assert (alone.status_code, alone.json()["error"]["param"]) == (400, "true_cfg_scale")


def test_a_server_that_anyone_can_reach_shows_no_path(start, folder):
    served = start(f"--model {folder} --host 0.0.0.0 --state-dir {folder.parent}")
    replies = [served.http.get(route) for route in ("/server_info", "/model_info", "/v1/models")]
    replies.append(served.http.post("/v1/rollouts", json={"input_ids": [[5]], "max_new_tokens": 1}))
    for reply in replies:
        assert str(folder.parent).encode() not in reply.raise_for_status().content
    assert (replies[0].json()["model_path"], replies[0].json()["tp_size"]) == ("qwen3", 1)
    for name in ("qwen3", str(folder)):
        post(served, "/v1/completions", model=name, prompt=[5], max_tokens=1)
    with rollflow.connect(served.url) as client:
        assert client.rollout(["a"], max_new_tokens=1).tokens.shape == (1, 1)
