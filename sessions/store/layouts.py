"""A session's layout, from its turn rows. No array is read."""

from collections.abc import Sequence

import msgspec
import numpy as np

from sessions.samples import SHAPE, Capture, Layout, Leaf
from sessions.store.backend import Connection
from sessions.store.statements import placeholders, slices
from sessions.turns import FinishReason

_SELECT = f"""SELECT parent, truncated, captures, context_size + sampled_size, {", ".join(SHAPE.names or ())}
              FROM turns WHERE session = ? ORDER BY number"""


class _Ending(msgspec.Struct):
    finish_reason: FinishReason


_decode_ending = msgspec.json.Decoder(_Ending).decode
_decode_captures = msgspec.json.Decoder(dict[str, Capture]).decode
encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(Layout).decode


def read(db: Connection, session: int) -> Layout:
    rows = db.execute(_SELECT, (session,)).fetchall()
    parents = [row[0] for row in rows]
    paths: dict[int | None, tuple[int, bool]] = {None: (0, False)}
    for number, row in enumerate(rows):
        size, truncated = paths[row[0]]
        paths[number] = size + row[3], truncated or bool(row[1])
    leaves = sorted(set(range(len(rows))).difference(parents))
    reasons = _finish_reasons(db, session, leaves)
    return Layout(
        shapes=np.array([row[4:] for row in rows], SHAPE).tobytes(),
        parents=parents,
        leaves=[Leaf(number, *paths[number], reasons[number]) for number in leaves],
        captures=[_decode_captures(kind) for kind in {row[2] for row in rows} if kind],
    )


def _finish_reasons(db: Connection, session: int, numbers: Sequence[int]) -> dict[int, FinishReason]:
    return {
        number: _decode_ending(exchange).finish_reason
        for some in slices(numbers, 64)
        for number, exchange in db.execute(
            f"SELECT number, exchange FROM turns WHERE session = ? AND number IN ({placeholders(some)})",
            (session, *some),
        )
    }
