"""A group's row. It is open, then ready, then taken or dropped by one batch, and never goes back."""

import secrets
import time
from typing import Literal, NamedTuple

from sessions.errors import Conflict, NotFound
from sessions.session import Session, Settings, State, new_session_id
from sessions.store import evals, queues
from sessions.store.backend import Connection
from sessions.store.statements import values
from sessions.training.filters import Cause
from sessions.training.orders import GroupOrder

GroupState = Literal["open", "ready", "batched", "dropped"]


class Created(NamedTuple):
    id: str
    session_ids: list[str]
    fresh: list[Session]
    """Its sessions, unless an earlier request made them."""


class Fate(NamedTuple):
    key: int
    queue_key: int
    group_id: str
    prompt_id: str | None
    size: int
    open: int
    created_at: float
    queue: str | None
    eval: str | None
    batch: str | None
    cause: Cause | None

    @property
    def state(self) -> GroupState:
        return "open" if self.open else "dropped" if self.cause else "ready" if self.batch is None else "batched"


def create(db: Connection, order: GroupOrder, settings: Settings, idempotency_key: str | None) -> Created:
    if idempotency_key and (earlier := _earlier(db, order, settings, idempotency_key)):
        return earlier
    queue = _queue_for(db, order)
    id, ids, now = "grp_" + secrets.token_hex(12), [new_session_id() for _ in range(order.size)], time.time()
    db.execute("UPDATE queues SET open = open + 1 WHERE key = ?", (queue,))
    [(key,)] = db.execute(
        """INSERT INTO groups (id, queue, prompt_id, size, open, created_at, idempotency_key)
           VALUES (?, ?, ?, ?, ?, ?, ?) RETURNING key""",
        (id, queue, order.prompt_id, order.size, order.size, now, idempotency_key),
    ).fetchall()
    db.execute(
        "INSERT INTO rosters (group_key, settings, session_ids) VALUES (?, ?, ?)",
        (key, settings.model_dump_json(exclude_defaults=True), " ".join(ids)),
    )
    (clock,) = db.execute("SELECT clock FROM service").fetchone()
    rows, parameters = values([(each, key, now, clock) for each in ids])
    insert = f"INSERT INTO sessions (id, group_key, created_at, active_at) {rows} RETURNING id, key"
    keys = dict(db.execute(insert, parameters).fetchall())
    fresh = [
        Session(key=keys[each], id=each, settings=settings, created_at=now, group_id=id, prompt_id=order.prompt_id)
        for each in ids
    ]
    return Created(id, ids, fresh)


def _queue_for(db: Connection, order: GroupOrder) -> int:
    if order.eval is not None:
        return evals.queue_with_room(db, order.eval)
    if order.evaluation:
        return queues.create(db, None)
    return queues.get(db, order.queue).key or queues.create(db, order.queue)


def _earlier(db: Connection, order: GroupOrder, settings: Settings, idempotency_key: str) -> Created | None:
    group = _find(db, "idempotency_key", idempotency_key)
    if group is None:
        # A group of a deleted queue may still hold the key.
        db.execute("UPDATE groups SET idempotency_key = NULL WHERE idempotency_key = ?", (idempotency_key,))
        return None
    roster = db.execute("SELECT settings, session_ids FROM rosters WHERE group_key = ?", (group.key,)).fetchone()
    if roster is None:
        raise Conflict("This Idempotency-Key made a group that has been acknowledged.", code="idempotency_key_reused")
    asked = (order.size, order.prompt_id, None if settings.evaluation else order.queue, order.eval)
    stored = Settings.model_validate_json(roster[0])
    if asked != (group.size, group.prompt_id, group.queue, group.eval) or stored.model_dump() != settings.model_dump():
        raise Conflict("This Idempotency-Key was used with other settings.", code="idempotency_key_reused")
    return Created(group.group_id, roster[1].split(), [])


def _find(db: Connection, column: str, value: str) -> Fate | None:
    row = db.execute(
        f"""SELECT g.key, g.queue, g.id, g.prompt_id, g.size, g.open, g.created_at, q.name, e.name, b.name, g.cause
            FROM groups g JOIN queues q ON q.key = g.queue
            LEFT JOIN evals e ON e.queue = g.queue LEFT JOIN batches b ON b.key = g.batch
            WHERE g.{column} = ? AND q.deleted = 0""",
        (value,),
    ).fetchone()
    return Fate._make(row) if row else None


def get(db: Connection, id: str) -> Fate:
    if group := _find(db, "id", id):
        return group
    raise NotFound("No such group. Its queue or eval may have been deleted.", code="group_not_found")


def members(db: Connection, key: int) -> list[tuple[str, State, float | None, str | None]]:
    """The ID, state, reward and failure of each of its sessions that is still stored."""
    return db.execute(
        """SELECT id, state, reward, failure FROM sessions s
           LEFT JOIN rollouts r ON r.group_key = s.group_key AND r.session = s.key
           WHERE s.group_key = ? ORDER BY key""",
        (key,),
    ).fetchall()


def delete(db: Connection, id: str) -> None:
    group = get(db, id)
    if group.queue is not None or group.eval is not None:
        raise Conflict(
            "This group is freed with its batch, queue or eval. To give it up, delete its open sessions.",
            code="group_in_use",
        )
    queues.delete(db, group.queue_key)
