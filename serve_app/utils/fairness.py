"""Share places between API keys, then between a key's users, then between a user's requests.

A request with `n: 16` is sixteen jobs. Within a key, background work gives way to more urgent work, but not for ever.
The engine shares its batch by these rules, and the router its queue.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Generic, TypeVar

MOST_OVERTAKES = 8  # of a job, by more urgent ones of its own key
_UNFAIR_LEAD = 2  # With a lead of one place, giving way would only hand the lead to the other side.
_arrivals = itertools.count()


class Member:
    """A job that holds a place, or waits for one."""

    def __init__(self, owner: str, request_id: Hashable = None, user: str = "", priority: int = 0) -> None:
        self.arrival = next(_arrivals)
        self.owner = owner  # stands for its API key
        self.request_id = request_id
        self.user = (owner, priority, user)
        self.group = (self.user, self.arrival if request_id is None else request_id)  # all the jobs of one request
        self.priority = priority  # The lower is the more urgent.
        self.overtakes = 0
        self.is_promoted = False  # It got its place by waiting, and keeps it against more urgent work.


M = TypeVar("M", bound=Member)


class _Places:
    """How many places each key, user and request holds."""

    def __init__(self, holders: Collection[Member]) -> None:
        self.owners = Counter(holder.owner for holder in holders)
        self.users = Counter(holder.user for holder in holders)
        self.groups = Counter(holder.group for holder in holders)

    def within_its_key(self, member: Member) -> tuple[int, int, int]:
        """The lowest has the best claim to a place."""
        return member.priority, self.users[member.user], self.groups[member.group]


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
        places = _Places(holders)
        by_owner: dict[str, list[M]] = {}
        for member in filter(eligible, self._members):
            by_owner.setdefault(member.owner, []).append(member)
        best = [_starving(own, holders) or min(own, key=places.within_its_key) for own in by_owner.values()]
        return sorted(best, key=lambda member: places.owners[member.owner])

    def serve(self, member: M) -> None:
        """It has had its turn, so its key's other jobs go to the back, its user's behind those, and so on."""
        self._members.remove(member)
        member.is_promoted = member.overtakes >= MOST_OVERTAKES
        member.overtakes = 0
        for other in self._members:
            if other.owner != member.owner:
                continue
            if member.is_promoted:
                other.overtakes = 0
            elif other.priority > member.priority:
                other.overtakes += 1
        self._members.sort(
            key=lambda other: (other.owner == member.owner, other.user == member.user, other.group == member.group)
        )


def _starving(of_one_owner: list[M], holders: Collection[M]) -> M | None:
    """The oldest job that has been overtaken too often. A key has only one promoted job at a time."""
    overdue = [member for member in of_one_owner if member.overtakes >= MOST_OVERTAKES]
    if not overdue or any(holder.is_promoted and holder.owner == overdue[0].owner for holder in holders):
        return None
    return min(overdue, key=lambda member: member.arrival)


def newest_of_largest_share(holders: Sequence[M], among: Iterable[M] | None = None) -> M:
    """Who loses a place first. `holders` are oldest first, so among equal shares this is simply the newest."""
    places = _Places(holders)

    def weakness(holder: M) -> tuple[int, bool, tuple[int, int, int]]:
        return places.owners[holder.owner], not holder.is_promoted, places.within_its_key(holder)

    return max(reversed(list(holders if among is None else among)), key=weakness)


def who_gives_way(member: M, holders: Sequence[M]) -> M | None:
    """A holder that is less urgent, or whose key, user or request has at least two places more than `member`'s."""
    places = _Places(holders)
    if max(places.owners.values(), default=0) >= places.owners[member.owner] + _UNFAIR_LEAD:
        return newest_of_largest_share(holders)

    def must_yield(holder: M) -> bool:
        if holder.owner != member.owner or holder.is_promoted:
            return False
        if holder.priority != member.priority:
            return holder.priority > member.priority
        if holder.user != member.user:
            return places.users[holder.user] >= places.users[member.user] + _UNFAIR_LEAD
        return places.groups[holder.group] >= places.groups[member.group] + _UNFAIR_LEAD

    yielding = list(filter(must_yield, holders))
    return newest_of_largest_share(holders, yielding) if yielding else None


def is_below_share(member: M, holders: Collection[M], places: int) -> bool:
    """Whether its key holds less than an even part of `places`, its user of the key's, or its request of the user's."""
    if _starving([member], holders):  # It is its key's next job, so all the others would wait with it.
        return True
    held = _Places(holders)
    for_owner = places // len({member.owner, *held.owners})
    if held.owners[member.owner] < for_owner:
        return True
    own = [holder for holder in holders if holder.owner == member.owner]
    if any(holder.priority < member.priority for holder in own):
        return False
    for_user = for_owner // len({member.user, *(each.user for each in own if each.priority == member.priority)})
    for_group = for_user // len({member.group, *(each.group for each in own if each.user == member.user)})
    return held.users[member.user] < for_user or held.groups[member.group] < for_group
