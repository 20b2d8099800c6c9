"""A JSON Schema's demands on a string, as a terminal of llguidance's Lark."""

import re
from itertools import accumulate

from llguidance import regex_to_lark

from serve_app.conversation import JsonObject

LONGEST = 2**20  # No reply is this long, so a larger bound is no bound.
_ANYTHING = "(?s:.*)"
_PATTERN_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)  # an escape, a class, or any one character
_LOOKAROUND = re.compile(r"\(\?<?[=!]")
_LONGEST_LOOKAROUND = len("(?<=")
_WORD_BOUNDARIES = (r"\b", r"\B")
_DEPTH_CHANGES = {"(": 1, ")": -1}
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
    """One regex each for the length, the format and the pattern. A string must match them all."""
    least = max(option.get("minLength", 0), 0)
    most = option.get("maxLength", LONGEST)
    regexes = [f"(?s:.{repeats(least, most)})"]
    if option.get("format") in _FORMATS:
        regexes.append(_FORMATS[option["format"]])
    if "pattern" in option:
        regexes.append(regex_to_lark(_as_whole_match(option["pattern"]), "dw"))  # \d and \w mean only ASCII.
    return " & ".join(f"/{each}/" for each in regexes)


def repeats(least: int, most: int) -> str:
    """A count such as {2,5}, which regexes and Lark spell alike."""
    if most >= LONGEST:
        return f"{{{least},}}"
    return f"{{{least},{most}}}"


def without_assertions(pattern: str) -> str:
    """A lexer cannot look around, so this drops the parts that do. The result matches all that it did, and more."""
    pieces = _PATTERN_PIECE.findall(pattern)
    kept = []
    resume_at_depth = None  # while inside a lookaround
    for index, (piece, depth) in enumerate(zip(pieces, _depths(pieces), strict=True)):
        if resume_at_depth is not None:
            if depth == resume_at_depth:
                resume_at_depth = None
        elif _LOOKAROUND.match("".join(pieces[index : index + _LONGEST_LOOKAROUND])):
            resume_at_depth = depth - 1
        elif piece not in _WORD_BOUNDARIES:
            kept.append(piece)
    return "".join(kept)


def _as_whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere, unless it is anchored. A terminal always matches the whole."""
    branches = _branches(_PATTERN_PIECE.findall(pattern))
    return "|".join(_anchored(branch, start=False, end=False) for branch in branches)


def _anchored(pieces: list[str], start: bool, end: bool) -> str:
    """`start` and `end` say which sides are anchored already. Any other side may have anything beside it."""
    if pieces[:1] == ["^"]:
        return _anchored(pieces[1:], start=True, end=end)
    if pieces[-1:] == ["$"]:
        return _anchored(pieces[:-1], start=start, end=True)
    inner = _inside_group(pieces)
    if inner is not None:  # The anchors may be inside it, as in (^a$|^b$).
        choices = "|".join(_anchored(branch, start, end) for branch in _branches(inner))
        return f"(?:{choices})"
    pattern = f"(?:{''.join(pieces)})"
    if not start:
        pattern = _ANYTHING + pattern
    if not end:
        pattern += _ANYTHING
    return pattern


def _inside_group(pieces: list[str]) -> list[str] | None:
    """What a group holds, if the pieces are one plain group."""
    if pieces[:1] != ["("] or pieces[-1] != ")" or 0 in _depths(pieces)[:-1]:
        return None
    if pieces[1:3] == ["?", ":"]:
        return pieces[3:-1]
    if pieces[1] == "?":  # It has flags or a name.
        return None
    return pieces[1:-1]


def _branches(pieces: list[str]) -> list[list[str]]:
    branches: list[list[str]] = [[]]
    for piece, depth in zip(pieces, _depths(pieces), strict=True):
        if piece == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(piece)
    return branches


def _depths(pieces: list[str]) -> list[int]:
    """How many groups are open after each piece."""
    return list(accumulate(_DEPTH_CHANGES.get(piece, 0) for piece in pieces))
