"""Decode an image as a person would see it, at the size that the vision tower reads."""

import hashlib
import io
import threading
from typing import Any

from PIL import Image, ImageOps

from serve_app.blocks import Picture
from serve_app.errors import InvalidRequest

MAX_IMAGE_BYTES = 20 * 2**20
MAX_IMAGE_PIXELS = 40_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_DECODERS = threading.Semaphore(2)  # A decoded image can take 160 MB.


def decode(data: bytes, settings: dict[str, Any]) -> Picture:
    """`settings` are those of the checkpoint's image processor."""
    # Imported on first use, since it brings torch into the ingress.
    from transformers.models.gemma4.image_processing_pil_gemma4 import (
        Gemma4ImageProcessorPil,
        get_aspect_ratio_preserving_size,
    )

    processor = Gemma4ImageProcessorPil(**settings)
    patch, pooling = processor.patch_size, processor.pooling_kernel_size
    with _DECODERS:
        image = _upright_rgb(data)
        patches = processor.max_soft_tokens * pooling**2
        height, width = get_aspect_ratio_preserving_size(image.height, image.width, patch, patches, pooling)
        rgb = image.resize((width, height), processor.resample).tobytes()
    return Picture(rgb, width, height, width * height // (patch * pooling) ** 2, hashlib.sha256(data).digest())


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
