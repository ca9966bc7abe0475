"""The files of the published checkpoints, and the tensors of the reference models in them."""

import copy
import re
from pathlib import Path

import diffusers
import torch
import transformers

from tools.records.files import write_json
from tools.records.models import MODELS, Config, Model

TOKENIZERS = {"clip": "CLIPTokenizer", "qwen": "Qwen2Tokenizer", "t5": "T5TokenizerFast"}
TOKENIZERS |= {"mistral": "LlamaTokenizerFast"}

# Enough of a tokenizer.json for a pipeline to be built. CLIP's is the demo's.
QWEN_TOKENS = {"<|endoftext|>": 0, "<|im_start|>": 1, "<|im_end|>": 2}
STAND_INS: dict[str, Config] = {
    "qwen": {"vocab": QWEN_TOKENS, "merges": []},
    "mistral": {"type": "BPE", "vocab": {"<pad>": 0, "[INST]": 1}, "merges": []},
    "t5": {"type": "Unigram", "unk_id": 2, "vocab": [["<pad>", 0], ["</s>", 0], ["<unk>", 0]]},
}


def tokenizers(model: Model) -> dict[str, str]:
    """Each tokenizer's folder and kind."""
    found = {
        name.replace("text_encoder", "tokenizer"): kind
        for name, config in model.components.items()
        for kind in TOKENIZERS
        if name.startswith("text_encoder") and kind in config["model_type"]
    }
    if "processor" in model.processors:
        found["processor"] = "qwen"
    if model.pipeline == "QwenImage21Pipeline":
        del found["tokenizer"]
    return found


def configurations(model: Model) -> dict[str, Config]:
    """By file name."""
    index = {"_class_name": model.pipeline, **model.settings}
    for name, config in (model.components | {"scheduler": model.scheduler}).items():
        ours = "_class_name" in config
        kind = config["_class_name"] if ours else config["architectures"][0]
        index[name] = ["diffusers" if ours else "transformers", kind]
    index |= {name: ["transformers", TOKENIZERS[kind]] for name, kind in tokenizers(model).items()}
    if model.pipeline == "StableDiffusion3Pipeline" and "text_encoder_3" not in index:
        index["text_encoder_3"] = index["tokenizer_3"] = [None, None]
    index |= model.settings
    files = {f"{name}/config.json": config for name, config in model.components.items()}
    files |= {f"{name}/preprocessor_config.json": one for name, one in model.processors.items()}
    return files | {"model_index.json": index, "scheduler/scheduler_config.json": model.scheduler}


def stored_shapes(config: Config) -> dict[str, list[int]]:
    """The tensors that a published file holds for `config`."""
    with torch.device("meta"):
        if "_class_name" in config:
            model = getattr(diffusers, config["_class_name"]).from_config(config)
        else:
            kind = getattr(transformers, config["architectures"][0])
            model = kind(kind.config_class.from_dict(copy.deepcopy(config)))
    shapes = {}
    for name, tensor in model.state_dict().items():
        # The files are older than transformers' present names.
        if "Qwen2_5_VL" in type(model).__name__:
            name = name.replace("model.visual.", "visual.").replace("language_model.", "")
        elif "Mistral3" in type(model).__name__:
            name = name.removeprefix("model.").replace("language_model.", "language_model.model.")
            name = name.replace("lm_head.", "language_model.lm_head.")
        if config.get("architectures") == ["CLIPTextModel"]:
            name = "text_model." + name.removeprefix("text_model.")
        shapes[name] = list(tensor.shape)
    # Tied weights are not saved.
    shapes.pop("encoder.embed_tokens.weight", None)
    if config.get("tie_word_embeddings"):
        del shapes["lm_head.weight"]
    return shapes


def fold(shapes: dict[str, list[int]]) -> dict[str, list[tuple[list[int], list[int]]]]:
    """Writes each name's first index as `#`, and lists the indices that have each shape."""
    folded: dict[str, dict[tuple[int, ...], list[int]]] = {}
    for name, shape in shapes.items():
        index = re.search(r"(?<=\.)\d+(?=\.)", name)
        pattern = f"{name[: index.start()]}#{name[index.end() :]}" if index else name
        numbers = folded.setdefault(pattern, {}).setdefault(tuple(shape), [])
        numbers.append(int(index[0]) if index else 0)
    return {
        pattern: [(list(shape), numbers) for shape, numbers in variants.items()]
        for pattern, variants in folded.items()
    }


def record(out: Path) -> None:
    for name, model in MODELS.items():
        files: Config = dict(configurations(model))
        for folder, kind in tokenizers(model).items():
            if kind in STAND_INS:
                files[f"{folder}/tokenizer.json"] = {"added_tokens": [], "model": STAND_INS[kind]}
                files[f"{folder}/tokenizer_config.json"] = {"chat_template": "{{ messages }}"}
            if kind == "mistral":
                files[f"{folder}/tokenizer_config.json"] = {"pad_token": "<pad>"}
        write_json(out / name / "files.json", files)
        shapes = {part: fold(stored_shapes(config)) for part, config in model.components.items()}
        write_json(out / name / "shapes.json", shapes, depth=2)
