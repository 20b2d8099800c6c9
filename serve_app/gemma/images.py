"""Decode an image as a person would see it, at the size that the vision tower reads."""

import hashlib
import io
import math
import threading
from typing import Any

from PIL import Image, ImageOps

from serve_app.blocks import DecodedImage
from serve_app.errors import InvalidRequest

MAX_IMAGE_BYTES = 20 * 2**20
MAX_IMAGE_PIXELS = 40_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_PUBLISHED_SETTINGS = {"patch_size": 16, "pooling_kernel_size": 3, "max_soft_tokens": 280, "resample": 3}
_DECODERS = threading.Semaphore(2)  # A decoded image can take 160 MB.


def decode(data: bytes, settings: dict[str, Any]) -> DecodedImage:
    """`settings` are those of the checkpoint's image processor."""
    settings = _PUBLISHED_SETTINGS | settings
    side = settings["patch_size"] * settings["pooling_kernel_size"]  # of the square that becomes one token
    with _DECODERS:
        image = _upright_rgb(data)
        across, down = token_grid(image.width, image.height, side, settings["max_soft_tokens"])
        rgb = image.resize((across * side, down * side), settings["resample"]).tobytes()
    return DecodedImage(rgb, across * side, down * side, across * down, hashlib.sha256(data).digest())


def token_grid(width: int, height: int, side: int, most_tokens: int) -> tuple[int, int]:
    """The largest grid of about the image's shape.

    transformers has this too, but importing it would bring torch into the ingress and stall its streams for seconds.
    """
    scale = math.sqrt(most_tokens * side**2 / (width * height))
    across, down = int(scale * width / side), int(scale * height / side)
    if across and down:
        return across, down
    return (min(width // height, most_tokens), 1) if across else (1, min(height // width, most_tokens))


def _upright_rgb(data: bytes) -> Image.Image:
    too_large = InvalidRequest(f"An image may have at most {MAX_IMAGE_PIXELS:,} pixels.")
    try:
        opened = Image.open(io.BytesIO(data), formats=_FORMATS)  # reads only the header
        if opened.width * opened.height > MAX_IMAGE_PIXELS:
            raise too_large
        image = ImageOps.exif_transpose(opened)
        if image.mode.startswith("I"):  # 16-bit grey, which a plain conversion would clip to white
            image = image.point(lambda value: value / 257)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError, EOFError):
        raise InvalidRequest("An image could not be decoded. Send a whole PNG, JPEG, WebP or GIF.") from None
