"""Schedules from diffusers, noise from PyTorch, and ChaCha noise from its definition."""

import hashlib
import math
import struct
from pathlib import Path
from typing import Any

import torch
from diffusers import FlowMatchEulerDiscreteScheduler

from tools.records.files import write_json

COLUMNS = ((0, 4, 8, 12), (1, 5, 9, 13), (2, 6, 10, 14), (3, 7, 11, 15))
DIAGONALS = ((0, 5, 10, 15), (1, 6, 11, 12), (2, 7, 8, 13), (3, 4, 9, 14))
WORD = 0xFFFF_FFFF


def chacha12_block(seed: int, counter: int) -> list[int]:
    start = struct.unpack("<16I", b"expand 32-byte k" + struct.pack("<Q24xQ8x", seed, counter))
    state = list(start)
    for a, b, c, d in (COLUMNS + DIAGONALS) * 6:
        for x, y, z, bits in ((a, b, d, 16), (c, d, b, 12), (a, b, d, 8), (c, d, b, 7)):
            state[x] = (state[x] + state[y]) & WORD
            mixed = state[z] ^ state[x]
            state[z] = (mixed << bits | mixed >> (32 - bits)) & WORD
    return [(word + first) & WORD for word, first in zip(state, start, strict=True)]


def chacha_noise(seed: int, count: int) -> list[float]:
    words = [word for block in range(count // 16 + 1) for word in chacha12_block(seed, block)]
    uniforms = [(word & 0xFF_FFFF) / 2**24 for word in words]
    values = []
    for radial, angular in zip(uniforms[::2], uniforms[1::2], strict=True):
        radius = math.sqrt(-2 * math.log(1 - radial))
        values += [radius * math.cos(math.tau * angular), radius * math.sin(math.tau * angular)]
    return values[:count]


def derived(seed: int, index: int, purpose: bytes) -> int:
    digest = hashlib.sha256(struct.pack("<QQ", seed, index) + purpose).digest()
    return int.from_bytes(digest[:8], "little") >> 11


def record(out: Path) -> None:
    schedules = []
    for steps, shift in ((1, 3.0), (2, 1.0), (10, 3.0), (28, 3.0), (50, 5.0), (7, 1.7)):
        scheduler: Any = FlowMatchEulerDiscreteScheduler(shift=shift)
        scheduler.set_timesteps(steps)
        schedules.append([steps, shift, scheduler.sigmas.tolist()])
    write_json(out / "schedules.json", schedules)

    draws: list[Any] = []
    for seed, count in ((0, 7), (1, 16), (42, 37), (2**62 + 5, 96)):
        noise = torch.randn(count, generator=torch.Generator().manual_seed(seed))
        draws += [["torch", seed, noise.tolist()], ["chacha", seed, chacha_noise(seed, count)]]
    seeds = [
        [seed, index, derived(seed, index, b"") if index else seed, derived(seed, index, b"step")]
        for seed, index in ((0, 0), (0, 1), (42, 7), (2**63 - 1, 1000))
    ]
    write_json(out / "noise.json", {"draws": draws, "seeds": seeds}, depth=2)
