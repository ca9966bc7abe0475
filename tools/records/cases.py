"""Requests to the twins, and what diffusers and the trainers' formulas make of them."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from rollflow.torch import step_log_prob, transition
from rollflow.torch._denoisers import Denoiser
from tools.records import pipelines, twins
from tools.records.files import write_json
from tools.records.models import SD3

Request = dict[str, Any]

PROMPTS = ["a red circle", "Two blue cats on the moon!"]
STEPS = 5
COMMON: Request = {"prompts": PROMPTS[:1], "width": 48, "height": 80, "pixel_dtype": "f32"}
SEEDED: Request = {"rng": "torch", "seed": 3}
PAIR: Request = {"prompts": PROMPTS, "rng": "torch", "seeds": [3, 4], "height": 16}
NEGATIVES: Request = {"negative_prompts": ["blurry", ""], "cfg_scale": 4.5}
FROM_IMAGE: Request = SEEDED | {"strength": 0.7, "height": 16}
FOR_SD3: dict[str, Request] = {
    "guided": {"prompts": PROMPTS} | NEGATIVES,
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


def ode_cases(name: str) -> dict[str, Request]:
    if name in SD3:
        return FOR_SD3 | {"image": FROM_IMAGE | {"cfg_scale": 3}}
    if name.startswith("flux"):
        # schnell's customary length is not its pipeline's default.
        variant = {"embedded_guidance": 5} if "dev" in name else {"max_sequence_length": 256}
        guidance = {"embedded_guidance": 3.5} if "dev" in name else variant
        return {
            "usual": SEEDED | ({} if "dev" in name else variant),
            "guided": PAIR | NEGATIVES | variant | {"max_sequence_length": 19},
            "image": FROM_IMAGE | guidance,
        }
    if name.startswith("klein"):
        return {
            "usual": SEEDED,
            "cut": PAIR | {"max_sequence_length": 15},
            "references": SEEDED | {"height": 16, "max_sequence_length": 40},
        }
    if name == "qwen-image":
        return {
            "usual": SEEDED,
            "guided": PAIR | {"negative_prompts": ["blurry", " "]},
            "cut": SEEDED | {"height": 16, "max_sequence_length": 4},
            "image": FROM_IMAGE,
        }
    side = 32 if name.endswith("5b") else 16
    second = {"cfg_scale_2": 2} if "a14b" in name else {}
    clips = {
        "1": SEEDED | {"frames": 1, "width": 3 * side, "height": 5 * 16 + (side - 16)},
        "5": PAIR | NEGATIVES | second | {"frames": 5, "width": side, "height": side},
        "9": SEEDED | {"frames": 9, "width": 3 * side, "height": side, "cfg_scale": 1},
    }
    if name.endswith("5b"):
        clips["1"] |= {"width": side, "height": 3 * side}
        return clips | {"image": SEEDED | {"frames": 5, "width": side, "height": 3 * side}}
    return {f"image_{case}": fields for case, fields in clips.items()} if "i2v" in name else clips


def inputs(case: str, request: Request) -> dict[str, torch.Tensor]:
    groups, height, width = len(request["prompts"]), request["height"], request["width"]

    def random_image(height: int, width: int) -> torch.Tensor:
        return torch.randint(256, (1, height, width, 3), dtype=torch.uint8).expand(
            groups, -1, -1, -1
        )

    if case == "references":
        return {"image": random_image(64, 80), "image_2": random_image(80, 64)}
    if case.startswith("image"):
        return {"image": random_image(height, width)}
    if "rng" not in request:
        return {"initial_latents": torch.randn(groups, 16, height // 8, width // 8)}
    return {}


def stochastic(pipe: Any, request: Request) -> dict[str, torch.Tensor]:
    """An SD3 rollout by the trainers' formulas, around diffusers' denoiser."""
    sde = request["sde"]
    embeds, negative_embeds, pooled, negative_pooled = pipe.encode_prompt(PROMPTS[0], None, None)
    sides = [
        {"embeds": embeds, "pooled": pooled},
        {"embeds": negative_embeds, "pooled": negative_pooled},
    ]
    sigmas = torch.tensor(request["sigmas"])
    latents, noise = [torch.randn(1, 16, 6, 4)], torch.randn(1, len(sigmas) - 1, 16, 6, 4)
    means, log_probs = [], []
    for step, sigma in enumerate(sigmas[:-1]):
        v = Denoiser(pipe.transformer).guided(
            latents[-1], 1000 * sigma, sides, request["cfg_scale"]
        )
        mean, std = transition(sde["rule"], sde["noise_level"], sigmas, step, latents[-1], v)
        latents.append(mean + std * noise[:, step])
        means.append(mean)
        log_probs.append(step_log_prob(latents[-1], mean, std, constants=sde["rule"] != "cps"))
    stacked = {"latents": latents, "means": means, "log_probs": log_probs}
    results = {name: torch.stack(steps, 1) for name, steps in stacked.items()}
    return results | {"initial_latents": latents[0], "step_noise": noise}


def requests_for(name: str) -> dict[str, Request]:
    requests = {
        case: COMMON | {"steps": STEPS} | fields for case, fields in ode_cases(name).items()
    }
    if name == "sd3.5-medium":
        for rule in ("flow", "dance", "cps"):
            requests[rule] = COMMON | {
                "width": 32,
                "height": 48,
                "sigmas": [1.0, 0.9, 0.75, 0.5, 0.0],
                "cfg_scale": 2.5,
                "sde": {"rule": rule, "noise_level": 0.7},
                "outputs": ["means"],
            }
    return requests


def record(name: str) -> None:
    torch.manual_seed(0)
    twins.lay_out(name, twins.RECORDS / name)
    requests = requests_for(name)
    tensors: dict[str, torch.Tensor] = {}
    with tempfile.TemporaryDirectory() as scratch:
        pipe = pipelines.load(twins.build(name, Path(scratch)))
        for case, request in requests.items():
            if "sde" in request:
                results = stochastic(pipe, request)
            else:
                results = inputs(case, request)
                results["pixels"] = pipelines.pixels(pipe, request, **results)
            tensors |= {f"{case}.{k}": v.contiguous().clone() for k, v in results.items()}
    write_json(twins.RECORDS / f"{name}.json", requests)
    save_file(tensors, twins.RECORDS / f"{name}.safetensors")
