"""Twins of the published checkpoints: every width and depth shrunk, and the files' quirks kept."""

import shutil
from pathlib import Path
from typing import Any

import torch

from tools.records import recipe
from tools.records.models import MODELS, SD3, Config, Model

RECORDS = Path(__file__).parents[2] / "tests/records/twins"

# The others differ from one of these only in size, or in a setting that another twin has.
LEFT_OUT = ("klein-base-4b", "klein-9b", "wan2.1-14b", "qwen-image-edit-2509", "z-image-turbo")
NAMES = [name for name in MODELS if name not in LEFT_OUT]
EDITORS = ("flux.1-kontext", "qwen-image-edit", "qwen-image-edit-2511", "qwen-image-2.1")

KL: Config = {"block_out_channels": [8, 12, 20, 20], "norm_num_groups": 4, "layers_per_block": 1}
CAUSAL: Config = {"base_dim": 6, "num_res_blocks": 1}
T5: Config = {"d_model": 72, "d_ff": 50, "d_kv": 12, "num_heads": 3, "num_layers": 2}
QWEN: Config = {
    "hidden_size": 24,
    "intermediate_size": 20,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
HEADS: Config = {"attention_head_dim": 16, "num_attention_heads": 3, "num_layers": 2}
TOWER: Config = {"depth": 3, "num_heads": 2, "hidden_size": 24, "intermediate_size": 20}
TOWER |= {"out_hidden_size": 24}


def clip(hidden_size: int, layers: int) -> Config:
    return {
        "hidden_size": hidden_size,
        "intermediate_size": 2 * hidden_size,
        "projection_dim": hidden_size - 4,
        "num_attention_heads": 2,
        "num_hidden_layers": layers,
    }


def mmdit(name: str) -> Config:
    heads, head_dim = {"sd3-medium": (2, 16), "sd3.5-medium": (3, 12), "sd3.5-large": (5, 8)}[name]
    return {
        "attention_head_dim": head_dim,
        "num_attention_heads": heads,
        "caption_projection_dim": heads * head_dim,
        "joint_attention_dim": 72,
        "pooled_projection_dim": 52,
        "num_layers": 4,
        "pos_embed_max_size": 12,
        "sample_size": 8,
    } | ({"dual_attention_layers": [0, 1]} if name == "sd3.5-medium" else {})


def shrunk(name: str) -> Model:
    changes: dict[str, Config]
    if name in SD3:
        changes = {"text_encoder": clip(24, 2), "text_encoder_2": clip(36, 3), "text_encoder_3": T5}
        changes |= {"transformer": mmdit(name), "vae": KL}
    elif name.startswith("flux.1"):
        denoiser = {"axes_dims_rope": [4, 6, 6], "num_single_layers": 2}
        denoiser |= {"joint_attention_dim": 72, "pooled_projection_dim": 24}
        changes = {
            "text_encoder": clip(24, 2),
            "text_encoder_2": T5,
            "transformer": HEADS | denoiser,
            "vae": KL,
        }
    elif name.startswith("klein"):
        denoiser = {"axes_dims_rope": [4] * 4, "num_single_layers": 2, "joint_attention_dim": 72}
        encoder = QWEN | {"head_dim": 8, "num_hidden_layers": 28}
        changes = {"text_encoder": encoder, "transformer": HEADS | denoiser, "vae": KL}
    elif name == "flux.2-dev":
        denoiser = {"axes_dims_rope": [4] * 4, "num_single_layers": 2, "joint_attention_dim": 72}
        tower = {"model_type": "pixtral", "num_hidden_layers": 1, "num_attention_heads": 1}
        tower |= {"hidden_size": 4, "intermediate_size": 4, "head_dim": 4, "patch_size": 2}
        encoder = QWEN | {"head_dim": 8, "num_hidden_layers": 31, "vision_config": tower}
        changes = {"text_encoder": encoder, "transformer": HEADS | denoiser, "vae": KL}
    elif name.startswith("z-image"):
        denoiser = {"dim": 48, "n_heads": 3, "n_layers": 2, "n_refiner_layers": 2}
        denoiser |= {"axes_dims": [4, 6, 6], "cap_feat_dim": 24}
        encoder = QWEN | {"head_dim": 8, "num_hidden_layers": 3}
        changes = {"text_encoder": encoder, "transformer": denoiser, "vae": KL}
    elif name == "qwen-image-2.1":
        tower = TOWER | {"num_position_embeddings": 25, "deepstack_visual_indexes": [0, 2]}
        encoder = QWEN | {"head_dim": 16, "num_hidden_layers": 3, "vision_config": tower}
        encoder |= {"rope_scaling": {"mrope_section": [4, 2, 2], "rope_type": "default"}}
        changes = {
            "text_encoder": encoder,
            "transformer": HEADS | {"axes_dims_rope": [4, 6, 6], "context_in_dim": 24},
            "vae": {"base_dim": 2, "decoder_base_dim": 4, "num_res_blocks": 1},
            "processor": {"size": {"longest_edge": 16777216, "shortest_edge": 1024}},
        }
    elif name.startswith("qwen-image"):
        encoder = QWEN | {
            "num_hidden_layers": 2,
            "rope_scaling": {"mrope_section": [1, 1, 1], "type": "default"},
            "vision_config": {"depth": 1, "num_heads": 1, "patch_size": 2}
            | dict.fromkeys(("hidden_size", "intermediate_size", "out_hidden_size"), 8),
        }
        denoiser = {"axes_dims_rope": [4, 6, 6], "joint_attention_dim": 24}
        changes = {"text_encoder": encoder, "transformer": HEADS | denoiser, "vae": CAUSAL}
        if "edit" in name:
            encoder["vision_config"] = TOWER | {"window_size": 56, "fullatt_block_indexes": [1]}
            changes["processor"] = {"max_pixels": 140 * 140}
    else:
        vae = CAUSAL | ({"decoder_base_dim": 10} if name.endswith("5b") else {})
        changes = {
            "text_encoder": T5,
            "transformer": HEADS | {"ffn_dim": 56, "text_dim": 72},
            "vae": vae,
        }
        if name == "wan2.1-i2v-14b":
            changes["transformer"] |= {"image_dim": 20, "added_kv_proj_dim": 48}
            changes["image_encoder"] = clip(20, 3) | {"image_size": 42}
            changes["image_processor"] = {"size": {"height": 42, "width": 42}}
    model = MODELS[name].changed(changes)
    return model.without("text_encoder_3") if name == "sd3-medium" else model


def lay_out(name: str, folder: Path, changes: dict[str, Config] | None = None) -> None:
    model = shrunk(name).changed(changes or {})
    if "added_kv_proj_dim" in (denoiser := model.components["transformer"]):
        denoiser["added_kv_proj_dim"] = (
            denoiser["num_attention_heads"] * denoiser["attention_head_dim"]
        )
    layout = recipe.Layout(folder, model, fit_vocabularies=True)
    for part in model.components:
        if name in SD3 and part.startswith("text_encoder"):
            # Where both are present the variant holds other values, so reading it shows.
            for variant in {"sd3-medium": [".fp16"], "sd3.5-medium": ["", ".fp16"]}.get(name, [""]):
                layout.add(part, "F16", 1 + (part == "text_encoder_3"), variant)
        elif part.startswith("transformer"):
            is_wide = name == "sd3-medium" or name.startswith("wan")
            layout.add(part, "F32" if is_wide else "BF16", 1 + ("large" in name))
        else:
            layout.add(part, "F32" if name.startswith("wan") and part == "vae" else "BF16")


def build(name: str, parent: Path) -> Path:
    """Writes a recorded twin, with its weights, into a new folder."""
    folder = Path(shutil.copytree(RECORDS / name, parent / name))
    recipe.write_weights(folder)
    return folder


def input_fields(name: str, prompts: int, width: int, height: int) -> dict[str, Any]:
    """The images, and the fields beside them, of a twin whose denoiser sees an image."""
    if not any(mark in name for mark in ("i2v", "flux.2", "klein-4b", "fill", *EDITORS)):
        return {}
    generator = torch.Generator().manual_seed(0)
    image = torch.randint(256, (prompts, height, width, 3), generator=generator, dtype=torch.uint8)
    if name == "flux.1-fill":
        return {"image": image, "mask": image[..., 0] / 255}
    return {"image": image} | ({"reference_resolution": 64} if name in EDITORS else {})
