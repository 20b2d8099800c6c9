"""What the stores have in common.

A store is full when its owners' sizes add up to the cap. Then the owner who holds most loses its oldest record.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from serve_app.errors import InvalidRequest, Unavailable


@dataclass(frozen=True)
class StoredRecord:
    id: str
    value: bytes
    # By digest. An owner's records share them, and each is kept for as long as a record has it.
    blobs: Mapping[str, bytes] = field(default_factory=dict)

    def own_size(self, aliases: Sequence[str]) -> int:
        """Without its blobs, but with its list of them."""
        names = sum(len(alias) + len(self.id) for alias in aliases) + sum(map(len, self.blobs))
        return len(self.id) + len(self.value) + names

    def whole_size(self, aliases: Sequence[str]) -> int:
        return self.own_size(aliases) + sum(map(len, self.blobs.values()))


class ResponseStore(Protocol):
    """Each method raises Unavailable if the store is down."""

    async def put(self, owner: str, record: StoredRecord, aliases: Sequence[str] = ()) -> None:
        """`aliases` are further names by which `find` knows it."""

    async def get(self, owner: str, id: str) -> StoredRecord | None: ...

    async def find(self, owner: str, alias: str) -> StoredRecord | None: ...

    async def delete(self, owner: str, id: str) -> bool: ...

    async def link(self, owner: str, former: Sequence[str]) -> list[str]:
        """Notes for good that these owners' records are `owner`'s too, and returns all that have been noted."""


class NoStore:
    """For a model that runs without a server, where no request stores its response."""

    async def put(self, owner: str, record: StoredRecord, aliases: Sequence[str] = ()) -> None:
        raise InvalidRequest("Only a server stores responses.", "store")

    async def get(self, owner: str, id: str) -> StoredRecord | None:
        return None

    async def find(self, owner: str, alias: str) -> StoredRecord | None:
        return None

    async def delete(self, owner: str, id: str) -> bool:
        return False

    async def link(self, owner: str, former: Sequence[str]) -> list[str]:
        return []


@dataclass(frozen=True)
class Retention:
    seconds: float
    max_bytes: int


def too_large() -> InvalidRequest:
    """For a record that would fit only by evicting from owners who hold less than it does."""
    return InvalidRequest("The response is larger than its share of store_max_mb. Send store: false.", "store")


def store_is_down(cause: BaseException | str) -> Unavailable:
    """An error's own text may hold a path or a password, so only its type is shown."""
    shown = cause if isinstance(cause, str) else type(cause).__name__
    return Unavailable(f"The response store is unavailable ({shown}). Requests with store: false work.")
