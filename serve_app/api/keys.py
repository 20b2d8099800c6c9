"""API keys, and who stands behind each."""

import asyncio
import hashlib
import logging
from contextlib import suppress
from dataclasses import dataclass

from starlette.datastructures import Headers

from serve_app.api.keys_file import read_keys_file
from serve_app.errors import RequestError, StartupError, Unauthorized
from serve_app.settings import Settings
from serve_app.store.entries import Store

logger = logging.getLogger(__name__)

REREAD_S = 2.0


@dataclass(frozen=True)
class Identity:
    """The default is everybody's when keys are off."""

    name: str = ""  # for the log
    owner: str = ""  # of stored responses and cached prefixes. It reveals no key.
    former_owners: tuple[str, ...] = ()  # what its keys would be called without a name


class Keys:
    def __init__(self, settings: Settings) -> None:
        self._file, self._are_on = settings.api_keys_file, settings.has_keys
        digests = [_digest(key.encode()) for key in settings.api_keys]
        self._unnamed = {each: Identity(f"#{number}", each[:32]) for number, each in enumerate(digests, 1)}
        self._named = self._read()

    def identify(self, headers: Headers) -> Identity:
        if not self._are_on:
            return Identity()
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for key in (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            digest = _digest(key.strip().encode("latin-1"))  # Looking up a digest tells nothing of a key by its time.
            if identity := self._named.get(digest) or self._unnamed.get(digest):
                return identity
        raise Unauthorized("A valid API key is needed, as `Authorization: Bearer KEY` or `x-api-key: KEY`.")

    async def follow_file(self, store: Store) -> None:
        """Runs until it is cancelled. A file that cannot be used changes nothing."""
        linking = asyncio.create_task(self._link(store))
        problem = None
        try:
            while True:
                await asyncio.sleep(REREAD_S)
                try:
                    named, problem = await asyncio.to_thread(self._read), None
                except StartupError as error:
                    if problem != (problem := str(error)):
                        logger.warning("%s. The keys stay as they were.", problem)
                    continue
                if named != self._named:
                    self._named = named
                    logger.info("api_keys_file has changed. It has %d keys.", len(named))
        finally:
            linking.cancel()

    async def _link(self, store: Store) -> None:
        """The store must hear whose each key is before the key is rotated away, even if it is never used again."""
        linked: set[Identity] = set()
        while True:
            with suppress(RequestError):  # The store is down, and has said so in the log.
                for identity in set(self._named.values()) - linked:
                    await store.link(identity.owner, identity.former_owners)
                    linked.add(identity)
            await asyncio.sleep(REREAD_S)

    def _read(self) -> dict[str, Identity]:
        found: dict[str, Identity] = {}
        for name, keys in (read_keys_file(self._file) if self._file else {}).items():
            digests = [_digest(key.encode()) for key in keys]
            owner = hashlib.sha256(f"easel name {name}".encode()).hexdigest()[:32]
            found |= dict.fromkeys(digests, Identity(name, owner, tuple(each[:32] for each in digests)))
        return found


def _digest(key: bytes) -> str:
    return hashlib.sha256(b"easel owner " + key).hexdigest()
