"""Freeing what was acknowledged or deleted, in steps so short that no turn waits long for its commit.

What is left to do is in the store, so it goes on after a restart, in any process. Sessions go first, so that they
are soon out of sight, and leave their turns behind as orphans.
"""

from collections.abc import Sequence
from itertools import accumulate

from sessions.samples import CAPTURES
from sessions.store import receipts, sessions
from sessions.store.backend import Connection
from sessions.store.statements import placeholders

SESSIONS_PER_STEP = 64
_GROUPS_PER_STEP = 64
_ROWS_PER_STEP = 128
_BYTES_PER_STEP = 2**20
_TURN_BYTES = " + ".join(
    f"COALESCE(LENGTH({name}), 0)" for name in ("logprobs", "tokens", "mask_sizes", "exchange", "mask_ids", *CAPTURES)
)


def free_groups(db: Connection) -> list[str] | None:
    """One step. Gives the IDs of the open sessions that it deleted, or None if there was nothing to do."""
    if queue := db.execute("SELECT key FROM queues WHERE deleted = 1 LIMIT 1").fetchone():
        return _free_queue(db, queue[0])
    if batch := db.execute("SELECT key, freed_to FROM batches WHERE freed_to IS NOT NULL LIMIT 1").fetchone():
        _free_batch(db, *batch)
        return []
    return None


def _free_batch(db: Connection, batch: int, freed_to: int) -> None:
    groups = _group_keys(db, "batch = ? AND key > ? ORDER BY key", batch, freed_to)
    if not groups:
        db.execute("UPDATE batches SET freed_to = NULL WHERE key = ?", (batch,))
    elif _empty(db, groups)[0]:
        db.execute("UPDATE batches SET freed_to = ? WHERE key = ?", (groups[-1], batch))


def _free_queue(db: Connection, queue: int) -> list[str]:
    # Open groups first, since their sessions keep the engines busy.
    if groups := _group_keys(db, "queue = ? AND arrival IS NULL", queue) or _group_keys(db, "queue = ?", queue):
        emptied, were_open = _empty(db, groups)
        if emptied:
            db.execute(f"DELETE FROM groups WHERE key IN ({placeholders(groups)})", groups)
        return were_open
    for table in ("batches", "census"):
        some = f"SELECT key FROM {table} WHERE queue = ? LIMIT ?"
        if db.execute(f"DELETE FROM {table} WHERE key IN ({some}) RETURNING key", (queue, _ROWS_PER_STEP)).fetchall():
            return []
    db.execute("DELETE FROM queues WHERE key = ?", (queue,))
    return []


def _group_keys(db: Connection, condition: str, *parameters: int) -> list[int]:
    rows = db.execute(f"SELECT key FROM groups WHERE {condition} LIMIT ?", (*parameters, _GROUPS_PER_STEP))
    return [key for (key,) in rows.fetchall()]


def _empty(db: Connection, groups: Sequence[int]) -> tuple[bool, list[str]]:
    """Delete some of the groups' sessions. Gives whether none is left, and the IDs of those that were open."""
    members = sessions.in_groups(db, groups, SESSIONS_PER_STEP)
    if members:
        receipts.issue(db, [session for session in members if session.state != "open"])
        keys = [session.key for session in members]
        db.execute(
            f"DELETE FROM rollouts WHERE group_key IN ({placeholders(groups)}) AND session IN ({placeholders(keys)})",
            (*groups, *keys),
        )
        sessions.remove(db, keys)
    if emptied := len(members) < SESSIONS_PER_STEP:
        db.execute(f"DELETE FROM rosters WHERE group_key IN ({placeholders(groups)})", groups)
    return emptied, [session.id for session in members if session.state == "open"]


def free_turns(db: Connection) -> bool:
    """One step. True if there may be more to do."""
    rows = db.execute("SELECT session FROM orphans ORDER BY session LIMIT ?", (SESSIONS_PER_STEP,)).fetchall()
    if not (keys := [key for (key,) in rows]):
        return False
    turns = db.execute(
        f"""SELECT session, number, {_TURN_BYTES} FROM turns WHERE session IN ({placeholders(keys)})
            ORDER BY session, number LIMIT ?""",
        (*keys, _ROWS_PER_STEP),
    ).fetchall()
    if turns:
        count = sum(total <= _BYTES_PER_STEP for total in accumulate(size for _, _, size in turns))
        last, number, _ = turns[max(count, 1) - 1]
        db.execute("DELETE FROM turns WHERE session = ? AND number <= ?", (last, number))
        keys = [key for key in keys if key < last]
    if keys:
        for table in ("turns", "orphans"):
            db.execute(f"DELETE FROM {table} WHERE session IN ({placeholders(keys)})", keys)
    return True
