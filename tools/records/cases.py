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
MASKED: Request = SEEDED | {"height": 32, "strength": 0.7}
EDIT: Request = SEEDED | {"height": 32, "width": 64, "reference_resolution": 96}
NEGATIVE: Request = {"negative_prompts": ["blurry"], "cfg_scale": 3}
# The sizes of a case's reference images, which no pipeline leaves as they are.
REFERENCES = {
    "edit": [(37, 61)],
    "edit_tall": [(150, 70)],
    "edit_three": [(45, 31), (20, 83), (9, 9)],
}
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


def editing_cases(name: str) -> dict[str, Request]:
    one = {"edit": EDIT, "edit_tall": EDIT | NEGATIVE | {"width": 32, "height": 96}}
    several = {"edit_three": EDIT | NEGATIVE | {"reference_resolution": 64}}
    odd = {"edit": EDIT | {"width": 48, "height": 80}}
    cases = {
        "flux.1-kontext": one | odd | {"usual": SEEDED | {"height": 16}},
        "flux.1-fill": {
            "mask": SEEDED,
            "mask_pair": PAIR | {"max_sequence_length": 19},
            "mask_guided": SEEDED | {"height": 16, "embedded_guidance": 5},
        },
        "qwen-image-edit": one | odd | {"mask": EDIT | {"width": 96, "height": 96}},
        "qwen-image-edit-2511": one | odd | several,
        "qwen-image-2.1": one | several | {"usual": EDIT | {"prompts": [""]}, "edit_alpha": EDIT},
    }
    return cases.get(name, {})


def ode_cases(name: str) -> dict[str, Request]:
    if name in SD3:
        return FOR_SD3 | {"image": FROM_IMAGE | {"cfg_scale": 3}, "mask": MASKED | {"cfg_scale": 3}}
    if cases := editing_cases(name):
        return cases
    if name.startswith("flux.1"):
        # schnell's customary length is not its pipeline's default.
        variant = {"embedded_guidance": 5} if "dev" in name else {"max_sequence_length": 256}
        guidance = {"embedded_guidance": 3.5} if "dev" in name else variant
        return {
            "usual": SEEDED | ({} if "dev" in name else variant),
            "guided": PAIR | NEGATIVES | variant | {"max_sequence_length": 19},
            "image": FROM_IMAGE | guidance,
            "mask": MASKED | guidance | {"strength": 1},
        }
    if name == "flux.2-dev":
        return {
            "usual": SEEDED,
            "cut": PAIR | {"max_sequence_length": 15, "embedded_guidance": 2},
            "references": SEEDED | {"height": 16, "max_sequence_length": 90},
        }
    if name == "z-image":
        return {
            "usual": SEEDED | {"prompts": [PROMPTS[1] * 3]},
            "guided": PAIR | NEGATIVES,
            "cut": SEEDED | {"width": 128, "height": 64, "max_sequence_length": 4, "cfg_scale": 1},
            "image": FROM_IMAGE | {"strength": 0.6, "cfg_scale": 1},
            "mask": MASKED | {"strength": 0.6, "cfg_scale": 1},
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
            "mask": MASKED | NEGATIVE,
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

    def random_image(height: int, width: int, channels: int = 3) -> torch.Tensor:
        image = torch.randint(256, (1, height, width, channels), dtype=torch.uint8)
        return image.expand(groups, -1, -1, -1)

    if case in REFERENCES:
        names = ("image", "image_2", "image_3")
        return {
            name: random_image(*size) for name, size in zip(names, REFERENCES[case], strict=False)
        }
    if case == "edit_alpha":
        return {"image": random_image(50, 41, 4)}
    if case.startswith("mask"):
        mask = torch.rand(1, height, width).expand(groups, -1, -1)
        return {"image": random_image(height, width), "mask": mask}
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
