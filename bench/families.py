"""The other families at their real widths, cut to a few blocks, and diffusers' times for them.

python -m bench.families build MODEL FOLDER | denoise FOLDER PEER | decode FOLDER PEER
"""

import functools
import inspect
import json
import sys
from pathlib import Path
from typing import Any

REPEATS = 3
STEPS = {"denoise": 2, "decode": 1}
# The tokens of "a short prompt": the rest of WAN's 512 rows are zero, and Qwen-Image has no others.
PROMPT_TOKENS = 32
IMAGE = {"width": 512, "height": 512, "frames": 1}
CLIP = {"width": 256, "height": 256, "frames": 13}
BOTH_KINDS = {"num_layers": 1, "num_single_layers": 2}
# Each has 1024 tokens of image.
DENOISERS: dict[str, tuple[dict[str, int], dict[str, int]]] = {
    "flux.1-dev": (BOTH_KINDS, IMAGE),
    "klein-4b": (BOTH_KINDS, IMAGE),
    "qwen-image": ({"num_layers": 2}, IMAGE),
    "wan2.1-1.3b": ({"num_layers": 4}, CLIP),
    "wan2.2-t2v-a14b": ({"num_layers": 1}, CLIP),
    "wan2.2-ti2v-5b": ({"num_layers": 2}, CLIP | {"width": 512, "height": 512}),
    "qwen-image-edit-2511": ({"num_layers": 1}, IMAGE),
    "flux.1-kontext": (BOTH_KINDS, IMAGE),
    "flux.1-fill": (BOTH_KINDS, IMAGE),
    "wan2.1-i2v-14b": ({"num_layers": 1}, CLIP),
    "z-image": ({"n_layers": 2, "n_refiner_layers": 1}, IMAGE),
    "qwen-image-2.1": ({"num_layers": 2}, IMAGE),
    "flux.2-dev": ({"num_layers": 1, "num_single_layers": 1}, IMAGE),
}
# The latent of the input image. A reference has 1024 tokens too.
IMAGE_LATENTS = {
    "qwen-image-edit-2511": (16, 64, 64),
    "flux.1-kontext": (16, 64, 64),
    "flux.1-fill": (80, 64, 64),
    "wan2.1-i2v-14b": (20, 4, 32, 32),
    "qwen-image-2.1": (64, 32, 32),
}
# The rows that the reference adds to the prompt.
IMAGE_ROWS = {"qwen-image-edit-2511": 196, "qwen-image-2.1": 256}
CLIP_TOKENS = 257
DECODERS = ("wan2.1-1.3b", "wan2.2-ti2v-5b")
# They decode latents of the size that their denoisers are timed on.
LATENT_SIDE, DECODED_FRAMES = 32, 9


def conditions(name: str, denoiser: dict[str, Any]) -> dict[str, Any]:
    import diffusers
    import torch

    keys = ("text_dim", "joint_attention_dim", "cap_feat_dim", "context_in_dim")
    signature = inspect.signature(getattr(diffusers, denoiser["_class_name"]).__init__)
    denoiser = {key: entry.default for key, entry in signature.parameters.items()} | denoiser
    width = next(denoiser[key] for key in keys if key in denoiser)
    is_masked = name.startswith(("qwen", "z-image"))
    rows = PROMPT_TOKENS + IMAGE_ROWS.get(name, 0) if is_masked else 512
    tensors = {"embeds": torch.randn(1, rows, width)}
    if is_masked:
        tensors["mask"] = torch.ones(1, rows)
    if name == "qwen-image-2.1":
        tensors["image_mask"] = (torch.arange(rows) < IMAGE_ROWS[name]).roll(8)[None].float()
    if name.startswith("flux.1"):
        tensors["pooled"] = torch.randn(1, denoiser["pooled_projection_dim"])
    if name.startswith("wan"):
        tensors["embeds"][:, PROMPT_TOKENS:] = 0
    if denoiser.get("image_dim"):
        tensors["image_embeds"] = torch.randn(1, CLIP_TOKENS, denoiser["image_dim"])
    if name in IMAGE_LATENTS:
        tensors["image_latent"] = torch.randn(1, *IMAGE_LATENTS[name])
    return {f"conditions.{key}": tensor for key, tensor in tensors.items()}


