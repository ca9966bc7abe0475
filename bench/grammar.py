"""SmolLM2 decoding under a JSON schema, against decoding the same number of tokens freely."""

import itertools
import json
import time
from typing import Any

from bench.harness import LANGUAGE_MODEL, ROUNDS, Bench, table
from tools.serving import Served, post, serving

PROMPT = "Here is a list of books in JSON, each with its title, year, genre and a summary:\n"
NEW_TOKENS, GROUPS = 128, (1, 16)


def schema(number: int) -> str:
    """It cannot end in time. Each number gives another, so that every request compiles its own."""
    fields = {
        "title": {"type": "string", "maxLength": 60},
        "year": {"type": "integer", "minimum": 1000, "maximum": 2000 + number},
        "genre": {"enum": ["novel", "poetry", "history"]},
        "summary": {"type": "string"},
    }
    book = {
        "type": "object",
        "properties": fields,
        "required": list(fields),
        "additionalProperties": False,
    }
    return json.dumps({"type": "array", "items": book, "minItems": NEW_TOKENS})


def seconds(served: Served, group: int, **fields: Any) -> float:
    fields |= {"n": group, "max_new_tokens": NEW_TOKENS}
    start = time.perf_counter()
    replies = post(served, "/generate", text=[PROMPT], sampling_params=fields)
    elapsed = time.perf_counter() - start
    assert all(len(reply["output_ids"]) == NEW_TOKENS for reply in replies)
    return elapsed


def report(bench: Bench) -> None:
    numbers = itertools.count()
    rows = [["", "Free", "Under a schema"]]
    with serving(bench.rollflow, "--model", LANGUAGE_MODEL, "--compute-dtype", "bf16") as served:
        start = time.perf_counter()
        post(served, "/generate", text="a", sampling_params={"regex": "a", "max_new_tokens": 0})
        print(f"The first grammar indexes the vocabulary in {time.perf_counter() - start:.2f} s.\n")
        for group in GROUPS:
            free, constrained = [], []
            for seed in range(3 * ROUNDS):
                free.append(seconds(served, group, sampling_seed=seed, ignore_eos=True))
                fields = {"sampling_seed": seed, "json_schema": schema(next(numbers))}
                constrained.append(seconds(served, group, **fields))
            # A mask's cost depends on the text, so the quickest run would flatter it.
            ratio = sum(constrained) / sum(free)
            means = [f"{sum(times) / len(times):.2f} s" for times in (free, constrained)]
            rows.append([f"Group of {group}", means[0], f"{means[1]} ({ratio:.2f}×)"])
    table(*rows)
