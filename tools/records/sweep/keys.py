"""The keys that a reference class takes, and other values to try for each."""

import dataclasses
import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import diffusers
import transformers

from tools.records import language
from tools.records.files import write_json
from tools.records.models import MODELS, Config

ABSENT = object()

QUANTIZED = {"quant_method": "bitsandbytes", "load_in_8bit": True}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
ACTIVATIONS = ["relu", "gelu", "gelu_new", "gelu_pytorch_tanh", "quick_gelu", "swish", "mish"]

# Keys that a class reads although its signature does not have them.
MODEL_KEYS = ["_class_name", "quantization_config", "_use_default_values", "a_dead_key"]
SCHEDULER_KEYS = ["_class_name", "_use_default_values", "use_flow_sigmas"]
CONFIG_KEYS = ["model_type", "quantization_config", "transformers_weights", "per_layer_config"]
CONFIG_KEYS += ["is_causal", "attn_implementation", "torch_dtype", "tie_word_embeddings"]
DECODER_KEYS = ["rope_theta", "rope_scaling", "partial_rotary_factor", "head_dim", "layer_types"]
DECODER_KEYS += ["original_max_position_embeddings", "attention_bias", "mlp_bias", "num_experts"]
DECODER_KEYS += ["sliding_window"]
T5_KEYS = ["dense_act_fn", "is_gated_act"]
TOKENIZER_KEYS = ["tokenizer_class", "added_tokens_decoder", "add_bos_token", "add_eos_token"]
TOKENIZER_KEYS += ["add_prefix_space", "padding_side", "truncation_side", "split_special_tokens"]
TOKENIZER_KEYS += ["additional_special_tokens", "extra_special_tokens", "image_token"]
TOKENIZER_KEYS += ["model_max_length", "clean_up_tokenization_spaces", "fast_tokenizer_files"]

# For keys whose present value does not suggest another.
OTHER_VALUES: dict[str, list[Any]] = {
    "_class_name": ["UNet2DConditionModel"],
    "_spm_precompiled_charsmap": [],
    "_use_default_values": [["shift", "flow_shift", "scaling_factor", "rope_theta", "latents_std"]],
    "a_dead_key": [1],
    "act_fn": ["gelu"],
    "add_bos_token": [True],
    "add_eos_token": [True],
    "add_prefix_space": [True, False],
    "added_kv_proj_dim": [48],
    "additional_special_tokens": [["<new>", "cats"]],
    "architectures": [["GemmaForCausalLM"]],
    "attention_bias": [True],
    "attn_implementation": ["eager"],
    "attn_scales": [[1.0]],
    "axes_dims_rope": [[8, 4, 4], [2, 6, 4, 4]],
    "backend": ["sentencepiece"],
    "beta_schedule": ["scaled_linear"],
    "block_out_channels": [[8, 12, 12, 20]],
    "boundary_ratio": [0.5, None],
    "chat_template": ["<|im_start|>{{ messages[0].content }}{{ eos_token }}"],
    "clean_up_tokenization_spaces": [True],
    "decoder_base_dim": [8],
    "decoder_block_out_channels": [[4, 8, 12, 12]],
    "dense_act_fn": ACTIVATIONS,
    "dim_mult": [[1, 2, 2, 4], [1, 3, 4, 4]],
    "disable_corrector": [[0]],
    "down_block_types": [["AttnDownEncoderBlock2D"] * 4, ["DownEncoderBlock2D"] * 3],
    "dtype": ["float16"],
    "dual_attention_layers": [[1, 3]],
    "errors": ["ignore"],
    "extra_ids": [2],
    "extra_special_tokens": [["<new>"], {"audio_token": "cats"}],
    "fast_tokenizer_files": [["tokenizer.4.0.0.json"]],
    "feed_forward_proj": ["gated-silu", "gated-relu", "relu"],
    "final_sigmas_type": ["sigma_min"],
    "head_dim": [4],
    "hidden_act": ACTIVATIONS,
    "id2label": [{"0": "a"}],
    "image_dim": [8],
    "image_token": ["cats"],
    "is_causal": [False, True],
    "is_gated_act": [False],
    "label2id": [{"a": 0}],
    "layer_types": [["sliding_attention", "full_attention"]],
    "legacy": [True],
    "merges": [[]],
    "mlp_bias": [True],
    "mlp_only_layers": [[1]],
    "model_max_length": [9],
    "model_type": ["llama", "qwen2", "t5", "umt5"],
    "num_decoder_layers": [1],
    "num_experts": [3],
    "num_local_experts": [3],
    "original_max_position_embeddings": [16],
    "out_channels": [8, None],
    "padding_side": ["left"],
    "partial_rotary_factor": [0.5],
    "per_layer_config": [{"0": {"rms_norm_eps": 0.5}}],
    "pos_embed_seq_len": [4],
    "prediction_type": ["sample"],
    "problem_type": ["regression"],
    "qk_norm": ["layer_norm", None],
    "quantization_config": [QUANTIZED],
    "rope_parameters": [{"rope_type": "default", "rope_theta": 30.0}, YARN],
    "rope_scaling": [YARN, {"type": "dynamic", "factor": 2.0}, None],
    "rope_theta": [30],
    "shift_terminal": [0.1, None],
    "sigma_max": [0.9],
    "sigma_min": [0.1],
    "sliding_window": [4],
    "solver_p": ["a"],
    "solver_type": ["bh1"],
    "split_special_tokens": [True],
    "temperal_downsample": [[True, False, True], [False, False, True]],
    "tie_word_embeddings": [True, False],
    "time_shift_type": ["linear"],
    "timestep_spacing": ["trailing"],
    "tokenizer_class": ["TokenizersBackend", "GPT2Tokenizer", "LlamaTokenizerFast"],
    "torch_dtype": ["float16"],
    "trained_betas": [[0.1, 0.2]],
    "transformers_version": ["4.40.0"],
    "transformers_weights": ["other.safetensors"],
    "truncation_side": ["left"],
    "up_block_types": [["AttnUpDecoderBlock2D"] * 4, ["UpDecoderBlock2D"] * 3],
    "use_flow_sigmas": [True, False],
    "vocab": [{"a": 0}],
}


