"""Which part of each weight a rank has. With one rank, that is all of it.

A block's first matrix is cut by its outputs and its last by its inputs, so the ranks' results only have to be added.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import gcd
from typing import NamedTuple

from serve_app.engine.ranks import Ranks

ALL = slice(None)
_LARGEST_GROUP = 128  # of weights that share a scale. An MLP is cut between such groups.


class Share(NamedTuple):
    own: slice
    is_duplicate: bool = False  # There are more ranks than parts, and this part is another rank's to count.

    @property
    def size(self) -> int:
        return self.own.stop - self.own.start

    def times(self, width: int) -> "Share":
        return Share(slice(self.own.start * width, self.own.stop * width), self.is_duplicate)


@dataclass(frozen=True)
class Cut:
    """Of a matrix that has some modules' weights one above the other."""

    rows: Sequence[slice] = (ALL,)  # of each module
    columns: slice = field(default_factory=lambda: ALL)
    is_duplicate: bool = False

    @classmethod
    def by_outputs(cls, *shares: Share) -> "Cut":
        return cls(rows=[share.own for share in shares])

    @classmethod
    def by_inputs(cls, share: Share) -> "Cut":
        return cls(columns=share.own, is_duplicate=share.is_duplicate)


def share_of(parts: int, ranks: Ranks) -> Share:
    """The later ranks take any remainder, since the leader has the vision tower too."""
    start = parts * ranks.rank // ranks.count
    stop = parts * (ranks.rank + 1) // ranks.count
    return Share(slice(start, max(stop, start + 1)), is_duplicate=start == stop)


def share_of_mlp(width: int, ranks: Ranks) -> Share:
    group = gcd(width, _LARGEST_GROUP)
    return share_of(width // group, ranks).times(group)


def share_of_heads(heads: int, kv_heads: int, ranks: Ranks) -> tuple[Share, Share]:
    """The query heads, and the key heads that they read. Every rank has as many, so that all pages are alike."""
    ways = gcd(heads, ranks.count)
    while kv_heads % ways and ways % kv_heads:
        ways //= 2
    queries = share_of(ways, ranks).times(heads // ways)
    group = heads // kv_heads
    first = queries.own.start // group
    return queries, Share(slice(first, first + max(queries.size // group, 1)))


def share_of_vocabulary(size: int, ranks: Ranks) -> Share:
    """Every rank has as many tokens, so the last one's may run past the end."""
    return Share(slice(ranks.rank, ranks.rank + 1)).times(-(-size // ranks.count))
