"""Every way to read a string, a number or a word at one place in a call."""

import json
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import islice
from typing import Any

from serve_app.gemma.argument_types import Expected
from serve_app.gemma.readings import MEND, QUOTE, STRAY, Reading, is_balanced
from serve_app.unicode import well_formed

_WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_WORD = re.compile(r"[\w.+-]+")
_JSON_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,999})(\.[0-9]+)?([eE][+-]?[0-9]+)?")
# A leading zero is left out, since it may mean octal, or follow a thousands' comma.
_OTHER_NUMBER = re.compile(r"[+-]?(?:(?:0|[1-9](?:_?[0-9]){0,99})(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]{1,2})?")
_LIKE_NO_TEXT = re.compile(
    r"[+-]?(?:\.?[0-9][0-9_.]*(?:e[+-]?[0-9]+)?|0x[0-9a-f]+|nan|inf(?:inity)?)|nil|true|false|null|none", re.I
)
_NOT_BARE = re.compile(r"""[`“‘'{\[]|[a-zA-Z]{1,2}'""")  # noqa: RUF001 (the beginnings of other languages' strings)
_ESCAPE = re.compile(r"""(?:\\u[0-9a-fA-F]{4})+|\\["\\/bfnrt]|\\'""")
_LIKE_A_KEY = re.compile(r"[,\s]\s*[\w$@.-]+\s*:(?!/)|,\s*\w+\s*=")
_BEFORE_A_QUOTATION = re.compile(r"(?:\A|[\s(\[{=,:+<>]|[\s(=][frb]{1,2})\Z")
_LIKE_SYNTAX = re.compile(r"\A[\s,;]*\Z|\A[,;}\])]|[:=][\s\[{]*\Z")


@dataclass(frozen=True)
class Bare:
    """A value without quotes. The schema decides later whether it is a literal or text."""

    text: str

    @property
    def plain(self) -> Any:
        number = _JSON_NUMBER.fullmatch(self.text)
        value = (float if number[1] or number[2] else int)(self.text) if number else _WORDS.get(self.text, self.text)
        return self.text if isinstance(value, float) and not math.isfinite(value) else value

    @property
    def number(self) -> Decimal | None:
        """In Python's or JavaScript's spelling too."""
        if re.fullmatch("0[xX][0-9a-fA-F]{1,64}", self.text):
            return Decimal(int(self.text, 16))
        return Decimal(self.text) if _OTHER_NUMBER.fullmatch(self.text) else None


@dataclass(frozen=True)
class Place:
    expected: Expected
    owner: Expected | None  # the object that holds the value; None in a list
    closer: str

    def names_a_sibling(self, text: str, before: str) -> bool:
        keys = "|".join(map(re.escape, self.owner.keys)) if self.owner else ""
        return bool(keys and re.search(rf"{before}(?:{keys})\s*[:=]", text))


def scalar_readings(text: str, at: int, place: Place, mending: bool) -> Iterator[Reading]:
    if text[at] in f"{QUOTE}\"'":
        for each in islice(_quoted(text, at, place), None if mending else 1):
            if mending or not each.cost:  # A control token in a string may stand for its own spelling, or be noise.
                yield replace(each, doubtful=True) if STRAY in each.value else each
        return
    word, types = _WORD.match(text, at), place.expected.types
    bare = Bare(word[0] if word else "")
    is_literal = bare.plain is not bare.text
    if word and (is_literal or (bare.number is not None and "integer" in types and "string" not in types)):
        yield Reading(bare, word.end())
    if mending and "string" in types and not _NOT_BARE.match(text, at):
        yield from _unopened(text, at, place)
        if not is_literal or types <= {"string", "null"}:
            yield from _unquoted(text, at, place)


def unescaped(text: str) -> str:
    """An escape that JSON lacks, such as a pattern's \\d, stays as it was written."""
    text = _ESCAPE.sub(lambda escape: "'" if escape[0] == "\\'" else json.loads(f'"{escape[0]}"'), text)
    return STRAY.join(map(well_formed, text.split(STRAY)))


