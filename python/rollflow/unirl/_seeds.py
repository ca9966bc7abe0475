"""UniRL's seed recipe. Each seed starts one PyTorch CPU generator."""

import hashlib


def hashed(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "big")


def keyed_seed(seed: int, key: str) -> int:
    return hashed(f"{seed}::{key}") % 2**63


def step_seed(seed: int, step: int, sample_id: str) -> int:
    return hashed(f"{seed}::step::{step}::sample::{sample_id}") % (2**63 - 1)
