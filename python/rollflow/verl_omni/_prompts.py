"""verl-omni sends token ids and the engine reads text, so this finds text with those tokens."""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from rollflow._client import AsyncClient
from rollflow.errors import InvalidRequest
from rollflow.verl_omni._options import SD3, WAN
from rollflow.verl_omni._samples import Sample

# The engine puts Qwen-Image's prompts into this template itself.
QWEN_SYSTEM_PROMPT = (
    "Describe the image by detailing the color, shape, size, texture, quantity, text, "
    "spatial relationships of the objects and background:"
)
QWEN_EDIT_SYSTEM_PROMPT = (
    "Describe the key features of the input image (color, shape, size, texture, objects, "
    "background), then explain how the user's text instruction should alter or modify the image. "
    "Generate a new image that meets the user's requirements while maintaining consistency with "
    "the original input where appropriate."
)
PICTURE = r"Picture 1: <\|vision_start\|>(?:<\|image_pad\|>)+<\|vision_end\|>"
# A private-use character, which no vocabulary has and no normalizer changes.
UNKNOWN_CHARACTER = "\ue000"
CLIP_TOKENS = 77
WAN_TOKENS = 512


@dataclass(frozen=True)
class Tokens:
    """A prompt's ids from the model's tokenizer, and from each of its `extra_tokenizers`."""

    ids: Sequence[int] | None
    by_encoder: Mapping[str, Sequence[int]] | None = None
    # The Pillow image that an edit's prompt shows.
    image: Any = None


def decode(tokenizer: Any, ids: Sequence[int]) -> str:
    return str(tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))


def has_tokens(text: str, tokenizer: Any, ids: Sequence[int]) -> bool:
    """Whether `ids` are the text's, or as many of them as there was room for."""
    return bool(tokenizer(text, truncation=True, max_length=len(ids))["input_ids"] == list(ids))


def warn_unless_same(text: str, tokenizer: Any, ids: Sequence[int]) -> None:
    # Not an error: the trainer scores with the embeddings that the rollout returns.
    if not has_tokens(text, tokenizer, ids):
        warnings.warn(f"a prompt is encoded as {text!r}, whose tokens differ", stacklevel=1)


def t5_text(tokenizer: Any, ids: Sequence[int]) -> str:
    ids = ids[:-1] if ids and ids[-1] == tokenizer.eos_token_id else ids
    return decode(tokenizer, ids).replace(tokenizer.unk_token, UNKNOWN_CHARACTER)


def qwen_text(tokenizer: Any, ids: Sequence[int], has_image: bool) -> str:
    system = QWEN_EDIT_SYSTEM_PROMPT if has_image else QWEN_SYSTEM_PROMPT
    opening = re.escape(f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n")
    closing = re.escape("<|im_end|>\n<|im_start|>assistant\n")
    pattern = f"{opening}{PICTURE * has_image}(.*){closing}"
    if not (chat := re.fullmatch(pattern, decode(tokenizer, ids), re.DOTALL)):
        start = ' that starts with "Picture 1: <image>"' * has_image
        raise InvalidRequest(
            f"a Qwen-Image prompt must be the system message {system!r} and one user message"
            f"{start}, in Qwen's chat template and within data.max_prompt_length"
        )
    return chat[1]


class PromptEncoder:
    def __init__(self, engine: AsyncClient, model_config: Any) -> None:
        self.engine = engine
        self.tokenizer = model_config.tokenizer
        extras = model_config.extra_tokenizer_map or {}
        self.tokenizers = {name: entry["tokenizer"] for name, entry in extras.items()}

    async def encode(self, tokens: Tokens, sample: Sample) -> dict[str, torch.Tensor]:
        """Without ids, it encodes the model's default negative prompt."""
        length = sample.max_sequence_length
        if sample.is_qwen:
            has_image = tokens.image is not None
            text = " " if tokens.ids is None else qwen_text(self.tokenizer, tokens.ids, has_image)
            conditions = await self.encode_text(text, sample, tokens.image)
        elif tokens.ids is None:
            conditions = await self.encode_text("", sample)
        elif sample.architecture == SD3:
            conditions = await self.encode_sd3(tokens.by_encoder or {}, sample)
        else:
            text = t5_text(self.tokenizer, tokens.ids)
            warn_unless_same(text, self.tokenizer, tokens.ids)
            conditions = await self.encode_text(text, sample)
        if sample.architecture == WAN and length > WAN_TOKENS:
            padding = (0, 0, 0, length - WAN_TOKENS)
            conditions["embeds"] = torch.nn.functional.pad(conditions["embeds"], padding)
        # The rollout must see the same rounded values as the trainer will.
        return {name: tensor.to(sample.dtype) for name, tensor in conditions.items()}

    async def encode_text(
        self, text: str, sample: Sample, image: Any = None
    ) -> dict[str, torch.Tensor]:
        length = sample.max_sequence_length
        length = min(length, WAN_TOKENS) if sample.architecture == WAN else length
        images = None if image is None else [image]
        return dict(await self.engine.encode([text], max_sequence_length=length, image=images))

    async def encode_sd3(
        self, ids: Mapping[str, Sequence[int]], sample: Sample
    ) -> dict[str, torch.Tensor]:
        if not {"clip", "t5"} <= ids.keys():
            raise InvalidRequest("SD3 needs the agent loop's extra_prompt_ids, `clip` and `t5`")
        clip, t5 = self.tokenizers["clip"], self.tokenizers["t5"]
        text = t5_text(t5, ids["t5"])
        warn_unless_same(text, t5, ids["t5"])
        conditions = await self.encode_text(text, sample)
        if has_tokens(text, clip, ids["clip"]):
            return conditions
        # T5's ids lack the characters that it does not know, and CLIP's lack capitals.
        text = decode(clip, ids["clip"][1:-1])
        warn_unless_same(text, clip, ids["clip"])
        from_clip = await self.encode_text(text, sample)
        parts = [from_clip["embeds"][:, :CLIP_TOKENS], conditions["embeds"][:, CLIP_TOKENS:]]
        return from_clip | {"embeds": torch.cat(parts, dim=1)}
