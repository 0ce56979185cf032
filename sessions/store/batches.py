"""A batch's row, and its samples. A name gives the same batch until its queue is deleted."""

import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from sessions.errors import Conflict, NotFound
from sessions.samples import Layout, Sample, lay_out, padding_from
from sessions.store import layouts, rollouts, sessions
from sessions.store.backend import Connection
from sessions.store.statements import Item, placeholders, slices
from sessions.training.advantages import trained
from sessions.training.filters import Cause
from sessions.training.metrics import Metrics
from sessions.training.orders import BatchRules
from sessions.training.shares import share

_SELECT = """SELECT b.key, b.name, queue, version, created_at, last_group, last_arrival, settled, acknowledged,
                    rules, metrics
             FROM batches b JOIN queues q ON q.key = b.queue WHERE deleted = 0"""
_GROUPS_PER_QUERY = 8
_SESSIONS_PER_QUERY = 32


class Batch(NamedTuple):
    key: int
    name: str
    queue: int
    version: int
    """The current version when it was cut."""
    created_at: float
    last_group: int
    last_arrival: int
    """It took or dropped each waiting group up to `last_group` that had become ready by this arrival."""
    settled: int
    """Whether all those groups' rows say so yet."""
    acknowledged: int
    rules: BatchRules
    metrics: Metrics


def _batch(row: Any) -> Batch:
    return Batch._make((*row[:-2], BatchRules.model_validate_json(row[-2]), msgspec.json.decode(row[-1])))


def _first(db: Connection, condition: str, *parameters: object) -> Batch | None:
    row = db.execute(f"{_SELECT} AND {condition} LIMIT 1", parameters).fetchone()
    return _batch(row) if row else None


def find(db: Connection, name: str) -> Batch | None:
    return _first(db, "b.name = ?", name)


def latest(db: Connection, queue: int) -> Batch | None:
    return _first(db, "queue = ? ORDER BY b.key DESC", queue)


def unsettled(db: Connection, queue: int | None) -> Batch | None:
    return _first(db, "settled = 0") if queue is None else _first(db, "settled = 0 AND queue = ?", queue)


def get(db: Connection, name: str) -> Batch:
    if batch := find(db, name):
        return batch
    raise NotFound(f"No batch is named {name!r}. Cut it with PUT /batches/{{name}}.", code="batch_not_found")


def again(db: Connection, batch: Batch) -> Batch:
    """A batch as it is now."""
    if found := _first(db, "b.key = ?", batch.key):
        return found
    raise Conflict(f"The queue of the batch {batch.name!r} was deleted meanwhile.", code="samples_deleted")


def page(db: Connection, queue: int | None, after: int, limit: int, *, newest_first: bool) -> list[Batch]:
    condition, parameters = ("", []) if queue is None else ("AND queue = ?", [queue])
    order = "b.key < ? ORDER BY b.key DESC" if newest_first else "b.key > ? ORDER BY b.key"
    start = after or (2**63 - 1 if newest_first else 0)
    return [
        _batch(row) for row in db.execute(f"{_SELECT} {condition} AND {order} LIMIT ?", (*parameters, start, limit))
    ]


def groups(db: Connection, batch: Batch) -> list[tuple[str, str | None, Cause | None]]:
    """The ID, prompt and cause of each group that a settled batch took or dropped."""
    return db.execute("SELECT id, prompt_id, cause FROM groups WHERE batch = ? ORDER BY key", (batch.key,)).fetchall()


def check_unacknowledged(batch: Batch) -> None:
    if batch.acknowledged:
        raise Conflict(
            f"The batch {batch.name!r} was acknowledged, and its samples are gone. Use a new name, or delete its "
            "queue to free the names.",
            code="batch_acknowledged",
        )


def acknowledge(db: Connection, key: int) -> None:
    db.execute("UPDATE batches SET acknowledged = 1, freed_to = 0 WHERE key = ? AND acknowledged = 0", (key,))


class _Source(NamedTuple):
    session: int
    advantage: float
    layout: Layout


def samples(db: Connection, batch: Batch, rank: int, world_size: int) -> list[Sample]:
    """One rank's share of a settled batch: by group, then by session, then oldest leaf first, then the padding."""
    check_unacknowledged(batch)
    sources = _sources(db, batch)
    leaves = [(source, index) for source in sources for index in range(len(source.layout.leaves))]
    sizes = [source.layout.leaves[index].size for source, index in leaves]
    places, padding = share(sizes, rank, world_size)
    if padding:
        places.append(sizes.index(min(sizes)))
    laid_out = _lay_out(db, list({leaves[place][0].session: leaves[place][0] for place in places}.values()))
    found = [laid_out[source.session][index] for source, index in map(leaves.__getitem__, places)]
    return found[:-1] + [padding_from(found[-1])] * padding if padding else found


def _sources(db: Connection, batch: Batch) -> list[_Source]:
    usable = db.execute("SELECT key, size FROM groups WHERE batch = ? AND cause IS NULL ORDER BY key", (batch.key,))
    sources = []
    for some in _unhurried(slices(usable.fetchall(), _GROUPS_PER_QUERY)):
        keys = [key for key, _ in some]
        rows = db.execute(f"SELECT session, layout FROM rollouts WHERE group_key IN ({placeholders(keys)})", keys)
        found = {session: layouts.decode(layout) for session, layout in rows}
        for group in rollouts.read(db, some):
            sources += [
                _Source(rollout.session, advantage, found[rollout.session])
                for rollout, advantage in trained(group, batch.rules)
            ]
    return sources


def _lay_out(db: Connection, sources: list[_Source]) -> dict[int, list[Sample]]:
    found = {}
    for some in _unhurried(slices(sources, _SESSIONS_PER_QUERY)):
        owners = {session.key: session for session in sessions.with_keys(db, [source.session for source in some])}
        for key, advantage, layout in some:
            found[key] = lay_out(owners[key], layout, advantage)
    return found


def _unhurried(steps: Iterable[Item]) -> Iterator[Item]:
    """Rests as long as each step took. A thread that never lets go of the interpreter slows every turn severalfold."""
    for step in steps:
        start = time.thread_time()
        yield step
        time.sleep(time.thread_time() - start)
