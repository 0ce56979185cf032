"""What a collector has drawn, on disk. A prompt is written down before its group exists, and struck out after it ends.

So a crash may run a prompt twice, but never skips one.
"""

import os
import sqlite3
from typing import NamedTuple

from router.client.errors import Invalid

_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS draws (position INTEGER PRIMARY KEY, prompt_id TEXT NOT NULL, group_id TEXT, done INTEGER);
CREATE TABLE IF NOT EXISTS streaks (prompt_id TEXT PRIMARY KEY, solved INTEGER NOT NULL);
"""


class Entry(NamedTuple):
    prompt_id: str
    group_id: str | None
    done: bool


class Journal:
    """With no path it is in memory."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        try:
            self._db = sqlite3.connect(path or ":memory:", timeout=0, isolation_level=None)
        except sqlite3.Error as error:
            raise Invalid(f"The state file {path} cannot be opened: {error}.", param="state") from None
        try:
            self._db.executescript(_SCHEMA)
        except sqlite3.Error as error:
            self._db.close()
            cause = "another collector is using it" if error.sqlite_errorname == "SQLITE_BUSY" else error
            raise Invalid(f"The state file {path} cannot be used: {cause}.", param="state") from None

    def close(self) -> None:
        self._db.close()

    def entries(self) -> dict[int, Entry]:
        """By position: each draw that is not done, and the latest one, which says how far the prompts were read."""
        return {row[0]: Entry(*row[1:]) for row in self._db.execute("SELECT * FROM draws ORDER BY position")}

    def note(self, position: int, entry: Entry) -> None:
        self._db.execute("REPLACE INTO draws VALUES (?, ?, ?, ?)", (position, *entry))
        if entry.done:
            self._db.execute("DELETE FROM draws WHERE done AND position < (SELECT MAX(position) FROM draws)")

    def streaks(self) -> dict[str, int]:
        """How many of each prompt's latest groups in a row were wholly solved."""
        return dict(self._db.execute("SELECT prompt_id, solved FROM streaks"))

    def note_streak(self, prompt_id: str, solved: int) -> None:
        self._db.execute("REPLACE INTO streaks VALUES (?, ?)", (prompt_id, solved))
