"""Cutting a request by prompt, and joining the parts into what one engine would have returned."""

import hashlib
import itertools
import json
import re
import secrets
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from rollflow import _alignment, _message
from rollflow._alignment import PROMPT_LISTS, PROMPT_TENSOR, Stored
from rollflow._arguments import check_count
from rollflow._message import Array
from rollflow.errors import InvalidRequest, Mismatch

ROW_LISTS = ("seeds", "initial_seeds", "step_seeds")
MAX_ROWS = 1 << 20
SEED_BITS = 53
PROMPT_NUMBER = re.compile(r"(?<=prompt )\d+")

Part = tuple[Sequence[int], Stored]


def row_seed(seed: int, row: int) -> int:
    digest = hashlib.sha256(struct.pack("<QQ", seed, row)).digest()
    return int.from_bytes(digest[:8], "little") >> (64 - SEED_BITS) if row else seed


def shares(prompts: Sequence[int], weights: Sequence[int]) -> list[Sequence[int]]:
    """Runs in proportion to the weights. Some may be empty."""
    totals = itertools.accumulate(weights, initial=0)
    edges = [(2 * len(prompts) * own + sum(weights)) // (2 * sum(weights)) for own in totals]
    return [prompts[start:end] for start, end in itertools.pairwise(edges)]


class Request:
    """A whole one, with all that an engine would draw settled, so that a part can be run again."""

    def __init__(self, fields: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
        given = json.loads(_message.to_json(fields))
        self.fields = {name: value for name, value in given.items() if value is not None}
        self.arrays, self.group = arrays, self.fields.get("samples_per_prompt", 1)
        check_count("samples_per_prompt", self.group)
        self.prompts = self.count_prompts()
        if (rows := self.prompts * self.group) > MAX_ROWS:
            raise InvalidRequest(f"a request has at most {MAX_ROWS} samples, not {rows}")
        self.fields.setdefault("id", secrets.token_hex(7))
        if "seeds" not in self.fields:
            self.fields.setdefault("seed", secrets.randbits(SEED_BITS))
        if type(seed := self.fields.get("seed", 0)) is not int or not 0 <= seed < 1 << 63:
            raise InvalidRequest(f"seed is a whole number below 2^63, not {seed!r}", param="seed")
        if "seeds" not in self.fields:
            self.fields["seeds"] = [row_seed(seed, row) for row in range(rows)]

    def lengths(self) -> dict[str, int]:
        """Of all that is to be cut. A part would hide what is left over, so each is checked."""
        lists = {k: v for k, v in self.fields.items() if k in PROMPT_LISTS + ROW_LISTS}
        for name, value in lists.items():
            if not isinstance(value, list):
                raise InvalidRequest(f"{name} must be a list", param=name)
        tensors = {name: (*own.bits.shape, 0)[0] for name, own in self.arrays.items()}
        return {name: len(value) for name, value in lists.items()} | tensors

    def count_prompts(self) -> int:
        lengths = self.lengths()
        by_prompt = [own for own in PROMPT_LISTS if own in lengths]
        by_prompt += filter(PROMPT_TENSOR.fullmatch, lengths)
        if not by_prompt or not (count := lengths[by_prompt[0]]):
            raise InvalidRequest("a request needs at least one prompt", param="prompts")
        for name, length in lengths.items():
            allowed = {count if name in by_prompt else count * self.group}
            if length not in allowed | ({count} if name == "initial_latents" else set()):
                raise InvalidRequest(
                    f"{name} has {length} entries, but {by_prompt[0]} has {count} "
                    f"with {self.group} samples each",
                    param=name,
                )
        return count

    def part(self, prompts: Sequence[int]) -> tuple[dict[str, Any], dict[str, Array]]:
        rows = [prompt * self.group + at for prompt in prompts for at in range(self.group)]
        fields, arrays = dict(self.fields), {}
        # It speaks of row 0, and elsewhere an engine would warn that `seeds` overrule it.
        if prompts[-1] != len(prompts) - 1:
            fields.pop("seed", None)
        for name, length in self.lengths().items():
            chosen = list(prompts) if length == self.prompts else rows
            if name in self.arrays:
                arrays[name] = Array(self.arrays[name].dtype, self.arrays[name].bits[chosen])
            else:
                fields[name] = [fields[name][at] for at in chosen]
        return fields, arrays

    def join(self, parts: Sequence[Part]) -> Stored:
        parts = sorted(parts, key=lambda part: part[0][0])
        try:
            whole = _alignment.concat([stored for _, stored in parts])
        except InvalidRequest as error:
            raise Mismatch(f"the fleet's engines disagree: {error}") from None
        order = [prompt for prompts, _ in parts for prompt in prompts]
        if order != sorted(order):
            places = sorted(range(len(order)), key=order.__getitem__)
            rows = [(0, place * self.group + at) for place in places for at in range(self.group)]
            whole = _alignment.gather([whole], rows)
        if whole.request["seeds"] != self.fields["seeds"]:
            raise Mismatch("the samples that the engines returned are not those that were asked")
        if "seed" in self.fields:
            whole.request["seed"] = self.fields["seed"]
        said = (renumbered(own, at) for at, stored in parts for own in stored.info["warnings"])
        whole.info["warnings"] = list(dict.fromkeys(said))
        _alignment.check(whole)
        # What was not joined still lies in Ray's object store, which is read-only.
        for name, array in whole.arrays.items():
            if not array.bits.flags.writeable:
                whole.arrays[name] = Array(array.dtype, array.bits.copy())
        return whole


def renumbered(warning: str, prompts: Sequence[int]) -> str:
    return PROMPT_NUMBER.sub(lambda found: str(prompts[int(found[0])]), warning, count=1)
