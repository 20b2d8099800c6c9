"""Every way to read a call's arguments: in Gemma's own syntax, and in the JSON and Python that the model drifts into.

This is a chart parser. From each place it keeps the cheapest reading to each end, and whether that had a rival.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from heapq import heappop, heappush
from typing import Any

from serve_app.gemma.parsing.argument_types import Expected
from serve_app.gemma.parsing.containers import Container, Members
from serve_app.gemma.parsing.excerpts import Excerpt, IndexedText
from serve_app.gemma.parsing.readings import MEND, QUOTE, STRAY, Reading, Unreadable, best_to_each_end, better
from serve_app.gemma.parsing.scalars import Bare, Place, Quoted, scalar_readings, unescaped

_MAX_DEPTH = 100
# A search may try so many readings, so that even a hopeless one takes time in proportion to the text.
_BASE_WORK = 60_000
_WORK_PER_CHARACTER = 4
_WRONG_KIND = 2  # the cost of a list or an object where the schema has none, or the reverse
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_GAP = re.compile(rf"[\s{STRAY}]*")
_MARK = re.compile(rf"[\s{STRAY}]*[:=]")
_QUOTED_KEY = re.compile(rf"""{QUOTE}([^{QUOTE}{STRAY}]*){QUOTE}|(["'])((?:\\.|(?!\2)[^\n{QUOTE}{STRAY}])*)\2""")
_BARE_KEY = re.compile(rf"""[^,:={{}}\[\]()"'\n{QUOTE}{STRAY}]+""")
# Such as `Price (USD)` and `og:title`.
_ODD_KEY = re.compile(rf"""[^\s,:{{}}\[("'{QUOTE}{STRAY}][^,:{{}}"\n{QUOTE}{STRAY}]*(?=:)""")
_KEY_WITH_COLONS = re.compile(r"[\w-]+(?::(?!true|false|null)[A-Za-z_][\w-]*)+(?=:)")


class ArgumentReader:
    """With a `max_cost` of 0, only what is well formed is read. Only a `closed` call may have wrong brackets."""

    def __init__(self, text: str, closed: bool, max_cost: float) -> None:
        self.max_cost = max_cost
        self._text = text
        self._closed = closed
        self._mending = max_cost > 0
        self._known: dict[tuple[int, Place], list[Reading]] = {}
        self._source = IndexedText(text)
        self._work_left = _BASE_WORK + _WORK_PER_CHARACTER * len(text)

    def arguments(self, at: int, expected: Expected) -> Iterator[Reading]:
        at = self.skip(at)
        opener = self._text[at : at + 1]
        inner = self.skip(at + 1)
        if not opener and self._closed:
            yield Reading({}, at)
        if opener not in ("{", "("):
            return
        yield from self._container(at, expected, True, 1)
        wrapped = []
        if self._text.startswith("{", inner):  # f({...}), or doubled braces
            wrapped = list(self._container(inner, expected, True, 2))
        elif opener == "(" and len(expected.keys) == 1:  # With more, their order would be a guess.
            place = Place(expected.member(expected.keys[0]), expected, ")")
            wrapped = [
                replace(each, value=Container(True, Members(None, 1, expected.keys[0], each.value)))
                for each in self.values(inner, place, 2)
                if not each.cost
            ]
        for each in wrapped:
            if self._text.startswith(_CLOSERS[opener], end := self.skip(each.end)):
                yield replace(each, end=end + 1)

    def values(self, at: int, place: Place, depth: int) -> list[Reading]:
        at = self.skip(at)
        if (at, place) not in self._known:
            readings = (self._weighed(each, place) for each in self._value(at, place, depth))
            self._known[at, place] = best_to_each_end(each for each in readings if each.cost <= self.max_cost)
        return self._known[at, place]

    def skip(self, at: int) -> int:
        gap = _GAP.match(self._text, at)
        return max(gap.end(), at) if gap else at

    def _value(self, at: int, place: Place, depth: int) -> Iterator[Reading]:
        first = self._text[at : at + 1]
        if first in ("{", "[") or (first == "(" and "array" in place.expected.types):
            yield from self._container(at, place.expected, first == "{", depth + 1)
        elif first:
            yield from scalar_readings(self._source, at, place, self.max_cost)

    def _weighed(self, reading: Reading, place: Place) -> Reading:
        if not self._mending:
            return reading
        value = reading.value
        types = place.expected.types
        self._spend(1 + len(value.text) // 100 if isinstance(value, Bare) else 1)
        if isinstance(value, Container):
            fits = ("object" if value.is_object else "array") in types
        else:
            fits = bool(types - {"object", "array", "null"})
        return reading if fits or value == Bare("null") else replace(reading, cost=reading.cost + _WRONG_KIND)

    def _container(self, at: int, expected: Expected, is_object: bool, depth: int) -> Iterator[Reading]:
        if depth > _MAX_DEPTH:
            raise Unreadable
        text = self._text
        closer = _CLOSERS[self._text[at]]
        frontier = {at + 1: Reading(None, at + 1)}
        places = [at + 1]  # the frontier's keys, as a heap
        while places:
            so_far = frontier.pop(heappop(places))
            at = self.skip(so_far.end)
            has_comma = bool(so_far.value) and text.startswith(",", at)
            at = self.skip(at + has_comma)
            for end, cost in self._ends(so_far.end, at, closer):
                if so_far.cost + cost <= self.max_cost:
                    yield Reading(Container(is_object, so_far.value), end, so_far.cost + cost, so_far.doubtful)
            if has_comma or not so_far.value or (so_far.cost < self.max_cost and self._is_apart(so_far.end, at)):
                count = so_far.value.count if so_far.value else 0
                for key, member in self._members(at, expected, None if is_object else count, closer, depth):
                    if so_far.value and not has_comma:
                        member = _after_no_comma(member, key, so_far.value.value, expected)
                    self._spend(self._mending)
                    if so_far.cost + member.cost > self.max_cost:
                        continue
                    longer = so_far.then(member, Members(so_far.value, count + 1, key, member.value))
                    if longer.end not in frontier:
                        heappush(places, longer.end)
                    frontier[longer.end] = better(frontier.get(longer.end), longer)

    def _ends(self, after_last: int, at: int, closer: str) -> Iterator[tuple[int, int]]:
        """Where a container may end, and at what cost: at its closer, at another, or with none."""
        found = self._text[at : at + 1]
        if found == closer:
            yield at + 1, 0
        elif self._mending and self._closed:
            yield after_last, MEND
            if found in _CLOSERS.values():
                yield at + 1, MEND

    def _is_apart(self, end: int, at: int) -> bool:
        """Whether two values could be told apart without a comma."""
        return any(each.isspace() or each in f"{QUOTE}\"'{{}}[]" for each in self._text[end - 1 : at + 1])

    def _members(
        self, at: int, expected: Expected, index: int | None, closer: str, depth: int
    ) -> Iterator[tuple[str, Reading]]:
        """Of a list if there is an `index`, and else of an object."""
        if index is not None:
            yield from (("", each) for each in self.values(at, Place(expected.item(index), None, closer), depth))
            return
        for key in best_to_each_end(self._keys(at, expected)):
            mark = _MARK.match(self._text, key.end)
            member = expected.member(key.value)
            if mark and (member.options or not self._mending):
                cost = expected.key_cost(key.value) if self._mending else 0
                for value in self.values(mark.end(), Place(member, expected, closer), depth):
                    # A mend is trusted only if the schema bears it out.
                    yield key.value, key.then(replace(value, doubtful=value.doubtful or cost > 0), value.value, cost)

    def _keys(self, at: int, expected: Expected) -> Iterator[Reading]:
        text = self._text
        yield from (Reading(key, at + len(key)) for key in expected.keys if key and text.startswith(key, at))
        if quoted := _QUOTED_KEY.match(text, at):
            yield Reading(unescaped(quoted[3]) if quoted[2] else quoted[1], quoted.end())
        elif bare := _BARE_KEY.match(text, at):
            yield Reading(bare[0].rstrip(), at + len(bare[0].rstrip()))
        for pattern in (_ODD_KEY, *([] if expected.keys else [_KEY_WITH_COLONS])) if self._mending else ():
            if (odd := pattern.match(text, at)) and Excerpt(self._source, at, odd.end()).is_balanced:
                yield Reading(odd[0].rstrip(), at + len(odd[0].rstrip()), MEND)

    def _spend(self, work: int) -> None:
        self._work_left -= work
        if self._work_left < 0:
            raise Unreadable


def _after_no_comma(member: Reading, key: str, previous: Any, expected: Expected) -> Reading:
    # In `input(` `Name:` `)` the quotes are the string's own, and it only looks like the end of one and a key.
    goes_on = isinstance(previous, Quoted) and (
        previous.written.last(1) in (" ", "=") or not previous.written.is_balanced
    )
    is_mended_too = not isinstance(member.value, Container) and member.cost > (expected.key_cost(key) if key else 0)
    is_odd = is_mended_too or (" " in key and key not in expected.keys)
    return replace(member, cost=member.cost + MEND + 3 * goes_on, doubtful=member.doubtful or goes_on or is_odd)
