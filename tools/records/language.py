"""Twins of each architecture of language model, and what transformers decodes with them."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from tools.records import published, recipe, twins
from tools.records.files import write_json
from tools.records.models import QWEN, Config

SMALL: Config = QWEN | {
    "hidden_size": 32,
    "intermediate_size": 44,
    "max_position_embeddings": 512,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "num_key_value_heads": 2,
    "rope_theta": 500.0,
}
LLAMA: Config = SMALL | {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
QWEN3: Config = SMALL | {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "head_dim": 16,
}
SCALED: Config = {"factor": 4.0, "original_max_position_embeddings": 128}
CONFIGS: dict[str, Config] = {
    "llama3": LLAMA
    | {
        "rope_scaling": SCALED
        | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    },
    "llama-biased": LLAMA
    | {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}
    | {"rope_scaling": {"type": "linear", "factor": 2.0}},
    "qwen2.5": SMALL
    | {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2", "tie_word_embeddings": True},
    "qwen3": QWEN3 | {"rope_scaling": SCALED | {"rope_type": "yarn"}},
    "qwen3-moe": QWEN3
    | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "mlp_only_layers": [0],
        "num_hidden_layers": 3,
    }
    | {
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 24,
        "norm_topk_prob": True,
    },
}
NEW_TOKENS = 24


def unfused(shapes: dict[str, list[int]]) -> dict[str, list[int]]:
    """Published files have a tensor for each expert, where transformers holds one for all."""
    stored = {name: shape for name, shape in shapes.items() if len(shape) < 3}
    for name in shapes.keys() - stored.keys():
        (layer, fused), (experts, outputs, inputs) = name.rsplit(".", 1), shapes[name]
        parts = ["gate_proj", "up_proj"] if fused == "gate_up_proj" else [fused]
        for number in range(experts):
            stored |= {
                f"{layer}.{number}.{part}.weight": [outputs // len(parts), inputs] for part in parts
            }
    return dict(sorted(stored.items()))


def log_probs(model: Any, ids: list[int], temperature: float = 1) -> torch.Tensor:
    """Row i is the distribution of the token after `ids[i]`."""
    logits: torch.Tensor = model(torch.tensor([ids])).logits[0]
    return (logits / temperature).log_softmax(1)


def greedy(model: Any, prompt: list[int], count: int) -> tuple[list[int], list[float]]:
    ids, scores = list(prompt), []
    for _ in range(count):
        best = log_probs(model, ids)[-1].max(0)
        ids.append(int(best.indices))
        scores.append(float(best.values))
    return ids[len(prompt) :], scores


def record(name: str) -> None:
    torch.manual_seed(0)
    folder = twins.RECORDS / name
    # As in Qwen's, the embedding has more rows than the tokenizer has tokens.
    config = CONFIGS[name] | {"vocab_size": recipe.write_tokenizer(folder, "qwen") + 5}
    write_json(folder / "config.json", config)
    shapes = unfused(published.stored_shapes(config))
    write_json(folder / "weights.json", {"model.safetensors": {"dtype": "BF16", "tensors": shapes}})
    prompts = [torch.randint(config["vocab_size"], (length,)).tolist() for length in (1, 50, 300)]
    with tempfile.TemporaryDirectory() as scratch:
        model = AutoModelForCausalLM.from_pretrained(
            twins.build(name, Path(scratch)), dtype=torch.float32
        )
        tokens, scores = zip(
            *(greedy(model, prompt, NEW_TOKENS) for prompt in prompts), strict=True
        )
    write_json(
        twins.RECORDS / f"{name}.json",
        {"input_ids": prompts, "tokens": tokens, "log_probs": scores},
    )
