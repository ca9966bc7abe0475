"""Outputs as the UniRL types that both of its interfaces share."""

from dataclasses import dataclass
from typing import Any

from unirl.types.conditions.image import ImageLatentCondition
from unirl.types.conditions.text import TextEmbedCondition, TextTokenCondition
from unirl.types.primitives import Image, Images, Texts, Video, Videos
from unirl.types.segments.latent import make_image_segment, make_video_segment
from unirl.types.segments.text import TextSegment

from rollflow.unirl import _diffusion, _language


@dataclass(frozen=True)
class Generated:
    modality: str
    segment: Any
    conditions: dict[str, Any]
    decoded: Any


def of_diffusion(output: _diffusion.Output) -> Generated:
    conditions = {name: TextEmbedCondition(**fields) for name, fields in output.texts.items()}
    if output.image_latent is not None:
        conditions["image_latent"] = ImageLatentCondition(latents=output.image_latent)
    if output.is_video:
        videos = Videos.from_list([Video(frames=frames) for frames in output.pixels.contiguous()])
        return Generated("video", make_video_segment(**output.segment), conditions, videos)
    images = Images.from_list([Image(pixels=frames[0]) for frames in output.pixels.contiguous()])
    return Generated("image", make_image_segment(**output.segment), conditions, images)


def of_language(output: _language.Output) -> Generated:
    segment = output.segment(TextSegment)
    prompt = TextTokenCondition(input_ids=output.input_ids, attention_mask=output.attention_mask)
    return Generated("text", segment, {"prompt": prompt}, Texts(texts=output.texts))
