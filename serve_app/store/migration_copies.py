"""Private copies of a SQLite store as it was before a migration, for going back to the older release."""

import glob
import os
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile


def make_copy(store: Path, format_version: int) -> Path:
    """Of what has been committed. Its name is new, so it never replaces an earlier copy."""
    prefix = f"{store.name}.format-{format_version}."
    with NamedTemporaryFile(dir=store.parent, prefix=prefix, suffix=".bak", delete=False) as file:  # with mode 0600
        copy = Path(file.name)
        try:
            with closing(sqlite3.connect(store)) as database:
                database.execute("VACUUM INTO ?", (str(copy),))
            os.fsync(file.fileno())
        except BaseException:
            copy.unlink(missing_ok=True)
            raise
    return copy


def delete_expired_copies(store: Path, lifetime_s: float) -> None:
    for copy in store.parent.glob(f"{glob.escape(store.name)}.format-[0-9]*.*.bak"):
        with suppress(FileNotFoundError):  # During a roll-out two processes do this.
            if copy.stat().st_mtime + lifetime_s <= time.time():
                copy.unlink()
