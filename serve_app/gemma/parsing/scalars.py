"""Every way to read a string, a number or a word at one place in a call."""

import re
from collections.abc import Iterator
from dataclasses import replace

from serve_app.gemma.parsing.bare import ONLY_TEXT, Bare, unquoted_readings
from serve_app.gemma.parsing.excerpts import IndexedText
from serve_app.gemma.parsing.place import Place
from serve_app.gemma.parsing.quoted import quoted_readings, unopened_readings
from serve_app.gemma.parsing.readings import QUOTE, STRAY, Reading

_QUOTES = {QUOTE, '"', "'"}
_WORD = re.compile(r"[\w.+-]+")
# What follows the separator in 1,000 or 1 000, and in 1,05.
_THOUSANDS = re.compile(r"(?<=[0-9][, ])0[0-9]{2}(?![0-9])")
_DECIMALS = re.compile(r"(?<=[0-9],)0[0-9]")
_NOT_BARE = re.compile(r"""[`“‘'{\[]|[a-zA-Z]{1,2}'""")  # noqa: RUF001 (the beginnings of other languages' strings)


def scalar_readings(source: IndexedText, at: int, place: Place, max_cost: float) -> Iterator[Reading]:
    if source.text[at] in _QUOTES:
        return _after_a_quote(source, at, place, mending=max_cost > 0)
    return _after_no_quote(source, at, place, max_cost)


def _after_a_quote(source: IndexedText, at: int, place: Place, mending: bool) -> Iterator[Reading]:
    for reading in quoted_readings(source, at, place):
        if reading.cost and not mending:
            return
        if reading.value.written.has(STRAY):  # A control token in a string may stand for its own spelling, or be noise.
            reading = replace(reading, doubtful=True)
        yield reading
        if not mending:  # Only the first reading can be well formed.
            return


def _after_no_quote(source: IndexedText, at: int, place: Place, max_cost: float) -> Iterator[Reading]:
    text = source.text
    types = place.expected.types
    is_literal = False
    if word := _WORD.match(text, at):
        bare = Bare(word[0])
        is_literal = not isinstance(bare.plain, str)
        if is_literal or (bare.number is not None and _wants_a_new_number(text, at, types)):
            yield Reading(bare, word.end())
    # Any other reading is of a string that has lost one of its quotes, or both.
    if max_cost == 0 or "string" not in types or _NOT_BARE.match(text, at):
        return
    yield from unopened_readings(source, at, place)
    if is_literal and not types <= ONLY_TEXT:
        return
    for reading in unquoted_readings(text, at, place):
        if reading.cost > max_cost:
            return
        yield reading


def _wants_a_new_number(text: str, at: int, types: set[str]) -> bool:
    """Whether digits in an odd spelling can be neither text nor the rest of the number before them."""
    goes_on = _THOUSANDS.match(text, at) or ("number" in types and _DECIMALS.match(text, at))
    return "integer" in types and "string" not in types and not goes_on
