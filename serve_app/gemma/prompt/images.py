"""Decode an image as a person would see it, at the size that the vision tower reads."""

import hashlib
import io
import math
import threading
from typing import Any

from PIL import ExifTags, Image

from serve_app.errors import InvalidRequest
from serve_app.jobs import DecodedImage

MAX_IMAGE_BYTES = 20 * 2**20
MAX_IMAGE_PIXELS = 64_000_000
MAX_JPEG_PIXELS = 210_000_000  # A JPEG can be scaled down as it is decoded.
Image.MAX_IMAGE_PIXELS = None  # Pillow's own limit is lower, and knows nothing of that.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_NOTES = (b"iCCP", b"iTXt", b"zTXt", b"tEXt")
_PNG_CHUNK_OVERHEAD = 12  # bytes: four each for the length, the type and the checksum
_JPEG_REDUCTION = 4  # of each side, for one that is too large to decode whole
_16_TO_8_BITS = 257  # 65,535 / 255
_TURNS_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
PUBLISHED_SETTINGS = {"patch_size": 16, "pooling_kernel_size": 3, "max_soft_tokens": 280, "resample": 3}
_DECODERS = threading.Semaphore(2)  # A decoded image can take 250 MB.


def decode(data: bytes, settings: dict[str, Any]) -> DecodedImage:
    """`settings` are those of the checkpoint's image processor."""
    settings = PUBLISHED_SETTINGS | settings
    side = settings["patch_size"] * settings["pooling_kernel_size"]  # of the square that becomes one token
    with _DECODERS:
        image = _upright_rgb(data)
        across, down = token_grid(image.width, image.height, side, settings["max_soft_tokens"])
        rgb = image.resize((across * side, down * side), settings["resample"]).tobytes()
    return DecodedImage(rgb, across * side, down * side, across * down, hashlib.sha256(data).digest())


def pixel_count(data: bytes) -> int:
    """Reads only the header. If that is damaged the count is 0, and `decode` will report the damage."""
    try:
        return math.prod(Image.open(io.BytesIO(_without_notes(data)), formats=_FORMATS).size)
    except Exception:
        return 0


def token_grid(width: int, height: int, side: int, most_tokens: int) -> tuple[int, int]:
    """The largest grid of about the image's shape.

    transformers has this too, but importing it would bring torch into the ingress and stall its streams for seconds.
    """
    scale = math.sqrt(most_tokens * side**2 / (width * height))
    across = int(scale * width / side)
    down = int(scale * height / side)
    if across and down:
        return across, down
    # The image is so thin that it gets a single row or column.
    if across:
        return min(width // height, most_tokens), 1
    return 1, min(height // width, most_tokens)


def _upright_rgb(data: bytes) -> Image.Image:
    try:
        opened = Image.open(io.BytesIO(_without_notes(data)), formats=_FORMATS)  # reads only the header
        if MAX_IMAGE_PIXELS < opened.width * opened.height <= MAX_JPEG_PIXELS:
            reduced = opened.width // _JPEG_REDUCTION, opened.height // _JPEG_REDUCTION
            opened.draft(None, reduced)  # Other formats ignore this.
        if opened.width * opened.height > MAX_IMAGE_PIXELS:
            raise InvalidRequest(
                f"An image may have at most {MAX_IMAGE_PIXELS:,} pixels, or {MAX_JPEG_PIXELS:,} as JPEG."
            )
        opened.load()
        image = _upright(opened)
        if image.mode.startswith("I"):  # 16-bit grey, which a plain conversion would clip to white
            image = image.convert("I").point(lambda value: value / _16_TO_8_BITS)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except InvalidRequest:
        raise
    except Exception:  # Each format's decoder has errors of its own.
        raise InvalidRequest(
            "An image could not be decoded. Send a whole PNG, JPEG, WebP, GIF, BMP, TIFF or AVIF."
        ) from None


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's own function also writes the EXIF data anew, and fails on any entry that is damaged."""
    try:
        turn = _TURNS_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # A viewer shows the pixels all the same.
        return image
    if turn is None:
        return image
    return image.transpose(turn)


def _without_notes(data: bytes) -> bytes:
    """Pillow refuses a PNG whose text or colour profile unpacks to over 1 MiB, and we need neither."""
    if not data.startswith(_PNG_SIGNATURE):
        return data
    kept = bytearray(_PNG_SIGNATURE)
    at = len(_PNG_SIGNATURE)
    while at < len(data):
        length = int.from_bytes(data[at : at + 4])
        chunk_type = data[at + 4 : at + 8]
        end = at + _PNG_CHUNK_OVERHEAD + length
        if chunk_type not in _PNG_NOTES:
            kept += data[at:end]
        at = end
    return bytes(kept)
