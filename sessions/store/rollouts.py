"""What the end of a session means for its group. A rollout is summed up then, so that a cut reads no turn."""

from collections.abc import Iterable, Iterator
from itertools import islice

import msgspec
import numpy as np

from sessions.samples import SHAPE
from sessions.session import Session
from sessions.store import layouts, queues
from sessions.store.backend import Connection
from sessions.store.statements import placeholders
from sessions.training.filters import Standing
from sessions.training.groups import Group, Rollout

_COLUMNS = ", ".join(Rollout._fields)
_GROUPS_PER_QUERY = 32


def note_end(db: Connection, session: Session) -> None:
    """A member has left the state `open`, or was deleted in it. The last one makes its group ready."""
    [(key, queue, size, still_open)] = db.execute(
        "UPDATE groups SET open = open - 1 WHERE id = ? RETURNING key, queue, size, open", (session.group_id,)
    ).fetchall()
    if session.reward is not None:
        _sum_up(db, key, session, session.reward)
    if not still_open:
        [group] = read(db, [(key, size)])
        standing = Standing.of(group)
        db.execute(
            f"UPDATE groups SET (arrival, {queues.STANDING}) = (?, {placeholders(standing)}) WHERE key = ?",
            (queues.note_ready(db, queue, standing), *standing, key),
        )


def _sum_up(db: Connection, group: int, session: Session, reward: float) -> None:
    layout = layouts.read(db, session.key)
    shapes = np.frombuffer(layout.shapes, SHAPE)
    components = session.outcome and session.outcome.components
    (mask_capped,) = db.execute("SELECT SUM(mask_capped) FROM turns WHERE session = ?", (session.key,)).fetchone()
    rollout = Rollout(
        session=session.key,
        reward=reward,
        truncated=int(session.last_call == "overflow" or any(leaf.truncated for leaf in layout.leaves)),
        length=sum(shapes["sampled_size"].tolist()),
        mask_capped=mask_capped,
        oldest_version=min(shapes["oldest_version"].tolist()),
        newest_version=max(shapes["newest_version"].tolist()),
        components=msgspec.json.encode(components).decode() if components else None,
    )
    db.execute(
        f"INSERT INTO rollouts (group_key, {_COLUMNS}, layout) VALUES (?, {placeholders(rollout)}, ?)",
        (group, *rollout, layouts.encode(layout)),
    )


def read(db: Connection, groups: Iterable[tuple[int, int]]) -> Iterator[Group]:
    """The ready groups with these keys and sizes, in that order, a few at a time."""
    remaining = iter(groups)
    while sizes := dict(islice(remaining, _GROUPS_PER_QUERY)):
        found: dict[int, list[Rollout]] = {key: [] for key in sizes}
        keys = list(sizes)
        query = f"SELECT group_key, {_COLUMNS} FROM rollouts WHERE group_key IN ({placeholders(keys)})"
        for row in db.execute(query, keys):
            found[row[0]].append(Rollout._make(row[1:]))
        yield from (Group(size, sorted(found[key])) for key, size in sizes.items())
