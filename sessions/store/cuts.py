"""Cutting a batch. Each group enters at most one, and no write takes longer for there being many to drop.

A cut is planned in a read. One short write then stores the batch, if no other was cut from its queue meanwhile. That
row decides the fate of every group that the plan looked at, since a ready group never changes. Settling copies the
decision to the groups' rows a few at a time; any process can go on with it, and no cut is planned until it is done.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from sessions.store import batches, queues, rollouts
from sessions.store.backend import Connection
from sessions.store.queues import Queue
from sessions.store.statements import placeholders
from sessions.training.filters import CAUSES, Cause, Standing, cause_of, sort_out
from sessions.training.metrics import Metrics, Seen, before_filters, of_training
from sessions.training.orders import BatchRules

GROUPS_PER_STEP = 256
_WAITING = f"""SELECT key, size, {queues.STANDING} FROM groups
               WHERE queue = ? AND batch IS NULL AND arrival IS NOT NULL"""


class Plan(NamedTuple):
    queue: Queue
    rules: BatchRules
    version: int
    last_group: int
    metrics: Metrics


def plan(db: Connection, queue: Queue, rules: BatchRules, version: int) -> Plan | None:
    """None if the queue has too few usable groups, which its census shows without a look at any."""
    if queue.ready < rules.groups:
        return None
    if sort_out(queues.census(db, queue.key, varied_only=rules.drop_zero_variance), rules, version)[0] < rules.groups:
        return None
    looked_at, usable, drops = [], [], dict.fromkeys(CAUSES, 0)
    for key, size, standing in _waiting(db, queue.key):
        looked_at.append((key, size))
        if cause := cause_of(standing, rules, version):
            drops[cause] += 1
        else:
            usable.append((key, size))
            if len(usable) == rules.groups:
                break
    metrics = before_filters(Seen(rollouts.read(db, looked_at), rules.max_reward))
    metrics |= of_training(rollouts.read(db, usable), drops, rules, version, queue.episodes)
    return Plan(queue, rules, version, usable[-1][0], metrics)


def _waiting(db: Connection, queue: int) -> Iterator[tuple[int, int, Standing]]:
    query, after = f"{_WAITING} AND key > ? ORDER BY key LIMIT ?", 0
    while rows := db.execute(query, (queue, after, GROUPS_PER_STEP)).fetchall():
        yield from ((row[0], row[1], Standing._make(row[2:])) for row in rows)
        after = rows[-1][0]


def commit(db: Connection, name: str, cut: Plan, waited: float) -> None:
    """Does nothing if the plan is out of date, or the name has been taken."""
    queue = cut.queue
    if batches.find(db, name):
        return
    if not db.execute(
        "UPDATE queues SET cuts = cuts + 1, episodes = ? WHERE key = ? AND cuts = ? AND deleted = 0 RETURNING key",
        (cut.metrics["episodes"], queue.key, queue.cuts),
    ).fetchall():
        return
    # A batch of a deleted queue may still hold the name.
    db.execute("DELETE FROM batches WHERE name = ?", (name,))
    rules, metrics = cut.rules.model_dump_json(), msgspec.json.encode(cut.metrics | {"time/waited": waited}).decode()
    db.execute(
        """INSERT INTO batches (name, queue, version, created_at, last_group, last_arrival, rules, metrics)
           VALUES (?, ?, ?, ?, ?, ?, ?, ?)""",
        (name, queue.key, cut.version, time.time(), cut.last_group, queue.arrivals, rules, metrics),
    )
    settle(db, queue.key)


def settle(db: Connection, queue: int | None = None) -> bool:
    """One step for this queue's unsettled batch, or for any. True if there may be more to do."""
    batch = batches.unsettled(db, queue)
    if batch is None:
        return False
    rows = db.execute(
        # The sum keeps a planner from reading the queue by arrival, and sorting all of it.
        f"{_WAITING} AND key <= ? AND arrival + 0 <= ? ORDER BY key LIMIT ?",
        (batch.queue, batch.last_group, batch.last_arrival, GROUPS_PER_STEP),
    ).fetchall()
    by_cause: defaultdict[Cause | None, dict[int, Standing]] = defaultdict(dict)
    for row in rows:
        standing = Standing._make(row[2:])
        by_cause[cause_of(standing, batch.rules, batch.version)][row[0]] = standing
    for cause, standings in by_cause.items():
        keys = list(standings)
        db.execute(
            f"UPDATE groups SET batch = ?, cause = ? WHERE key IN ({placeholders(keys)})", (batch.key, cause, *keys)
        )
        queues.note_taken(db, batch.queue, cause, Counter(standings.values()))
    if rows[-1][0] == batch.last_group:
        db.execute("UPDATE batches SET settled = 1 WHERE key = ?", (batch.key,))
        return queue is None
    return True
