"""What a SQLite store leaves on the disk, and who may read it."""

import asyncio
import os
import sqlite3
import stat
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from deployments import store as store_deployment
from serve_app.errors import Unavailable
from serve_app.store import migration_copies, sqlite
from serve_app.store.entries import Retention, StoredRecord
from serve_app.store.sqlite import SqliteStore
from tests.support.cases import FOLDER
from tests.support.serving import eventually

TTL_S = 600
SECRET = StoredRecord("a", b"secret value " * 20, {"x": b"secret blob " * 2000})


@pytest.fixture(autouse=True)
def permissive_umask():
    before = os.umask(0)
    yield
    os.umask(before)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(ahead_s=0, time=lambda: time.time() + clock.ahead_s)
    monkeypatch.setattr(sqlite, "time", clock)
    monkeypatch.setattr(migration_copies, "time", clock)
    return clock


@pytest.fixture
def store(tmp_path):
    return SqliteStore(str(tmp_path / "store.db"), Retention(TTL_S, 30_000))


@pytest.fixture
def format_1(tmp_path):
    """Gives its dump. Its server is still running, so its rows are only in the log."""
    with closing(sqlite3.connect(tmp_path / "store.db")) as database:
        database.execute("PRAGMA journal_mode = WAL")
        database.executescript((FOLDER / "responses-v1.sql").read_text())
        yield list(database.iterdump())


def holding(folder, text=b"secret"):
    return [each.name for each in folder.iterdir() if text in each.read_bytes()]


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


async def test_only_its_user_can_read_a_store_and_its_log(store, tmp_path):
    await store.put("", SECRET)
    modes = {each.name: mode_of(each) for each in tmp_path.iterdir()}
    assert modes == dict.fromkeys(["store.db", "store.db-wal", "store.db-shm"], 0o600)


async def test_a_file_that_everybody_could_read_is_closed_to_them(store, tmp_path):
    (tmp_path / "store.db").touch(mode=0o644)
    await store.put("", SECRET)
    assert {mode_of(each) for each in tmp_path.iterdir()} == {0o640}


@pytest.mark.parametrize("how", ["deleted", "evicted", "expired"])
async def test_what_has_gone_is_in_no_file(store, clock, tmp_path, how):
    await store.put("", SECRET)
    assert holding(tmp_path)
    if how == "deleted":
        await store.delete("", "a")
    elif how == "evicted":
        await store.put("", StoredRecord("b", bytes(10_000)))
    else:
        clock.ahead_s = TTL_S
        await store.get("", "another")
    assert not holding(tmp_path)


async def test_a_store_that_nobody_uses_is_erased_too(store, clock, tmp_path, monkeypatch):
    await store.put("", SECRET)
    monkeypatch.setattr(store_deployment, "ERASE_EVERY_S", 0.01)
    monkeypatch.setattr(store_deployment, "use_serve_log", lambda: None)
    replica = store_deployment.Store.__new__(store_deployment.Store)
    await replica.__init__(str(tmp_path / "store.db"), Retention(TTL_S, 30_000))  # as Serve makes one
    clock.ahead_s = TTL_S
    await asyncio.to_thread(eventually, lambda: not holding(tmp_path), 20)


async def test_erasing_makes_no_file(store, tmp_path):
    await store.erase_expired()
    assert not list(tmp_path.iterdir())


async def test_a_backup_that_is_reading_only_puts_off_the_erasing(store, tmp_path):
    await store.put("", SECRET)
    with closing(sqlite3.connect(tmp_path / "store.db")) as backup:
        backup.executescript("BEGIN; SELECT * FROM records")
        assert await store.delete("", "a")
    await store.erase_expired()
    assert not holding(tmp_path)


async def test_a_migration_leaves_a_private_copy_for_as_long_as_a_response_lasts(store, format_1, clock, tmp_path):
    await store.put("", SECRET)
    await SqliteStore(str(tmp_path / "store.db"), Retention(TTL_S, 30_000)).erase_expired()
    (copy,) = tmp_path.glob("store.db.format-1.*")
    assert mode_of(copy) == 0o600
    with closing(sqlite3.connect(copy)) as database:
        assert list(database.iterdump()) == format_1
    clock.ahead_s = TTL_S
    await store.erase_expired()
    assert not copy.exists()


@pytest.mark.parametrize("failing", ["sqlite._migrate_format_1", "migration_copies.os.fsync"])
async def test_a_full_disk_leaves_the_old_store_and_no_copy(store, format_1, tmp_path, monkeypatch, failing):
    def fail(argument):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(f"serve_app.store.{failing}", fail)
    with pytest.raises(Unavailable):
        await store.get("", "a")
    with closing(sqlite3.connect(tmp_path / "store.db")) as database:
        assert list(database.iterdump()) == format_1
    assert not list(tmp_path.glob("*.bak"))
