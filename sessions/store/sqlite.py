"""SQLite, set up so that a commit that has returned is on disk."""

import fcntl
import sqlite3
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import BinaryIO

from sessions.store.backend import Connection, nearly_full

_SLACK = 2**18
_PAGES_PER_RECLAIM = 256
_SECONDS_PER_RECLAIM = 0.002


class _Connection(sqlite3.Connection):
    """A key is held by a lock on an empty file of that name."""

    keys: Path
    _lock: BinaryIO | None = None

    def hold(self, key: int) -> None:
        self.keys.mkdir(exist_ok=True)
        self._lock = self._lock or (self.keys / str(key)).open("wb")
        fcntl.flock(self._lock, fcntl.LOCK_SH)

    def unheld(self, keys: Sequence[int]) -> list[int]:
        return [key for key in keys if _clear(self.keys / str(key))]

    def close(self) -> None:
        super().close()
        if self._lock:
            Path(self._lock.name).unlink(missing_ok=True)
            self._lock.close()


def _clear(path: Path) -> bool:
    """Remove a key's file, unless it is held."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()
    except BlockingIOError:
        return False
    except FileNotFoundError:
        pass
    return True


class SQLite:
    begin_write = "BEGIN IMMEDIATE"
    begin_read = "BEGIN"

    def __init__(self, folder: Path) -> None:
        self.name = str(folder)
        self.types: Mapping[str, str] = {
            "serial": "INTEGER PRIMARY KEY AUTOINCREMENT",
            "blob": "BLOB",
            "bytewise": "BINARY",
        }
        self.failures: tuple[type[Exception], ...] = (sqlite3.DatabaseError, OSError)
        self._folder = folder
        self._file = folder / "rollouts.db"

    def connect(self) -> Connection:
        # Session IDs are secrets, and the file holds them all.
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        connection = sqlite3.connect(
            self._file, timeout=30, isolation_level=None, check_same_thread=False, factory=_Connection
        )
        connection.keys = self._folder / "processes"
        if connection.execute("PRAGMA page_count").fetchone()[0] == 0:
            connection.execute("PRAGMA page_size = 8192")
            connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA wal_autocheckpoint = 500")
        connection.execute("PRAGMA secure_delete = OFF")
        connection.execute(f"PRAGMA journal_size_limit = {16 * 2**20}")
        return connection

    def reclaim(self, connection: Connection) -> bool:
        free: int = connection.execute("PRAGMA freelist_count").fetchone()[0]
        if not free:
            self._truncate(connection)
        deadline = time.monotonic() + _SECONDS_PER_RECLAIM
        # The pragma frees a page each time it is stepped, and Python steps a statement without columns only once.
        for _ in range(min(free, _PAGES_PER_RECLAIM)):
            connection.execute("PRAGMA incremental_vacuum(1)").fetchall()
            if time.monotonic() > deadline:
                break
        return free > 0

    def _truncate(self, connection: Connection) -> None:
        """The file shrinks only at a checkpoint, which an idle router would not reach for a long time."""
        (size,) = connection.execute(
            "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        ).fetchone()
        if self._file.stat().st_size > size + _SLACK:
            # A connection cannot make one inside its own transaction.
            with closing(self.connect()) as other:
                other.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def nearly_full(self) -> bool:
        return nearly_full(self._folder)
