"""Writes tokenizers as they are published: CLIP's and Qwen's with no tokenizer.json."""

import json
from collections.abc import Iterable
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split
from tokenizers.processors import TemplateProcessing

BOS = "<|startoftext|>"
EOS = "<|endoftext|>"


# Qwen3's, in order, after its ordinary tokens. Only the markers are special.
QWEN_MARKERS = (
    "endoftext im_start im_end object_ref_start object_ref_end box_start box_end quad_start "
    "quad_end vision_start vision_end vision_pad image_pad video_pad"
)
QWEN_TAGS = (
    "<tool_call> </tool_call> <|fim_prefix|> <|fim_middle|> <|fim_suffix|> <|fim_pad|> "
    "<|repo_name|> <|file_sep|> <tool_response> </tool_response> <think> </think>"
)
# What Qwen3's own template makes of one turn without thinking.
QWEN_CHAT = (
    "<|im_start|>user\n{{ messages[0].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)
# Mistral Small's first special tokens, in order.
MISTRAL_MARKERS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] "
    "[/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] "
    "[SYSTEM_PROMPT] [/SYSTEM_PROMPT]"
)
# What its template makes of a system's turn and a user's.
MISTRAL_CHAT = (
    "<s>[SYSTEM_PROMPT]{{ messages[0].content[0].text }}[/SYSTEM_PROMPT]"
    "[INST]{{ messages[1].content[0].text }}[/INST]"
)


def learn_merges(words: Iterable[str], ending: str = "</w>") -> list[tuple[str, str]]:
    """Returns byte-pair merges under which each word is one token."""
    merges: list[tuple[str, str]] = []
    for word in words:
        pieces = [*word[:-1], word[-1] + ending]
        while len(pieces) > 1:
            pairs = list(zip(pieces, pieces[1:], strict=False))
            known = [pair for pair in pairs if pair in merges]
            pair = min(known, key=merges.index) if known else pairs[0]
            if not known:
                merges.append(pair)
            index = pairs.index(pair)
            pieces[index : index + 2] = ["".join(pair)]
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
    write_files(folder, ids, merges, config)
    return len(ids)


def learn_byte_level(words: list[str]) -> tuple[list[str], list[tuple[str, str]]]:
    """The tokens and merges of a tokenizer that falls back to bytes outside `words`."""
    merges = learn_merges([*words, *("Ġ" + word for word in words)], ending="")
    return list(dict.fromkeys([*sorted(ByteLevel.alphabet()), *map("".join, merges)])), merges


def write_mistral_files(
    folder: Path, tokens: list[str], merges: list[tuple[str, str]], pattern: str, reserved: int
) -> int:
    """The first `reserved` ids are for special tokens. Returns the vocabulary's size."""
    markers = MISTRAL_MARKERS.split()
    markers += [f"<SPECIAL_{number}>" for number in range(len(markers), reserved)]
    ids = {token: number for number, token in enumerate(markers + tokens)}
    tokenizer = Tokenizer(BPE(ids, merges, ignore_merges=True))
    words = Split(Regex(pattern), "isolated")
    tokenizer.pre_tokenizer = Sequence([words, ByteLevel(add_prefix_space=False, use_regex=False)])
    tokenizer.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(markers)
    config = {"tokenizer_class": "LlamaTokenizerFast", "pad_token": "<pad>", "bos_token": "<s>"}
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "tokenizer_config.json").write_text(json.dumps(config) + "\n")
    (folder / "chat_template.jinja").write_text(MISTRAL_CHAT)
    return len(ids)


def write_qwen_files(folder: Path, tokens: list[str], merges: list[tuple[str, str]]) -> int:
    markers = [f"<|{name}|>" for name in QWEN_MARKERS.split()]
    added = {
        str(number): {"content": token, "normalized": False, "special": token in markers}
        for number, token in enumerate(markers + QWEN_TAGS.split(), len(tokens))
    }
    config = {
        "added_tokens_decoder": added,
        "chat_template": QWEN_CHAT,
        "eos_token": "<|im_end|>",
        "pad_token": EOS,
        "tokenizer_class": "Qwen2Tokenizer",
        "unk_token": None,
    }
    write_files(folder, {token: number for number, token in enumerate(tokens)}, merges, config)
    return len(tokens) + len(added)


def write_files(
    folder: Path, ids: dict[str, int], merges: list[tuple[str, str]], config: object
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "vocab.json").write_text(json.dumps(ids) + "\n")
    (folder / "merges.txt").write_text("#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in merges))
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")
