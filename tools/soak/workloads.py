"""The engines that are soaked: what they are asked, and the policies that they move between."""

import base64
import hashlib
import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import torch
from PIL import Image
from safetensors.torch import load_file

from tools.adapters import random_lora, shapes_of
from tools.records import twins
from tools.serving import header, message

POLICIES = 3
DEMO = Path(__file__).parents[2] / "assets/demo/transformer/diffusion_pytorch_model.safetensors"
ROLLOUTS, IMAGES = "/v1/rollouts", "/v1/images/generations"
Request = tuple[str, dict[str, Any]]

GROUP = {"prompts": ["a red circle", "a blue square on white"], "samples_per_prompt": 2, "seed": 1}
IMAGE_REQUESTS: list[Request] = [
    (ROLLOUTS, GROUP | {"steps": 4, "sde": {"steps": [1, 2]}, "shared_noise": True}),
    (ROLLOUTS, GROUP | {"steps": 3, "width": 32, "sde": {"rule": "dance"}, "latent_dtype": "bf16"}),
    (ROLLOUTS, {"prompts": ["a green triangle"], "steps": 20, "teacache": 0.2, "seed": 2}),
    (IMAGES, {"prompt": "a yellow square", "num_inference_steps": 5, "size": "48x80", "seed": 3}),
    (
        IMAGES,
        {"prompt": "a", "num_inference_steps": 4, "seed": 4, "stream": True, "partial_images": 2},
    ),
]
TEXT_REQUESTS: list[Request] = [
    (ROLLOUTS, {"input_ids": [list(range(length))], "samples_per_prompt": rows, "seed": rows})
    for length, rows in ((5, 1), (150, 4), (200, 2))
]


@dataclass(frozen=True)
class Workload:
    name: str
    flags: list[str]
    requests: list[Request]
    # The method and route that take a policy, each policy's tensors, and the fields beside them.
    update_route: tuple[str, str]
    policies: list[dict[str, torch.Tensor]]
    fields: dict[str, Any]

    def update(self, policy: int, version: str, poisoned: bool = False) -> bytes:
        tensors = dict(self.policies[policy])
        if poisoned:
            tensors[max(tensors)] = tensors[max(tensors)] * torch.nan
        return message(tensors, weight_version=version, **self.fields)


def workloads(scratch: Path) -> list[Workload]:
    """A diffusion engine takes either weights or adapters, so there is one of each."""

    def scaled(state: dict[str, torch.Tensor]) -> list[dict[str, torch.Tensor]]:
        return [{k: x * (1 + index / 32) for k, x in state.items()} for index in range(POLICIES)]

    denoiser = {f"transformer.{name}": x for name, x in load_file(DEMO).items()}
    adapter = random_lora(shapes_of(denoiser, "to_v"), rank=4, a_std=0.05, b_std=0.05)
    text, weights = twins.build("qwen3", scratch), ("POST", "/update_weights_from_tensor")
    lora, config = ("PUT", "/v1/adapters/policy"), {"peft_config": {"r": 4, "lora_alpha": 8}}
    text_flags = ["--model", str(text), "--max-total-tokens=2048"]
    language = scaled(load_file(text / "model.safetensors"))
    return [
        Workload("weights", [], IMAGE_REQUESTS, weights, scaled(denoiser), {}),
        Workload("adapters", ["--enable-lora"], IMAGE_REQUESTS, lora, scaled(adapter), config),
        Workload("text", text_flags, TEXT_REQUESTS, weights, language, {}),
    ]


def version_and_digest(reply: httpx.Response) -> tuple[str, str] | None:
    """A reply's weight version and a digest of its result, or None for an aborted stream."""
    if reply.url.path == ROLLOUTS:
        data = reply.content[8 + int.from_bytes(reply.content[:8], "little") :]
        return header(reply.content)["weight_version"], hashlib.sha256(data).hexdigest()
    is_stream = "event-stream" in reply.headers["content-type"]
    made = json.loads(reply.text.rsplit("data: ", 1)[1]) if is_stream else reply.json()
    if "error" in made:
        assert "abort" in made["error"]["message"], made
        return None
    file = base64.b64decode((made if is_stream else made["data"][0])["b64_json"])
    pixels = Image.open(io.BytesIO(file)).tobytes()
    return made["weight_version"], hashlib.sha256(pixels).hexdigest()
