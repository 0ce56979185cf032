"""Reads for a person who looks around. The database does the sifting, so that few rows ever reach Python."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, get_args

import numpy as np

from sessions.errors import NotFound
from sessions.session import Session, State
from sessions.store import sessions
from sessions.store.backend import Connection
from sessions.store.statements import placeholders, slices
from sessions.turns import Ints

Order = Literal["newest", "highest", "lowest"]

# A finished session's outcome begins `{"reward":NUMBER`. Databases share these text functions, but no JSON function.
_HEAD = "SUBSTR(outcome, 11, 32)"
_NUMBER = f"SUBSTR(outcome, 11, LENGTH({_HEAD}) - LENGTH(LTRIM({_HEAD}, '+-.0123456789e')))"
_REWARD = f"CASE WHEN state = 'finished' THEN CAST({_NUMBER} AS DOUBLE PRECISION) END"
_ORDERS = {"newest": "key DESC", "highest": f"{_REWARD} DESC, key DESC", "lowest": f"{_REWARD}, key DESC"}
_ID_BYTES = np.dtype(np.int32).itemsize
FAILURE_LENGTH = 200


class Search(NamedTuple):
    state: State | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    queue: str | None = None
    group: str | None = None
    id_prefix: str | None = None
    up_to: int | None = None
    """The highest key, which keeps pages in place while sessions are created."""
    order: Order = "newest"


def search(db: Connection, wanted: Search, offset: int, limit: int) -> list[Session]:
    # A bound goes in as text, so that it is rounded just as the rewards are.
    tests: dict[str, object] = {
        "state = ?": wanted.state,
        "? = state": None if wanted.order == "newest" else "finished",
        f"{_REWARD} >= CAST(? AS DOUBLE PRECISION)": _text(wanted.min_reward),
        f"{_REWARD} <= CAST(? AS DOUBLE PRECISION)": _text(wanted.max_reward),
        "group_key IN (SELECT g.key FROM groups g JOIN queues q ON q.key = g.queue WHERE name = ?)": wanted.queue,
        "group_key = (SELECT key FROM groups WHERE id = ?)": wanted.group,
        "id >= ?": wanted.id_prefix,
        "id < ?": wanted.id_prefix and f"{wanted.id_prefix}z",
        "key <= ?": wanted.up_to,
    }
    given = {test: value for test, value in tests.items() if value is not None}
    query = f"SELECT key FROM sessions WHERE {' AND '.join(given) or 'TRUE'} ORDER BY {_ORDERS[wanted.order]}"
    keys = [key for (key,) in db.execute(f"{query} LIMIT ? OFFSET ?", (*given.values(), limit, offset)).fetchall()]
    return sorted(sessions.with_keys(db, keys), key=lambda session: keys.index(session.key)) if keys else []


def _text(number: float | None) -> str | None:
    return None if number is None else repr(number)


def newest_key(db: Connection) -> int:
    key: int = db.execute("SELECT COALESCE(MAX(key), 0) FROM sessions").fetchone()[0]
    return key


def with_key(db: Connection, key: int) -> Session:
    if found := sessions.with_keys(db, [key]):
        return found[0]
    raise NotFound(
        "This session is not stored. A session is freed when its batch is acknowledged, or when it, its queue or its "
        "eval is deleted.",
        code="session_not_found",
    )


def count_by_state(db: Connection) -> dict[State, int]:
    query = "SELECT COUNT(*) FROM sessions WHERE state = ?"
    return {state: db.execute(query, (state,)).fetchone()[0] for state in get_args(State)}


def latest_endings(db: Connection, count: int) -> dict[str | None, int]:
    """How the latest sessions ended, freed ones too, most common first: with which failure, or with None."""
    # A receipt is dated by the service's own clock.
    rows = db.execute(
        f"""WITH stored AS (SELECT failure, finished_at + (SELECT clock - ticked_at FROM service) AS ended
                            FROM sessions WHERE state <> 'open' ORDER BY key DESC LIMIT ?),
                 freed AS (SELECT failure, issued_at AS ended FROM receipts ORDER BY issued_at DESC LIMIT ?),
                 latest AS (SELECT * FROM stored UNION ALL SELECT * FROM freed ORDER BY ended DESC LIMIT ?)
            SELECT SUBSTR(failure, 1, {FAILURE_LENGTH}), COUNT(*) FROM latest GROUP BY 1 ORDER BY 2 DESC, 1""",
        (count,) * 3,
    )
    return dict(rows.fetchall())


def newest_queues(db: Connection, limit: int) -> list[str]:
    rows = db.execute("SELECT name FROM queues WHERE name IS NOT NULL ORDER BY key DESC LIMIT ?", (limit,))
    return [name for (name,) in rows.fetchall()]


def batch_metrics(db: Connection, queue: int, after: int, limit: int) -> list[tuple[int, str, str]]:
    """The key, name and metrics of each batch. The metrics stay JSON text."""
    query = "SELECT key, name, metrics FROM batches WHERE queue = ? AND key > ? ORDER BY key LIMIT ?"
    return db.execute(query, (queue, after, limit)).fetchall()


def outline(db: Connection, session: int) -> Iterator[tuple[int, int | None, int, bytes]]:
    """The number, parent, sampled size and exchange of each turn, one at a time."""
    query = "SELECT number, parent, sampled_size, exchange FROM turns WHERE session = ? ORDER BY number"
    return iter(db.execute(query, (session,)))


def exchanges(db: Connection, session: int, numbers: Sequence[int]) -> Iterator[bytes]:
    """`numbers` rise, as they do along a branch."""
    for some in slices(numbers, 256):
        query = f"SELECT exchange FROM turns WHERE session = ? AND number IN ({placeholders(some)}) ORDER BY number"
        yield from (exchange for (exchange,) in db.execute(query, (session, *some)))


def mask(db: Connection, session: int, turn: int, place: int, limit: int) -> Ints:
    """The first IDs in the mask of a turn's sampled token."""
    where = "FROM turns WHERE session = ? AND number = ?"
    row = db.execute(f"SELECT mask_sizes {where}", (session, turn)).fetchone()
    sizes = np.frombuffer((row and row[0]) or b"", np.int32)
    if place >= len(sizes):
        raise NotFound("No mask is stored for this token. Its session may have been freed.", code="mask_not_found")
    start, length = int(sizes[:place].sum()) * _ID_BYTES + 1, min(int(sizes[place]), limit) * _ID_BYTES
    query = f"SELECT SUBSTR(mask_ids, CAST(? AS INTEGER), CAST(? AS INTEGER)) {where}"
    (ids,) = db.execute(query, (start, length, session, turn)).fetchone()
    return np.frombuffer(ids, np.int32)
