"""Schemas, regular expressions and EBNF, against transformers, `regex` and Pydantic."""

import enum
import json
import math
import subprocess
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
import regex
import torch
from conftest import BINARY, SMOL
from safetensors.numpy import load
from transformers import AutoModelForCausalLM, AutoTokenizer

from tools.records import twins
from tools.serving import header, post, replay_drift, serving

PROMPT = [5, 9, 9, 31]
PATTERN = r"(red|a small) [a-z]{2,9}( \d+)?\."


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Point(pydantic.BaseModel, extra="forbid"):
    kind: Literal["point"]
    x: int = pydantic.Field(ge=-5, le=300)


class Label(pydantic.BaseModel, extra="forbid"):
    kind: Literal["label"]
    text: str = pydantic.Field(max_length=6)


class Drawing(pydantic.BaseModel, extra="forbid"):
    title: str = pydantic.Field(pattern=r"^[A-Z][a-z]{1,5}$")
    colour: Colour | None
    first: Point | Label = pydantic.Field(discriminator="kind")
    others: list[Point] = pydantic.Field(max_length=2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return twins.build("qwen3", tmp_path_factory.mktemp("twin"))


@pytest.fixture(scope="module")
def served(folder):
    with serving(BINARY, "--model", folder, "--chunked-prefill-size", "16") as running:
        yield running


@pytest.fixture(scope="module")
def tokenizer(folder):
    return AutoTokenizer.from_pretrained(folder)


def rollout(served, **fields):
    fields = {"input_ids": [PROMPT], "seed": 0, "max_new_tokens": 400} | fields
    return served.http.post("/v1/rollouts", json=fields).raise_for_status().content


def texts(trajectory):
    completions = header(trajectory)["completions"]
    assert {completion["finish_reason"]["type"] for completion in completions} == {"stop"}
    return [completion["text"] for completion in completions]


def allowed_tokens(tokenizer, text, is_prefix, is_whole):
    """For grammars of ASCII alone."""
    ordinary = set(range(len(tokenizer))) - set(tokenizer.all_special_ids)
    allowed = {token for token in ordinary if is_prefix(text + tokenizer.decode([token]))}
    return allowed | ({tokenizer.eos_token_id} if is_whole(text) else set())


def checks_of(pattern):
    compiled = regex.compile(pattern, regex.ASCII)
    return (lambda text: compiled.fullmatch(text, partial=True)), compiled.fullmatch


def assert_masks(served, tokenizer, grammar, text, is_prefix, is_whole):
    tokens = [*tokenizer.encode(text), tokenizer.eos_token_id]
    reply = served.http.post("/v1/grammar_masks", json=grammar | {"tokens": tokens})
    masks = np.unpackbits(load(reply.raise_for_status().content)["masks"], 1, bitorder="little")
    assert len(masks) == len(tokens)
    for position, mask in enumerate(masks):
        before = tokenizer.decode(tokens[:position])
        assert set(mask.nonzero()[0]) == allowed_tokens(tokenizer, before, is_prefix, is_whole)


@pytest.mark.usefixtures("no_gradients")
def test_log_probs_are_transformers_over_the_tokens_that_can_still_match(served, folder, tokenizer):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tensors = load(rollout(served, regex=PATTERN, samples_per_prompt=2, temperature=0.7))
    for tokens, log_probs in zip(tensors["tokens"], tensors["log_probs"], strict=True):
        tokens = tokens[tokens >= 0].tolist()
        logits = model(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 :] / 0.7
        for position, token in enumerate(tokens):
            text = tokenizer.decode(tokens[:position])
            allowed = list(allowed_tokens(tokenizer, text, *checks_of(PATTERN)))
            expected = logits[position, token] - logits[position, allowed].logsumexp(0)
            assert token in allowed and math.isclose(log_probs[position], expected, abs_tol=1e-4)
        assert tokens[-1] == tokenizer.eos_token_id


@pytest.mark.parametrize(
    ("ebnf", "pattern", "text"),
    [
        ('root ::= "a"+ "z"{0} "ab" | "\\x62\\u0063"', "a+ab|bc", "aaab"),
        (
            '\ufeff# A list.\r\nroot ::= an-item\r\n  ("," " "? an-item){1,2} # more\r\n'
            'an-item ::=\r\n    [a-c_\\]-]{2}\r\n  | "\\"#" [^\\x00-\\x2f:-\\U0010ffff]* | ""',
            r'(?:[a-c_\]-]{2}|"#[0-9]*|)(?:, ?(?:[a-c_\]-]{2}|"#[0-9]*|)){1,2}',
            ']-, "#12,',
        ),
        ('root ::= "x" rest\nrest ::= ("a"+ "a/" rest)?', "x(a+a/)*", "xaa/aaa/"),
        ('root ::= root "+" term | term\nterm ::= [0-9]{1,}', r"\d+(\+\d+)*", "12+3"),
    ],
)
def test_ebnf_allows_what_its_regular_expression_does(served, tokenizer, ebnf, pattern, text):
    assert_masks(served, tokenizer, {"ebnf": ebnf}, text, *checks_of(pattern))


def test_ebnf_may_recurse(served, tokenizer):
    def depths(text):
        return np.cumsum([0, *({"(": 1, ")": -1}.get(letter, -999) for letter in text)])

    grammar = {"ebnf": 'root ::= ("(" root ")")*'}
    is_prefix, is_whole = (lambda t: depths(t).min() >= 0), (lambda t: depths(t)[-1] == 0)
    assert_masks(served, tokenizer, grammar, "(()(()))()", is_prefix, is_whole)


def test_every_sample_of_random_weights_satisfies_the_schema(served):
    schema = Drawing.model_json_schema()
    found = texts(rollout(served, json_schema=schema, samples_per_prompt=12))
    drawings = [Drawing.model_validate_json(text) for text in found]
    assert {drawing.first.kind for drawing in drawings} == {"point", "label"}
    assert all(list(json.loads(text)) == list(schema["properties"]) for text in found)


@pytest.mark.parametrize("schema", [{}, {"type": "string"}, {"type": "string", "maxLength": 7}])
def test_a_string_may_be_escaped_as_python_escapes_it(served, tokenizer, schema):
    tokens = [*tokenizer.encode(json.dumps('café\n"😀')), tokenizer.eos_token_id]
    body = {"json_schema": schema, "tokens": tokens}
    assert served.http.post("/v1/grammar_masks", json=body).status_code == 200


def test_a_sample_has_its_bits_in_any_batch_and_replays_without_drift(served):
    schema = json.dumps(Drawing.model_json_schema())
    grammars = [{"json_schema": schema}, {"regex": PATTERN}, {"ebnf": 'root ::= [a-f]{40} "é"'}, {}]
    requests = [grammar | {"max_new_tokens": 60, "top_p": 0.9} for grammar in grammars]
    with ThreadPoolExecutor() as pool:
        groups = list(pool.map(lambda r: rollout(served, **r, samples_per_prompt=3), requests))
    for request, group in zip(requests, groups, strict=True):
        recorded = header(group)["request"]
        assert recorded | request == recorded
        alone = load(rollout(served, **request, seeds=recorded["seeds"][2:]))
        for name in ("tokens", "log_probs"):
            assert np.array_equal(alone[name][0], load(group)[name][2])
        assert replay_drift(served, group) == 0


def test_a_retracted_sample_goes_on_under_its_grammar(start, served, folder):
    sampling = {"regex": "[a-f]{150}", "n": 6, "max_new_tokens": 160, "sampling_seed": 0}
    body = {"input_ids": PROMPT, "sampling_params": sampling, "return_logprob": True}
    cramped = post(start(f"--model {folder} --max-total-tokens 448"), "/generate", **body)
    assert any(reply["meta_info"]["num_retractions"] for reply in cramped)
    for reply, roomy in zip(cramped, post(served, "/generate", **body), strict=True):
        assert regex.fullmatch("[a-f]{150}", reply["text"])
        scores = [each["meta_info"]["output_token_logprobs"] for each in (reply, roomy)]
        assert scores[0] == scores[1]


def test_the_command_line_takes_a_grammar_and_replays_it(folder, tmp_path):
    def run(*words):
        done = subprocess.run([BINARY, *words], capture_output=True, text=True, check=True)
        return done.stdout

    flags = ["--model", folder, "--regex", PATTERN]
    assert regex.fullmatch(PATTERN, run("generate", "a", *flags).removesuffix("\n"))
    run("rollout", "--prompt", "a", "-n", "2", "-o", tmp_path / "t.safetensors", *flags)
    assert json.loads(run("replay", tmp_path / "t.safetensors", "--json"))["drift"]["max"] == 0


def test_a_long_chain_of_references_does_not_overflow_the_stack(served):
    chain = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(3500)} | {"3500": {"type": "null"}}
    assert texts(rollout(served, json_schema={"$defs": chain, "$ref": "#/$defs/0"})) == ["null"]


