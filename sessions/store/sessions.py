"""A session's row, from creation to deletion. It leaves the state `open` once, and never returns to it."""

import time
from collections.abc import Sequence
from typing import Any

from sessions.errors import Conflict, Forbidden, NotFound
from sessions.session import LastCall, Outcome, Session, Settings, State, failure_of, new_session_id
from sessions.store import doubts, processes, receipts, rollouts
from sessions.store.backend import Connection
from sessions.store.statements import placeholders

_SELECT = """SELECT s.key, s.id, COALESCE(s.settings, r.settings), s.created_at, state, turn_count, last_call, outcome,
                    failure, finished_at, g.id, prompt_id
             FROM sessions s LEFT JOIN groups g ON g.key = s.group_key
             LEFT JOIN rosters r ON r.group_key = s.group_key"""
NOTE_CALL = "last_call = ?, (last_interruption, active_at) = (SELECT interruptions, clock FROM service)"


def unknown() -> NotFound:
    return NotFound("No such session. Create one with POST /sessions.", code="session_not_found")


def closed(state: State) -> Forbidden:
    return Forbidden(f"This session has {state} and takes no more turns. Create a new one.", code="session_finished")


def _session(row: Sequence[Any]) -> Session:
    key, id, settings, created_at, state, turn_count, last_call, outcome, failure, finished_at, group, prompt = row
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
        group_id=group,
        prompt_id=prompt,
    )


def _where(db: Connection, condition: str, *parameters: object) -> list[Session]:
    return [_session(row) for row in db.execute(f"{_SELECT} WHERE {condition}", parameters).fetchall()]


def create(db: Connection, settings: Settings, idempotency_key: str | None) -> Session:
    if idempotency_key and (found := _where(db, "s.idempotency_key = ?", idempotency_key)):
        [earlier] = found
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
    if found := _where(db, "s.id = ?", id):
        return found[0]
    raise unknown()


def with_keys(db: Connection, keys: Sequence[int]) -> list[Session]:
    return _where(db, f"s.key IN ({placeholders(keys)})", *keys)


def in_groups(db: Connection, groups: Sequence[int], limit: int) -> list[Session]:
    return _where(db, f"s.group_key IN ({placeholders(groups)}) LIMIT ?", *groups, limit)


def page(db: Connection, state: State | None, after: int, limit: int, id_prefix: str = "") -> list[Session]:
    condition, values = ("state = ? AND", [str(state)]) if state else ("", [])
    if id_prefix:
        # Without the subquery, the order by key could be taken for the better index.
        condition += " s.key IN (SELECT key FROM sessions WHERE id >= ? AND id < ?) AND"
        values += [id_prefix, f"{id_prefix}z"]
    return _where(db, f"{condition} s.key > ? ORDER BY s.key LIMIT ?", *values, after, limit)


def note_call(db: Connection, id: str, ending: LastCall) -> None:
    """Record how a call ended that stored no turn."""
    db.execute(f"UPDATE sessions SET {NOTE_CALL} WHERE id = ? AND state = 'open'", (ending, id))


def finish(db: Connection, id: str, outcome: Outcome) -> Session:
    session = next(iter(_where(db, "s.id = ?", id)), None) or receipts.find(db, id, outcome)
    if session is None:
        raise unknown()
    if session.outcome is None:
        # An expired session stays failed, and takes its first outcome so that a late harness is not refused.
        failure = session.failure or failure_of(session, outcome)
        if failure is None:
            processes.roll_call(db)
            failure = doubts.about(db, session, all_calls_answered=outcome.all_calls_answered)
        _end(db, session, outcome, failure)
    elif session.outcome.model_dump() != outcome.model_dump():
        raise Conflict("This session was already finished with another outcome.", code="already_finished")
    return session


def _end(db: Connection, session: Session, outcome: Outcome | None, failure: str | None) -> None:
    was_open = session.state == "open"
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
    if was_open and session.group_id:
        rollouts.note_end(db, session)


def delete(db: Connection, id: str) -> None:
    session = get(db, id)
    if session.group_id and session.state == "finished":
        raise Conflict(
            "This session has finished in a group. Acknowledging its batch, or deleting its queue or eval, frees it.",
            code="session_in_group",
        )
    if session.group_id and session.state == "open":
        rollouts.note_end(db, session)
    remove(db, [session.key])


def remove(db: Connection, keys: Sequence[int]) -> None:
    """Their turns may be gigabytes, and are left for `freeing`."""
    chosen = f"FROM sessions WHERE key IN ({placeholders(keys)})"
    db.execute(f"INSERT INTO orphans SELECT key {chosen} AND turn_count > 0", keys)
    db.execute(f"DELETE {chosen}", keys)


def keep_active(db: Connection, ids: Sequence[str]) -> None:
    db.execute(f"UPDATE sessions SET active_at = (SELECT clock FROM service) WHERE id IN ({placeholders(ids)})", ids)


def ended(db: Connection, ids: Sequence[str]) -> dict[str, State | None]:
    """The state of each of these sessions that is not open, or None for one that is gone."""
    states = dict(db.execute(f"SELECT id, state FROM sessions WHERE id IN ({placeholders(ids)})", ids).fetchall())
    return {id: states.get(id) for id in ids if states.get(id) != "open"}


_IDLE = "state = 'open' AND active_at < (SELECT clock FROM service) - ?"


def idle(db: Connection, seconds: float) -> list[str]:
    return [id for (id,) in db.execute(f"SELECT id FROM sessions WHERE {_IDLE}", (seconds,)).fetchall()]


def expire(db: Connection, ids: Sequence[str], seconds: float) -> list[Session]:
    """Fail those of the sessions that are still idle."""
    expired = _where(db, f"s.id IN ({placeholders(ids)}) AND {_IDLE}", *ids, seconds)
    for session in expired:
        _end(db, session, None, "it was left idle for longer than the idle timeout")
    return expired