def signature(kind: Any) -> Config:
    """Each key with its default, as JSON would have it."""
    if dataclasses.is_dataclass(kind):
        keys = {field.name: field.default for field in dataclasses.fields(kind)}
    else:
        parameters = inspect.signature(kind).parameters.values()
        named = (one for one in parameters if one.kind == one.POSITIONAL_OR_KEYWORD)
        keys = {one.name: one.default for one in named}
    plain: Config = json.loads(json.dumps(keys, default=lambda _: None))
    return plain


def keys_of(kind: Any) -> Config:
    """Of a component's class."""
    if issubclass(kind, transformers.PreTrainedTokenizerBase):
        return dict.fromkeys(TOKENIZER_KEYS + kind.SPECIAL_TOKENS_ATTRIBUTES) | signature(kind)
    if issubclass(kind, transformers.PreTrainedModel):
        config = kind.config_class
        if config is transformers.Qwen2_5_VLConfig:
            return keys_of(transformers.Qwen2_5_VLTextModel) | signature(config)
        keys = signature(config)
        unlisted = DECODER_KEYS if "rope_parameters" in keys else T5_KEYS if "d_ff" in keys else []
        aliases = [*config.attribute_map, *config.attribute_map.values()]
        return dict.fromkeys(CONFIG_KEYS + unlisted + aliases) | keys
    is_scheduler = kind.__name__.endswith("Scheduler")
    return dict.fromkeys(SCHEDULER_KEYS if is_scheduler else MODEL_KEYS) | signature(kind)


def record_defaults(path: Path) -> None:
    """Of every class of model or scheduler that the twins have."""
    configs = [*language.CONFIGS.values()]
    for model in MODELS.values():
        configs += [model.scheduler, *model.components.values()]
    defaults = {}
    for config in configs:
        if name := config.get("_class_name"):
            defaults[name] = signature(getattr(diffusers, name))
        else:
            name = config["architectures"][0]
            kind = getattr(transformers, name).config_class
            text = kind.sub_configs.get("text_config", kind)
            is_mistral = kind is transformers.Mistral3Config
            defaults[name] = signature(transformers.MistralConfig if is_mistral else text)
    for tower in (transformers.Qwen2_5_VLVisionConfig, transformers.Qwen3VLVisionConfig):
        defaults[tower.__name__] = signature(tower)
    write_json(path, defaults)


def other_values(key: str, value: Any) -> list[Any]:
    """Fails on a key of a new kind, so that none goes untried."""
    if key in OTHER_VALUES:
        return OTHER_VALUES[key]
    if isinstance(value, bool):
        return [not value]
    if key.endswith("_token"):
        return ["a", "<new>", None]
    if key.endswith("_token_id"):
        return [7]
    if isinstance(value, int):
        return [value - 1 if "layers" in key and value > 1 else 2 * value or 1]
    if isinstance(value, float):
        return [0.05 if value < 1e-3 else round(0.7 * value, 4)]
    if key in ("latents_mean", "latents_std"):
        return [[0.5 + channel / 16 for channel in range(len(value or range(16)))]]
    if key == "patch_size":
        return [[1] * len(value) if value else 2]
    if key in ("hidden_size", "num_attention_heads", "num_hidden_layers"):
        return [1]
    if key in ("text_config", "vision_config", "added_tokens_decoder"):
        return []
    raise KeyError(f"add {key}, which is {value}, to OTHER_VALUES")


def changes(defaults: Config, given: Config) -> Iterator[tuple[str, Any]]:
    """Other values for every key, and the absence of each that is given."""
    for key, value in (defaults | given).items():
        yield from ((key, other) for other in other_values(key, value) if other != value)
        if key in given:
            yield key, ABSENT
