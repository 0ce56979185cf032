"""An eval's row. Its results only grow until it is complete, and never change after that."""

import time
from typing import Any, NamedTuple

import msgspec

from sessions.errors import Conflict, NotFound
from sessions.store import queues, rollouts
from sessions.store.backend import Connection
from sessions.training.metrics import Metrics, Seen, before_filters, pass_rates
from sessions.training.orders import EvalOrder

_SELECT = """SELECT e.queue, e.name, step, expected, max_reward, created_at, COALESCE(closed_with, arrivals),
                    COALESCE(open, 0), closed_with IS NOT NULL, q.key IS NULL, metrics
             FROM evals e LEFT JOIN queues q ON q.key = e.queue AND deleted = 0"""


class Eval(NamedTuple):
    key: int
    """That of its queue."""
    name: str
    step: int
    expected: int
    max_reward: float
    created_at: float
    finished: int
    open: int
    closed: bool
    deleted: bool
    final_metrics: str | None

    @property
    def complete(self) -> bool:
        return self.closed or self.finished == self.expected


def _eval(row: Any) -> Eval:
    return Eval._make((*row[:-3], bool(row[-3]), bool(row[-2]), row[-1]))


def _find(db: Connection, name: str) -> Eval | None:
    row = db.execute(f"{_SELECT} WHERE e.name = ?", (name,)).fetchone()
    return _eval(row) if row else None


def get(db: Connection, name: str) -> Eval:
    if found := _find(db, name):
        return found
    raise NotFound(f"No eval is named {name!r}. Open it with PUT /evals/{{name}}.", code="eval_not_found")


def page(db: Connection, after: int, limit: int) -> list[Eval]:
    return [_eval(row) for row in db.execute(f"{_SELECT} WHERE queue > ? ORDER BY queue LIMIT ?", (after, limit))]


def create(db: Connection, name: str, order: EvalOrder) -> Eval:
    earlier = _find(db, name)
    if earlier is None or earlier.deleted:
        db.execute("DELETE FROM evals WHERE name = ?", (name,))
        db.execute(
            "INSERT INTO evals (queue, name, step, expected, max_reward, created_at) VALUES (?, ?, ?, ?, ?, ?)",
            (queues.create(db, None), name, order.step, order.groups, order.max_reward, time.time()),
        )
    elif (earlier.step, earlier.expected, earlier.max_reward) != (order.step, order.groups, order.max_reward):
        raise Conflict(
            f"The eval {name!r} has step {earlier.step}, groups {earlier.expected} and max_reward "
            f"{earlier.max_reward:g}. Use another name, or delete it first.",
            code="eval_exists",
        )
    return get(db, name)


def queue_with_room(db: Connection, name: str) -> int:
    found = get(db, name)
    if found.finished + found.open >= found.expected and not found.closed:
        raise Conflict(f"The eval {name!r} has all of its {found.expected} groups.", code="eval_full", param="eval")
    if found.closed:
        raise Conflict(f"The eval {name!r} is closed, and takes no more groups.", code="eval_closed", param="eval")
    return found.key


def close(db: Connection, name: str) -> Eval:
    found = get(db, name)
    db.execute("UPDATE evals SET closed_with = ? WHERE queue = ?", (found.finished, found.key))
    return found._replace(closed=True)


def metrics(db: Connection, found: Eval) -> Metrics:
    if found.final_metrics is not None:
        return msgspec.json.decode(found.final_metrics, type=Metrics)
    groups = db.execute("SELECT key, size FROM groups WHERE queue = ? AND arrival <= ?", (found.key, found.finished))
    seen = Seen(rollouts.read(db, groups.fetchall()), found.max_reward)
    return before_filters(seen) | pass_rates(seen)


def keep(db: Connection, key: int, final: Metrics) -> None:
    """Store a complete eval's metrics, which then outlive its groups."""
    text = msgspec.json.encode(final).decode()
    db.execute("UPDATE evals SET metrics = ? WHERE queue = ? AND metrics IS NULL", (text, key))
