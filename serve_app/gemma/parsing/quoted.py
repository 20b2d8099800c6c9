"""Every way to read a string that has at least one of its quotes: the quote token, or plain quotes as in JSON."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from serve_app.gemma.parsing.excerpts import Excerpt, IndexedText
from serve_app.gemma.parsing.place import LIKE_A_KEY, SWALLOWED_KEY_COST, Place
from serve_app.gemma.parsing.readings import MEND, QUOTE, STRAY, Reading
from serve_app.utils.unicode import well_formed

_ESCAPE = re.compile(r"""(?:\\u[0-9a-fA-F]{4})+|\\["\\/bfnrt]|\\'""")
_BACKSLASH = r"\\"
_AFTER_A_COMMA = r",\s*"
_AFTER_A_SEPARATOR = r"[,\s]"
_AT_A_WORD = r"(?<![\w-])"
_OPENING_TOKEN = rf"[:=\[{{,]\s*{QUOTE}"  # a quote token in a place where a value begins
_QUOTE_TOKEN = re.compile(QUOTE)
_PLAIN_QUOTES = {'"': '"', "'": r"(?<!\w)'|'(?!\w)"}  # An apostrophe within a word is no quote.
_CLOSING_COSTS = {'"': MEND, "'": 2 * MEND}  # A final apostrophe is common enough to be the text's own.

# These tell a quotation inside a string from the gap between two strings.
_LOOK_BACK = 8  # characters
_BEFORE_A_QUOTATION = re.compile(r"(?:\A|[\s(\[{=,:+<>]|[\s(=][frb]{1,2})\Z")  # f, r and b are Python's prefixes.
_LIKE_SYNTAX = re.compile(r"\A[\s,;]*\Z|\A[,;}\])]|[:=][\s\[{]*\Z")
_AWAITS_AN_OPERAND = re.compile(r"[=+,] ?\Z")
_LEADS_TO_ANOTHER_VALUE = re.compile(r"[,}\]].*[:=]|\A[}\])].")


@dataclass(frozen=True, slots=True)
class Quoted:
    """A string, which is copied out of the call only once its reading has been chosen."""

    written: Excerpt
    has_escapes: bool = False

    @property
    def text(self) -> str:
        text = self.written.text.replace(QUOTE, '"')
        return unescaped(text) if self.has_escapes else text


def unescaped(text: str) -> str:
    """An escape that JSON lacks, such as a pattern's \\d, stays as it was written."""
    text = _ESCAPE.sub(_meaning_of, text)
    return STRAY.join(map(well_formed, text.split(STRAY)))


def _meaning_of(escape: re.Match[str]) -> str:
    if escape[0] == "\\'":
        return "'"
    return json.loads(f'"{escape[0]}"')


def quoted_readings(source: IndexedText, at: int, place: Place) -> Iterator[Reading]:
    """Readings of the string whose opening quote is at `at`. The one that needs no mend comes first, if any does."""
    if source.text[at] == QUOTE:
        return _opened_by_token(source, at, place)
    return _opened_by_plain_quote(source, at, place)


def unopened_readings(source: IndexedText, at: int, place: Place) -> Iterator[Reading]:
    """The reading of a string that has only its closing token, if there is one."""
    end = source.find(QUOTE, at)
    if end == len(source.text) or source.count(_OPENING_TOKEN, at, end + 1):
        return
    inner = Excerpt(source, at, end)
    if inner.has(place.sibling(_AFTER_A_SEPARATOR)) or inner.has(LIKE_A_KEY):
        yield Reading(Quoted(inner), end + 1, MEND + SWALLOWED_KEY_COST, doubtful=True)
    else:
        yield Reading(Quoted(inner), end + 1, MEND, doubtful=inner.has(STRAY) or not inner.is_balanced)


def _opened_by_token(source: IndexedText, at: int, place: Place) -> Iterator[Reading]:
    start = at + 1
    marks = (found.span() for found in _QUOTE_TOKEN.finditer(source.text, start))
    yield from _to_each_closer(source, start, marks, place, has_escapes=False)
    yield from _closed_otherwise(source, start, place)


def _opened_by_plain_quote(source: IndexedText, at: int, place: Place) -> Iterator[Reading]:
    text = source.text
    mark = text[at]
    if text.startswith(mark * 3, at):  # Python's triple quotes
        mark *= 3
    start = at + len(mark)
    to_next_token = Excerpt(source, start, source.find(QUOTE, start))
    # Neither an escaped quote nor an apostrophe within a word closes the string.
    pattern = re.compile(rf"\\.|(?<=\w)'(?=\w)|(?P<quote>{mark})", re.DOTALL)
    marks = (found.span() for found in pattern.finditer(text, start, to_next_token.end) if found["quote"])
    yield from _to_each_closer(source, start, marks, place, has_escapes=True)
    # The model may instead have closed it with the quote token.
    has_a_token = to_next_token.end < len(text)
    if has_a_token and not to_next_token.has(_BACKSLASH) and to_next_token.count(mark) % 2 == 0:
        swallows_a_key = to_next_token.has(place.sibling(_AFTER_A_COMMA))
        yield Reading(Quoted(to_next_token), to_next_token.end + 1, MEND, doubtful=swallows_a_key)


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
        partner = next(marks, None)
        if partner is None or "string" not in place.expected.types:
            return
        partner_start, _ = partner
        if not _is_quotation(inner, source.text[after:partner_start], place):
            return
        cost = MEND


def _is_quotation(before: Excerpt, between: str, place: Place) -> bool:
    """Whether two quotes enclose a part of a string. Else they end it and begin another, with some slip between."""
    between = between.replace(STRAY, "").strip()
    ending = before.last(_LOOK_BACK)
    if not _BEFORE_A_QUOTATION.search(ending) or re.search(place.sibling(_AT_A_WORD), f"{between}:"):
        return False
    if not _LIKE_SYNTAX.search(between):
        return True
    # Unfinished code may quote what looks like the call's own syntax, as in `s.split(",")`.
    is_unfinished = not before.is_balanced or bool(_AWAITS_AN_OPERAND.search(ending))
    return is_unfinished and place.owner is not None and not _LEADS_TO_ANOTHER_VALUE.search(between)


def _closed_otherwise(source: IndexedText, start: int, place: Place) -> Iterator[Reading]:
    """Readings of a string that the token opened, and that a plain quote or nothing at all closes."""
    lacks_a_token = source.count(QUOTE) % 2 == 1
    # It may end before any comma or closing bracket, with or without a plain quote.
    endings = re.compile(rf"""(?:(?P<quote>["'])|(?<!\s))\s*+(?=[,{re.escape(place.closer)}])""")
    for found in endings.finditer(source.text, start, source.find(QUOTE, start)):
        if mark := found["quote"]:
            inner = Excerpt(source, start, found.start())
            if inner.count(_PLAIN_QUOTES[mark]) % 2 == 0:
                yield Reading(Quoted(inner), inner.end + 1, _CLOSING_COSTS[mark], doubtful=inner.last(1) == "\\")
        if lacks_a_token:
            whole = Excerpt(source, start, found.end())
            doubtful = whole.has(place.sibling(_AFTER_A_COMMA)) or not whole.is_balanced
            yield Reading(Quoted(whole), whole.end, 2 * MEND, doubtful)
