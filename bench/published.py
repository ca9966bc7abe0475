"""Models at their whole published sizes, with random bf16 weights, held against diffusers in f32.

python -m bench.published build MODEL FOLDER [T5_LAYERS] | compare FOLDER TRAJECTORY
"""

import json
import sys
from pathlib import Path
from typing import Any

STEPS, SIDE, SHARDS = 2, 256, 4
SIZES = {"sd3.5-medium": {}, "klein-4b": {}, "wan2.1-1.3b": {"frames": 5}}
REQUEST = {"prompts": ["two blue cats on the moon"], "width": SIDE, "height": SIDE}
SETTINGS = {"steps": STEPS, "cfg_scale": 1, "seed": 0}
OURS = {"rng": "torch", "pixel_dtype": "f32", "outputs": ["pixels", "conditions"]}
COMPARED = ("Text encoders", "Denoiser", "Pixels")


def build(name: str, folder: Path, t5_layers: int | None = None) -> None:
    from tools.records import models, recipe

    model = models.MODELS[name]
    if t5_layers:
        model = model.changed({"text_encoder_3": {"num_layers": t5_layers}})
    layout = recipe.Layout(folder, model)
    for part in model.components:
        is_large = part == "transformer" or "CLIP" not in str(model.components[part])
        layout.add(part, "BF16", SHARDS if is_large and part != "vae" else 1)
    recipe.write_weights(folder, recipe.pooled)
    (folder / "request.json").write_text(json.dumps(REQUEST | SETTINGS | SIZES[name] | OURS))


def widen_while_running(model: Any) -> None:
    """The largest do not fit in f32, so each block is in f32 only while it runs."""
    import torch

    def hook(block: Any) -> None:
        stored = [(parameter, parameter.data) for parameter in block.parameters()]

        def narrow(*_: Any) -> None:
            for parameter, values in stored:
                parameter.data = values

        block.register_forward_pre_hook(lambda *_: block.float() and None)
        block.register_forward_hook(narrow)

    lists = (module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    blocks = [block for layers in lists if len(layers) > 4 for block in layers]
    within = {id(parameter) for block in blocks for parameter in block.parameters()}
    for block in blocks:
        hook(block)
    for parameter in model.parameters():
        parameter.data = parameter.data if id(parameter) in within else parameter.data.float()


def compare(folder: Path, file: Path) -> list[float]:
    """The largest differences. Those before the pixels are shares of the largest value."""
    import diffusers
    import torch

    from rollflow import Trajectory
    from rollflow.torch._denoisers import Denoiser
    from tools.records import pipelines

    ours = Trajectory.load(file, "torch")
    assert ours.pixels is not None and ours.latents is not None
    kind = json.loads((folder / "model_index.json").read_text())["_class_name"]
    types = {"default": torch.bfloat16, "vae": torch.float32}
    pipe = getattr(diffusers, kind).from_pretrained(folder, dtype=types)
    for name, model in pipe.components.items():
        if name.startswith(("text_encoder", "transformer")) and model is not None:
            widen_while_running(model)

    def share(actual: Any, theirs: Any) -> float:
        return float((actual - theirs).abs().max() / theirs.abs().max())

    seen: dict[str, Any] = {}
    pipe.transformer.register_forward_pre_hook(
        lambda _, __, inputs: seen.update(inputs), with_kwargs=True
    )
    request = json.loads((folder / "request.json").read_text())
    pixels = pipelines.pixels(pipe, request)
    text = share(ours.conditions["embeds"], seen["encoder_hidden_states"])
    # The first step is Euler's under every solver, so it shows the velocity.
    sigmas, times = ours.tensors["sigmas"], ours.tensors["timesteps"]
    start, after = ours.latents[:, 0], ours.latents[:, 1]
    velocity = Denoiser(pipe.transformer).predict(start, times[0], ours.conditions)
    step = share(after - start, (sigmas[1] - sigmas[0]) * velocity)
    return [text, step, float((ours.pixels - pixels).abs().max())]


if __name__ == "__main__":
    command, first, second, *layers = sys.argv[1:]
    if command == "build":
        build(first, Path(second), *map(int, layers))
    else:
        import torch

        with torch.no_grad():
            print(compare(Path(first), Path(second)))
