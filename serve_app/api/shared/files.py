"""An attached file as parts of a message. The model reads text, images and PDFs, and is told of anything else."""

import codecs
import json
import mimetypes

from serve_app.conversation import Image, Part, Pdf, Text
from serve_app.errors import InvalidRequest
from serve_app.utils import data_urls
from serve_app.utils.unicode import plain_text

_IMAGE_TYPES = {f"image/{kind}" for kind in ("png", "jpeg", "jpg", "webp", "gif", "bmp", "x-ms-bmp", "tiff", "avif")}
_PDF = "application/pdf"
_PDF_HEADER_BYTES = 1024
_NO_IMAGES = {"image/svg+xml": "a drawing", "image/heic": "a photo in HEIC"}


def file_parts(name: str, data: str) -> list[Part]:
    """`data` is a data: URL or base64, or empty for a file that is only referred to."""
    if not data:
        return [unshown(name, "a file that is not sent inline")]
    url = _as_data_url(name, data)
    kind = data_urls.media_type(url)
    if kind in _IMAGE_TYPES:
        return [Image(url)]
    try:
        content = data_urls.content(url, "A file")
    except InvalidRequest:
        return [unshown(name, "a file whose data is not valid base64")]
    if kind == _PDF or content[:_PDF_HEADER_BYTES].removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"%PDF-"):
        return [Pdf(name, content)]
    try:
        text = content.decode(json.detect_encoding(content))  # UTF-8, 16 or 32, with or without a byte order mark
    except ValueError:
        return [unshown(name, "a file that is not UTF-8 text")]
    if "\0" in text:
        return [unshown(name, "a binary file")]
    return text_file_parts(name, text)


def _as_data_url(name: str, data: str) -> str:
    if data.startswith("data:"):
        return data
    kind = mimetypes.guess_type(name)[0] or ""
    return f"data:{kind};base64,{data}"


def text_file_parts(name: str, text: str) -> list[Part]:
    return [Text(each) for each in (name, plain_text(text)) if each]


def image_part(url: str) -> Part:
    """`url` is empty for an image that is given by id. Clients send other files in an image's place too."""
    if not url:
        return unshown("", "an image that is not sent inline")
    kind = data_urls.media_type(url)
    if kind == _PDF:
        (part,) = file_parts("", url)
        return part
    if kind in _NO_IMAGES:
        return unshown("", f"{_NO_IMAGES[kind]} ({kind})")
    return Image(url)


def unshown(name: str, kind: str) -> Text:
    """The note that the model reads in place of an attachment that it cannot be shown."""
    subject = f"{name[:200]} ({kind})" if name else kind
    refusal = f"An attachment is {kind}, which is not supported: the model reads text, still images and PDFs."
    return Text(f"[An attachment cannot be shown to you: {subject}.]", refusal)