DOUBLING = {"d0": {"type": "string"}} | {
    f"d{n + 1}": {"allOf": [{"anyOf": [{"$ref": f"#/$defs/d{n}"}] * 2}] * 2} for n in range(40)
}


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"json_schema": "{"}, "json_schema", "is not JSON"),
        ({"json_schema": "[]"}, "json_schema", "must be a JSON object"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "json_schema", "uniqueItems"),
        ({"json_schema": {"$ref": "other.json"}}, "json_schema", "other.json"),
        ({"json_schema": {"enum": []}}, "json_schema", "Unsatisfiable"),
        ({"json_schema": {"enum": list(range(40_000))}}, "json_schema", "may have 131072"),
        ({"json_schema": {"$defs": DOUBLING, "$ref": "#/$defs/d40"}}, "json_schema", "too"),
        ({"regex": "a?" * 60_000}, "regex", "too complex"),
        ({"regex": r"[^\s\S]"}, "regex", "no text can complete it"),
        ({"regex": "(a"}, "regex", "unclosed group"),
        ({"regex": "a(?=b)"}, "regex", "look-around"),
        ({"regex": "(" * 5000 + ")" * 5000}, "regex", "nested"),
        ({"regex": "a", "ebnf": 'root ::= "a"'}, "ebnf", "beside regex"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos", "ends at EOS"),
        ({"regex": "ab", "min_new_tokens": 5}, "regex", "min_new_tokens"),
        ({"ebnf": 'start ::= "a"'}, "ebnf", "no rule called root"),
        ({"ebnf": 'root ::= "a"\nb ::= c'}, "ebnf", "c is used but not defined"),
        ({"ebnf": 'root ::= "a"\nb ::= [z-a]'}, "ebnf", "line 2: the range"),
        ({"ebnf": 'root ::= "a'}, "ebnf", "not closed"),
        ({"ebnf": "root ::= " + "(" * 50_000}, "ebnf", "nested 12 deep"),
        ({"ebnf": 'root ::= "a"' + "?" * 50_000}, "ebnf", "nested 12 deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_grammar_that_cannot_be_enforced_is_refused_with_its_cause(served, fields, param, cause):
    reply = served.http.post("/generate", json={"input_ids": PROMPT, "sampling_params": fields})
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, param) and cause in error["message"], error


def test_tokens_that_the_grammar_forbids_are_refused(served, tokenizer):
    body = {"regex": "ab", "tokens": [*tokenizer.encode("a"), *tokenizer.encode("c")]}
    assert "at position 1" in served.http.post("/v1/grammar_masks", json=body).text


def test_openais_parse_gets_a_pydantic_model_from_smollm2(smol):
    class Capital(pydantic.BaseModel):
        city: str
        country: str

    client = openai.OpenAI(base_url=f"{smol.url}/v1", api_key="unused", max_retries=0)
    ask = [{"role": "user", "content": "What is the capital of France? Answer in JSON."}]
    fields = {"model": SMOL, "messages": ask, "temperature": 0, "max_tokens": 60}
    whole = client.chat.completions.parse(**fields, response_format=Capital).choices[0].message
    assert whole.parsed == Capital(city="Paris", country="France")
    with client.chat.completions.stream(**fields, response_format=Capital) as stream:
        assert stream.get_final_completion().choices[0].message.content == whole.content
    wrong = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "colour"}}}
    with pytest.raises(openai.BadRequestError) as raised:
        client.chat.completions.create(**fields, response_format=wrong)
    assert raised.value.param == "response_format"
