"""The benchmark's model and job: SD3.5-medium at its real width, cut to four blocks."""

from pathlib import Path
from typing import Any

BLOCKS, DUAL_BLOCKS = 4, 2
SIDE, SAMPLES, STEPS = 256, 4, 1
# Every contender runs the job this often in one process, and its quickest times count.
REPEATS = 5
PROMPT = "a red circle"
REQUEST: dict[str, Any] = {
    "prompts": [PROMPT],
    "samples_per_prompt": SAMPLES,
    "width": SIDE,
    "height": SIDE,
    "steps": STEPS,
    "cfg_scale": 1,
}
# Whole requests, each with its prompt to encode.
WHOLE: dict[str, dict[str, Any]] = {
    "Prompt to pixels": REQUEST | {"steps": 4},
    "MixGRPO's shape": REQUEST
    | {"samples_per_prompt": 16, "steps": 10, "shared_noise": True, "outputs": []}
    | {"sde": {"rule": "flow", "steps": [3, 4, 5, 6]}},
}


def numbered_prompt(number: int) -> str:
    """Each is new, so that no cache of prompts helps."""
    return f"{PROMPT} {number}"


def build(folder: Path) -> None:
    """Writes random weights in the published types. The VAE is whole; the text encoders are cut
    too, and T5 is there so that the denoiser gets 333 distinct text tokens."""
    from tools.records import models, recipe

    cuts: dict[str, models.Config] = {
        "text_encoder": {"num_hidden_layers": 2},
        "text_encoder_2": {"num_hidden_layers": 2},
        "text_encoder_3": {"num_layers": 1},
        "transformer": {"num_layers": BLOCKS, "dual_attention_layers": list(range(DUAL_BLOCKS))},
        "vae": {},
    }
    layout = recipe.Layout(folder, models.MODELS["sd3.5-medium"].changed(cuts))
    for name in cuts:
        layout.add(name, "F16" if name.startswith("text") else "BF16")
    recipe.write_weights(folder, recipe.pooled)


if __name__ == "__main__":
    import sys

    build(Path(sys.argv[1]))
