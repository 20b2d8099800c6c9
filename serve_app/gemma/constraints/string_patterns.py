"""A JSON Schema's demands on a string, as a terminal of llguidance's Lark."""

import re
from itertools import accumulate

from llguidance import regex_to_lark

from serve_app.conversation import JsonObject

LONGEST = 2**20  # No reply is this long, so a larger bound is no bound.
_ANYTHING = "(?s:.*)"
_PATTERN_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)
_DAYS = "(?:0[1-9]|1[0-9]|2[0-8])"
_LEAP_YEAR = "(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)"
_DATE = (
    f"(?:[1-9][0-9]{{3}}-(?:(?:0[1-9]|1[0-2])-{_DAYS}|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
    f"|{_LEAP_YEAR}-02-29)"
)
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:Z|[+-]{_CLOCK})"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1?[0-9]?[0-9])"
# Any other format is an annotation, as it is by default in JSON Schema.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
    "email": r"[A-Za-z0-9_%+-]+(?:\.[A-Za-z0-9_%+-]+)*@[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)+",
}


def string_terminal(option: JsonObject) -> str:
    least = option.get("minLength", 0)
    most = option.get("maxLength", LONGEST)
    output_spec = [f"/(?s:.{{{max(least, 0)},{most if most < LONGEST else ''}}})/"]
    if option.get("format") in _FORMATS:
        output_spec.append(f"/{_FORMATS[option['format']]}/")
    if "pattern" in option:
        output_spec.append(f"/{regex_to_lark(_as_whole_match(option['pattern']), 'dw')}/")
    return " & ".join(output_spec)


def without_assertions(pattern: str) -> str:
    """A lexer cannot look around. Without that a pattern matches all that it did, and more."""
    pieces = _PATTERN_PIECE.findall(pattern)
    kept = []
    skipping_to = None
    for index, (piece, depth) in enumerate(zip(pieces, _depths(pieces), strict=True)):
        if skipping_to is not None:
            skipping_to = None if depth == skipping_to else skipping_to
        elif re.match(r"\(\?<?[=!]", "".join(pieces[index : index + 4])):
            skipping_to = depth - 1
        elif piece not in (r"\b", r"\B"):
            kept.append(piece)
    return "".join(kept)


def _as_whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere, unless it is anchored. A terminal always matches the whole."""
    return "|".join(_anchored(branch, False, False) for branch in _branches(_PATTERN_PIECE.findall(pattern)))


def _anchored(pieces: list[str], start: bool, end: bool) -> str:
    if pieces[:1] == ["^"]:
        return _anchored(pieces[1:], True, end)
    if pieces[-1:] == ["$"]:
        return _anchored(pieces[:-1], start, True)
    if (inner := _inside_group(pieces)) is not None:  # as in (^a$|^b$)
        return f"(?:{'|'.join(_anchored(branch, start, end) for branch in _branches(inner))})"
    return f"{'' if start else _ANYTHING}(?:{''.join(pieces)}){'' if end else _ANYTHING}"


def _inside_group(pieces: list[str]) -> list[str] | None:
    """What a group holds, if the pieces are one plain group."""
    if pieces[:1] != ["("] or pieces[-1] != ")" or 0 in _depths(pieces)[:-1]:
        return None
    return pieces[3:-1] if pieces[1:3] == ["?", ":"] else None if pieces[1] == "?" else pieces[1:-1]


def _branches(pieces: list[str]) -> list[list[str]]:
    branches: list[list[str]] = [[]]
    for piece, depth in zip(pieces, _depths(pieces), strict=True):
        if piece == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(piece)
    return branches


def _depths(pieces: list[str]) -> list[int]:
    return list(accumulate((piece == "(") - (piece == ")") for piece in pieces))
