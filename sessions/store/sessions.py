"""A session's row, from creation to deletion. It leaves the state `open` once, and never returns to it."""

import time
from collections.abc import Sequence
from typing import Any

from sessions.errors import Conflict, Forbidden, NotFound
from sessions.session import LastCall, Outcome, Session, Settings, State, failure_of, new_session_id
from sessions.store.backend import Connection, marks

_SELECT = """SELECT key, id, settings, created_at, state, turn_count, last_call, outcome, failure, finished_at
             FROM sessions"""
NOTE_CALL = "last_call = ?, last_start = (SELECT starts FROM service), active_at = (SELECT clock FROM service)"


def unknown() -> NotFound:
    return NotFound("No such session. Create one with POST /sessions.", code="session_not_found")


def closed(state: State) -> Forbidden:
    return Forbidden(f"This session has {state} and takes no more turns. Create a new one.", code="session_finished")


def _session(row: Sequence[Any]) -> Session:
    key, id, settings, created_at, state, turn_count, last_call, outcome, failure, finished_at = row
    return Session(
        key=key,
        id=id,
        settings=Settings.model_validate_json(settings),
        created_at=created_at,
        state=state,
        turn_count=turn_count,
        last_call=last_call,
        outcome=Outcome.model_validate_json(outcome) if outcome else None,
        failure=failure,
        finished_at=finished_at,
    )


def create(db: Connection, settings: Settings, idempotency_key: str | None) -> Session:
    if idempotency_key and (row := db.execute(f"{_SELECT} WHERE idempotency_key = ?", (idempotency_key,)).fetchone()):
        earlier = _session(row)
        if earlier.settings.model_dump() != settings.model_dump():
            raise Conflict("This Idempotency-Key was used with other settings.", code="idempotency_key_reused")
        return earlier
    id, now = new_session_id(), time.time()
    [(key,)] = db.execute(
        """INSERT INTO sessions (id, settings, idempotency_key, created_at, active_at)
           VALUES (?, ?, ?, ?, (SELECT clock FROM service)) RETURNING key""",
        (id, settings.model_dump_json(exclude_defaults=True), idempotency_key, now),
    ).fetchall()
    return Session(key=key, id=id, settings=settings, created_at=now)


def get(db: Connection, id: str) -> Session:
    row = db.execute(f"{_SELECT} WHERE id = ?", (id,)).fetchone()
    if row is None:
        raise unknown()
    return _session(row)


def page(db: Connection, state: State | None, after: int, limit: int) -> list[Session]:
    condition, values = ("state = ? AND", [state]) if state else ("", [])
    rows = db.execute(f"{_SELECT} WHERE {condition} key > ? ORDER BY key LIMIT ?", (*values, after, limit))
    return [_session(row) for row in rows.fetchall()]


def note_call(db: Connection, id: str, ending: LastCall) -> None:
    """Record how a call ended that stored no turn."""
    db.execute(f"UPDATE sessions SET {NOTE_CALL} WHERE id = ? AND state = 'open'", (ending, id))


def finish(db: Connection, id: str, outcome: Outcome) -> Session:
    session = get(db, id)
    if session.outcome is None:
        (restarted,) = db.execute(
            "SELECT last_start < starts FROM sessions, service WHERE key = ?", (session.key,)
        ).fetchone()
        # An expired session stays failed, and takes its first outcome so that a late harness is not refused.
        failure = session.failure or failure_of(session, outcome, restarted=bool(restarted))
        _end(db, session, outcome, failure)
    elif session.outcome.model_dump() != outcome.model_dump():
        raise Conflict("This session was already finished with another outcome.", code="already_finished")
    return session


def _end(db: Connection, session: Session, outcome: Outcome | None, failure: str | None) -> None:
    session.state = "finished" if failure is None else "failed"
    session.outcome, session.failure, session.finished_at = outcome, failure, session.finished_at or time.time()
    db.execute(
        "UPDATE sessions SET state = ?, outcome = ?, failure = ?, finished_at = ? WHERE key = ?",
        (
            session.state,
            outcome and outcome.model_dump_json(exclude_defaults=True),
            failure and failure.replace("\0", " "),
            session.finished_at,
            session.key,
        ),
    )


def delete(db: Connection, id: str) -> None:
    session = get(db, id)
    db.execute("DELETE FROM turns WHERE session = ?", (session.key,))
    db.execute("DELETE FROM sessions WHERE key = ?", (session.key,))


def keep_active(db: Connection, ids: Sequence[str]) -> None:
    db.execute(f"UPDATE sessions SET active_at = (SELECT clock FROM service) WHERE id IN ({marks(ids)})", ids)


_IDLE = "state = 'open' AND active_at < (SELECT clock FROM service) - ?"


def idle(db: Connection, seconds: float) -> list[str]:
    return [id for (id,) in db.execute(f"SELECT id FROM sessions WHERE {_IDLE}", (seconds,)).fetchall()]


def expire(db: Connection, ids: Sequence[str], seconds: float) -> list[Session]:
    """Fail those of the sessions that are still idle."""
    rows = db.execute(f"{_SELECT} WHERE id IN ({marks(ids)}) AND {_IDLE}", (*ids, seconds)).fetchall()
    expired = [_session(row) for row in rows]
    for session in expired:
        _end(db, session, None, "it was left idle for longer than the idle timeout")
    return expired
