"""Every way to read a call's arguments: in Gemma's own syntax, and in the JSON and Python that the model drifts into.

This is a chart parser. From each place it keeps only the cheapest reading to each end, and marks that reading as
doubtful if a different one costs the same.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from heapq import heappop, heappush
from typing import Any

from serve_app.gemma.parsing.argument_types import Expected
from serve_app.gemma.parsing.bare import Bare
from serve_app.gemma.parsing.containers import Container, Members
from serve_app.gemma.parsing.excerpts import IndexedText
from serve_app.gemma.parsing.keys import key_readings
from serve_app.gemma.parsing.place import Place
from serve_app.gemma.parsing.quoted import Quoted
from serve_app.gemma.parsing.readings import MEND, QUOTE, STRAY, Reading, Unreadable, best_to_each_end, better
from serve_app.gemma.parsing.scalars import scalar_readings

_MAX_DEPTH = 100
# A search for mends may try only so many readings, so that even a hopeless one takes time in proportion to the text.
_BASE_WORK = 60_000
_WORK_PER_CHARACTER = 4
_COPIED_PER_WORK = 100  # characters. Unlike a quoted string, bare text is copied for each of its readings.
_WRONG_KIND_COST = 2  # for a list or an object where the schema has none, or the reverse
_SPLIT_STRING_COST = 3  # for a new member after a string that seems to go on
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_PARTS_VALUES = {QUOTE, *"\"'{}[]"}
_SCALAR_TYPES = {"string", "integer", "number", "boolean"}
_NULL = Bare("null")
_GAP = re.compile(rf"[\s{STRAY}]*")
_AFTER_A_KEY = re.compile(rf"[\s{STRAY}]*[:=]")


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
        """Readings of all of a call's arguments, with the brackets around them."""
        at = self.skip(at)
        opener = self._text[at : at + 1]
        if not opener and self._closed:
            yield Reading({}, at)
        if opener not in ("{", "("):
            return
        yield from self._container(at, expected, is_object=True, depth=1)
        for reading in self._wrapped(self.skip(at + 1), opener, expected):
            end = self.skip(reading.end)
            if self._text.startswith(_CLOSERS[opener], end):
                yield replace(reading, end=end + 1)

    def values(self, at: int, place: Place, depth: int) -> list[Reading]:
        """The best reading to each end of the value that begins at `at`."""
        at = self.skip(at)
        if (at, place) not in self._known:
            affordable = []
            for reading in self._value(at, place, depth):
                if self._mending:
                    reading = self._weighed(reading, place)
                if reading.cost <= self.max_cost:
                    affordable.append(reading)
            self._known[at, place] = best_to_each_end(affordable)
        return self._known[at, place]

    def skip(self, at: int) -> int:
        gap = _GAP.match(self._text, at)
        return max(gap.end(), at) if gap else at

    def _wrapped(self, at: int, opener: str, expected: Expected) -> list[Reading]:
        """Readings in which the brackets hold one value and no key, as in f({...}), f{{...}} and f("a")."""
        if self._text.startswith("{", at):
            return list(self._container(at, expected, is_object=True, depth=2))
        if opener != "(" or len(expected.keys) != 1:  # With more parameters, their order would be a guess.
            return []
        (key,) = expected.keys
        readings = []
        for reading in self.values(at, Place(expected.member(key), expected, ")"), depth=2):
            if not reading.cost:
                members = Members(before=None, count=1, key=key, value=reading.value)
                readings.append(replace(reading, value=Container(is_object=True, members=members)))
        return readings

    def _value(self, at: int, place: Place, depth: int) -> Iterator[Reading]:
        first = self._text[at : at + 1]
        if first in ("{", "[") or (first == "(" and "array" in place.expected.types):
            yield from self._container(at, place.expected, is_object=first == "{", depth=depth + 1)
        elif first:
            yield from scalar_readings(self._source, at, place, self.max_cost)

    def _weighed(self, reading: Reading, place: Place) -> Reading:
        """Counts the reading's work, and makes it cost more if the schema expects another kind of value."""
        value = reading.value
        work = 1
        if isinstance(value, Bare):
            work += len(value.text) // _COPIED_PER_WORK
        self._spend(work)
        if _is_expected_kind(value, place.expected.types):
            return reading
        return replace(reading, cost=reading.cost + _WRONG_KIND_COST)

    def _container(self, at: int, expected: Expected, is_object: bool, depth: int) -> Iterator[Reading]:
        """Unfinished readings wait in `frontier`, by where they end. The leftmost may end, or take another member."""
        if depth > _MAX_DEPTH:
            raise Unreadable
        closer = _CLOSERS[self._text[at]]
        frontier = {at + 1: Reading(None, at + 1)}
        frontier_ends = [at + 1]  # as a heap
        while frontier_ends:
            so_far = frontier.pop(heappop(frontier_ends))
            members: Members | None = so_far.value
            at = self.skip(so_far.end)
            has_comma = members is not None and self._text.startswith(",", at)
            if has_comma:
                at = self.skip(at + 1)

            for end, cost in self._ends(so_far.end, at, closer):
                if so_far.cost + cost <= self.max_cost:
                    yield Reading(Container(is_object, members), end, so_far.cost + cost, so_far.doubtful)

            lacks_comma = members is not None and not has_comma
            if lacks_comma and not (so_far.cost < self.max_cost and self._is_apart(so_far.end, at)):
                continue
            count = members.count if members else 0
            if is_object:
                candidates = self._object_members(at, expected, closer, depth)
            else:
                candidates = self._list_items(at, expected.item(count), closer, depth)
            for key, member in candidates:
                if members and lacks_comma:
                    member = _after_no_comma(member, key, members.value, expected)
                if self._mending:
                    self._spend(1)
                if so_far.cost + member.cost > self.max_cost:
                    continue
                longer = so_far.then(member, Members(members, count + 1, key, member.value))
                if longer.end not in frontier:
                    heappush(frontier_ends, longer.end)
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
        return any(each.isspace() or each in _PARTS_VALUES for each in self._text[end - 1 : at + 1])

    def _list_items(self, at: int, item: Expected, closer: str, depth: int) -> Iterator[tuple[str, Reading]]:
        """Each reading of the item at `at`, as a member whose key is empty."""
        for reading in self.values(at, Place(item, None, closer), depth):
            yield "", reading

    def _object_members(self, at: int, expected: Expected, closer: str, depth: int) -> Iterator[tuple[str, Reading]]:
        """Each reading of the key at `at` and its value."""
        for key in best_to_each_end(key_readings(self._source, at, expected, self._mending)):
            colon = _AFTER_A_KEY.match(self._text, key.end)
            member = expected.member(key.value)
            is_forbidden = not member.options
            if not colon or (is_forbidden and self._mending):
                continue
            key_cost = expected.key_cost(key.value) if self._mending else 0
            for value in self.values(colon.end(), Place(member, expected, closer), depth):
                if key_cost:  # A mend is trusted only if the schema bears it out.
                    value = replace(value, doubtful=True)
                yield key.value, key.then(value, value.value, key_cost)

    def _spend(self, work: int) -> None:
        self._work_left -= work
        if self._work_left < 0:
            raise Unreadable


def _is_expected_kind(value: Any, types: set[str]) -> bool:
    if not isinstance(value, Container):
        return not types.isdisjoint(_SCALAR_TYPES) or value == _NULL
    if value.is_object:
        return "object" in types
    return "array" in types


def _after_no_comma(member: Reading, key: str, previous: Any, expected: Expected) -> Reading:
    """Charges a member for the comma that is missing before it, and doubts it if more than that seems wrong."""
    cost = member.cost + MEND
    if _seems_to_go_on(previous):
        return replace(member, cost=cost + _SPLIT_STRING_COST, doubtful=True)
    key_cost = expected.key_cost(key) if key else 0
    is_mended_too = not isinstance(member.value, Container) and member.cost > key_cost
    key_is_prose = " " in key and key not in expected.keys
    return replace(member, cost=cost, doubtful=member.doubtful or is_mended_too or key_is_prose)


def _seems_to_go_on(value: Any) -> bool:
    """In the string `input("Name:")`, the first quote only looks like the string's end, and `Name:` like a key."""
    if not isinstance(value, Quoted):
        return False
    return value.written.last(1) in (" ", "=") or not value.written.is_balanced
