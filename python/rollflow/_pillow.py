"""Pillow's images as a request's tensors, with the values that their files would give."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def is_pillow(value: Any) -> bool:
    return hasattr(value, "convert")


def pixels_of(image: Any, is_mask: bool, has_alpha: bool) -> NDArray[Any]:
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    # Pillow's own conversion clips these at 255.
    if image.mode.startswith("I;16"):
        image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    elif image.mode == "F" and image.getextrema()[1] <= 1:
        image = Image.fromarray(255 * np.asarray(image))
    rgba = image.convert("RGBA")
    if is_mask:
        # OpenAI's masks mark the part by transparency, which grey would drop without a word.
        if rgba.getextrema()[3][0] < 128:
            raise ValueError(
                "it has transparent parts; make the part to repaint white, the rest black"
            )
        return np.asarray(rgba.convert("L"))
    if has_alpha:
        return np.asarray(rgba)
    return np.asarray(
        Image.alpha_composite(Image.new("RGBA", rgba.size, "white"), rgba).convert("RGB")
    )


def stack_images(images: Sequence[Any], is_mask: bool, has_alpha: bool) -> NDArray[Any]:
    # An image that many prompts have is converted once.
    distinct = {id(image): image for image in images if is_pillow(image)}
    pixels = {key: pixels_of(image, is_mask, has_alpha) for key, image in distinct.items()}
    arrays = [np.asarray(pixels.get(id(image), image)) for image in images]
    if len(shapes := sorted({array.shape for array in arrays})) > 1:
        raise ValueError(
            f"a request's prompts need them in one size, but these have shapes {shapes}; "
            "resize them, or send a request for each size"
        )
    return np.stack(arrays)
