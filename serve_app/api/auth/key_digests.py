"""The keys that `api_keys_file` had when it was last whole. Only their digests are kept."""

import hashlib
from dataclasses import dataclass
from typing import Protocol

from pydantic import TypeAdapter

from serve_app.api.auth.keys_file import Entry, read_keys_file
from serve_app.errors import StartupError

_SHORTEST_UNENDED = 16  # A shorter key at the very end of the file is taken to be half written.
_OPENING_LENGTH = 4  # in hex digits


@dataclass(frozen=True)
class FileKey:
    name: str
    digest: str
    length: int
    opening: str  # enough of a digest of its first characters to recognise them, and too little to find them
    max_requests: int | None = None
    is_admin: bool = False

    @classmethod
    def of(cls, name: str, key: str, entry: Entry) -> "FileKey":
        opening = key_digest(key[:_SHORTEST_UNENDED].encode())[:_OPENING_LENGTH]
        digest = key_digest(key.encode())
        return cls(name, digest, len(key), opening, entry.max_requests, entry.is_admin)

    def may_be_the_start_of(self, other: "FileKey") -> bool:
        return self.opening == other.opening and self.length < other.length


class KeyMemory(Protocol):
    """Where the last good keys outlast the process that read them."""

    def recall(self) -> list[FileKey] | None: ...

    def remember(self, keys: list[FileKey]) -> None: ...


class NoMemory:
    def recall(self) -> list[FileKey] | None:
        return None

    def remember(self, keys: list[FileKey]) -> None:
        pass


FILE_KEYS_JSON = TypeAdapter(list[FileKey])


def key_digest(key: bytes) -> str:
    return hashlib.sha256(b"easel owner " + key).hexdigest()


def read_file_keys(path: str, last_good: list[FileKey] | None) -> list[FileKey]:
    """A file that has been read before may now be halfway through being written."""
    file = read_keys_file(path)
    keys = [FileKey.of(name, key, entry) for name, entry in file.entries.items() for key in entry.keys]
    if last_good is not None and file.ends_in_a_key and _looks_cut_off(keys, last_good):
        raise StartupError("api_keys_file ends in a key that looks cut off. If it is whole, add a line break after it")
    return keys


def _looks_cut_off(keys: list[FileKey], last_good: list[FileKey]) -> bool:
    if keys == last_good:
        return False
    last = keys[-1]
    if last.length < _SHORTEST_UNENDED:
        return True
    if last in last_good:
        return False
    vanished = set(last_good) - set(keys)
    return any(last.may_be_the_start_of(key) for key in vanished)
