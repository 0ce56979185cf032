"""Reading what samples are made of, one array at a time."""

import numpy as np

from sessions.arrays import Array, Run
from sessions.errors import Conflict
from sessions.samples import Sample, lay_out
from sessions.store import layouts, sessions
from sessions.store.backend import Connection
from sessions.store.statements import slices, values

_SPANS_PER_QUERY = 256


def of_session(db: Connection, id: str) -> list[Sample]:
    session = sessions.get(db, id)
    return lay_out(session, layouts.read(db, session.key))


def read_array(db: Connection, array: Array, run: Run) -> np.ndarray:
    stored = array.stored(run)
    if not stored.any():
        return array.build(run, [])
    return array.build(run, _blobs(db, array.name, run.shapes["session"][stored], run.shapes["number"][stored]))


def _blobs(db: Connection, name: str, keys: np.ndarray, numbers: np.ndarray) -> list[bytes]:
    """The stored array of each of these turns. Turns that follow each other in a session are asked for as one span."""
    breaks = np.flatnonzero((keys[1:] != keys[:-1]) | (numbers[1:] != numbers[:-1] + 1))
    starts, ends = np.append(0, breaks + 1), np.append(breaks, len(keys) - 1)
    spans = np.array([keys[starts], numbers[starts], numbers[ends], starts - numbers[starts]]).T.tolist()
    found: dict[int, bytes] = {}
    for some in slices(spans, _SPANS_PER_QUERY):
        rows, parameters = values(some)
        query = f"""WITH spans (key, low, high, shift) AS ({rows})
                    SELECT shift + number, {name} FROM spans CROSS JOIN turns
                    WHERE session = key AND number BETWEEN low AND high"""
        found.update(db.execute(query, parameters).fetchall())
    if len(found) < len(keys):
        raise Conflict("These samples were deleted while they were being read.", code="samples_deleted")
    return [found[place] for place in range(len(keys))]