def _quoted(text: str, at: int, place: Place) -> Iterator[Reading]:
    """The plain reading comes first, if there is one."""
    mark = text[at] * 3 if text[at] != QUOTE and text.startswith(text[at] * 3, at) else text[at]
    start = at + len(mark)
    next_token = found if (found := text.find(QUOTE, start)) >= 0 else len(text)
    if mark == QUOTE:
        yield from _to_each_closer(
            text, start, (each.span() for each in re.compile(QUOTE).finditer(text, start)), place, str
        )
        yield from _closed_otherwise(text, start, next_token, place)
        return
    # An apostrophe within a word closes nothing.
    found_marks = re.compile(rf"\\.|(?<=\w)'(?=\w)|({mark})", re.DOTALL).finditer(text, start, next_token)
    yield from _to_each_closer(text, start, (each.span() for each in found_marks if each[1]), place, unescaped)
    inner = text[start:next_token]
    if next_token < len(text) and "\\" not in inner and not inner.count(mark) % 2:
        yield Reading(inner, next_token + 1, MEND, doubtful=place.names_a_sibling(inner, r",\s*"))


def _to_each_closer(
    text: str, start: int, marks: Iterator[tuple[int, int]], place: Place, decode: Callable[[str], str]
) -> Iterator[Reading]:
    """A string ends at its first quote. But the model may have used the same quotes, in pairs, inside it."""
    cost = 0
    for end, after in marks:
        inner = text[start:end]
        if cost and place.names_a_sibling(inner, r",\s*"):
            return
        yield Reading(decode(inner.replace(QUOTE, '"')), after, cost)
        if (partner := next(marks, None)) is None:
            return
        if "string" not in place.expected.types or not _is_quotation(inner, text[after : partner[0]], place):
            return
        cost = MEND


def _is_quotation(before: str, between: str, place: Place) -> bool:
    """Whether two quotes enclose a part of a string. Else they end it and begin another, with some slip between."""
    between, ending = between.replace(STRAY, "").strip(), before[-8:]
    if not _BEFORE_A_QUOTATION.search(ending) or place.names_a_sibling(f"{between}:", r"(?<![\w-])"):
        return False
    if not _LIKE_SYNTAX.search(between):
        return True
    is_unfinished = not is_balanced(before) or bool(re.search(r"[=+,] ?\Z", ending))
    return is_unfinished and place.owner is not None and not re.search(r"[,}\]].*[:=]|\A[}\])].", between)


def _closed_otherwise(text: str, start: int, limit: int, place: Place) -> Iterator[Reading]:
    """Opened by the token, and closed by a plain quote or by nothing."""
    for found in re.compile(rf"""(["']?)\s*(?=[,{re.escape(place.closer)}])""").finditer(text, start, limit):
        inner, mark = text[start : found.start()], found[1]
        if mark and not re.sub(r"(?<=\w)'(?=\w)", "", inner).count(mark) % 2:
            # A final apostrophe is common enough to be the text's own.
            yield Reading(inner, found.start() + 1, MEND if mark == '"' else 2 * MEND, inner.endswith("\\"))
        if text.count(QUOTE) % 2:
            whole = text[start : found.end()]
            yield Reading(whole, found.end(), 2 * MEND, not is_balanced(whole) or place.names_a_sibling(whole, r",\s*"))


def _unopened(text: str, at: int, place: Place) -> Iterator[Reading]:
    end = text.find(QUOTE, at)
    inner = text[at:end]
    if end > at and not inner.rstrip().endswith((":", "=", "[", "{", ",")):
        swallows = place.names_a_sibling(inner, r"[,\s]") or bool(_LIKE_A_KEY.search(inner))
        yield Reading(inner, end + 1, MEND + 2 * swallows, swallows or STRAY in inner or not is_balanced(inner))


def _unquoted(text: str, at: int, place: Place) -> Iterator[Reading]:
    nesting = 0
    for found in re.compile(rf"""[,\n\s()\[\]{{}}"`{QUOTE}{STRAY}]|\Z""").finditer(text, at):
        mark, inner = found[0], text[at : found.start()].rstrip()
        if mark and mark in f'"`{QUOTE}{STRAY}':
            return
        is_closer = mark in "}])"  # or the end
        before_a_key = mark.isspace() and place.names_a_sibling(text[found.start() : found.start() + 200], r"\A\s+")
        if inner and not nesting and (is_closer or mark in ",\n" or before_a_key):
            swallows = place.names_a_sibling(inner, "(?<![A-Za-z_])(?<=.)") or bool(_LIKE_A_KEY.search(inner))
            is_text = place.expected.types <= {"string", "null"} or not _LIKE_NO_TEXT.fullmatch(inner)
            doubtful = swallows or not is_text or inner == "undefined" or (is_closer and mark != place.closer)
            yield Reading(Bare(inner), at + len(inner), MEND + 2 * swallows, doubtful)
        if not nesting and (is_closer or mark == "\n" or (mark == "," and place.owner is None)):
            return
        nesting += (mark in ("{", "[", "(")) - is_closer
