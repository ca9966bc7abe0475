"""stable-diffusion.cpp on SD3.5-medium. It prints the best seconds for each stage as JSON.

python -m bench.sd_cpp SD_CLI FOLDER DENOISER_FILE

Its SD3 takes its width from its depth, so it can only be met at full size. It is given no T5, and
works through 77 rows of zeros in its place.
"""

import json
import re
import sys
from pathlib import Path

from bench.harness import run
from bench.published import SIDE, STEPS

T5_TOKENS = 77
FILES = {"--vae": "vae", "--clip_l": "text_encoder", "--clip_g": "text_encoder_2"}
STAGES = {"denoise": "sampling", "decode": "decode_first_stage"}
# By the denoiser's kind of file.
VARIANTS = {
    ".safetensors": ["--type f16", "--type f32 --diffusion-fa --vae-conv-direct"],
    ".gguf": ["--vae-conv-direct", "--diffusion-fa --vae-conv-direct"],
}


def convert(folder: Path, file: Path) -> None:
    """Writes the denoiser in Stability's layout, as it is or in Q8_0."""
    import gguf
    from safetensors.torch import load_file, save_file

    from tools.weight_files import ggufs, layouts

    shards = map(load_file, sorted(folder.glob("transformer/*.safetensors")))
    tensors = {name: tensor for shard in shards for name, tensor in shard.items()}
    # Fused layers are joined in the order of their names, which is enough for a timing.
    tensors = layouts.denoiser("sd3", tensors)
    if file.suffix == ".gguf":
        ggufs.write(
            gguf.GGUFWriter(file, "sd3"), tensors, ggufs.only(gguf.GGMLQuantizationType.Q8_0)
        )
    else:
        save_file(tensors, file)


def seconds(program: str, folder: Path, denoiser: Path) -> dict[str, float]:
    if not denoiser.exists():
        convert(folder, denoiser)
    files = ["--diffusion-model", denoiser]
    for flag, part in FILES.items():
        files += [flag, *folder.glob(f"{part}/*.safetensors")]
    settings = ["-p", "a", "-W", SIDE, "-H", SIDE, "--steps", STEPS, "--cfg-scale", 1]
    command = [program, *files, *settings, "-o", folder / "sd-cpp.png"]
    logs = "".join(run(*command, *flags.split()).output for flags in VARIANTS[denoiser.suffix])
    return {
        stage: min(map(float, re.findall(rf"{words} completed, taking ([\d.]+)s", logs)))
        for stage, words in STAGES.items()
    }


if __name__ == "__main__":
    print(json.dumps(seconds(sys.argv[1], *map(Path, sys.argv[2:]))))
