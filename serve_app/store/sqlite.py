"""A store in one SQLite file. During a roll-out two processes share it."""

import asyncio
import json
import logging
import sqlite3
import stat
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import TypeVar

from platformdirs import user_data_path

from serve_app.store.entries import Retention, StoredRecord, store_is_down, too_large
from serve_app.store.migration_copies import delete_expired_copies, make_copy

logger = logging.getLogger(__name__)

T = TypeVar("T")
Database = sqlite3.Connection
_BUSY_TIMEOUT_MS = 5000
_OLDEST_OF_LARGEST = (
    "SELECT min(number) FROM records WHERE owner = (SELECT owner FROM owners ORDER BY size DESC LIMIT 1)"
)


class SqliteStore:
    """The file is opened when first needed, so one that cannot be opened fails only the requests that need it."""

    def __init__(self, path: str | None, retention: Retention) -> None:
        self._path = Path(path).expanduser() if path else user_data_path("easel") / "responses.db"
        self._retention = retention
        self._connection: Database | None = None
        self._lock = threading.Lock()

    async def put(self, owner: str, record: StoredRecord, aliases: Sequence[str] = ()) -> None:
        await self._run(lambda database: self._put(database, owner, record, aliases))

    async def get(self, owner: str, id: str) -> StoredRecord | None:
        return await self._run(lambda database: _read(database, "owner = ? AND id = ?", owner, id))

    async def find(self, owner: str, alias: str) -> StoredRecord | None:
        condition = "number = (SELECT number FROM aliases WHERE owner = ? AND alias = ?)"
        return await self._run(lambda database: _read(database, condition, owner, alias))

    async def delete(self, owner: str, id: str) -> bool:
        query = "DELETE FROM records WHERE owner = ? AND id = ?"
        return await self._run(lambda database: database.execute(query, (owner, id)).rowcount > 0)

    async def link(self, owner: str, former: Sequence[str]) -> list[str]:
        def link(database: Database) -> list[str]:
            database.executemany("INSERT OR IGNORE INTO links VALUES (?, ?)", [(owner, each) for each in former])
            return [each for (each,) in database.execute("SELECT former FROM links WHERE owner = ?", (owner,))]

        return await self._run(link)

    async def erase_expired(self) -> None:
        """Every operation erases the expired records first. This is for a store that nobody is using."""
        if self._path.exists():
            await self._run(lambda database: None)
        await asyncio.to_thread(delete_expired_copies, self._path, self._retention.seconds)

    def _put(self, database: Database, owner: str, record: StoredRecord, aliases: Sequence[str]) -> None:
        now = time.time()
        cap = self._retention.max_bytes
        size = record.whole_size(aliases)
        database.execute("DELETE FROM records WHERE owner = ? AND id = ?", (owner, record.id))
        (kept,) = database.execute("SELECT total(min(size, ?)) FROM owners WHERE owner != ?", (size, owner)).fetchone()
        if size + kept > cap:
            raise too_large()
        _insert(database, owner, record, aliases, now + self._retention.seconds)
        while database.execute("SELECT total(size) FROM owners").fetchone()[0] > cap:
            database.execute(f"DELETE FROM records WHERE number = ({_OLDEST_OF_LARGEST})")

    async def _run(self, action: Callable[[Database], T]) -> T:
        def transaction() -> T:
            with self._lock:
                self._connection = self._connection or self._open()
                with self._connection:
                    self._connection.execute("BEGIN IMMEDIATE")
                    self._connection.execute("DELETE FROM records WHERE expires <= ?", (time.time(),))
                    result = action(self._connection)
                _empty_the_log(self._connection)
                return result

        try:
            return await asyncio.to_thread(transaction)
        except (sqlite3.Error, OSError) as error:
            logger.warning("The store's file cannot be used: %s", getattr(error, "strerror", error))
            raise store_is_down(error) from None

    def _open(self) -> Database:
        _make_private(self._path)
        database = sqlite3.connect(self._path, _BUSY_TIMEOUT_MS / 1000, check_same_thread=False, isolation_level=None)
        schema = files("serve_app.store").joinpath("schema.sql").read_text("utf-8")
        with database:
            database.executescript(f"PRAGMA journal_mode = WAL; PRAGMA secure_delete = ON; BEGIN IMMEDIATE; {schema}")
            if database.execute("SELECT * FROM sqlite_master WHERE name = 'entries'").fetchone():
                self._migrate(database)
        return database

    def _migrate(self, database: Database) -> None:
        copy = make_copy(self._path, format_version=1)
        try:
            _migrate_format_1(database)
            database.commit()
        except BaseException:
            copy.unlink()  # The store is as it was, and each further try would leave one more.
            raise
        logger.info("The store has been migrated. %s keeps it as it was, for store_ttl_s.", copy)


def _make_private(path: Path) -> None:
    """It holds conversations. SQLite gives its log the file's own mode."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(mode=0o600)
    mode = stat.S_IMODE(path.stat().st_mode)
    if mode & stat.S_IRWXO:  # as after it was restored from a backup
        with suppress(PermissionError):
            path.chmod(mode & ~stat.S_IRWXO)


def _empty_the_log(database: Database) -> None:
    """Until then the file and its write-ahead log both keep what has been deleted.

    It does not wait for a reader, such as a backup. The next operation tries again.
    """
    database.execute("PRAGMA busy_timeout = 0")
    try:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    finally:
        database.execute(f"PRAGMA busy_timeout = {_BUSY_TIMEOUT_MS}")


def _insert(database: Database, owner: str, record: StoredRecord, aliases: Sequence[str], expires: float) -> None:
    row = owner, record.id, expires, record.own_size(aliases), json.dumps(list(record.blobs)), record.value
    number = database.execute("INSERT INTO records VALUES (NULL, ?, ?, ?, ?, ?, ?)", row).lastrowid
    database.executemany("INSERT OR REPLACE INTO aliases VALUES (?, ?, ?)", [(owner, each, number) for each in aliases])
    database.executemany(
        "INSERT OR IGNORE INTO blobs VALUES (?, ?, ?)", [(owner, *each) for each in record.blobs.items()]
    )


def _read(database: Database, condition: str, owner: str, name: str) -> StoredRecord | None:
    query = f"SELECT id, value, digests FROM records WHERE {condition}"
    row = database.execute(query, (owner, name)).fetchone()
    if row is None:
        return None
    id, value, digests = row
    query = "SELECT digest, value FROM blobs WHERE owner = ? AND digest IN (SELECT value FROM json_each(?))"
    return StoredRecord(id, value, dict(database.execute(query, (owner, digests))))


def _migrate_format_1(database: Database) -> None:
    """It was one table, with keys `OWNER:response:ID` for records and `OWNER:item:ALIAS` for their ids."""
    aliases: dict[str, list[str]] = {}
    for key, id in database.execute("SELECT key, value FROM entries WHERE key GLOB '*:item:*'"):
        owner, _, alias = key.split(":", 2)
        aliases.setdefault(f"{owner}:response:{id.decode()}", []).append(alias)
    records = "SELECT key, expires, value FROM entries WHERE key GLOB '*:response:*' ORDER BY rowid"
    for key, expires, value in database.execute(records):
        owner, _, id = key.split(":", 2)
        _insert(database, owner, StoredRecord(id, value), aliases.get(key, ()), expires)
    database.execute("DROP TABLE entries")
    database.execute("DROP TABLE total")
