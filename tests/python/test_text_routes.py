"""The routes for text, through OpenAI's client and in SGLang's shapes."""

import json

import openai
import pytest
from conftest import SMOL
from transformers import AutoTokenizer

from tools.serving import header, post, replay_drift

ASK = [{"role": "user", "content": "Name three colours."}]
EMOJI = "🐈🌕👍🐈🌕👍🐈🌕👍🐈"


@pytest.fixture(scope="module")
def client(smol):
    return openai.OpenAI(base_url=f"{smol.url}/v1", api_key="unused", max_retries=0)


def events(served, **body):
    text = served.http.post("/generate", json=body | {"stream": True}).raise_for_status().text
    *data, last = (line[6:] for line in text.split("\n") if line.startswith("data: "))
    assert last == "[DONE]"
    return list(map(json.loads, data))


def test_a_chat_streams_to_the_same_text_tokens_and_usage(client):
    fields = {"model": SMOL, "messages": ASK, "n": 2, "seed": 3, "max_completion_tokens": 12}
    fields |= {"logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**fields)
    *chunks, last = client.chat.completions.create(
        **fields, stream=True, stream_options={"include_usage": True}
    )
    assert whole.choices[0].message.content != whole.choices[1].message.content
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    for choice in whole.choices:
        deltas = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert deltas[0].delta.role == "assistant"
        assert deltas[-1].finish_reason == choice.finish_reason
        assert "".join(part.delta.content for part in deltas) == choice.message.content
        assert sum((part.logprobs.content for part in deltas[1:]), []) == choice.logprobs.content
        assert len(choice.logprobs.content[0].top_logprobs) == 2


def test_openais_stream_helper_adds_up_every_choice(client):
    fields = {"model": SMOL, "messages": ASK, "n": 2, "max_tokens": 4, "logprobs": True}
    with client.chat.completions.stream(**fields, logit_bias={"2": -100}) as stream:
        stream.until_done()
        choices = stream.current_completion_snapshot.choices
    assert [len(choice.logprobs.content) for choice in choices] == [4, 4]


def test_a_special_token_can_be_a_stop_string(client):
    fields = {"prompt": "hé 😀 x", "stop": "<|im_start|>", "logit_bias": {"1": 100}}
    reply = client.completions.create(model=SMOL, echo=True, logprobs=0, **fields)
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("stop", 1)
    assert reply.choices[0].logprobs.text_offset[-2] == 4


@pytest.mark.parametrize("twin", ["qwen3"], indirect=True)
def test_a_batch_counts_whole_against_the_limits(start, twin):
    body = {"input_ids": [[5]] * 100, "sampling_params": {"max_new_tokens": 100}}
    served = start(f"--model {twin} --max-reply-bytes 1MiB")
    assert served.http.post("/generate", json=body).status_code == 413


def test_a_chat_ends_at_its_end_token(client):
    parts = [
        {"role": "user", "content": [{"type": "text", "text": "What is the capital of France?"}]}
    ]
    reply = client.chat.completions.create(
        model=SMOL, messages=parts, temperature=0, logit_bias={"2": 5}, max_tokens=200
    )
    choice = reply.choices[0]
    assert "Paris" in choice.message.content and "<|" not in choice.message.content
    assert (choice.finish_reason, choice.matched_stop) == ("stop", 2)


def test_completions_echo_score_and_take_batches(client):
    reply = client.completions.create(
        model=SMOL,
        prompt=["One, two,", "A, B,"],
        max_tokens=2,
        temperature=0,
        echo=True,
        logprobs=1,
    )
    assert [choice.text for choice in reply.choices] == ["One, two, three,", "A, B, C,"]
    scores = reply.choices[0].logprobs
    assert "".join(scores.tokens) == "One, two, three," and scores.text_offset[:3] == [0, 3, 4]
    assert scores.token_logprobs[0] is None
    assert scores.top_logprobs[-1] == {",": scores.token_logprobs[-1]}
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (8, 4)


def test_streams_split_no_character_and_show_no_part_of_a_stop(client, smol):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    fields = {"model": SMOL, "prompt": EMOJI, "temperature": 0, "max_tokens": 18}
    whole = client.completions.create(**fields, extra_body={"return_token_ids": True}).choices[0]
    assert "\ufffd" in tokenizer.decode(whole.token_ids[:1])
    assert whole.text == tokenizer.decode(whole.token_ids)
    pieces = [chunk.choices[0].text for chunk in client.completions.create(**fields, stream=True)]
    assert "".join(pieces) == whole.text and not any("\ufffd" in piece for piece in pieces[:-1])

    body = {
        "text": "One, two, three, four,",
        "sampling_params": {"temperature": 0, "stop": ["x, sev", "z"]},
    }
    texts = [event["text"] for event in events(smol, **body)]
    assert texts[-1] == " five, si" and all(texts[-1].startswith(text) for text in texts)
    body["sampling_params"]["no_stop_trim"] = True
    reply = smol.http.post("/generate", json=body).json()
    assert reply["text"] == " five, six, sev"
    assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": "x, sev"}


@pytest.mark.parametrize("twin", ["qwen3"], indirect=True)
def test_incremental_events_add_up_to_the_reply(start, twin):
    served = start(f"--model {twin} --incremental-streaming-output")
    body = {
        "text": ["a", "two cats"],
        "sampling_params": [{"sampling_seed": 1}, {"sampling_seed": 2, "n": 2}],
    }
    streamed = events(served, **body)
    for index, reply in enumerate(served.http.post("/generate", json=body).json()):
        chunks = [event for event in streamed if event["index"] == index]
        assert "".join(event["text"] for event in chunks) == reply["text"]
        assert sum((event["output_ids"] for event in chunks), []) == reply["output_ids"]


def test_the_native_routes_tokenizers_and_status(smol):
    body = {"messages": [ASK], "samples_per_prompt": 3, "max_new_tokens": 9, "temperature": 0.7}
    trajectory = smol.http.post("/v1/rollouts", json=body).raise_for_status().content
    assert len(header(trajectory)["completions"]) == 3
    assert replay_drift(smol, trajectory) == 0
    tokens = smol.http.post("/tokenize", json={"prompt": [EMOJI, "a"]}).json()["tokens"]
    assert post(smol, "/v1/detokenize", tokens=tokens) == {"text": [EMOJI, "a"]}
    assert smol.http.get("/model_info").json()["model_type"] == "llama"
    assert smol.http.get("/health_generate").status_code == 200


def test_what_is_wrong_is_a_400_that_names_it(smol, server):
    def sampling(**fields):
        return {"text": "a", "sampling_params": fields}

    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    wrong = [
        ("/generate", {"text": "a " * 9000}, "text"),
        ("/generate", {"input_ids": [1, 49152], "stream": True}, "input_ids"),
        ("/generate", {"text": "a", "image_data": "data:,"}, "image_data"),
        (
            "/generate",
            {"text": "a", "return_logprob": True, "token_ids_logprob": [99999]},
            "token_ids_logprob",
        ),
        ("/generate", sampling(max_new_tokens=8192), "max_new_tokens"),
        ("/generate", sampling(top_k=0), "top_k"),
        ("/generate", sampling(temperature="hot"), "temperature"),
        ("/generate", sampling(json_schema="{"), "json_schema"),
        ("/generate", sampling(n=0), "n"),
        ("/v1/completions", {"prompt": "a", "top_p": 1.5}, "top_p"),
        ("/v1/chat/completions", {"messages": image}, "messages"),
        ("/v1/chat/completions", {"messages": ASK, "tools": [{"type": "function"}]}, "tools"),
        ("/v1/chat/completions", {"messages": ASK, "max_tokens": 9000}, "max_tokens"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "contnet": "a"}]}, "messages"),
        ("/detokenize", {"tokens": [49152]}, "tokens"),
    ]
    for route, body, field in wrong:
        reply = smol.http.post(route, json=body)
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, field), reply.text
    assert "makes only text" in smol.http.post("/v1/images/generations", json={"prompt": "a"}).text
    assert "makes no text" in server.http.post("/generate", json={"text": "a"}).text
