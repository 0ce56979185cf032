"""What a lost process or connection may have done to a session unseen. One that is in doubt is never trained on."""

from collections import Counter

import msgspec

from sessions.session import Session
from sessions.store.backend import Connection
from sessions.store.processes import ALL_DRAINING
from sessions.turns import CallKey

_SIBLINGS = """SELECT number, exchange FROM turns WHERE session = ? AND COALESCE(parent, -1) IN (
                   SELECT COALESCE(parent, -1) FROM turns WHERE session = ? GROUP BY 1 HAVING COUNT(*) > 1
               )"""


class _Asked(msgspec.Struct):
    call: CallKey


_decode = msgspec.json.Decoder(_Asked).decode


def note_unheard(db: Connection, id: str) -> None:
    """A client left while its reply was being stored. A retry in another process may not have found that reply."""
    db.execute("UPDATE sessions SET unheard = 1 WHERE id = ?", (id,))


def about(db: Connection, session: Session, *, all_calls_answered: bool = False) -> str | None:
    """Why this session, which has turns, is in doubt as of the latest roll call, if it is."""
    interrupted_since_call, process_lost, unheard = db.execute(
        f"""SELECT last_interruption < interruptions OR {ALL_DRAINING}, created_at < lost_at, unheard
            FROM sessions, service WHERE key = ?""",
        (session.key,),
    ).fetchone()
    # A call that is lost leaves no trace, so only a later answer shows that the agent got through.
    if interrupted_since_call and not all_calls_answered:
        return "the router restarted or lost its store after the last answered call, so a later call may have been lost"
    if (unheard or (process_lost and not all_calls_answered)) and _drawn_twice(db, session.key):
        return "a call that was cut off was drawn again, so a stored reply may never have been received"
    return None


def _drawn_twice(db: Connection, session: int) -> bool:
    """Whether a call that nothing continues has the same body as another."""
    continued = {parent for (parent,) in db.execute("SELECT parent FROM turns WHERE session = ?", (session,))}
    calls = {number: _decode(exchange).call for number, exchange in db.execute(_SIBLINGS, (session, session))}
    received = {call for number, call in calls.items() if number in continued}
    draws = Counter(call.body_hash for call in set(calls.values()))
    return any(draws[call.body_hash] > 1 for call in set(calls.values()) - received)
