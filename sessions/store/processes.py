"""The processes that use the store, and the interruptions in which one of them may have lost a call without trace.

A process has a row, and its writing connection holds that row's key. So a row whose key nobody holds is that of a
process that died, hung or lost the store. That is an interruption, and so is a time in which no process takes
connections, as one that is draining does not. A process that joins others, or leaves in good order, causes none.
"""

import time

from sessions.store.backend import Connection
from sessions.store.statements import placeholders

ALL_DRAINING = "(SELECT MIN(draining) FROM processes) = 1"


def join(db: Connection, key: int) -> None:
    if not roll_call(db) or db.execute(f"SELECT {ALL_DRAINING}").fetchone()[0]:
        db.execute("UPDATE service SET interruptions = interruptions + 1, ticked_at = ?", (time.time(),))
    _enrol(db, key)


def rejoin(db: Connection, key: int, *, draining: bool) -> None:
    """The process had lost its connection, and with it perhaps the outcome of a commit."""
    _note_loss(db)
    _enrol(db, key)
    if draining:
        drain(db, key)


def drain(db: Connection, key: int) -> None:
    db.execute("UPDATE processes SET draining = 1 WHERE key = ?", (key,))


def leave(db: Connection, key: int) -> None:
    db.execute("DELETE FROM processes WHERE key = ?", (key,))


def roll_call(db: Connection) -> list[int]:
    """Strike out the processes that were lost, and give the keys of the rest."""
    keys = [key for (key,) in db.execute("SELECT key FROM processes").fetchall()]
    if lost := db.unheld(keys):
        db.execute(f"DELETE FROM processes WHERE key IN ({placeholders(lost)})", lost)
        _note_loss(db)
    return [key for key in keys if key not in lost]


def _enrol(db: Connection, key: int) -> None:
    db.hold(key)
    db.execute("INSERT INTO processes (key) VALUES (?) ON CONFLICT DO NOTHING", (key,))


def _note_loss(db: Connection) -> None:
    db.execute("UPDATE service SET interruptions = interruptions + 1, lost_at = ?", (time.time(),))
