"""What transformers makes of our own chat templates, which try one kind of construct each."""

import json
import tempfile
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from tools.records.files import write_json

Message = dict[str, Any]
Call = tuple[list[Message], dict[str, Any]]

USER: Message = {"role": "user", "content": "Hi"}
ARGUMENTS = {"celsius": 20.0, "eps": 1e-07, "items": ["é😀", None, True], "b": {}, "a": [[]]}
CALL = {"type": "function", "function": {"name": "heat", "arguments": ARGUMENTS}}
NUMBERS = [20.0, 1e-07, 1e-4, 9.5e-5, -0.0, 1e15, 1e16, 1.5e300, 0.1, 2**63, -3, True, None]
STRINGS = ["it's", "'\"", "a\\\n\t\x00\x7f", "\xa0\u200b\u2028é\U000e0001", "<&>", ""]
VALUES = [*NUMBERS, *STRINGS, [], {}, NUMBERS, ARGUMENTS]

# Each is printed for each of VALUES as `x`.
OF_ANY_VALUE = [
    "x",
    "[x, (x,), {'k': x}]",
    "x ~ '|' ~ [x]",
    "x | string",
    "x | trim | upper",
    "x | safe",
    "x | replace('e', 0.00001)",
    "[x, 1] | join('; ')",
    "[{'a': {'b': x}}] | join(attribute='a.b')",
    "x | tojson",
    "x | tojson(ensure_ascii=true)",
    "x | tojson(indent=2, sort_keys=true)",
    "x | tojson(indent=0)",
    "x | tojson(true, '\\t', (';', '='), true)",
    "x | tojson(separators=[',', ':'], indent=none)",
    "'%s|%s' % ([x], x)",
    "'{}|{}|{name}'.format([x], x, name='a')",
    "'%s' | format([x])",
    "[x is string, x is sequence, x is iterable, x is mapping, x is number, x is none]",
    "[x is boolean, x is integer, x is float, x is true, x is sameas false, not x]",
    "x | default('d', true)",
]

EXPRESSIONS = [
    "{1: 2, none: 3, 2.5: false} | tojson",
    "[7 % 3, -7 % 3, 7.5 % 2, 7 // 2, 6 / 2, 1 / 3, 2 ** 3, 1 + 2.0, '%05.1f' % 2]",
    "[absent is defined, absent is none, absent is iterable, absent is sequence]",
    "[absent ~ '', absent | length, absent | trim, absent | list, absent | join, 'a' in absent]",
    "[absent | default(1), messages[0].absent is undefined, messages[9] is defined, none.a]",
    "[{}.get('a'), {}.get('a', 1), {'a': none}.get('a', 1), {}.get('a', absent) is defined]",
    "absent.a",
    "absent + 'a'",
    "absent | tojson",
    "'a' + none",
    "none | length",
    "1 | tojson(colour=1)",
    "raise_exception('no')",
    "[' a  b\\n'.split(), 'a b c '.split(none, 1), ' a b c'.rsplit(maxsplit=1), ''.split()]",
    "['a,,b'.split(','), 'a,b,c'.split(',', 1), 'a,b,c'.rsplit(',', 1), 'a,b'.split(sep=',')]",
    "['\\x1f a\\n'.strip(), 'xaxy'.rstrip('yx'), '\\n\\na'.lstrip('\\n'), 'xax' | trim('x')]",
    "['a\\r\\nb\\rc\\n\\n'.splitlines(), 'a\\r\\nb'.splitlines(true), ''.splitlines()]",
    "['a:b:c'.partition(':'), 'a:b:c'.rpartition(':'), 'a'.partition(':'), 'a'.rpartition(':')]",
    "['aab'.removeprefix('a'), 'abb'.removesuffix('b'), 'éab'.index('b'), 'aba'.rindex('a')]",
    "['get_the weather'.title(), 'get_the weather' | title, 'aB c' | capitalize, 'É' | lower]",
    "['ab'.startswith(('x', 'a')), 'aaa' | replace('a', 'b', 2), ['a', 'b'].index('b')]",
    "['abc'[::-1], 'éab'[1:], [1, 2, 3][:-1], 'éa' | length, '-'.join(['a', 'b'])]",
    "[{'b': 1, 'A': 2} | dictsort, {'items': 1}.items() | list, {'a': 1} | items | list]",
    "[['b', 'A', 'a'] | unique | list, ['b', 'A'] | sort, [0, 1, 2] | select | list]",
    "messages | selectattr('role', 'equalto', 'user') | map(attribute='content') | list",
    "['3' | int, 'x' | int, '2.50' | float, 2.5 | round, 'a\\nb' | indent(2)]",
    "[strftime_now('%Y') | int > 2024, strftime_now('%%|%z|%-d %b %f') | length > 12]",
]

LAYOUT = (
    "{# a comment #}\r\n  {% set state = namespace(count=0) %}\r\n"
    "{% for x in [1, 2, 3, 4] if x != 2 %}\n"
    "  {% if x == 4 %}{% break %}{% endif %}\n"
    "  {%+ generation %}{% set x = x * 2 %}{{ x }}{% endgeneration -%}\n"
    "  {% set state.count = state.count + x %} {{ x }}:{{ loop.index0 }}:{{ loop.last }}\r\n"
    "{% endfor %}\n"
    "{% macro twice(a, b=2) %}{{ a * b }}{% endmacro %}{{ twice(state.count) }}\n\n"
)

