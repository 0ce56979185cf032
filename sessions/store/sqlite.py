"""SQLite, set up so that a commit that has returned is on disk."""

import shutil
import sqlite3
from collections.abc import Mapping
from pathlib import Path

from sessions.store.backend import Connection

RESERVE = 512 * 2**20
_PAGES_PER_RECLAIM = 512


class SQLite:
    begin_write = "BEGIN IMMEDIATE"
    begin_read = "BEGIN"

    def __init__(self, folder: Path) -> None:
        self.name = str(folder)
        self.types: Mapping[str, str] = {"serial": "INTEGER PRIMARY KEY AUTOINCREMENT", "blob": "BLOB"}
        self.failures: tuple[type[Exception], ...] = (sqlite3.DatabaseError, OSError)
        self._folder = folder

    def connect(self) -> Connection:
        # Session IDs are secrets, and the file holds them all.
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        connection = sqlite3.connect(
            self._folder / "rollouts.db", timeout=30, isolation_level=None, check_same_thread=False
        )
        if connection.execute("PRAGMA page_count").fetchone()[0] == 0:
            connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA secure_delete = OFF")
        connection.execute(f"PRAGMA journal_size_limit = {16 * 2**20}")
        return connection

    def reclaim(self, connection: Connection) -> bool:
        free: int = connection.execute("PRAGMA freelist_count").fetchone()[0]
        # The pragma frees a page each time it is stepped, and Python steps a statement without columns only once.
        for _ in range(min(free, _PAGES_PER_RECLAIM)):
            connection.execute("PRAGMA incremental_vacuum(1)").fetchall()
        return free > _PAGES_PER_RECLAIM

    def nearly_full(self) -> bool:
        return shutil.disk_usage(self._folder).free < RESERVE
