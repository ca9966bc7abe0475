"""Writes CLIP tokenizers the way SD3 publishes its own: no tokenizer.json."""

import json
from collections.abc import Iterable
from pathlib import Path

from tokenizers.pre_tokenizers import ByteLevel

BOS = "<|startoftext|>"
EOS = "<|endoftext|>"


def learn_merges(words: Iterable[str]) -> list[tuple[str, str]]:
    """Returns byte-pair merges under which each word is one token."""
    merges: list[tuple[str, str]] = []
    for word in words:
        pieces = [*word[:-1], word[-1] + "</w>"]
        while len(pieces) > 1:
            pairs = list(zip(pieces, pieces[1:], strict=False))
            known = [pair for pair in pairs if pair in merges]
            pair = min(known, key=merges.index) if known else pairs[0]
            if not known:
                merges.append(pair)
            at = pairs.index(pair)
            pieces[at : at + 2] = ["".join(pair)]
    return merges


def write_clip_tokenizer(folder: Path, words: Iterable[str], length: int, pad: str) -> int:
    """Writes a tokenizer that falls back to bytes outside `words`; returns its size."""
    return write_clip_files(folder, learn_merges(words), length, pad)


def write_clip_files(folder: Path, merges: list[tuple[str, str]], length: int, pad: str) -> int:
    alphabet = sorted(ByteLevel.alphabet())
    tokens = [*alphabet, *(c + "</w>" for c in alphabet), *map("".join, merges), BOS, EOS]
    ids = {token: i for i, token in enumerate(dict.fromkeys(tokens))}
    flags = {"lstrip": False, "rstrip": False, "single_word": False, "special": True}
    config = {
        "add_prefix_space": False,
        "added_tokens_decoder": {
            str(ids[token]): {"content": token, "normalized": token == BOS, **flags}
            for token in (pad, BOS, EOS)
        },
        "bos_token": BOS,
        "eos_token": EOS,
        "model_max_length": length,
        "pad_token": pad,
        "tokenizer_class": "CLIPTokenizer",
        "unk_token": EOS,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "vocab.json").write_text(json.dumps(ids) + "\n")
    (folder / "merges.txt").write_text("#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in merges))
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")
    return len(ids)
