"""What the libraries make of input images: resized pixels, sizes, and the tokens around them."""

import copy
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from diffusers.pipelines.flux.pipeline_flux_kontext import PREFERRED_KONTEXT_RESOLUTIONS
from PIL import Image
from safetensors.torch import save_file
from torchvision.transforms.v2.functional import InterpolationMode, resize

from tools.records import pipelines, twins
from tools.records.files import write_json
from tools.records.models import MODELS, Config

PROMPTS = ("Make the sky “purple”, [IMG] and add 3 猫.\n", "")
SIZES = [(4032, 3024), (640, 1136), (1000, 90), (333, 333)]


def record_resized(path: Path) -> None:
    torch.manual_seed(0)
    tensors = {}
    for name, channels in {"grey": 1, "rgb": 3, "rgba": 4}.items():
        source = tensors[name] = torch.randint(256, (23, 31, channels), dtype=torch.uint8)
        for width, height in ((7, 5), (31, 40), (50, 23), (12, 47), (29, 9)):
            image = Image.fromarray(source.squeeze(2).numpy())
            resized = np.array(image.resize((width, height), Image.Resampling.LANCZOS))
            tensors[f"{name}.lanczos.{width}"] = torch.from_numpy(resized).view(height, width, -1)
            if name == "rgb":
                planes = resize(source.permute(2, 0, 1), [height, width], InterpolationMode.BICUBIC)
                tensors[f"{name}.bicubic.{width}"] = planes.permute(1, 2, 0).contiguous()
    save_file(tensors, path)


class Tokenized(Exception):
    """Ends a pipeline's call at its text encoder."""


def token_ids(pipe: Any, prompt: str, sizes: list[tuple[int, int]]) -> list[int]:
    def stop(input_ids: torch.Tensor, **_: Any) -> None:
        raise Tokenized(input_ids[0].tolist())

    blanks = [Image.new("RGB", size) for size in sizes]
    # Qwen-Image-Edit's pipeline does not resize an image that comes in a list.
    images = {"image": blanks if len(blanks) > 1 else blanks[0]} if blanks else {}
    with mock.patch.object(pipe.text_encoder, "forward", stop):
        try:
            pipe(prompt=prompt, **images)
        except Tokenized as tokenized:
            ids: list[int] = tokenized.args[0]
    return ids


def runs(ids: list[int]) -> list[list[int]]:
    """Each id with how often it comes in a row."""
    values, counts = torch.tensor(ids).unique_consecutive(return_counts=True)
    pairs: list[list[int]] = torch.stack([values, counts], 1).tolist()
    return pairs


def with_real_tokenizer(name: str, scratch: Path, tokenizers: Path) -> Any:
    """A twin's pipeline with the published vocabulary and image processor."""
    pipe = pipelines.load(twins.build(name, scratch))
    if name == "flux.2-dev":
        pipe.tokenizer.tokenizer = pipelines.mistral_tokenizer(tokenizers / "mistral")
        return pipe
    qwen = transformers.AutoTokenizer.from_pretrained(tokenizers / "qwen")
    if name == "z-image":
        qwen.chat_template = (tokenizers / "qwen3.jinja").read_text()
        pipe.tokenizer = qwen
        return pipe
    config = copy.deepcopy(MODELS[name].processors["processor"])
    pipe.processor.tokenizer = qwen
    pipe.processor.image_token_id = qwen.convert_tokens_to_ids("<|image_pad|>")
    pipe.processor.image_processor = type(pipe.processor.image_processor).from_dict(config)
    return type(pipe)(**pipe.components)


def record(out: Path, tokenizers: Path) -> None:
    record_resized(out / "resized.safetensors")
    several = [SIZES[:1], SIZES[1:]]
    inputs: dict[str, list[list[tuple[int, int]]]] = {
        "qwen-image-edit": [[size] for size in SIZES],
        "qwen-image-edit-2511": several,
        "qwen-image-2.1": [[], *several],
        "z-image": [[]],
        "flux.2-dev": [[]],
    }
    records: Config = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, lists in inputs.items():
            pipe = with_real_tokenizer(name, Path(scratch), tokenizers)
            dropped = getattr(
                pipe, "prompt_template_encode_start_idx", getattr(pipe, "_drop_idx", 0)
            )
            records[name] = [
                {"prompt": prompt, "sizes": sizes, "dropped": dropped}
                | {"runs": runs(token_ids(pipe, prompt, sizes))}
                for prompt in PROMPTS
                for sizes in lists
            ]
    write_json(out / "templates.json", records, depth=2)
    write_json(out / "kontext_sizes.json", PREFERRED_KONTEXT_RESOLUTIONS, depth=0)
