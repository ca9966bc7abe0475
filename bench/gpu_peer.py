"""diffusers in bf16 on the job that `rollflow check --bench` times. Prints one JSON object.

python gpu_peer.py CONFIGS [DEVICE]

CONFIGS is assets/random/sd3.5-medium.json. This file imports nothing of rollflow's, because
tools/gpu-report carries it to the GPU's host alone.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

SAMPLES, LATENT_SIDE, TEXT_TOKENS, STEPS = 16, 512 // 8, 77 + 256, 10


def quickest(device: str, work: Callable[[], object]) -> float:
    """The best of three runs, as rollflow's figure is."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def main(path: str, device: str = "cuda") -> None:
    # diffusers imports these if the host has them, and they may not suit the packed versions.
    hidden: Any = dict.fromkeys(("accelerate", "peft", "transformers"))
    sys.modules.update(hidden)
    import diffusers

    configs = json.loads(Path(path).read_text())
    config = configs["transformer/config.json"]
    with torch.device(device):
        denoiser = diffusers.SD3Transformer2DModel.from_config(config).bfloat16()
        vae = diffusers.AutoencoderKL.from_config(configs["vae/config.json"]).bfloat16()
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(SAMPLES, *shape, device=device, dtype=torch.bfloat16)

    start = noise(config["in_channels"], LATENT_SIDE, LATENT_SIDE)
    text = noise(TEXT_TOKENS, config["joint_attention_dim"])
    pooled = noise(config["pooled_projection_dim"])

    def denoise() -> None:
        latents = start
        scheduler.set_timesteps(STEPS, device=device)
        scheduler.set_begin_index(0)
        for timestep in scheduler.timesteps:
            velocity = denoiser(latents, text, pooled, timestep.expand(SAMPLES)).sample
            latents = scheduler.step(velocity, timestep, latents).prev_sample

    results = {
        "step": quickest(device, denoise) / STEPS,
        "decode": quickest(device, lambda: vae.decode(start).sample.cpu()) / SAMPLES,
        "versions": f"diffusers {diffusers.__version__}, PyTorch {torch.__version__}",
    }
    print(json.dumps(results))


if __name__ == "__main__":
    with torch.inference_mode():
        main(*sys.argv[1:])
