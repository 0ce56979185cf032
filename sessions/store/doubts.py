"""What an interruption may have done to a session unseen. A session that is in doubt is never trained on."""

import msgspec

from sessions.session import Session
from sessions.store.backend import Connection
from sessions.turns import CallKey

_SIBLINGS = """SELECT number, exchange FROM turns WHERE session = ? AND COALESCE(parent, -1) IN (
                   SELECT COALESCE(parent, -1) FROM turns WHERE session = ? GROUP BY 1 HAVING COUNT(*) > 1
               ) ORDER BY number"""


class _Asked(msgspec.Struct):
    call: CallKey


_decode = msgspec.json.Decoder(_Asked).decode


def about(db: Connection, session: Session) -> str | None:
    """Why this session, which has turns, is in doubt as of the latest roll call, if it is."""
    interrupted_since_call, process_lost = db.execute(
        "SELECT last_interruption < interruptions, created_at < lost_at FROM sessions, service WHERE key = ?",
        (session.key,),
    ).fetchone()
    # A call that is lost leaves no trace, so only a later answer shows that the agent got through.
    if interrupted_since_call:
        return "the router restarted or lost its store after the last answered call, so a later call may have been lost"
    if process_lost and _asked_again(db, session.key):
        return "a router process was lost and a call was then repeated, so a stored reply may never have been received"
    return None


def _asked_again(db: Connection, session: int) -> bool:
    """Whether a call that nothing continues was followed by one with the same body, as by a retry with no header."""
    continued = {parent for (parent,) in db.execute("SELECT parent FROM turns WHERE session = ?", (session,))}
    calls = {number: _decode(exchange).call for number, exchange in db.execute(_SIBLINGS, (session, session))}
    received = {call.id for number, call in calls.items() if number in continued}
    latest = {call.body_hash: call.id for call in calls.values()}
    return any(call.id not in received and call.id != latest[call.body_hash] for call in calls.values())