def build(name: str, folder: Path) -> None:
    """Writes the checkpoint, and beside it a request for a step and one for a decode."""
    from safetensors.torch import save_file

    from tools.records import models, recipe

    cut, size = DENOISERS[name]
    model = models.MODELS[name].changed({"transformer": cut})
    tensors = conditions(name, model.components["transformer"])
    # The decoder has a denoiser of no size before it, so that the memory is the VAE's.
    least = {"num_layers": 1, "num_attention_heads": 1, "ffn_dim": 8}
    jobs: dict[str, tuple[models.Model, dict[str, Any]]] = {
        "denoise": (model, size | {"outputs": []})
    }
    if name in DECODERS:
        decoded = size | {"frames": DECODED_FRAMES, "outputs": ["pixels"]}
        jobs["decode"] = (model.changed({"transformer": least}), decoded)
    for job, (job_model, fields) in jobs.items():
        layout = recipe.Layout(folder / job, job_model)
        for part in job_model.components:
            if part.startswith("transformer") or (part, job) == ("vae", "decode"):
                layout.add(part, "F32" if part == "vae" else "BF16")
        recipe.write_weights(folder / job, recipe.pooled)
        request = {"rollflow": json.dumps(fields | {"steps": STEPS[job], "cfg_scale": 1})}
        save_file(tensors, folder / job / "request.safetensors", request)


def load(folder: Path, component: str, peer: str) -> tuple[Any, str]:
    import diffusers

    from bench.peer import DTYPES, prepare

    kind = json.loads((folder / component / "config.json").read_text())["_class_name"]
    model = getattr(diffusers, kind).from_pretrained(folder / component, dtype=DTYPES[peer])
    prepare(getattr(model, "decoder", model), peer)
    return model, kind


def denoise(folder: Path, peer: str) -> float:
    import torch
    from diffusers.models.transformers.transformer_qwenimage21 import QwenImage21KVCache
    from safetensors.torch import load_file

    from bench.peer import DTYPES, best_time
    from rollflow.torch._denoisers import FAMILIES

    model, kind = load(folder, "transformer", peer)
    given = load_file(folder / "request.safetensors")
    side = {name.split(".")[1]: x.to(DTYPES[peer]) for name, x in given.items()}
    if model.config.get("guidance_embeds"):
        side["embedded_guidance"] = torch.tensor([3.5])
    grids = {"Wan": (model.config.get("out_channels"), 4, 32, 32), "Flux2": (128, 32, 32)}
    grids["QwenImage21"] = (64, 32, 32)
    x = torch.randn(1, *grids.get(kind.split("Transformer")[0], (16, 64, 64)), dtype=DTYPES[peer])

    def step(**options: Any) -> None:
        FAMILIES[kind](functools.partial(model, **options), x, torch.tensor([500.0]), side)

    def cached_steps() -> None:
        """As in both pipelines, the first step also keeps the prefix's keys and values."""
        cache = QwenImage21KVCache(model.config.num_layers)
        for index in range(STEPS["denoise"]):
            step(kv_cache=cache, kv_cache_mode="cached" if index else "extract")

    if kind.startswith("QwenImage21"):
        return best_time(REPEATS, cached_steps) / STEPS["denoise"]
    return best_time(REPEATS, step)


def decode(folder: Path, peer: str) -> float:
    import torch

    from bench.peer import DTYPES, best_time

    vae, _ = load(folder, "vae", peer)
    side, frames = LATENT_SIDE, DECODED_FRAMES // 4 + 1
    latent = torch.randn(1, vae.config.z_dim, frames, side, side, dtype=DTYPES[peer])
    # Only a compiler needs a first run: beside a decode of minutes, a cold start does not show.
    return best_time(1, lambda: vae.decode(latent), warms_up=peer.startswith("compiled"))


if __name__ == "__main__":
    command, first, second = sys.argv[1:]
    if command == "build":
        build(first, Path(second))
    else:
        import torch

        with torch.inference_mode():
            print({"denoise": denoise, "decode": decode}[command](Path(first), second))
