"""Every way to read a string, a number or a word at one place in a call."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import islice, takewhile
from typing import Any

from serve_app.gemma.parsing.argument_types import NO_MATCH, Expected
from serve_app.gemma.parsing.excerpts import Excerpt, IndexedText
from serve_app.gemma.parsing.readings import MEND, QUOTE, STRAY, Reading
from serve_app.utils.unicode import well_formed

_WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_WORD = re.compile(r"[\w.+-]+")
_JSON_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,999})(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_OTHER_NUMBER = re.compile(
    r"[+-]?(?:(?:[0-9]{1,100}|[1-9](?:_?[0-9]){0,99})(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]{1,2})?"
)
_WITH_A_BASE = re.compile(r"[+-]?0(?:x[0-9a-f]{1,64}|o[0-7]{1,64}|b[01]{1,64})", re.I)
_MAYBE_OCTAL = re.compile(r"[+-]?0+[1-7][0-7]+")  # 07 and 089 have one value, but 0755 has two.
# What follows the separator in 1,000 or 1 000, and in 1,05.
_THOUSANDS = re.compile(r"(?<=[0-9][, ])0[0-9]{2}(?![0-9])")
_DECIMALS = re.compile(r"(?<=[0-9],)0[0-9]")
_LIKE_NO_TEXT = re.compile(
    r"[+-]?(?:\.?[0-9][0-9_.]*(?:e[+-]?[0-9]+)?|0x[0-9a-f]+|0[ob][0-7]+|nan|inf(?:inity)?)|nil|true|false|null|none",
    re.I,
)
_NOT_BARE = re.compile(r"""[`“‘'{\[]|[a-zA-Z]{1,2}'""")  # noqa: RUF001 (the beginnings of other languages' strings)
_ESCAPE = re.compile(r"""(?:\\u[0-9a-fA-F]{4})+|\\["\\/bfnrt]|\\'""")
_LIKE_A_KEY = r"[,\s][\w$@.-]+\s*:(?!/)|,\s*\w+\s*="
_AFTER_A_COMMA = r",\s*"
_OPENING_TOKEN = rf"[:=\[{{,]\s*{QUOTE}"
_QUOTE_TOKEN = re.compile(QUOTE)
_PLAIN_QUOTES = {'"': '"', "'": r"(?<!\w)'|'(?!\w)"}  # An apostrophe within a word is no quote.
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
        if _WITH_A_BASE.fullmatch(self.text):
            return Decimal(int(self.text, 0))
        if _OTHER_NUMBER.fullmatch(self.text) and not _MAYBE_OCTAL.fullmatch(self.text):
            return Decimal(self.text)
        return None


@dataclass(frozen=True, slots=True)
class Quoted:
    """A string, which is copied out of the call only once its reading has been chosen."""

    written: Excerpt
    has_escapes: bool = False

    @property
    def text(self) -> str:
        text = self.written.text.replace(QUOTE, '"')
        return unescaped(text) if self.has_escapes else text


@dataclass(frozen=True, slots=True)
class Place:
    expected: Expected
    owner: Expected | None  # the object that holds the value; None in a list
    closer: str

    def sibling(self, before: str) -> str:
        """A pattern for a key of the same object, and its colon."""
        return rf"{before}{self.owner.key_pattern}\s*[:=]" if self.owner and self.owner.keys else NO_MATCH


def scalar_readings(source: IndexedText, at: int, place: Place, max_cost: float) -> Iterator[Reading]:
    text = source.text
    mending = max_cost > 0
    if text[at] in f"{QUOTE}\"'":
        for each in islice(_quoted(source, at, place), None if mending else 1):
            if mending or not each.cost:  # A control token in a string may stand for its own spelling, or be noise.
                yield replace(each, doubtful=True) if each.value.written.has(STRAY) else each
        return
    word = _WORD.match(text, at)
    types = place.expected.types
    bare = Bare(word[0] if word else "")
    is_literal = bare.plain is not bare.text
    if word and (is_literal or (bare.number is not None and _wants_a_new_number(text, at, types))):
        yield Reading(bare, word.end())
    if mending and "string" in types and not _NOT_BARE.match(text, at):
        yield from _unopened(source, at, place)
        if not is_literal or types <= {"string", "null"}:
            yield from takewhile(lambda each: each.cost <= max_cost, _unquoted(text, at, place))


def _wants_a_new_number(text: str, at: int, types: set[str]) -> bool:
    """Whether digits in an odd spelling can be neither text nor the rest of the number before them."""
    goes_on = _THOUSANDS.match(text, at) or ("number" in types and _DECIMALS.match(text, at))
    return "integer" in types and "string" not in types and not goes_on


def unescaped(text: str) -> str:
    """An escape that JSON lacks, such as a pattern's \\d, stays as it was written."""
    text = _ESCAPE.sub(lambda escape: "'" if escape[0] == "\\'" else json.loads(f'"{escape[0]}"'), text)
    return STRAY.join(map(well_formed, text.split(STRAY)))


def _quoted(source: IndexedText, at: int, place: Place) -> Iterator[Reading]:
    """The plain reading comes first, if there is one."""
    text = source.text
    mark = text[at] * 3 if text[at] != QUOTE and text.startswith(text[at] * 3, at) else text[at]
    start = at + len(mark)
    to_next_token = Excerpt(source, start, source.find(QUOTE, start))
    if mark == QUOTE:
        marks = (each.span() for each in _QUOTE_TOKEN.finditer(text, start))
        yield from _to_each_closer(source, start, marks, place, has_escapes=False)
        yield from _closed_otherwise(to_next_token, place)
        return
    # An apostrophe within a word closes nothing.
    found_marks = re.compile(rf"\\.|(?<=\w)'(?=\w)|({mark})", re.DOTALL).finditer(text, start, to_next_token.end)
    marks = (each.span() for each in found_marks if each[1])
    yield from _to_each_closer(source, start, marks, place, has_escapes=True)
    if to_next_token.end < len(text) and not to_next_token.has(r"\\") and not to_next_token.count(mark) % 2:
        swallows = to_next_token.has(place.sibling(_AFTER_A_COMMA))
        yield Reading(Quoted(to_next_token), to_next_token.end + 1, MEND, swallows)


def _to_each_closer(
    source: IndexedText, start: int, marks: Iterator[tuple[int, int]], place: Place, has_escapes: bool
) -> Iterator[Reading]:
    """A string ends at its first quote. But the model may have used the same quotes, in pairs, inside it."""
    cost = 0
    for end, after in marks:
        inner = Excerpt(source, start, end)
        if cost and inner.has(place.sibling(_AFTER_A_COMMA)):
            return
        yield Reading(Quoted(inner, has_escapes), after, cost)
        if (partner := next(marks, None)) is None:
            return
        if "string" not in place.expected.types or not _is_quotation(inner, source.text[after : partner[0]], place):
            return
        cost = MEND


def _is_quotation(before: Excerpt, between: str, place: Place) -> bool:
    """Whether two quotes enclose a part of a string. Else they end it and begin another, with some slip between."""
    between = between.replace(STRAY, "").strip()
    ending = before.last(8)
    if not _BEFORE_A_QUOTATION.search(ending) or re.search(place.sibling(r"(?<![\w-])"), f"{between}:"):
        return False
    if not _LIKE_SYNTAX.search(between):
        return True
    is_unfinished = not before.is_balanced or bool(re.search(r"[=+,] ?\Z", ending))
    return is_unfinished and place.owner is not None and not re.search(r"[,}\]].*[:=]|\A[}\])].", between)


def _closed_otherwise(to_next_token: Excerpt, place: Place) -> Iterator[Reading]:
    """Opened by the token, and closed by a plain quote or by nothing."""
    source = to_next_token.source
    start = to_next_token.start
    lacks_a_token = source.count(QUOTE) % 2
    endings = re.compile(rf"""(?:(["'])|(?<!\s))\s*+(?=[,{re.escape(place.closer)}])""")
    for found in endings.finditer(source.text, start, to_next_token.end):
        if mark := found[1]:
            inner = Excerpt(source, start, found.start())
            if not inner.count(_PLAIN_QUOTES[mark]) % 2:
                cost = MEND if mark == '"' else 2 * MEND  # A final apostrophe is common enough to be the text's own.
                yield Reading(Quoted(inner), inner.end + 1, cost, inner.last(1) == "\\")
        if lacks_a_token:
            whole = Excerpt(source, start, found.end())
            doubtful = whole.has(place.sibling(_AFTER_A_COMMA)) or not whole.is_balanced
            yield Reading(Quoted(whole), whole.end, 2 * MEND, doubtful)


def _unopened(source: IndexedText, at: int, place: Place) -> Iterator[Reading]:
    end = source.find(QUOTE, at)
    if end == len(source.text) or source.count(_OPENING_TOKEN, at, end + 1):
        return
    inner = Excerpt(source, at, end)
    swallows = inner.has(place.sibling(r"[,\s]")) or inner.has(_LIKE_A_KEY)
    yield Reading(Quoted(inner), end + 1, MEND + 2 * swallows, swallows or inner.has(STRAY) or not inner.is_balanced)


def _unquoted(text: str, at: int, place: Place) -> Iterator[Reading]:
    """A longer reading never costs less."""
    next_key = re.compile(place.sibling(r"\s+"))
    nesting = 0
    for found in re.compile(rf"""[,\n\s()\[\]{{}}"`{QUOTE}{STRAY}]|\Z""").finditer(text, at):
        mark = found[0]
        end = found.start()
        if mark and mark in f'"`{QUOTE}{STRAY}':
            return
        is_closer = mark in "}])"  # or the end
        may_end = not nesting and (is_closer or mark in ",\n" or next_key.match(text, end, end + 200))
        if may_end and (inner := text[at:end].rstrip()):
            swallows = bool(re.search(place.sibling("(?<![A-Za-z_])(?<=.)"), inner) or re.search(_LIKE_A_KEY, inner))
            is_text = place.expected.types <= {"string", "null"} or not _LIKE_NO_TEXT.fullmatch(inner)
            doubtful = swallows or not is_text or inner == "undefined" or (is_closer and mark != place.closer)
            yield Reading(Bare(inner), at + len(inner), MEND + 2 * swallows, doubtful)
        if not nesting and (is_closer or mark == "\n" or (mark == "," and place.owner is None)):
            return
        nesting += (mark in ("{", "[", "(")) - is_closer
