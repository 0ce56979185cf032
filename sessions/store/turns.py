"""A turn's row. It is written once, and only while its session is open. Arrays are stored little-endian."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from sessions.samples import CAPTURES, Capture
from sessions.session import Session
from sessions.store import sessions
from sessions.store.backend import Connection, marks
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


_INSERT = f"INSERT INTO turns (session, number, {', '.join(Row._fields)}) VALUES (?, ?, {marks(Row._fields)})"
_CLAIM = f"""UPDATE sessions SET turn_count = turn_count + ?, {sessions.NOTE_CALL}
             WHERE key = ? AND state = 'open' RETURNING turn_count"""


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


def add(db: Connection, session: Session, rows: Sequence[Row]) -> int:
    """Store the turns of one call, and give the number of the first."""
    claimed = db.execute(_CLAIM, (len(rows), "answered", session.key)).fetchall()
    if not claimed:
        raise sessions.closed(sessions.get(db, session.id).state)
    first: int = claimed[0][0] - len(rows)
    for number, row in enumerate(rows, first):
        db.execute(_INSERT, (session.key, number, *row))
    return first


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
