"""The benchmark's model and job: SD3.5-medium at its real width, cut to four blocks."""

from pathlib import Path

BLOCKS, DUAL_BLOCKS, WIDTH = 4, 2, 1536
SIDE, SAMPLES, STEPS = 256, 4, 1
# Every contender runs the job this often in one process, and its quickest times count.
REPEATS = 5
IMAGE_TOKENS, TEXT_TOKENS = (SIDE // 16) ** 2, 77 + 256
PROMPT = "a red circle"
REQUEST = {
    "prompts": [PROMPT],
    "samples_per_prompt": SAMPLES,
    "width": SIDE,
    "height": SIDE,
    "steps": STEPS,
    "cfg_scale": 1,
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
    recipe.write_weights(folder)


def denoiser_flops() -> float:
    """The matrix products that rollflow really runs in one step of the group.

    Those that it saves are not counted: the first block's text projections run once for the
    group, and the last block has no text queries.
    """
    image, text, joint = IMAGE_TOKENS, TEXT_TOKENS, IMAGE_TOKENS + TEXT_TOKENS
    # In units of one token through one WIDTH × WIDTH matrix.
    projections = SAMPLES * image * (12 * BLOCKS + 4 * DUAL_BLOCKS)
    projections += SAMPLES * text * (12 * (BLOCKS - 1) + 2) - (SAMPLES - 1) * text * 3
    scores = (BLOCKS - 1) * joint * joint + image * joint + DUAL_BLOCKS * image * image
    return 2.0 * projections * WIDTH**2 + 4.0 * SAMPLES * scores * WIDTH


if __name__ == "__main__":
    import sys

    build(Path(sys.argv[1]))
