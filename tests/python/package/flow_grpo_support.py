"""Calls samplers and `compute_log_prob` as Flow-GRPO's scripts do, and loads its own."""

import ast
import functools
import importlib
import os
import random
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit
from peft import LoraConfig, get_peft_model
from PIL import Image

from rollflow.flow_grpo import compute_log_prob, pipeline_with_logprob
from tools.records import pipelines

STEPS = 4
SIZE = 32
GUIDANCE = 3.5
# Each script's twin, and the module that has its sampler.
SCRIPTS = {
    "sd3": ("sd3.5-medium", "sd3_pipeline_with_logprob"),
    "sd3_fast": ("sd3.5-medium", "sd3_pipeline_with_logprob_fast"),
    "sd3_GRPO_Guard": ("sd3.5-medium", "sd3_pipeline_with_logprob"),
    "flux": ("flux.1-dev", "flux_pipeline_with_logprob"),
    "flux_fast": ("flux.1-dev", "flux_pipeline_with_logprob_fast"),
    "qwenimage": ("qwen-image", "qwenimage_pipeline_with_logprob"),
    "flux_kontext": ("flux.1-kontext", "flux_kontext_pipeline_with_logprob"),
    "qwenimage_edit": ("qwen-image-edit", "qwenimage_edit_pipeline_with_logprob"),
    "wan2_1": ("wan2.1-1.3b", "wan_pipeline_with_logprob"),
}


def for_scripts(*names):
    cases = [pytest.param(SCRIPTS[name][0], name, id=name) for name in names or SCRIPTS]
    return pytest.mark.parametrize("twin, name", cases, indirect=["twin"])


def load_upstream(name, monkeypatch):
    """Flow-GRPO's sampler, and the script's `compute_log_prob`."""
    if not (checkout := os.environ.get("FLOW_GRPO_CHECKOUT")):
        pytest.skip("FLOW_GRPO_CHECKOUT names no checkout of Flow-GRPO")
    monkeypatch.syspath_prepend(checkout)
    module = importlib.import_module(f"flow_grpo.diffusers_patch.{SCRIPTS[name][1]}")
    # The script parses flags and loads reward models on import, so its one function is taken out.
    script = ast.parse(Path(checkout, f"scripts/train_{name}.py").read_text())
    script.body = [node for node in script.body if getattr(node, "name", "") == "compute_log_prob"]
    names = {"torch": torch, "sde_step_with_logprob": module.sde_step_with_logprob}
    if name == "qwenimage_edit":
        names["calculate_dimensions"] = small_reference
        monkeypatch.setattr(module, "calculate_dimensions", small_reference)
    exec(compile(script, f"train_{name}.py", "exec"), names)
    sampler = getattr(module, "wan_pipeline_with_logprob", None) or module.pipeline_with_logprob
    return SimpleNamespace(sample=sampler, score=names["compute_log_prob"])


def small_reference(area, ratio):
    return 64, 64, None


def with_pillow_images(pipe):
    """Flow-GRPO gives the text encoder's processor pixels in ±1, which it takes for 0 to 255."""
    encode = pipe.encode_prompt

    def encode_prompt(*arguments, image, **keywords):
        if isinstance(image, torch.Tensor):
            image = pipe.image_processor.postprocess(image)
        return encode(*arguments, image=image, **keywords)

    return encode_prompt


def drop_text_lengths(module, arguments, keywords):
    """Flow-GRPO gives Qwen-Image an argument that diffusers has since removed."""
    keywords.pop("txt_seq_lens", None)


class Wrapped(torch.nn.Module):
    """As DDP around a model that Accelerate has prepared."""

    def __init__(self, module, bf16):
        super().__init__()
        self.module, self.bf16 = module, bf16

    def forward(self, **keywords):
        with torch.autocast("cpu", torch.bfloat16, enabled=self.bf16):
            return (self.module(**keywords)[0].float(),)


