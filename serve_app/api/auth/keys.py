"""API keys, and who stands behind each."""

import asyncio
import hashlib
import logging
from dataclasses import dataclass

from starlette.datastructures import Headers

from serve_app.api.auth.key_digests import FileKey, KeyMemory, NoMemory, key_digest, read_file_keys
from serve_app.errors import RequestError, StartupError, Unauthorized
from serve_app.settings.schema import Settings
from serve_app.store.entries import ResponseStore

logger = logging.getLogger(__name__)

REREAD_S = 2.0


@dataclass(frozen=True)
class Identity:
    """The default is everybody's when keys are off."""

    name: str = ""  # for the log
    owner: str = ""  # of stored responses and cached prefixes. It reveals no key.
    former_owners: tuple[str, ...] = ()  # what its keys would be called without a name


class Keys:
    def __init__(self, settings: Settings, memory: KeyMemory | None = None) -> None:
        self._file = settings.api_keys_file or ""
        self._are_on = settings.has_keys
        digests = [key_digest(key.encode()) for key in settings.api_keys]
        self._unnamed = {each: Identity(f"#{number}", each[:32]) for number, each in enumerate(digests, 1)}
        self._memory = memory or NoMemory()
        self._remembered = self._memory.recall() if self._file else None
        self._problem: str | None = None
        self._file_keys = self._first_keys() if self._file else []
        self._named = _identities(self._file_keys)

    def identify(self, headers: Headers) -> Identity:
        if not self._are_on:
            return Identity()
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for key in (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            digest = key_digest(key.strip().encode("latin-1"))  # A digest's look-up tells nothing of a key by its time.
            if identity := self._named.get(digest) or self._unnamed.get(digest):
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
            self._named = _identities(keys)
            logger.info("api_keys_file has changed. It has %d keys.", len(self._named))

    def _warn_once(self, error: Exception) -> None:
        """An unexpected error's own text may quote a key."""
        unexpected = f"api_keys_file could not be followed ({type(error).__name__})"
        problem = str(error) if isinstance(error, StartupError) else unexpected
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


def _identities(keys: list[FileKey]) -> dict[str, Identity]:
    """By each key's digest."""
    digests_by_name: dict[str, list[str]] = {}
    for key in keys:
        digests_by_name.setdefault(key.name, []).append(key.digest)
    found: dict[str, Identity] = {}
    for name, digests in digests_by_name.items():
        owner = hashlib.sha256(f"easel name {name}".encode()).hexdigest()[:32]
        found |= dict.fromkeys(digests, Identity(name, owner, tuple(each[:32] for each in digests)))
    return found
