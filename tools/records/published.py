"""The published SD3 configurations, and the tensors of the reference models that they describe."""

import re
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from tools.records.files import write_json

Config = dict[str, Any]

CLIP_L: Config = {
    "architectures": ["CLIPTextModelWithProjection"],
    "model_type": "clip_text_model",
    "bos_token_id": 0,
    "pad_token_id": 1,
    "eos_token_id": 2,
    "hidden_act": "quick_gelu",
    "hidden_size": 768,
    "intermediate_size": 3072,
    "layer_norm_eps": 1e-5,
    "max_position_embeddings": 77,
    "num_attention_heads": 12,
    "num_hidden_layers": 12,
    "projection_dim": 768,
    "vocab_size": 49408,
}
CLIP_G: Config = CLIP_L | {
    "hidden_act": "gelu",
    "hidden_size": 1280,
    "intermediate_size": 5120,
    "num_attention_heads": 20,
    "num_hidden_layers": 32,
    "projection_dim": 1280,
}
T5_XXL: Config = {
    "architectures": ["T5EncoderModel"],
    "model_type": "t5",
    "d_ff": 10240,
    "d_kv": 64,
    "d_model": 4096,
    "feed_forward_proj": "gated-gelu",
    "layer_norm_epsilon": 1e-6,
    "num_heads": 64,
    "num_layers": 24,
    "relative_attention_max_distance": 128,
    "relative_attention_num_buckets": 32,
    "tie_word_embeddings": False,
    "vocab_size": 32128,
}
VAE: Config = {
    "_class_name": "AutoencoderKL",
    "act_fn": "silu",
    "block_out_channels": [128, 256, 512, 512],
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "latent_channels": 16,
    "layers_per_block": 2,
    "norm_num_groups": 32,
    "sample_size": 1024,
    "scaling_factor": 1.5305,
    "shift_factor": 0.0609,
    "use_post_quant_conv": False,
    "use_quant_conv": False,
}
SD3_MEDIUM: Config = {
    "_class_name": "SD3Transformer2DModel",
    "attention_head_dim": 64,
    "caption_projection_dim": 1536,
    "in_channels": 16,
    "joint_attention_dim": 4096,
    "num_attention_heads": 24,
    "num_layers": 24,
    "out_channels": 16,
    "patch_size": 2,
    "pooled_projection_dim": 2048,
    "pos_embed_max_size": 192,
    "sample_size": 128,
}
TRANSFORMERS: dict[str, Config] = {
    "sd3-medium": SD3_MEDIUM,
    "sd3.5-medium": SD3_MEDIUM
    | {"qk_norm": "rms_norm", "pos_embed_max_size": 384, "dual_attention_layers": list(range(13))},
    "sd3.5-large": SD3_MEDIUM
    | {
        "qk_norm": "rms_norm",
        "caption_projection_dim": 2432,
        "num_attention_heads": 38,
        "num_layers": 38,
    },
}
SCHEDULER: Config = {
    "_class_name": "FlowMatchEulerDiscreteScheduler",
    "num_train_timesteps": 1000,
    "shift": 3.0,
}


def components(model: str) -> dict[str, Config]:
    return {
        "text_encoder": CLIP_L,
        "text_encoder_2": CLIP_G,
        "text_encoder_3": T5_XXL,
        "transformer": TRANSFORMERS[model],
        "vae": VAE,
    }


def stored_shapes(config: Config) -> dict[str, list[int]]:
    """The tensors that a published file holds for `config`."""
    with torch.device("meta"):
        if "_class_name" in config:
            model = getattr(diffusers, config["_class_name"]).from_config(config)
        else:
            kind = getattr(transformers, config["architectures"][0])
            model = kind(kind.config_class.from_dict(dict(config)))
    shapes = {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
    shapes.pop("encoder.embed_tokens.weight", None)  # Tied to shared.weight, and not saved.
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
    for model in TRANSFORMERS:
        configs = components(model)
        for name, config in configs.items():
            write_json(out / model / f"{name}.json", config)
        shapes = {name: fold(stored_shapes(config)) for name, config in configs.items()}
        write_json(out / model / "shapes.json", shapes, depth=2)
