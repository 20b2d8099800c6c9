"""A store in one SQLite file, for one process."""

import asyncio
import logging
import sqlite3
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from platformdirs import user_data_path

from serve_app.store.entries import Retention, size_of, store_is_down

logger = logging.getLogger(__name__)

T = TypeVar("T")
_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS entries (key TEXT UNIQUE NOT NULL, expires REAL NOT NULL, size INTEGER NOT NULL, value BLOB);
CREATE INDEX IF NOT EXISTS by_expiry ON entries (expires);
CREATE TABLE IF NOT EXISTS total (size INTEGER NOT NULL);
INSERT INTO total SELECT 0 WHERE NOT EXISTS (SELECT * FROM total);
CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON entries BEGIN UPDATE total SET size = size + new.size; END;
CREATE TRIGGER IF NOT EXISTS removed AFTER DELETE ON entries BEGIN UPDATE total SET size = size - old.size; END;
"""


class SqliteStore:
    """The file is opened when first needed, so one that cannot be opened fails only the requests that need it."""

    def __init__(self, path: str | None, retention: Retention) -> None:
        self._path = Path(path).expanduser() if path else user_data_path("easel") / "responses.db"
        self._retention = retention
        self._connection: sqlite3.Connection | None = None
        self._lock = threading.Lock()

    async def put(self, entries: Mapping[str, bytes]) -> None:
        self._retention.check_fits(entries)
        await self._run(lambda database: self._put(database, entries))

    async def get(self, key: str) -> bytes | None:
        query = "SELECT value FROM entries WHERE key = ? AND expires > ?"
        row = await self._run(lambda database: database.execute(query, (key, time.time())).fetchone())
        return row[0] if row else None

    async def delete(self, key: str) -> bool:
        query = "DELETE FROM entries WHERE key = ? AND expires > ?"
        return await self._run(lambda database: database.execute(query, (key, time.time())).rowcount > 0)

    def _put(self, database: sqlite3.Connection, entries: Mapping[str, bytes]) -> None:
        now = time.time()
        database.execute("DELETE FROM entries WHERE expires <= ?", (now,))
        database.executemany("DELETE FROM entries WHERE key = ?", [(key,) for key in entries])
        rows = [(key, now + self._retention.seconds, size_of(key, value), value) for key, value in entries.items()]
        database.executemany("INSERT INTO entries VALUES (?, ?, ?, ?)", rows)
        while database.execute("SELECT size FROM total").fetchone()[0] > self._retention.max_bytes:
            database.execute("DELETE FROM entries WHERE rowid = (SELECT min(rowid) FROM entries)")

    async def _run(self, action: Callable[[sqlite3.Connection], T]) -> T:
        def transaction() -> T:
            with self._lock:
                self._connection = self._connection or self._open()
                with self._connection:
                    return action(self._connection)

        try:
            return await asyncio.to_thread(transaction)
        except (sqlite3.Error, OSError) as error:
            logger.warning("The store's file cannot be used: %s", getattr(error, "strerror", error))
            raise store_is_down(error) from None

    def _open(self) -> sqlite3.Connection:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.touch(mode=0o600)  # It holds conversations.
        connection = sqlite3.connect(self._path, check_same_thread=False)
        connection.executescript(_SCHEMA)
        return connection
