"""What the stores have in common."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from serve_app.errors import InvalidRequest, Unavailable


class Store(Protocol):
    """Each method raises Unavailable if the store is down."""

    async def put(self, entries: Mapping[str, bytes]) -> None:
        """All or none. Older entries make room."""

    async def get(self, key: str) -> bytes | None: ...

    async def delete(self, key: str) -> bool: ...


@dataclass(frozen=True)
class Retention:
    seconds: float
    max_bytes: int

    def check_fits(self, entries: Mapping[str, bytes]) -> None:
        if sum(size_of(*entry) for entry in entries.items()) > self.max_bytes:
            raise InvalidRequest("The response is larger than the server's store_max_mb. Send store: false.", "store")


def size_of(key: str, value: bytes) -> int:
    return len(key.encode()) + len(value)


def store_is_down(error: BaseException) -> Unavailable:
    """The error's own text may hold a path or a password."""
    return Unavailable(f"The response store is unavailable ({type(error).__name__}). Requests with store: false work.")
