"""A queue's row, and its census: how many of its waiting groups have each standing. Both change with its groups.

Every group is in a queue. An eval, and a group of evaluation sessions outside one, have a queue with no name to
themselves, which no batch can reach. Deleting a queue only takes its name and marks it; `freeing` does the rest.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from sessions.store.backend import Connection
from sessions.store.statements import placeholders
from sessions.training.filters import CAUSES, Cause, Drops, Standing

STANDING = ", ".join(Standing._fields)
_SAME_STANDING = " AND ".join(f"{field} = ?" for field in ("queue", *Standing._fields))
_SELECT = f"""SELECT key, name, open, ready, arrivals, trained, cuts, episodes,
              {", ".join(f"dropped_{cause}" for cause in CAUSES)} FROM queues"""


class Queue(NamedTuple):
    key: int
    name: str
    open: int
    ready: int
    """Groups whose sessions have all ended, and that no batch has taken or dropped."""
    arrivals: int
    """How many groups have ever become ready. Each has its place in that order."""
    trained: int
    cuts: int
    episodes: int
    dropped: Drops


def _queue(row: Any) -> Queue:
    return Queue._make((*row[: -len(CAUSES)], dict(zip(CAUSES, row[-len(CAUSES) :], strict=True))))


def get(db: Connection, name: str) -> Queue:
    """One that has no groups yet is empty, and has a key that names no row."""
    row = db.execute(f"{_SELECT} WHERE name = ?", (name,)).fetchone()
    return _queue(row) if row else Queue(0, name, 0, 0, 0, 0, 0, 0, dict.fromkeys(CAUSES, 0))


def page(db: Connection, after: int, limit: int) -> list[Queue]:
    rows = db.execute(f"{_SELECT} WHERE name IS NOT NULL AND key > ? ORDER BY key LIMIT ?", (after, limit))
    return [_queue(row) for row in rows.fetchall()]


def create(db: Connection, name: str | None) -> int:
    key: int = db.execute("INSERT INTO queues (name) VALUES (?) RETURNING key", (name,)).fetchall()[0][0]
    return key


def delete(db: Connection, key: int) -> None:
    db.execute("UPDATE queues SET name = NULL, deleted = 1 WHERE key = ?", (key,))


def reset(db: Connection, name: str) -> None:
    delete(db, get(db, name).key)


def note_ready(db: Connection, key: int, standing: Standing) -> int:
    """Count a group that has become ready, and give its place among the arrivals."""
    db.execute(
        f"""INSERT INTO census (queue, {STANDING}, count) VALUES (?, {placeholders(standing)}, 1)
            ON CONFLICT (queue, {STANDING}) DO UPDATE SET count = census.count + 1""",
        (key, *standing),
    )
    arrival: int = db.execute(
        """UPDATE queues SET open = open - 1, ready = ready + 1, arrivals = arrivals + 1
           WHERE key = ? RETURNING arrivals""",
        (key,),
    ).fetchall()[0][0]
    return arrival


def note_taken(db: Connection, key: int, cause: Cause | None, standings: Mapping[Standing, int]) -> None:
    """Count groups that a batch has taken, or dropped for `cause`."""
    for standing, count in standings.items():
        db.execute(f"UPDATE census SET count = count - ? WHERE {_SAME_STANDING}", (count, key, *standing))
        db.execute(f"DELETE FROM census WHERE count = 0 AND {_SAME_STANDING}", (key, *standing))
    column, total = f"dropped_{cause}" if cause else "trained", sum(standings.values())
    db.execute(f"UPDATE queues SET ready = ready - ?, {column} = {column} + ? WHERE key = ?", (total, total, key))


def census(db: Connection, key: int, *, varied_only: bool = False) -> Iterable[tuple[Standing, int]]:
    rows = db.execute(f"SELECT count, {STANDING} FROM census WHERE queue = ? AND varied >= ?", (key, int(varied_only)))
    return ((Standing._make(row[1:]), row[0]) for row in rows)


def current_version(db: Connection, seen: int) -> int:
    """`seen` is the highest that this process knows of, which the store may not have been told yet."""
    stored: int = db.execute("SELECT version FROM service").fetchone()[0]
    return max(seen, stored)
