"""Models whose heads divide by four, and requests that take every path through them."""

import functools
import json

import psutil
import torch
from safetensors.torch import load, load_file

from tools.records import recipe, twins
from tools.serving import message, replay_drift

LANGUAGE_MODELS = ["llama-biased", "qwen2.5", "qwen3-moe"]


@functools.cache
def build(name, parent):
    if name in LANGUAGE_MODELS:
        return twins.build(name, parent)
    denoiser = {"n_heads": 4, "dim": 64} if name == "z-image" else {"num_attention_heads": 4}
    if name.startswith("sd3"):
        denoiser["caption_projection_dim"] = 4 * twins.mmdit(name)["attention_head_dim"]
    twins.lay_out(name, parent / name, {"transformer": denoiser})
    recipe.write_weights(parent / name)
    return parent / name


def bodies(folder):
    """A diffusion twin's recorded requests, each as a stochastic group, or a batch of prompts."""
    recorded = json.loads((twins.RECORDS / f"{folder.name}.json").read_text())
    if folder.name in LANGUAGE_MODELS:
        fields = {"input_ids": recorded["input_ids"], "samples_per_prompt": 3, "seed": 1}
        return [message({}, **fields, max_new_tokens=20, ignore_eos=True)]
    tensors, all_bodies = load_file(twins.RECORDS / f"{folder.name}.safetensors"), []
    for case, fields in recorded.items():
        inputs = {k.split(".")[1]: x for k, x in tensors.items() if k.startswith(f"{case}.")}
        inputs.pop("pixels", None)
        if "sde" not in fields:
            all_bodies.append(message(inputs, **fields))
    group = {key: next(iter(recorded.values()))[key] for key in ("width", "height")}
    group |= {"prompts": ["a red circle", "the moon"], "samples_per_prompt": 2, "seed": 0}
    group |= {"steps": 3, "cfg_scale": 3, "sde": {"steps": [1]}, "shared_noise": True}
    images = twins.input_fields(folder.name, 2, group["width"], group["height"])
    group["reference_resolution"] = images.pop("reference_resolution", None)
    return [
        *all_bodies,
        message(images, **group, frames=1, negative_prompts=["blurry", "two cats"]),
    ]


def bits(content):
    return {k: x.reshape(-1).view(torch.uint8).numpy().tobytes() for k, x in load(content).items()}


def roll(served, body):
    reply = served.http.post("/v1/rollouts", content=body)
    assert reply.is_success, reply.text
    return reply.content


def results(served, folder):
    return [bits(roll(served, body)) for body in bodies(folder)]


def drift(served, folder):
    return replay_drift(served, roll(served, bodies(folder)[-1]))


def ranks(served):
    return served.http.get("/server_info").json()["ranks"]


def process(served, rank):
    return psutil.Process(ranks(served)[rank]["pid"])


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
