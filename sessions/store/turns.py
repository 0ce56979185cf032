"""A turn's row. It is written once, and only while its session is open. Arrays are stored little-endian."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from sessions.samples import CAPTURES, Capture
from sessions.session import Session
from sessions.store import sessions
from sessions.store.backend import Connection
from sessions.store.statements import placeholders, slices, values
from sessions.turns import Exchange, Ints, Trace, Turn

_encode_exchange = msgspec.json.Encoder().encode
_decode_exchange = msgspec.json.Decoder(Exchange).decode


class Row(NamedTuple):
    parent: int | None
    context_size: int
    sampled_size: int
    temperature: float
    truncated: int
    oldest_version: int
    newest_version: int
    mask_total: int
    mask_capped: int
    captures: str | None
    versions: bytes | None
    logprobs: bytes
    tokens: bytes
    mask_sizes: bytes | None
    exchange: bytes
    mask_ids: bytes | None
    routed_experts: bytes | None
    indexer_topk: bytes | None


_ROWS_PER_INSERT = 32
_INSERT = f"INSERT INTO turns (session, number, {', '.join(Row._fields)})"


def to_row(turn: Turn, trace: Trace) -> Row:
    sampling, sizes = turn.exchange.sampling, trace.mask_sizes
    oldest, newest = int(trace.versions.min()), int(trace.versions.max())
    captured = {name: _narrowed(rows) for name in CAPTURES if (rows := getattr(trace, name)) is not None}
    shapes = {name: Capture(rows.dtype.name, *rows.shape[1:]) for name, rows in captured.items()}
    return Row(
        parent=turn.parent,
        context_size=len(turn.context),
        sampled_size=len(turn.sampled),
        temperature=sampling.replay_temperature,
        truncated=int(turn.exchange.finish_reason == "length"),
        oldest_version=oldest,
        newest_version=newest,
        mask_total=0 if trace.mask_ids is None else len(trace.mask_ids),
        mask_capped=int((sizes >= sampling.top_k).sum()) if sizes is not None and sampling.capped else 0,
        captures=msgspec.json.encode(shapes).decode() if shapes else None,
        versions=None if oldest == newest else trace.versions.tobytes(),
        logprobs=turn.logprobs.tobytes(),
        tokens=turn.context.tobytes() + turn.sampled.tobytes(),
        mask_sizes=_bytes(sizes),
        exchange=_encode_exchange(turn.exchange),
        mask_ids=_bytes(trace.mask_ids),
        routed_experts=_bytes(captured.get("routed_experts")),
        indexer_topk=_bytes(captured.get("indexer_topk")),
    )


def _bytes(array: np.ndarray | None) -> bytes | None:
    return None if array is None else array.tobytes()


def _narrowed(rows: Ints) -> np.ndarray:
    low, high = int(rows.min(initial=0)), int(rows.max(initial=0))
    return rows.astype(next(kind for kind in ("uint8", "int16", "int32") if _fits(kind, low, high)))


def _fits(kind: str, low: int, high: int) -> bool:
    return np.iinfo(kind).min <= low and high <= np.iinfo(kind).max


def add(db: Connection, calls: Sequence[tuple[Session, Sequence[Row]]]) -> list[int]:
    """Store the turns of each call, and give the number of each call's first."""
    wanted: Counter[int] = Counter()
    for session, rows in calls:
        wanted[session.key] += len(rows)
    next_number = _claim(db, wanted)
    firsts, numbered = [], []
    for session, rows in calls:
        if session.key not in next_number:
            raise sessions.closed(sessions.get(db, session.id).state)
        firsts.append(next_number[session.key])
        numbered += [(session.key, number, *row) for number, row in enumerate(rows, firsts[-1])]
        next_number[session.key] += len(rows)
    for part in slices(numbered, _ROWS_PER_INSERT):
        clause, parameters = values(part)
        db.execute(f"{_INSERT} {clause}", parameters)
    return firsts


def _claim(db: Connection, wanted: Counter[int]) -> dict[int, int]:
    """Take so many turn numbers in each session that is still open, and give the first of each."""
    firsts = {}
    for count in set(wanted.values()):
        for keys in slices([key for key in wanted if wanted[key] == count], _ROWS_PER_INSERT):
            claimed = db.execute(
                f"""UPDATE sessions SET turn_count = turn_count + ?, {sessions.NOTE_CALL}
                    WHERE key IN ({placeholders(keys)}) AND finished_at IS NULL RETURNING key, turn_count""",
                (count, "answered", *keys),
            )
            firsts.update({key: total - count for key, total in claimed.fetchall()})
    return firsts


def load(db: Connection, session: Session, first: int = 0) -> list[Turn]:
    rows = db.execute(
        """SELECT number, parent, context_size, tokens, logprobs, exchange FROM turns
           WHERE session = ? AND number >= ? ORDER BY number""",
        (session.key, first),
    )
    return [
        Turn(
            number=number,
            parent=parent,
            exchange=_decode_exchange(exchange),
            context=np.frombuffer(tokens, np.int32, count=context_size),
            sampled=np.frombuffer(tokens, np.int32)[context_size:],
            logprobs=np.frombuffer(logprobs, np.float32),
        )
        for number, parent, context_size, tokens, logprobs, exchange in rows.fetchall()
    ]
