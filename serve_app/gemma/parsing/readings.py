"""A damaged call can often be read in several ways. Each mend has a cost, and only a clear winner is used."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

# Stand-ins for tokens. Decoded text never holds a lone surrogate.
QUOTE = "\ud800"  # the quote token
STRAY = "\ud801"  # any control token that has no place in a call
MEND = 1  # the cost of one slip


class Unreadable(ValueError):
    pass


@dataclass(frozen=True, slots=True)
class Reading:
    value: Any
    end: int
    cost: int = 0
    # It may be what the model meant, so it keeps a costlier reading from winning, but it is not sure enough to use.
    doubtful: bool = False

    def then(self, later: "Reading", value: Any, cost: int = 0) -> "Reading":
        """Joins this reading and the one that follows it into a reading of `value`."""
        return Reading(value, later.end, self.cost + later.cost + cost, self.doubtful or later.doubtful)


def better(known: Reading | None, new: Reading) -> Reading:
    """The cheaper of two readings to the same end. If they cost the same and differ, the result is doubtful."""
    if known is None or new.cost < known.cost:
        return new
    if known.doubtful or new.cost > known.cost:
        return known
    if new.doubtful or new.value != known.value:
        return replace(known, doubtful=True)
    return known


def best_to_each_end(readings: Iterable[Reading]) -> list[Reading]:
    best: dict[int, Reading] = {}
    for reading in readings:
        best[reading.end] = better(best.get(reading.end), reading)
    return list(best.values())


def only_way(readings: Iterable[Reading]) -> Any:
    """The value of the clear winner among readings of the same whole text. Raises `Unreadable` if there is none."""
    best = best_to_each_end(replace(reading, end=0) for reading in readings)
    if not best or best[0].doubtful:
        raise Unreadable
    return best[0].value
