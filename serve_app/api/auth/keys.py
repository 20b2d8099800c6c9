"""API keys, and who stands behind each."""

import asyncio
import hashlib
import logging
from collections.abc import Iterable
from dataclasses import dataclass

from starlette.datastructures import Headers

from serve_app.api.auth.key_digests import FileKey, KeyMemory, NoMemory, key_digest, read_file_keys
from serve_app.errors import RequestError, StartupError, Unauthorized
from serve_app.settings.schema import Settings
from serve_app.store.entries import ResponseStore

logger = logging.getLogger(__name__)

REREAD_S = 2.0
_OWNER_LENGTH = 32  # in hex digits. Stored responses are filed under their owner, so it must not change.


@dataclass(frozen=True)
class Identity:
    """Who is calling. When keys are off, everybody has the default identity."""

    name: str = ""  # for the log and the metrics
    owner: str = ""  # of stored responses and cached prefixes. It reveals no key.
    former_owners: tuple[str, ...] = ()  # the owner that each of its keys would be if it had no name
    max_requests: int | None = None  # at once
    is_admin: bool = False  # An admin sees every name in the metrics.


class Keys:
    def __init__(self, settings: Settings, memory: KeyMemory | None = None) -> None:
        self._file = settings.api_keys_file or ""
        self._are_on = settings.has_keys
        self._unnamed = _numbered_identities(settings.api_keys)
        self._memory = memory or NoMemory()
        self._problem: str | None = None
        self._remembered: list[FileKey] | None = None
        self._file_keys: list[FileKey] = []
        if self._file:
            self._remembered = self._memory.recall()
            self._file_keys = self._first_keys()
        self._named = _named_identities(self._file_keys)

    def identify(self, headers: Headers) -> Identity:
        if not self._are_on:
            return Identity()
        for key in (_bearer_token(headers), headers.get("x-api-key", "")):
            # Looking up a digest, and not the key itself, takes a time that reveals nothing of any key.
            digest = key_digest(key.strip().encode("latin-1"))
            identity = self._named.get(digest) or self._unnamed.get(digest)
            if identity:
                return identity
        raise Unauthorized("A valid API key is needed, as `Authorization: Bearer KEY` or `x-api-key: KEY`.")

    async def follow_file(self, store: ResponseStore) -> None:
        """Runs until it is cancelled. A file that cannot be used changes nothing."""
        linking = asyncio.create_task(self._link(store))
        try:
            while True:
                await asyncio.sleep(REREAD_S)
                try:
                    await asyncio.to_thread(self._reread)
                    self._problem = None
                except Exception as error:  # Whatever it was, the next change to the file may revoke a key.
                    self._warn_once(error)
        finally:
            linking.cancel()

    def _first_keys(self) -> list[FileKey]:
        try:
            return read_file_keys(self._file, self._remembered)
        except Exception as error:
            if self._remembered is None:
                raise
            self._warn_once(error)
            return self._remembered

    def _reread(self) -> None:
        try:
            keys = read_file_keys(self._file, self._file_keys)
        except StartupError:
            self._follow_other_nodes()
            raise
        self._use(keys)
        if keys != self._remembered:
            self._memory.remember(keys)
            self._remembered = keys

    def _follow_other_nodes(self) -> None:
        """The file may be broken on this node alone, and a key that they have revoked must not work here."""
        recalled = self._memory.recall()
        if recalled is not None and recalled != self._remembered:
            self._remembered = recalled
            self._use(recalled)

    def _use(self, keys: list[FileKey]) -> None:
        if keys != self._file_keys:
            self._file_keys = keys
            self._named = _named_identities(keys)
            logger.info("api_keys_file has changed. It has %d keys.", len(self._named))

    def _warn_once(self, error: Exception) -> None:
        """An unexpected error's own text may quote a key."""
        if isinstance(error, StartupError):
            problem = str(error)
        else:
            problem = f"api_keys_file could not be followed ({type(error).__name__})"
        if problem != self._problem:
            logger.warning("%s. The last good keys stay in use.", problem)
        self._problem = problem

    async def _link(self, store: ResponseStore) -> None:
        """The store must hear whose each key is before the key is rotated away, even if it is never used again."""
        linked: set[Identity] = set()
        while True:
            try:
                for identity in set(self._named.values()) - linked:
                    await store.link(identity.owner, identity.former_owners)
                    linked.add(identity)
            except RequestError:
                pass  # The store is down, and has said so in the log.
            except Exception:
                logger.exception("The store could not be told whose each key is")
            await asyncio.sleep(REREAD_S)


def _bearer_token(headers: Headers) -> str:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token if scheme.lower() == "bearer" else ""


def _numbered_identities(keys: Iterable[str]) -> dict[str, Identity]:
    """The identity behind each key of `api_keys`, by the key's digest."""
    found = {}
    for number, key in enumerate(keys, 1):
        digest = key_digest(key.encode())
        found[digest] = Identity(f"#{number}", digest[:_OWNER_LENGTH])
    return found


def _named_identities(keys: list[FileKey]) -> dict[str, Identity]:
    """The identity behind each key of `api_keys_file`, by the key's digest."""
    keys_by_name: dict[str, list[FileKey]] = {}
    for key in keys:
        keys_by_name.setdefault(key.name, []).append(key)
    found: dict[str, Identity] = {}
    for name, own in keys_by_name.items():
        owner = hashlib.sha256(f"easel name {name}".encode()).hexdigest()[:_OWNER_LENGTH]
        former_owners = tuple(key.digest[:_OWNER_LENGTH] for key in own)
        found |= {key.digest: Identity(name, owner, former_owners, key.max_requests, key.is_admin) for key in own}
    return found
