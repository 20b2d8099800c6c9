"""Read one PDF from standard input, and print its pages as JSON.

It runs as a process of its own, since PDFium is native code that a damaged file can crash, hang or fill memory with.
"""

import base64
import io
import json
import math
import resource
import sys
from contextlib import suppress
from ctypes import c_int, c_uint
from typing import Any

import pypdfium2 as pdfium
from pypdfium2 import raw

MAX_PAGES = 2000
CPU_SECONDS = 300
_MEMORY_BYTES = 4 * 2**30
_LONGEST_SIDE = 4096  # in pixels, for a page like a till receipt
_JPEG_QUALITY = 92
_THINNEST_SHAPE = 6  # in points. Anything thinner is a rule, an underline or a bullet.
_MOST_RULES = 200  # So many small strokes are a plot or a diagram.
_FEWEST_UPRIGHT_RULES = 3  # of a table, whose text alone does not show which cells are empty
_LOST_PAGE = "[This page is damaged, and cannot be read.]"
_WHITE = (255, 255, 255)
_UNSEEN_ANNOTATIONS = (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP)
_LOCKED = (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY)
# PDFium ends lines as Windows does, and marks a hyphen at a line's end in either of two ways.
_PLAIN_TEXT = str.maketrans({"\r": None, "\0": None, "\x02": "-\n", "\ufffe": "-\n"})


class Unreadable(Exception):
    """Its text goes on from "The PDF"."""


def read_pages(data: bytes, pixels: int, most_images: int, most_characters: int) -> list[dict[str, str]]:
    try:
        document = pdfium.PdfDocument(data)
        document.init_forms()  # Without this, what was typed into a form would not be drawn.
        if len(document) > MAX_PAGES:
            raise Unreadable(f"has {len(document):,} pages, and the limit is {MAX_PAGES:,}")
        pages = []
        pictured = []
        for number in range(len(document)):
            text, needs_image = _read_page(document, number)
            pages.append({"text": text, "image": ""})
            if needs_image:
                pictured.append(number)
            most_characters -= len(text)
            if most_characters < 0 or len(pictured) > most_images:
                raise Unreadable(f"is too long for the model's context, which is full by page {number + 1:,}")
        if all(page["text"] == _LOST_PAGE for page in pages):
            raise Unreadable("is damaged: none of its pages can be read")
        for number in pictured:
            pages[number]["image"] = _rendered(document[number], pixels)
        return pages
    except pdfium.PdfiumError as error:
        if error.err_code in _LOCKED:
            raise Unreadable("is encrypted. Save it again without its password") from None
        raise Unreadable("is damaged, or is not a PDF") from None
    except MemoryError:
        raise Unreadable("is damaged or too complex: reading it took too much memory") from None
    except (ArithmeticError, ValueError, OSError):  # from sizes and numbers that make no sense
        raise Unreadable("is damaged") from None


def _read_page(document: Any, number: int) -> tuple[str, bool]:
    """Its text, and whether the model needs to see it too."""
    try:
        page = document[number]
    except pdfium.PdfiumError:
        return _LOST_PAGE, False
    text = page.get_textpage().get_text_range().translate(_PLAIN_TEXT).strip()
    has_area = min(page.get_size()) > 0
    needs_image = has_area and (not text or _has_pictures(page))
    page.close()
    return text, needs_image


def _has_pictures(page: Any) -> bool:
    """Photographs, drawings such as charts, ruled tables, and what annotations and forms put on the page."""
    rules = 0
    upright_rules = 0
    for each in page.get_objects():
        if each.type in (raw.FPDF_PAGEOBJ_IMAGE, raw.FPDF_PAGEOBJ_SHADING):
            return True
        if each.type == raw.FPDF_PAGEOBJ_PATH and not _is_blank(each):
            left, bottom, right, top = each.get_bounds()
            rules += 1
            if min(right - left, top - bottom) > _THINNEST_SHAPE or rules > _MOST_RULES:
                return True
            upright_rules += top - bottom > _THINNEST_SHAPE
            if upright_rules >= _FEWEST_UPRIGHT_RULES:
                return True
    return any(_annotation_kind(page, at) not in _UNSEEN_ANNOTATIONS for at in range(raw.FPDFPage_GetAnnotCount(page)))


def _is_blank(path: Any) -> bool:
    """Browsers and word processors paint a white rectangle behind the text."""
    fill_mode, is_stroked = c_int(), c_int()
    raw.FPDFPath_GetDrawMode(path, fill_mode, is_stroked)
    red, green, blue, alpha = (c_uint() for _ in range(4))
    raw.FPDFPageObj_GetFillColor(path, red, green, blue, alpha)
    return not is_stroked.value and (not fill_mode.value or (red.value, green.value, blue.value) == _WHITE)


def _annotation_kind(page: Any, index: int) -> int:
    annotation = raw.FPDFPage_GetAnnot(page, index)
    kind = raw.FPDFAnnot_GetSubtype(annotation)
    raw.FPDFPage_CloseAnnot(annotation)
    return kind


def _rendered(page: Any, pixels: int) -> str:
    width, height = page.get_size()
    scale = min(math.sqrt(pixels / (width * height)), _LONGEST_SIDE / max(width, height))
    file = io.BytesIO()
    page.render(scale=scale).to_pil().convert("RGB").save(file, "JPEG", quality=_JPEG_QUALITY, subsampling=0)
    page.close()
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def main() -> None:
    limits = {resource.RLIMIT_CPU: CPU_SECONDS, resource.RLIMIT_AS: _MEMORY_BYTES, resource.RLIMIT_CORE: 0}
    for kind, most in limits.items():
        with suppress(ValueError):  # The limit is lower already.
            resource.setrlimit(kind, (most, resource.getrlimit(kind)[1]))
    try:
        print(json.dumps({"pages": read_pages(sys.stdin.buffer.read(), *map(int, sys.argv[1:]))}))
    except Unreadable as error:
        print(json.dumps({"problem": str(error)}))


if __name__ == "__main__":
    main()
