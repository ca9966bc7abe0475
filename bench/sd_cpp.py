"""stable-diffusion.cpp on SD3.5-medium. It prints the best seconds for each stage as JSON.

python -m bench.sd_cpp SD_CLI FOLDER

Its SD3 takes its width from its depth, so it can only be met at full size. It is given no T5, and
works through 77 rows of zeros in its place.
"""

import json
import re
import sys
from collections import defaultdict
from pathlib import Path

from bench.harness import run
from bench.published import SIDE, STEPS

T5_TOKENS = 77
FILES = {"--vae": "vae", "--clip_l": "text_encoder", "--clip_g": "text_encoder_2"}
STAGES = {"denoise": "sampling", "decode": "decode_first_stage"}
VARIANTS = [["--type", "f16"], ["--type", "f32", "--diffusion-fa", "--vae-conv-direct"]]
# From diffusers' names to Stability's, applied in turn.
RENAMED = {
    r"^transformer_blocks": "joint_blocks",
    r"norm1\.linear": "x_block.adaLN_modulation.1",
    r"norm1_context\.linear": "context_block.adaLN_modulation.1",
    r"(attn2?)\.to_[qkv]\.": r"x_block.\1.qkv.",
    r"(attn2?)\.to_out\.0": r"x_block.\1.proj",
    r"(attn2?)\.norm_([qk])": r"x_block.\1.ln_\2",
    r"attn\.add_[qkv]_proj": "context_block.attn.qkv",
    r"attn\.to_add_out": "context_block.attn.proj",
    r"attn\.norm_added_([qk])": r"context_block.attn.ln_\1",
    r"ff\.net": "x_block.mlp",
    r"ff_context\.net": "context_block.mlp",
    r"mlp\.0\.proj": "mlp.fc1",
    r"mlp\.2": "mlp.fc2",
    r"time_text_embed\.timestep_embedder": "t_embedder",
    r"time_text_embed\.text_embedder": "y_embedder",
    r"linear_1": "mlp.0",
    r"linear_2": "mlp.2",
    r"pos_embed\.proj": "x_embedder.proj",
    r"pos_embed\.pos_embed": "pos_embed",
    r"^proj_out": "final_layer.linear",
    r"^norm_out\.linear": "final_layer.adaLN_modulation.1",
}


def convert(folder: Path, file: Path) -> None:
    """Only the shapes matter to a timing, so the order within joined tensors is not kept."""
    import torch
    from safetensors.torch import load_file, save_file

    parts = defaultdict(list)
    for shard in folder.glob("transformer/*.safetensors"):
        for name, tensor in load_file(shard).items():
            for old, new in RENAMED.items():
                name = re.sub(old, new, name)
            parts[name].append(tensor)
    save_file({name: torch.cat(tensors) for name, tensors in parts.items()}, file)


def seconds(program: str, folder: Path) -> dict[str, float]:
    convert(folder, denoiser := folder / "sd-cpp.safetensors")
    files = ["--diffusion-model", denoiser]
    for flag, part in FILES.items():
        files += [flag, *folder.glob(f"{part}/*.safetensors")]
    settings = ["-p", "a", "-W", SIDE, "-H", SIDE, "--steps", STEPS, "--cfg-scale", 1]
    command = [program, *files, *settings, "-o", folder / "sd-cpp.png"]
    logs = "".join(run(*command, *variant).output for variant in VARIANTS)
    return {
        stage: min(map(float, re.findall(rf"{words} completed, taking ([\d.]+)s", logs)))
        for stage, words in STAGES.items()
    }


if __name__ == "__main__":
    print(json.dumps(seconds(sys.argv[1], Path(sys.argv[2]))))