class Script:
    def __init__(self, name, twin, *, bf16=False, lora=True):
        torch.manual_seed(0)
        self.name, self.family = name, name.split("_")[0]
        self.pipe = pipe = pipelines.load(twin)
        if lora:
            config = LoraConfig(r=4, target_modules=["to_q", "to_v"], init_lora_weights=False)
            pipe.transformer = get_peft_model(pipe.transformer, config)
        pipe.transformer.register_forward_pre_hook(drop_text_lengths, with_kwargs=True)
        self.transformer = Wrapped(pipe.transformer, bf16)
        self.dtype = torch.bfloat16 if bf16 else torch.float32
        if self.family == "qwenimage":
            pipe.text_encoder.to(self.dtype)
        if name == "qwenimage_edit":
            pipe.encode_prompt = with_pillow_images(pipe)
        if name in ("flux_kontext", "qwenimage_edit"):
            pipe.vae.to(self.dtype)
        sde_type = "cps" if name == "flux_fast" else "sde"
        self.config = SimpleNamespace(
            sample=SimpleNamespace(guidance_scale=GUIDANCE, noise_level=0.7, sde_type=sde_type),
            train=SimpleNamespace(cfg=True),
            resolution=SIZE,
            rationorm="Guard" in name,
        )

    @functools.cache  # noqa: B019
    @torch.no_grad()
    def embeddings(self, prompts):
        names = ["prompt_embeds", "negative_prompt_embeds"]
        if self.family == "flux":
            names = ["prompt_embeds", "pooled_prompt_embeds"]
        elif self.family == "sd3":
            names += ["pooled_prompt_embeds", "negative_pooled_prompt_embeds"]
        unused = [None, None] if self.family == "sd3" else [None]
        encoded = self.pipe.encode_prompt(list(prompts), *unused, max_sequence_length=16)
        return {name: tensor.to(self.dtype) for name, tensor in zip(names, encoded, strict=False)}

    @torch.no_grad()
    def call(self, sampler=pipeline_with_logprob, prompts=("a cat", "a red hat"), seed=1, **more):
        keywords = {"num_inference_steps": STEPS, "height": SIZE, "width": SIZE}
        if self.family == "qwenimage":
            keywords |= {"prompt": list(prompts), "negative_prompt": [" "] * len(prompts)}
            keywords["true_cfg_scale"] = GUIDANCE
        else:
            keywords |= self.embeddings(prompts) | {"guidance_scale": GUIDANCE}
        if self.family == "qwenimage" or "fast" in self.name:
            keywords |= {"sde_window_size": 2, "sde_window_range": (0, 3)}
        if "fast" in self.name:
            keywords["sde_type"] = self.config.sample.sde_type
        if self.family == "wan2":
            keywords |= {"num_frames": 5, "return_dict": False}
        if self.name in ("flux_kontext", "qwenimage_edit"):
            areas = [(-2, -1, len(prompt) / 9, 1) for prompt in prompts]
            keywords["image"] = [
                Image.effect_mandelbrot((40, 40), x, 30).convert("RGB") for x in areas
            ]
        if self.name == "flux_kontext":
            keywords["max_area"] = SIZE * more.get("width", SIZE)
        if self.config.rationorm:
            keywords["return_prev_sample_mean"] = True
        torch.manual_seed(seed)
        random.seed(seed)
        with mock.patch.object(pipeline_qwenimage_edit, "calculate_dimensions", small_reference):
            return sampler(self.pipe, **keywords | {"output_type": "pt"} | more)

    def sample(self, prompts=("a cat", "a red hat"), seed=1):
        """The tensors that a script keeps of a rollout."""
        results = self.call(prompts=prompts, seed=seed)
        timesteps = self.pipe.scheduler.timesteps
        if self.family == "qwenimage":
            kept = {name: tensor for name, tensor in results.items() if "prompt" in name}
            # The script pads a round's conditions to one length.
            for name, tensor in kept.items():
                padding = tensor.new_zeros(len(tensor), 192 - tensor.shape[1], *tensor.shape[2:])
                kept[name] = torch.cat([tensor, padding], 1)
            latents, log_probs = results["all_latents"], results["all_log_probs"]
            timesteps = torch.stack(results["all_timesteps"])
        else:
            kept = dict(self.embeddings(prompts))
            latents, log_probs = results[1], results[4 if self.family == "flux" else 2]
        if self.name == "flux_kontext":
            kept["latent_ids"], kept["text_ids"] = (
                x.repeat(len(prompts), 1, 1) for x in results[2:4]
            )
            kept["image_latents"] = results[5]
        elif self.family == "flux":
            kept["image_ids"] = results[2].repeat(len(prompts), 1, 1)
        elif self.name == "qwenimage_edit":
            kept["image_latents"] = results["image_latents"]
        if "fast" in self.name:
            timesteps = torch.stack(results[-1])
        latents = torch.stack(latents, 1)
        kept |= {"latents": latents[:, :-1], "next_latents": latents[:, 1:]}
        kept["timesteps"] = timesteps.repeat(len(prompts), 1)
        return kept | {"log_probs": torch.stack(log_probs, 1)}

    def shuffled_batch(self):
        """Three samples of two rollouts, which differ in their windows and prompts."""
        first, second = self.sample(), self.sample(("a dog", "a small blue square"), seed=5)
        return {name: torch.cat([first[name], second[name]])[[3, 0, 2]] for name in first}

    def score(self, batch, j, function=compute_log_prob, transformer=None):
        rest = [self.config]
        if self.family == "sd3":
            names = ("prompt_embeds", "pooled_prompt_embeds")
            rest[:0] = [torch.cat([batch[f"negative_{name}"], batch[name]]) for name in names]
        elif self.family == "wan2":
            rest[:0] = batch["prompt_embeds"], batch["negative_prompt_embeds"]
        elif self.family == "qwenimage":
            rest.append(0)
        return function(transformer or self.transformer, self.pipe, dict(batch), j, *rest)

    @property
    def trained(self):
        return [weight for weight in self.transformer.parameters() if weight.requires_grad]
