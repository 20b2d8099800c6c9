"""How the terminal client shows a canvas, the passes of causal decoding, and the model's text."""

import re
from collections.abc import Iterable

from rich.panel import Panel
from rich.text import Text

from serve_app.conversation import JsonObject

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # The model must not drive the terminal.
_LIKELY = 0.5  # the confidence from which a token that is not yet accepted stands out
_SHOWN_DROPPED = 6  # tokens of each pass


def draw_canvas(draft: JsonObject) -> Panel:
    text = Text()
    for piece, confidence, accepted in zip(draft["tokens"], draft["confidence"], draft["accepted"], strict=True):
        text.append(_cell(piece, _canvas_style(confidence, accepted)))
    return Panel(text, title=f"block {draft['block'] + 1}, step {draft['step']}", title_align="left")


def draw_passes(passes: Iterable[JsonObject]) -> Panel:
    text = Text()
    for each in passes:
        kept = each["draft"][: each["kept"]]
        dropped = each["draft"][each["kept"] :]
        for piece in kept:
            text.append(_cell(piece, "green"))
        for piece in dropped[:_SHOWN_DROPPED]:
            text.append(_cell(piece, "red strike"))
        text.append(_cell(each["written"], "underline"))
    legend = "[green]drafted and kept[/], [red strike]dropped[/], [underline]written by a pass[/]"
    return Panel(text, title=legend, title_align="left")


def plain(text: str, style: str = "") -> Text:
    """The text as it is, with neither rich's markup nor the terminal's control characters in effect."""
    return Text(_CONTROL_CHARACTERS.sub("\ufffd", text), style)


def _canvas_style(confidence: float, accepted: bool) -> str:
    if accepted:
        return "green"
    if confidence >= _LIKELY:
        return "yellow"
    return "dim red"


def _cell(piece: str, style: str) -> Text:
    return plain(piece.replace("\n", "↵") or "·", style)
