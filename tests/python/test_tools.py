"""Tool calls and reasoning through OpenAI's client, with Qwen's and Llama's own templates.

The weights are random, so a test that needs a certain answer spells it out as a grammar.
"""

import contextlib
import json
import os
import shutil
from pathlib import Path

import openai
import pydantic
import pytest
from conftest import BINARY
from transformers import AutoTokenizer

from tools.records import twins
from tools.serving import post, serving

ASK = [{"role": "user", "content": "Add them."}]
QWEN_CALL = '<tool_call>\n{"name": "Add", "arguments": {"a": 1, "b": 2}}\n</tool_call>'
TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")


class Add(pydantic.BaseModel):
    a: int = pydantic.Field(ge=0, le=9)
    b: int = pydantic.Field(ge=0, le=9)


class Wait(pydantic.BaseModel):
    long: bool


STRICT = [openai.pydantic_function_tool(Add), openai.pydantic_function_tool(Wait)]
LOOSE = [{"type": "function", "function": tool["function"] | {"strict": False}} for tool in STRICT]


class Chat:
    def __init__(self, served, folder):
        self.served = served
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        client = openai.OpenAI(base_url=f"{served.url}/v1", api_key="unused", max_retries=0)
        self.completions = client.chat.completions
        self.model = client.models.list().data[0].id

    def fields(self, messages=ASK, favoured=(), **extra):
        """`favoured` tokens are taken wherever they are allowed, the first one most of all."""
        ids = self.tokenizer.convert_tokens_to_ids(list(favoured))
        bias = {str(token): 100 - 30 * rank for rank, token in enumerate(ids)}
        extra = {"seed": 0, "max_tokens": 400, "logit_bias": bias, "return_token_ids": True} | extra
        return {"model": self.model, "messages": messages, "extra_body": extra}

    def ask(self, *arguments, **keywords):
        """Also checks that a stream adds up to the same."""
        fields = self.fields(*arguments, **keywords)
        choice = self.completions.create(**fields).choices[0]
        deltas = [chunk.choices[0] for chunk in self.completions.create(**fields, stream=True)]
        assert deltas[-1].finish_reason == choice.finish_reason
        for part in ("content", "reasoning_content"):
            streamed = "".join(getattr(each.delta, part, None) or "" for each in deltas)
            assert streamed == (getattr(choice.message, part, None) or "")
        calls = [call for each in deltas for call in each.delta.tool_calls or []]
        assert [(call.index, call.function.name, call.function.arguments) for call in calls] == [
            (index, call.function.name, call.function.arguments)
            for index, call in enumerate(choice.message.tool_calls or [])
        ]
        return choice


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    if "ROLLFLOW_TOKENIZERS" not in os.environ and "CI" not in os.environ:
        pytest.skip("ROLLFLOW_TOKENIZERS is not set (see docs/development.md)")
    twin = twins.build("qwen3", tmp_path_factory.mktemp("twin"))
    config = json.loads((twin / "config.json").read_text())
    config |= {"rope_scaling": None, "max_position_embeddings": 4096}
    (twin / "config.json").write_text(json.dumps(config))
    started = {}

    def start(template, *flags, opens_reasoning=False, has_special_tags=False):
        key = (template, flags, opens_reasoning, has_special_tags)
        if key not in started:
            folder = shutil.copytree(twin, tmp_path_factory.mktemp("chat") / "model")
            text = (Path(os.environ["ROLLFLOW_TOKENIZERS"]) / f"{template}.jinja").read_text()
            text += "{{ '<think>\\n' }}" * opens_reasoning
            (folder / "chat_template.jinja").write_text(text)
            settings = json.loads((folder / "tokenizer_config.json").read_text())
            for token in settings["added_tokens_decoder"].values():
                token["special"] |= has_special_tags and token["content"] in TAGS
            (folder / "tokenizer_config.json").write_text(json.dumps(settings))
            served = stack.enter_context(serving(BINARY, "--model", folder, *flags))
            started[key] = Chat(served, folder)
        return started[key]

    with contextlib.ExitStack() as stack:
        yield start


def spelling(text):
    return f"root ::= {json.dumps(text)}"


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "llama3_1"])
def test_a_loop_of_tool_calls_is_rendered_as_transformers_renders_it(chat, template):
    model = chat(template)
    messages, plain, ids = list(ASK), list(ASK), set()
    named = {"type": "function", "function": {"name": "Add"}}
    for tool_choice in ("required", named, "required"):
        fields = model.fields(messages, parallel_tool_calls=False, seed=len(messages))
        fields["extra_body"]["chat_template_kwargs"] = thinking = {"enable_thinking": False}
        choice = model.completions.parse(**fields, tools=STRICT, tool_choice=tool_choice).choices[0]
        expected = model.tokenizer.apply_chat_template(
            plain, tools=STRICT, add_generation_prompt=True, **thinking
        )
        assert choice.prompt_token_ids == expected.input_ids
        [call] = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        assert isinstance(
            call.function.parsed_arguments, Add if tool_choice == named else Add | Wait
        )
        ids.add(call.id)
        result = {"role": "tool", "tool_call_id": call.id, "content": "3"}
        messages += [choice.message, result]
        function = {"name": call.function.name, "arguments": json.loads(call.function.arguments)}
        plain += [
            {"role": "assistant", "content": "", "tool_calls": [{"function": function}]},
            result,
        ]
    assert len(ids) == 3
    last = model.ask(
        messages,
        tools=STRICT,
        tool_choice="none",
        ebnf=spelling("It is 3."),
        chat_template_kwargs=thinking,
    )
    assert (last.finish_reason, last.message.tool_calls) == ("stop", None)


