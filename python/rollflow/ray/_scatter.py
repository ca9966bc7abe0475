"""Splits a request by prompt, and joins the parts into what one engine would have returned."""

import hashlib
import itertools
import json
import re
import secrets
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rollflow import _gather, _message, _steps
from rollflow._arguments import check_count
from rollflow._format import (
    PER_PROMPT_FIELDS,
    PER_PROMPT_TENSOR,
    PER_SAMPLE_FIELDS,
    TrajectoryData,
    has_type,
)
from rollflow._message import Array
from rollflow.errors import InvalidRequest, Mismatch

MAX_SAMPLES = 1 << 20
SEED_BITS = 53
PROMPT_NUMBER = re.compile(r"(?<=prompt )\d+")


class Part(NamedTuple):
    """One engine's result, and the indices that its prompts have in the whole request."""

    prompts: Sequence[int]
    data: TrajectoryData


def sample_seed(seed: int, row: int) -> int:
    digest = hashlib.sha256(struct.pack("<QQ", seed, row)).digest()
    return int.from_bytes(digest[:8], "little") >> (64 - SEED_BITS) if row else seed


def split(prompts: Sequence[int], weights: Sequence[int]) -> list[Sequence[int]]:
    """Into runs in proportion to the weights. A run may be empty."""
    total = sum(weights)
    cumulative = itertools.accumulate(weights, initial=0)
    edges = [(2 * len(prompts) * weight + total) // (2 * total) for weight in cumulative]
    return [prompts[start:end] for start, end in itertools.pairwise(edges)]


class FleetRequest:
    """A whole request with its id and seeds already drawn, so that any part can be run again."""

    def __init__(self, fields: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
        given = json.loads(_message.to_json(fields))
        self.fields = {name: value for name, value in given.items() if value is not None}
        self.arrays = arrays
        self.group_size = self.fields.get("samples_per_prompt", 1)
        check_count("samples_per_prompt", self.group_size)
        self.num_prompts = self.count_prompts()
        if (num_samples := self.num_prompts * self.group_size) > MAX_SAMPLES:
            raise InvalidRequest(f"a request has at most {MAX_SAMPLES} samples, not {num_samples}")
        self.fields.setdefault("id", secrets.token_hex(7))
        if "seeds" not in self.fields:
            self.fields.setdefault("seed", secrets.randbits(SEED_BITS))
        if type(seed := self.fields.get("seed", 0)) is not int or not 0 <= seed < 1 << 63:
            raise InvalidRequest(f"seed is a whole number below 2^63, not {seed!r}", param="seed")
        if "seeds" not in self.fields:
            self.fields["seeds"] = [sample_seed(seed, row) for row in range(num_samples)]
        self.windows = _steps.per_prompt_windows(self.fields)
        if self.windows:
            self.keep_every_window(self.windows)

    def keep_every_window(self, windows: list[list[int]]) -> None:
        """Parts can be joined only if they keep the same positions."""
        keep = self.fields.get("keep")
        if len(windows) != self.num_prompts or not has_type(windows, list[list[int]]):
            raise InvalidRequest(
                "sde.steps needs a list of steps for each prompt", param="sde.steps"
            )
        if len(set(map(len, windows))) > 1:
            raise InvalidRequest("sde.steps must have lists of one length", param="sde.steps")
        if keep is not None and has_type(keep, list[int]):
            self.fields["keep"] = sorted({*keep, *_steps.window_ends(windows)})

    def lengths(self) -> dict[str, int]:
        """The length of each list and tensor that is split. Other fields go whole to all parts."""
        names = [name for name in PER_PROMPT_FIELDS | PER_SAMPLE_FIELDS if name in self.fields]
        for name in names:
            if not isinstance(self.fields[name], list):
                raise InvalidRequest(f"{name} must be a list", param=name)
        tensors = {name: (*array.bits.shape, 0)[0] for name, array in self.arrays.items()}
        return {name: len(self.fields[name]) for name in names} | tensors

    def count_prompts(self) -> int:
        """Checks every length, since an engine sees only its part and would miss a surplus."""
        lengths = self.lengths()
        is_input = PER_PROMPT_TENSOR.fullmatch
        per_prompt = [name for name in lengths if name in PER_PROMPT_FIELDS or is_input(name)]
        if not per_prompt or not (count := lengths[per_prompt[0]]):
            raise InvalidRequest("a request needs at least one prompt", param="prompts")
        for name, length in lengths.items():
            fits_prompts = length == count and name not in PER_SAMPLE_FIELDS
            fits_samples = length == count * self.group_size and name not in per_prompt
            if not fits_prompts and not fits_samples:
                raise InvalidRequest(
                    f"{name} has {length} entries, but {per_prompt[0]} has {count} "
                    f"with {self.group_size} samples each",
                    param=name,
                )
        return count

    def rows_of(self, prompts: Sequence[int]) -> list[int]:
        size = self.group_size
        return [prompt * size + sibling for prompt in prompts for sibling in range(size)]

    def part(self, prompts: Sequence[int]) -> tuple[dict[str, Any], dict[str, Array]]:
        fields = dict(self.fields)
        arrays = {}
        # `seed` describes the leading samples. Elsewhere an engine would warn that `seeds` win.
        if prompts[-1] != len(prompts) - 1:
            fields.pop("seed", None)
        if self.windows:
            fields = _steps.with_windows(fields, [self.windows[prompt] for prompt in prompts])
        for name, length in self.lengths().items():
            chosen = list(prompts) if length == self.num_prompts else self.rows_of(prompts)
            if name in self.arrays:
                arrays[name] = Array(self.arrays[name].dtype, self.arrays[name].bits[chosen])
            else:
                fields[name] = [fields[name][index] for index in chosen]
        return fields, arrays

    def join(self, parts: Sequence[Part]) -> TrajectoryData:
        parts = sorted(parts, key=lambda part: part.prompts[0])
        try:
            joined = _gather.concat([part.data for part in parts])
        except InvalidRequest as error:
            raise Mismatch(f"the fleet's engines disagree: {error}") from None
        order = [prompt for part in parts for prompt in part.prompts]
        if order != sorted(order):
            inverse = sorted(range(len(order)), key=order.__getitem__)
            joined = _gather.select(joined, self.rows_of(inverse))
        if joined.request["seeds"] != self.fields["seeds"]:
            raise Mismatch("the samples that the engines returned are not those that were asked")
        if "seed" in self.fields:
            joined.request["seed"] = self.fields["seed"]
        warnings = (warning for part in parts for warning in renumbered_warnings(part))
        joined.info["warnings"] = list(dict.fromkeys(warnings))
        return joined


def renumbered_warnings(part: Part) -> list[str]:
    """An engine numbers the prompts of its part from 0."""
    return [
        PROMPT_NUMBER.sub(lambda number: str(part.prompts[int(number[0])]), warning, count=1)
        for warning in part.data.info["warnings"]
    ]
