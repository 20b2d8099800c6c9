"""Lists and objects in a call that is being read. Each may end after any member, so only the chosen one is built."""

from dataclasses import dataclass, replace
from typing import Any

from serve_app.gemma.parsing.quoted import Quoted
from serve_app.gemma.parsing.readings import Reading


@dataclass(frozen=True, eq=False, slots=True)
class Members:
    """A container's members so far, as a chain from the last to the first. Readings that begin alike share links."""

    before: "Members | None"
    count: int
    key: str
    value: Any

    def __eq__(self, other: object) -> bool:
        mine: Members | None = self
        while mine is not other:
            if not (mine and isinstance(other, Members)):
                return False
            if (mine.count, mine.key, mine.value) != (other.count, other.key, other.value):
                return False
            mine = mine.before
            other = other.before
        return True


@dataclass(frozen=True, slots=True)
class Container:
    is_object: bool
    members: Members | None

    @property
    def pairs(self) -> list[tuple[str, Any]]:
        pairs = []
        link = self.members
        while link:
            pairs.append((link.key, link.value))
            link = link.before
        return pairs[::-1]


def built(reading: Reading, mending: bool) -> Reading:
    """The same reading, with real lists, dicts and strings as its value.

    If a key has two values, the last counts, as in JSON. But a mend may have caused that, so a mended reading is then
    doubtful.
    """
    has_twins = False

    def build(value: Any) -> Any:
        nonlocal has_twins
        if isinstance(value, Quoted):
            return value.text
        if not isinstance(value, Container):
            return value
        pairs = [(key, build(each)) for key, each in value.pairs]
        if not value.is_object:
            return [each for _, each in pairs]
        members = dict(pairs)
        if len(members) < len(pairs) and any(members[key] != each for key, each in pairs):
            has_twins = True
        return members

    value = build(reading.value)
    return replace(reading, value=value, doubtful=reading.doubtful or (mending and has_twins))
