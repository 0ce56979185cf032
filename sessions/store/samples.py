"""Reading what samples are made of, one array at a time."""

from collections.abc import Sequence

from sessions.errors import Conflict
from sessions.samples import Blobs, Sample, Shape, lay_out, stored_turns
from sessions.store import sessions
from sessions.store.backend import Connection, marks


def shapes(db: Connection, keys: Sequence[int]) -> dict[int, list[Shape]]:
    found: dict[int, list[Shape]] = {key: [] for key in keys}
    query = f"SELECT {', '.join(Shape._fields)} FROM turns WHERE session IN ({marks(keys)}) ORDER BY session, number"
    for row in db.execute(query, keys).fetchall():
        found[row[0]].append(Shape._make(row))
    return found


def of_session(db: Connection, id: str) -> list[Sample]:
    session = sessions.get(db, id)
    return lay_out(session, shapes(db, [session.key])[session.key])


def blobs(db: Connection, name: str, samples: Sequence[Sample]) -> Blobs:
    """The stored array `name` of each turn that the samples need it of."""
    needed = {turn[:2] for sample in samples for turn in stored_turns(name, sample)}
    if not needed:
        return {}
    keys, numbers = list({key for key, _ in needed}), list({number for _, number in needed})
    rows = db.execute(
        f"SELECT session, number, {name} FROM turns WHERE session IN ({marks(keys)}) AND number IN ({marks(numbers)})",
        keys + numbers,
    )
    found = {(key, number): blob for key, number, blob in rows.fetchall() if blob is not None}
    if not needed <= found.keys():
        raise Conflict("These samples were deleted while they were being read.", code="samples_deleted")
    return found
