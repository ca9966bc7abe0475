"""What transformers makes of awkward prompts with the real vocabularies and real T5 weights."""

from pathlib import Path
from typing import Any

import torch
from diffusers.pipelines.wan.pipeline_wan import prompt_clean
from safetensors.torch import save_file
from transformers import AutoTokenizer, CLIPTokenizer, T5EncoderModel

from tools.records.files import write_json

T5 = "google/flan-t5-small"
TEXTS = (
    "",
    " ",
    "A photo of an astronaut riding a horse.",
    "Crème brûlée à São Paulo, naïve ÅNGSTRÖM, cafe\u0301, İstanbul ΟΔΟΣ",
    "一只猫坐在月亮上 ねこ 고양이",
    "🐈‍⬛ on the 🌕 👍🏽",
    "wow! a cat!! !important (really!)",
    "it's 2024; they've 3.14 cats & dogs' toys",
    "  tabs\tand\nnew\r\nlines\u00a0and\u3000wide   spaces\u200b ",
    "ｆｕｌｌ ｗｉｄｔｈ ﬁne ① x²",
    "markers <|endoftext|> <|STARTOFTEXT|> </s> <pad> <extra_id_0> <|im_end|><think> inside",
    "cat " * 75,
    "cat " * 76,
    "a very long and winding description, " * 60,
)


UNCLEAN = (
    "fish &amp;amp; chips &lt;3 &#233; &copy 2",
    "“curly” ‘quotes’ ﬂy",
    "bell\x07 \ufeff，mark！",
)


def tokenize(tokenizer: Any, length: int) -> list[dict[str, Any]]:
    return [
        {
            "text": text,
            "ids": tokenizer(
                text, padding="max_length", max_length=length, truncation=True
            ).input_ids,
            "dropped": max(0, len(tokenizer(text).input_ids) - length),
        }
        for text in TEXTS
    ]


def record(out: Path, tokenizers: Path) -> None:
    t5 = AutoTokenizer.from_pretrained(T5)
    cases = {
        name: tokenize(CLIPTokenizer.from_pretrained(tokenizers / name), 77)
        for name in ("tokenizer", "tokenizer_2")
    }
    qwen = AutoTokenizer.from_pretrained(tokenizers / "qwen")
    cases["qwen"] = tokenize(qwen, 64)
    write_json(out / "cleaned.json", [(text, prompt_clean(text)) for text in TEXTS[:11] + UNCLEAN])
    write_json(out / "tokens.json", cases | {"t5": tokenize(t5, 64)}, depth=2)

    # Long enough for every bucket of relative distance, with padding at the end.
    ids = torch.tensor(t5(" ".join(TEXTS[2:8] * 2), padding="max_length", max_length=256).input_ids)
    rows = torch.arange(0, len(ids), 15)
    states = T5EncoderModel.from_pretrained(T5, dtype=torch.float32)(ids[None])[0][0, rows]
    save_file({"ids": ids, "rows": rows, "states": states}, out / "flan-t5-small.safetensors")
