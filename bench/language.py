"""SmolLM2 in rollflow, llama.cpp and transformers: 128 new tokens after a prompt of 256.

python -m bench.language rollflow BINARY DTYPE [WORK GGUF_TYPE]
python -m bench.language llama.cpp WORK GGUF_TYPE | transformers DTYPE

Each prints, by the number of samples, the seconds of its quickest run, the prompt included.
"""

import json
import os
import random
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from bench.harness import LANGUAGE_MODEL
from bench.peer import DTYPES, best_time
from tools.serving import serving

PROMPT_TOKENS, NEW_TOKENS, GROUPS, REPEATS = 256, 128, (1, 16), 2
# Flash attention, and one KV cache for all sequences.
LLAMA_CPP_SETTINGS = ("-fa on -kvu", "-fa on", "-fa off -kvu", "-fa off")


def prompt() -> list[int]:
    """Each is new, so that no cache of prefixes helps."""
    return [random.randrange(100, 40_000) for _ in range(PROMPT_TOKENS)]


def rollflow(binary: str, dtype: str, *gguf: str) -> list[float]:
    model = str(gguf_file(*gguf)) if gguf else LANGUAGE_MODEL
    with serving(Path(binary), "--model", model, "--compute-dtype", dtype) as served:

        def seconds(group: int) -> float:
            fields = {"n": group, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
            body = {"sampling_params": fields, "return_logprob": True}
            post = served.http.post
            return best_time(
                REPEATS,
                lambda: post("/generate", json=body | {"input_ids": prompt()}).raise_for_status(),
            )

        return [seconds(group) for group in GROUPS]


def gguf_file(work: str, dtype: str) -> Path:
    from gguf import GGMLQuantizationType
    from huggingface_hub import snapshot_download

    from tools.weight_files import ggufs

    if not (path := Path(work) / f"smollm2-{dtype}.gguf").exists():
        folder = Path(snapshot_download(LANGUAGE_MODEL, allow_patterns=["*.json", "*.safetensors"]))
        choose = ggufs.only(GGMLQuantizationType[dtype.upper()])
        ggufs.write_language_model(folder, path, choose, "smollm")
    return path


def llama_cpp(work: str, dtype: str) -> list[float]:
    """Its own benchmark, which shares the prompt and draws no tokens, at its quickest settings."""
    path = gguf_file(work, dtype)
    flags = f"-c 8192 -npp {PROMPT_TOKENS} -ntg {NEW_TOKENS} -pps -t {os.cpu_count()}"
    flags += f" -npl {','.join(map(str, (1,) * REPEATS + GROUPS[1:]))} --output-format jsonl"
    runs = []
    for setting in LLAMA_CPP_SETTINGS:
        command = ["llama-batched-bench", "-m", str(path), *flags.split(), *setting.split()]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        runs += [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    return [min(run["t"] for run in runs if run["pl"] == group) for group in GROUPS]


def transformers(dtype: str) -> list[float]:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=DTYPES[dtype])
    fields = {
        "do_sample": True,
        "top_k": 0,
        "min_new_tokens": NEW_TOKENS,
        "max_new_tokens": NEW_TOKENS,
    }

    def seconds(group: int) -> float:
        return best_time(
            1,
            lambda: model.generate(torch.tensor([prompt()]), num_return_sequences=group, **fields),
        )

    return [seconds(group) for group in GROUPS]


if __name__ == "__main__":
    contenders: dict[str, Callable[..., list[float]]]
    contenders = {"rollflow": rollflow, "llama.cpp": llama_cpp, "transformers": transformers}
    seconds = contenders[sys.argv[1]](*sys.argv[2:])
    print(json.dumps(dict(zip(GROUPS, seconds, strict=True))))
