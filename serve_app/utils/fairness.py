"""Share places first between API keys, then between a key's requests, and last between a request's own jobs.

A request with `n: 16` is sixteen jobs. The engine shares its batch by these rules, and the router its queue.
"""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Generic, Protocol, TypeVar


class Member(Protocol):
    @property
    def owner(self) -> str:
        """Stands for its API key."""

    @property
    def group(self) -> Hashable:
        """The same for all the jobs of one request, and for no other."""


M = TypeVar("M", bound=Member)
_UNFAIR_LEAD = 2  # With a lead of one place, giving way would only hand the lead to the other side.


class FairQueue(Generic[M]):
    """Whoever holds the fewest places goes next, and those that hold as many take turns."""

    def __init__(self) -> None:
        self._members: list[M] = []

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[M]:
        return iter(self._members)

    def append(self, member: M) -> None:
        self._members.append(member)

    def put_back(self, member: M) -> None:
        self._members.insert(0, member)

    def discard(self, member: M) -> None:
        if member in self._members:
            self._members.remove(member)

    def next_of_each_owner(self, holders: Collection[M], eligible: Callable[[M], bool] = lambda _: True) -> list[M]:
        """Each key's next job, starting with that of the key whose turn it is."""
        owners, groups = _places(holders)
        best: dict[str, M] = {}
        for member in filter(eligible, self._members):
            rival = best.get(member.owner)
            if rival is None or groups[member.group] < groups[rival.group]:
                best[member.owner] = member
        return sorted(best.values(), key=lambda member: owners[member.owner])

    def serve(self, member: M) -> None:
        """It has had its turn, so its key's other jobs go to the back, and its request's go behind those."""
        self._members.remove(member)
        self._members.sort(key=lambda other: (other.owner == member.owner, other.group == member.group))


def newest_of_largest_share(holders: Sequence[M]) -> M:
    """Who loses a place first. `holders` are oldest first, so among equal shares this is simply the newest."""
    owners, groups = _places(holders)
    return max(reversed(holders), key=lambda holder: (owners[holder.owner], groups[holder.group]))


def who_gives_way(member: M, holders: Sequence[M]) -> M | None:
    """A holder whose key, or whose request under the same key, has at least two places more than `member`'s."""
    owners, groups = _places(holders)
    if max(owners.values(), default=0) >= owners[member.owner] + _UNFAIR_LEAD:
        return newest_of_largest_share(holders)
    of_same_owner = [each for each in holders if each.owner == member.owner]
    richer = [each for each in of_same_owner if groups[each.group] >= groups[member.group] + _UNFAIR_LEAD]
    return newest_of_largest_share(richer) if richer else None


def is_below_share(member: M, holders: Collection[M], places: int) -> bool:
    """Whether its key, or its request within the key's part, holds less than an even part of `places`."""
    owners, groups = _places(holders)
    owners_groups = {each.group for each in holders if each.owner == member.owner}
    for_owner = places // len({member.owner, *owners})
    for_group = for_owner // len({member.group, *owners_groups})
    return owners[member.owner] < for_owner or groups[member.group] < for_group


def _places(holders: Collection[M]) -> tuple[Counter[str], Counter[Hashable]]:
    """How many places each key holds, and how many each request does."""
    return Counter(holder.owner for holder in holders), Counter(holder.group for holder in holders)
