"""Small twins of the published checkpoints, and what diffusers computes with them."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from diffusers import DPMSolverMultistepScheduler, StableDiffusion3Pipeline
from safetensors.torch import save_file

from examples.replay_in_pytorch import log_prob, transition, velocity
from tools.records import published, recipe
from tools.records.files import write_json

PROMPTS = ["a red circle", "Two blue cats on the moon!"]
STEPS = 5
PICTURES: dict[str, dict[str, Any]] = {
    "guided": {"prompts": PROMPTS, "negative_prompts": ["blurry", ""], "cfg_scale": 4.5},
    "torch_seed": {"rng": "torch", "seed": 2**40 + 7, "width": 48, "height": 16},
    "plain": {"cfg_scale": 1, "shift": 5, "max_sequence_length": 19, "width": 16, "height": 32},
    "skip_layers": {
        "skip_layer_guidance": {"layers": [1, 2], "scale": 2.8, "start": 0.01, "stop": 0.5},
        "cfg_scale": 3,
        "width": 32,
        "height": 16,
    },
    "dpm2": {"solver": "dpm2", "cfg_scale": 2, "width": 16, "height": 16},
}


def lay_out(model: str, folder: Path) -> None:
    """Shrinks every width and depth, and keeps the published file layout with its traps."""
    clip_tokens, t5_tokens = recipe.write_tokenizers(folder)
    heads, head_width = {"sd3-medium": (2, 16), "sd3.5-medium": (3, 12), "sd3.5-large": (5, 8)}[
        model
    ]

    def clip(width: int, layers: int) -> published.Config:
        return {
            "hidden_size": width,
            "intermediate_size": 2 * width,
            "projection_dim": width - 4,
            "num_attention_heads": 2,
            "num_hidden_layers": layers,
            "vocab_size": clip_tokens,
        }

    smaller: dict[str, published.Config] = {
        "text_encoder": clip(24, 2),
        "text_encoder_2": clip(36, 3),
        "text_encoder_3": {"d_model": 72, "d_ff": 50, "d_kv": 12, "num_heads": 3, "num_layers": 2}
        | {"vocab_size": t5_tokens},
        "transformer": {
            "attention_head_dim": head_width,
            "num_attention_heads": heads,
            "caption_projection_dim": heads * head_width,
            "joint_attention_dim": 72,
            "pooled_projection_dim": 52,
            "num_layers": 4,
            "pos_embed_max_size": 12,
            "sample_size": 8,
        }
        | ({"dual_attention_layers": [0, 1]} if model == "sd3.5-medium" else {}),
        "vae": {"block_out_channels": [8, 12, 20, 20], "norm_num_groups": 4, "layers_per_block": 1},
    }
    configs = {name: config | smaller[name] for name, config in published.components(model).items()}
    if model == "sd3-medium":
        del configs["text_encoder_3"]
        shutil.rmtree(folder / "tokenizer_3")
    layout = recipe.Layout(folder, configs)
    for name in [name for name in configs if name.startswith("text_encoder")]:
        shards = 2 if name == "text_encoder_3" else 1
        # Where both are present the variant holds other values, so reading it shows.
        for variant in {"sd3-medium": [".fp16"], "sd3.5-medium": ["", ".fp16"]}.get(model, [""]):
            layout.add(name, "F16", shards, variant)
    layout.add("transformer", "F32" if model == "sd3-medium" else "BF16", 1 + ("large" in model))
    layout.add("vae", "BF16")


def load(folder: Path, **options: Any) -> Any:
    only_variant = not (folder / "text_encoder/model.safetensors").exists()
    if not (folder / "text_encoder_3").exists():
        options |= {"text_encoder_3": None, "tokenizer_3": None}
    variant = "fp16" if only_variant else None
    pipe = StableDiffusion3Pipeline.from_pretrained(
        folder, variant=variant, dtype=torch.float32, **options
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


class FlowDpm2(DPMSolverMultistepScheduler):  # type: ignore[misc]
    """diffusers' DPM-Solver++(2M), held to the checkpoint's sigmas."""

    sigmas_to_follow: torch.Tensor

    def set_timesteps(self, *args: Any, **options: Any) -> None:
        super().set_timesteps(*args, **options)
        self.sigmas = self.sigmas_to_follow
        self.timesteps = 1000 * self.sigmas[:-1]


def picture(pipe: Any, request: dict[str, Any]) -> dict[str, torch.Tensor]:
    original = pipe.scheduler
    pipe.scheduler = type(original).from_config(original.config, shift=request.get("shift", 3.0))
    if request.get("solver") == "dpm2":
        pipe.scheduler.set_timesteps(STEPS)
        sigmas = pipe.scheduler.sigmas
        pipe.scheduler = FlowDpm2(prediction_type="flow_prediction", use_flow_sigmas=True)
        pipe.scheduler.sigmas_to_follow = sigmas
    tensors: dict[str, torch.Tensor] = {}
    if "seed" not in request:
        shape = (len(request["prompts"]), 16, request["height"] // 8, request["width"] // 8)
        tensors["initial_latents"] = torch.randn(shape)
    skip = request.get("skip_layer_guidance", {})
    tensors["pixels"] = pipe(
        request["prompts"],
        negative_prompt=request.get("negative_prompts"),
        width=request["width"],
        height=request["height"],
        num_inference_steps=STEPS,
        guidance_scale=request.get("cfg_scale", 7.0),
        max_sequence_length=request.get("max_sequence_length", 256),
        latents=tensors.get("initial_latents"),
        generator=torch.Generator().manual_seed(request.get("seed", 0)),
        skip_guidance_layers=skip.get("layers"),
        skip_layer_guidance_stop=skip.get("stop", 0.2),
        output_type="pt",
    ).images.permute(0, 2, 3, 1)[:, None]
    pipe.scheduler = original
    return tensors


def stochastic(pipe: Any, request: dict[str, Any]) -> dict[str, torch.Tensor]:
    """A rollout by the trainers' formulas, around diffusers' denoiser."""
    sde = request["sde"]
    embeds, negative_embeds, pooled, negative_pooled = pipe.encode_prompt(PROMPTS[0], None, None)
    conditions = [(embeds, pooled), (negative_embeds, negative_pooled)]
    sigmas = torch.tensor(request["sigmas"])
    latents, noise = [torch.randn(1, 16, 6, 4)], torch.randn(1, len(sigmas) - 1, 16, 6, 4)
    means, log_probs = [], []
    for step, sigma in enumerate(sigmas[:-1]):
        v = velocity(pipe.transformer, latents[-1], 1000 * sigma, conditions, request["cfg_scale"])
        mean, std = transition(sde["rule"], sde["noise_level"], sigmas, step, latents[-1], v)
        latents.append(mean + std * noise[:, step])
        means.append(mean)
        log_probs.append(log_prob(latents[-1], mean, std, constants=sde["rule"] != "cps"))
    stacked = {"latents": latents, "means": means, "log_probs": log_probs}
    results = {name: torch.stack(steps, 1) for name, steps in stacked.items()}
    return results | {"initial_latents": latents[0], "step_noise": noise}


def cases(model: str) -> dict[str, dict[str, Any]]:
    common = {"prompts": PROMPTS[:1], "width": 48, "height": 80, "pixel_dtype": "f32"}
    requests = {name: common | {"steps": STEPS} | request for name, request in PICTURES.items()}
    if model == "sd3.5-medium":
        for rule in ("flow", "dance", "cps"):
            requests[rule] = common | {
                "width": 32,
                "height": 48,
                "sigmas": [1.0, 0.9, 0.75, 0.5, 0.0],
                "cfg_scale": 2.5,
                "sde": {"rule": rule, "noise_level": 0.7},
                "outputs": ["means"],
            }
    return requests


def record(out: Path) -> None:
    for model in published.TRANSFORMERS:
        torch.manual_seed(0)
        lay_out(model, out / model)
        requests = cases(model)
        tensors: dict[str, torch.Tensor] = {}
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(shutil.copytree(out / model, Path(scratch) / model))
            recipe.write_weights(folder)
            pipe = load(folder)
            for case, request in requests.items():
                results = (stochastic if "sde" in request else picture)(pipe, request)
                tensors |= {f"{case}.{k}": v.contiguous().clone() for k, v in results.items()}
        write_json(out / f"{model}.json", requests)
        save_file(tensors, out / f"{model}.safetensors")