FIELDS = "{% for m in messages %}{{ m }}{{ m.content is defined }}\n{% endfor %}{{ tools }}"

TURNS = """{% for m in messages %}
<{{ m.role }}>
{%- if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}
{% if m.content is string %}{{ m.content | trim if trims else m.content }}
{%- else %}{% for part in m.content %}[{{ part.text }}]{% endfor %}{% endif %}
{% for call in m.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}
{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}<assistant>{% endif %}"""

TOKENS = "{{ bos_token }}|{{ eos_token }}|{{ tool_token }}|{{ pad_token is defined }}"


def assistant(**fields: Any) -> list[Message]:
    return [USER, {"role": "assistant"} | fields]


def turns() -> list[Call]:
    parts = [{"type": "text", "text": text} for text in ("One", "two ")]
    conversations = [
        assistant(content="It is "),
        assistant(content=""),
        assistant(content=parts),
        assistant(content=None, tool_calls=[CALL]),
        assistant(tool_calls=None, thinking="Hm ", content="So"),
    ]
    options: list[dict[str, Any]] = [
        {},
        {"add_generation_prompt": False},
        {"continue_final_message": False},
        {"continue_final_message": True},
        {"continue_final_message": True, "trims": True},
        {"continue_final_message": True, "add_generation_prompt": True},
        {"continue_final_message": "reasoning_content"},
        {"continue_final_message": "name"},
    ]
    return [(messages, variables) for messages in conversations for variables in options]


def fields() -> list[Call]:
    conversations: list[list[Message]] = [
        assistant(content=None, tool_calls=[CALL], refusal=None),
        assistant(content="a", reasoning="b"),
        assistant(reasoning_content="a", thinking="b"),
        [{"role": "tool", "content": {"celsius": 20.0}}, {"role": "tool", "content": [1e-07]}],
    ]
    return [(messages, {}) for messages in conversations] + [([USER], {"tools": [CALL]})]


def layouts() -> dict[str, dict[str, str]]:
    """The ways in which checkpoints keep templates and special tokens."""
    named = [{"name": name, "template": name} for name in ("default", "tool_use", "rag")]
    listed = {"tokenizer_config.json": json.dumps({"chat_template": named})}
    additional = {
        f"additional_chat_templates/{name}.jinja": name * 2 for name in ("tool_use", "rag")
    }
    tokens = {"bos_token": "<a>", "eos_token": "<b>", "extra_special_tokens": {"tool_token": "<t>"}}
    older = {"chat_template.jinja": TOKENS, "special_tokens_map.json": '{"bos_token": "<old>"}'}
    return {
        "named in the configuration": listed,
        "named files": listed | additional | {"chat_template.jinja": "file"},
        "named files with no default": listed | additional,
        "a file over the configuration": listed | {"chat_template.jinja": "file"},
        "older special tokens": older | {"tokenizer_config.json": json.dumps(tokens)},
        "newer special tokens": older
        | {"tokenizer_config.json": json.dumps(tokens | {"added_tokens_decoder": {}})},
    }


def rendered(files: dict[str, str], calls: list[Call]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        Tokenizer(models.WordLevel({"a": 0}, "a")).save(f"{folder}/tokenizer.json")
        for name, text in files.items():
            (path := Path(folder, name)).parent.mkdir(exist_ok=True)
            path.write_bytes(text.encode())
        tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)

    def render(messages: list[Message], variables: dict[str, Any]) -> Any:
        # A server opens the assistant's turn unless it is told otherwise.
        usual = {"add_generation_prompt": not variables.get("continue_final_message")}
        try:
            return tokenizer.apply_chat_template(messages, tokenize=False, **usual | variables)
        except (TemplateError, TypeError, ValueError):
            return None

    cases = [{"messages": m, "variables": v, "text": render(m, v)} for m, v in calls]
    return {"files": files, "cases": cases}


def record(out: Path) -> None:
    def single(template: str, calls: list[Call]) -> dict[str, Any]:
        config = json.dumps({"eos_token": "</s>"})
        return rendered({"chat_template.jinja": template, "tokenizer_config.json": config}, calls)

    lines = "".join(
        f"{{% for x in values %}}{{{{ {expression} }}}}\n{{% endfor %}}"
        for expression in OF_ANY_VALUE
    )
    all_models = {"any value": single(lines, [([USER], {"values": VALUES})])}
    for expression in EXPRESSIONS:
        all_models[expression] = single(f"{{{{ {expression} }}}}", [([USER], {})])
    all_models["layout"] = single(LAYOUT, [([USER], {})])
    all_models["fields"] = single(FIELDS, fields())
    all_models["turns"] = single(TURNS, turns())
    choices: list[dict[str, Any]] = [{}, {"tools": []}, {"tools": [CALL]}]
    for name, files in layouts().items():
        named = [{"chat_template": "rag"}] if name.startswith("named") else []
        all_models[name] = rendered(files, [([USER], variables) for variables in choices + named])
    write_json(out / "chat.json", all_models, depth=3)
