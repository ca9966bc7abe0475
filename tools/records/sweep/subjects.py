"""The checkpoints that are swept: twins, some with other schedulers or tokenizer files."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import diffusers
import transformers

from tools.records import models
from tools.records.models import Config
from tools.records.sweep import keys
from tools.records.sweep.keys import ABSENT

INDEX = "model_index.json"
SCHEDULER = "scheduler/scheduler_config.json"
TOKENIZER = "tokenizer_config.json"


@dataclass(frozen=True)
class Change:
    file: str
    # The last one is the key that a refusal must name.
    path: tuple[str, ...]
    value: Any
    may_be_refused: bool = True


@dataclass(frozen=True)
class Subject:
    twin: str
    # The files whose every key is changed.
    swept: list[str]
    # Rewrites some of the twin's files first.
    prepare: Callable[[Path], None] = lambda _: None
    further: list[Change] = field(default_factory=list)


def read(path: Path) -> Config:
    config: Config = json.loads(path.read_text())
    return config


def edit(path: Path, changes: Config) -> None:
    config = (read(path) if path.exists() else {}) | changes
    path.write_text(json.dumps({k: v for k, v in config.items() if v is not ABSENT}))


def class_of(folder: Path, file: str) -> Any:
    if not (folder / INDEX).exists():
        if file == TOKENIZER:
            return type(transformers.AutoTokenizer.from_pretrained(folder))
        return getattr(transformers, read(folder / file)["architectures"][0])
    library, name = read(folder / INDEX)[file.split("/")[0]]
    return getattr(diffusers if library == "diffusers" else transformers, name)


OTHER_CLASSES = {
    "scheduler": ["UniPCMultistepScheduler", "FlowMatchHeunDiscreteScheduler"],
    # transformers makes up the weights that it lacks, so these must be small by default.
    "text_encoder": ["CLIPTextModel", "T5EncoderModel"],
    "tokenizer": ["TokenizersBackend", "GPT2Tokenizer", "ByT5Tokenizer"],
    "transformer": ["AuraFlowTransformer2DModel"],
    "vae": ["AutoencoderTiny"],
}


def index_changes(index: Config) -> Iterator[tuple[str, Any]]:
    yield "_class_name", "KandinskyPipeline"
    yield "controlnet", ["diffusers", "FluxControlNetModel"]
    for key, default in keys.signature(getattr(diffusers, index["_class_name"])).items():
        value = index.get(key, default)
        if isinstance(value, list) and value[0]:
            others = OTHER_CLASSES[key.rstrip("_23")]
            yield from ((key, [value[0], name]) for name in others if name != value[1])
            yield key, ["a_module_of_the_checkpoint", value[1]]
        elif key in ("is_distilled", "boundary_ratio", "expand_timesteps"):
            yield from ((key, other) for other in keys.other_values(key, value) if other != value)
            if key in index:
                yield key, ABSENT
        elif key not in index:
            yield key, [None, None]


def changes(subject: Subject, folder: Path) -> Iterator[Change]:
    for file in subject.swept:
        given = read(folder / file)
        if file == INDEX:
            pairs = index_changes(given)
        else:
            pairs = keys.changes(keys.keys_of(class_of(folder, file)), given)
        yield from (Change(file, (key,), value) for key, value in pairs)
    yield from subject.further


def with_scheduler(config: Config) -> Callable[[Path], None]:
    def prepare(folder: Path) -> None:
        (folder / SCHEDULER).write_text(json.dumps(config))
        edit(folder / INDEX, {"scheduler": ["diffusers", config["_class_name"]]})

    return prepare


def with_tokenizer_json(part: str, settings: Config) -> Callable[[Path], None]:
    """Adds a tokenizer.json, beside which the vocab.json is stale."""

    def prepare(folder: Path) -> None:
        tokenizer = class_of(folder, f"{part}/{TOKENIZER}" if part else TOKENIZER)
        backend = tokenizer.from_pretrained(folder / part).backend_tokenizer
        whole = json.loads(backend.to_str())
        vocabulary = whole["model"]["vocab"]
        vocabulary["a"], vocabulary["n"] = vocabulary["n"], vocabulary["a"]
        edit(folder / part / "tokenizer.json", whole)
        edit(folder / part / TOKENIZER, settings)

    return prepare


def with_older_tokenizer_files(folder: Path) -> None:
    listed = read(folder / TOKENIZER)["added_tokens_decoder"]
    edit(folder / "added_tokens.json", {v["content"]: int(k) for k, v in listed.items()})
    edit(folder / "special_tokens_map.json", {"eos_token": {"content": "<|im_end|>"}})
    edit(folder / TOKENIZER, {"added_tokens_decoder": ABSENT, "add_eos_token": True})


def with_sentencepiece_vocabulary(folder: Path) -> None:
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*"▁acdenorst", "▁a", "▁c", "at"]
    tokenizer: Any = transformers.LlamaTokenizer(
        vocab={piece: number for number, piece in enumerate(pieces)},
        merges=[("▁", "a"), ("▁", "c"), ("a", "t")],
        add_bos_token=True,
    )
    edit(folder / "tokenizer.json", json.loads(tokenizer.backend_tokenizer.to_str()))
    (folder / TOKENIZER).write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))


def with_text_config(folder: Path) -> None:
    """As transformers 5 nests it, under the flat keys that version 4 wrote as well."""
    path = folder / "text_encoder/config.json"
    nested = transformers.Qwen2_5_VLConfig.from_dict(read(path)).text_config
    edit(path, {"text_config": json.loads(nested.to_json_string())})


def required(file: str, **values: Any) -> list[Change]:
    return [Change(file, (key,), value, may_be_refused=False) for key, value in values.items()]


def within(file: str, *path: str, **values: Any) -> list[Change]:
    return [Change(file, (*path, key), value) for key, value in values.items()]


def configs(*parts: str) -> list[str]:
    return [f"{part}/{TOKENIZER if 'tokenizer' in part else 'config.json'}" for part in parts]


def new_token(file: str, number: int, **flags: bool) -> Change:
    """One that only `added_tokens_decoder` has."""
    path = ("added_tokens_decoder", str(number))
    return Change(file, path, {"content": "<new>"} | flags, may_be_refused=False)


SPACINGS: Config = {"use_karras_sigmas": True, "use_exponential_sigmas": True}
EULER = required(SCHEDULER, **SPACINGS, shift_terminal=0.2)
UNIPC = required(SCHEDULER, flow_shift=2.0, shift_terminal=0.2, use_dynamic_shifting=True)
LOWERCASE = {"type": "Lowercase"}
LEFT = {"direction": "Left", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
MARKED: Config = {"type": "BertProcessing", "cls": ["a", 5], "sep": ["b", 6]}
WHOLE: Config = {"normalizer": LOWERCASE, "truncation": LEFT, "post_processor": MARKED}
WHOLE |= {"pre_tokenizer": {"type": "Whitespace"}, "added_tokens": []}
ROPE: Config = {"factor": 2.0, "original_max_position_embeddings": 32, "rope_theta": 30.0}
ROPE |= {"partial_rotary_factor": 0.5, "full_attention": keys.YARN}
YARN: Config = {"attention_factor": 1.5, "beta_fast": 4, "beta_slow": 0.1, "truncate": False}
YARN |= {"mscale": 2.0, "mscale_all_dim": 2.0}
VL = "text_encoder/config.json"

SUBJECTS = {
    "sd3": Subject(
        "sd3.5-medium",
        [INDEX, SCHEDULER, *configs("transformer", "vae", "text_encoder", "tokenizer")],
        further=EULER
        + required(SCHEDULER, use_dynamic_shifting=True)
        + required(f"tokenizer_2/{TOKENIZER}", model_max_length=9, padding_side="left"),
    ),
    "sd3-dynamic": Subject("sd3-medium", [SCHEDULER], with_scheduler(models.DYNAMIC)),
    "sd3-unipc": Subject("sd3-medium", [], with_scheduler(models.UNIPC), UNIPC),
    "flux": Subject(
        "flux.1-dev",
        [INDEX, SCHEDULER, *configs("transformer", "text_encoder_2", "tokenizer_2")],
        further=EULER
        + required(f"tokenizer/{TOKENIZER}", padding_side="left")
        + within("text_encoder/config.json", eos_token_id=7, projection_dim=ABSENT)
        + required("tokenizer_2/tokenizer.json", **WHOLE)
        + within("tokenizer_2/tokenizer.json", "model", unk_id=0),
    ),
    "flux-tokenizer-json": Subject(
        "flux.1-dev",
        [],
        with_tokenizer_json("tokenizer", {}),
        required("tokenizer/tokenizer.json", **WHOLE),
    ),
    "flux-unipc": Subject("flux.1-dev", [], with_scheduler(models.UNIPC), UNIPC),
    "klein": Subject(
        "klein-4b",
        [INDEX, SCHEDULER, *configs("transformer", "vae", "tokenizer")],
        further=required(f"tokenizer/{TOKENIZER}", chat_template="{{ messages[0].content }}!")
        + within(VL, num_hidden_layers=27, head_dim=ABSENT, rope_theta=ABSENT)
        + within(VL, model_type="llama", rms_norm_eps=0.05, is_causal=False),
    ),
    "klein-tokenizer-json": Subject(
        "klein-4b",
        [],
        with_tokenizer_json("tokenizer", {}),
        required("tokenizer/tokenizer.json", **WHOLE),
    ),
    "klein-unipc": Subject("klein-4b", [], with_scheduler(models.UNIPC), UNIPC),
    "qwen-image": Subject(
        "qwen-image",
        [INDEX, SCHEDULER, *configs("transformer", "vae", "text_encoder", "tokenizer")],
    ),
    "qwen-image-nested": Subject(
        "qwen-image",
        [],
        with_text_config,
        required(VL, rms_norm_eps=0.05, rope_theta=30)
        + within(VL, "text_config", rms_norm_eps=ABSENT, hidden_act="gelu", is_causal=False)
        + within(VL, "text_config", "rope_parameters", rope_theta=ABSENT, rope_type="mrope"),
    ),
    "qwen-image-unipc": Subject("qwen-image", [], with_scheduler(models.UNIPC), UNIPC),
    "wan": Subject(
        "wan2.1-1.3b",
        [INDEX, SCHEDULER, *configs("transformer", "vae", "text_encoder", "tokenizer")],
    ),
    "wan-euler": Subject("wan2.1-1.3b", [SCHEDULER], with_scheduler(models.EULER), EULER),
    "wan-5b": Subject(
        "wan2.2-ti2v-5b",
        [INDEX],
        further=within("vae/config.json", scale_factor_spatial=ABSENT, is_residual=False),
    ),
    "wan-a14b": Subject(
        "wan2.2-t2v-a14b",
        [INDEX],
        further=within("transformer_2/config.json", eps=0.05, num_layers=1, rope_max_seq_len=64),
    ),
    "llama": Subject(
        "llama3",
        ["config.json"],
        further=within("config.json", "rope_scaling", **ROPE, low_freq_factor=2.0)
        + within("config.json", "rope_scaling", high_freq_factor=8.0, rope_type="linear"),
    ),
    "qwen2": Subject("qwen2.5", ["config.json", TOKENIZER], further=[new_token(TOKENIZER, 428)]),
    "qwen3": Subject(
        "qwen3",
        ["config.json"],
        further=within("config.json", "rope_scaling", **ROPE, **YARN)
        + within("config.json", "rope_scaling", factor=None),
    ),
    "qwen3-moe": Subject("qwen3-moe", ["config.json"]),
    "qwen3-tokenizer-json": Subject(
        "qwen3",
        [TOKENIZER],
        with_tokenizer_json("", {}),
        [new_token(TOKENIZER, 428), new_token(TOKENIZER, 431, lstrip=True, special=True)]
        + required("tokenizer.json", **WHOLE),
    ),
    "qwen3-older-tokenizer-files": Subject(
        "qwen3",
        [],
        with_older_tokenizer_files,
        required("added_tokens.json", **{"<new>": 428})
        + required("special_tokens_map.json", eos_token="<new>", mask_token={"content": "cats"})
        + required("special_tokens_map.json", additional_special_tokens=["cats"])
        + required("special_tokens_map.json", extra_special_tokens=["<new>"]),
    ),
    "llama-tokenizer-json": Subject(
        "llama3",
        [TOKENIZER],
        with_tokenizer_json("", {"tokenizer_class": "PreTrainedTokenizerFast"}),
        [new_token(TOKENIZER, 428), *required("tokenizer.json", **WHOLE)],
    ),
    "llama-gpt2-tokenizer": Subject(
        "llama3",
        [TOKENIZER],
        lambda folder: edit(folder / TOKENIZER, {"tokenizer_class": "GPT2Tokenizer"}),
    ),
    "llama-sentencepiece": Subject("llama3", [TOKENIZER], with_sentencepiece_vocabulary),
}