def test_qwens_reasoning_text_and_calls_are_told_apart(chat):
    model = chat("qwen3", opens_reasoning=True)
    answer = spelling(f"Adding é.\n{QWEN_CALL}\n{QWEN_CALL}")
    choice = model.ask(favoured=["</think>", "A"], tools=LOOSE, ebnf=answer)
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Adding é.")
    calls = choice.message.tool_calls
    assert [json.loads(call.function.arguments) for call in calls] == [{"a": 1, "b": 2}] * 2
    assert calls[0].id != calls[1].id


@pytest.mark.parametrize("has_special_tags", [False, True])
def test_a_schema_holds_from_the_end_of_the_reasoning(chat, has_special_tags):
    model = chat("qwen3", has_special_tags=has_special_tags)
    ids = model.tokenizer.convert_tokens_to_ids(["<think>", "x", "</think>"])
    # The penalty makes each of the three lose to the next, once it has been taken.
    fields = model.fields(frequency_penalty=2, presence_penalty=2, temperature=0)
    fields["extra_body"]["logit_bias"] = dict(zip(map(str, ids), (100, 90, 70), strict=True))
    choice = model.completions.parse(**fields, response_format=Add).choices[0]
    text = model.tokenizer.decode(choice.token_ids[:-1])
    thoughts, answer = text.removeprefix("<think>").split("</think>")
    assert "x" in thoughts and choice.message.reasoning_content == thoughts
    assert choice.message.parsed == Add.model_validate_json(answer)


def test_reasoning_stays_in_the_content_when_asked(chat):
    fields = {"favoured": ["<think>"], "max_tokens": 3}
    apart = chat("qwen3").ask(**fields).message
    assert (apart.reasoning_content, apart.content) == ("<think>" * 2, "")
    for message in (
        chat("qwen3").ask(**fields, separate_reasoning=False).message,
        chat("qwen3").ask(**fields, chat_template_kwargs={"enable_thinking": False}).message,
        chat("qwen3", "--reasoning-parser", "none").ask(**fields).message,
        chat("qwen2_5").ask(**fields).message,
    ):
        assert message.content == "<think>" * 3 and not hasattr(message, "reasoning_content")


@pytest.mark.parametrize("has_special_tags", [False, True])
def test_a_strict_tool_is_called_rightly_once_the_model_opens_a_call(chat, has_special_tags):
    model = chat("qwen3", has_special_tags=has_special_tags)
    choice = model.ask(
        favoured=["<tool_call>", "<|im_end|>"], tools=STRICT[:1], parallel_tool_calls=False
    )
    [call] = choice.message.tool_calls
    assert Add.model_validate_json(call.function.arguments) and choice.finish_reason == "tool_calls"
    free = model.ask(favoured=["a"], tools=STRICT, max_tokens=5)
    assert (free.message.content, free.finish_reason) == ("aaaaa", "length")


def test_an_answer_that_is_no_call_stays_text(chat):
    loose = chat("qwen2_5").ask(favoured=["<tool_call>"], tools=LOOSE, max_tokens=2)
    assert (loose.message.content, loose.message.tool_calls) == ("<tool_call>" * 2, None)
    cut = chat("llama3_1").ask(tools=STRICT, tool_choice="required", max_tokens=4)
    assert cut.finish_reason == "length" and '{"name": "'.startswith(cut.message.content)


def test_nothing_that_a_chat_asks_for_is_dropped(chat):
    model = chat("qwen3")
    turns = [{"role": "system", "content": "Be brief."}, *ASK]
    fields = model.fields([turns[0] | {"role": "developer"}, *ASK], enable_thinking=False)
    wanted = {"type": "json_object", "schema": {"const": [1]}}
    choice = model.completions.create(**fields, response_format=wanted).choices[0]
    expected = model.tokenizer.apply_chat_template(
        turns, add_generation_prompt=True, enable_thinking=False
    )
    assert (choice.prompt_token_ids, json.loads(choice.message.content)) == (
        expected.input_ids,
        [1],
    )
    with pytest.raises(openai.BadRequestError, match="role `human`"):
        model.ask([ASK[0] | {"role": "human"}])


def test_tokenize_counts_the_tools(chat):
    model = chat("qwen2_5")
    expected = model.tokenizer.apply_chat_template(ASK, tools=STRICT, add_generation_prompt=True)
    assert (
        post(model.served, "/tokenize", messages=ASK, tools=STRICT)["tokens"] == expected.input_ids
    )


def test_wrong_tools_are_refused_with_the_cause(chat):
    unique = {"name": "f", "parameters": {"properties": {"a": {"uniqueItems": True}}}}
    for fields, param, cause in [
        ({"tools": [{"type": "web_search"}]}, "tools", "not `function`"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools", "name"),
        ({"tools": STRICT * 2}, "tools", "`Add` twice"),
        ({"tools": [{"type": "function", "function": unique | {"strict": True}}]}, "tools", "uniq"),
        ({"tools": STRICT, "tool_choice": {"function": {"name": "f"}}}, "tool_choice", "not in"),
        ({"tools": STRICT, "tool_choice": "any"}, "tool_choice", '"required"'),
        ({"response_format": {"type": "json_object"}, "regex": "a"}, "response_format", "beside"),
    ]:
        reply = chat("qwen3").served.http.post(
            "/v1/chat/completions", json={"messages": ASK} | fields
        )
        assert reply.json()["error"]["param"] == param and cause in reply.json()["error"]["message"]
