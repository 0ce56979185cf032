"""The one row that describes the service: what the data was made with, and its clock.

The clock runs only while a router is up and the engines are not paused. Idleness is measured on it.
"""

import time

from sessions.errors import Unavailable, Unusable
from sessions.store.backend import Backend, Connection
from sessions.store.database import Database
from sessions.store.schema import migrate

_LONGEST_SKEW = 60


async def open_store(backend: Backend, *, tokenizer: str, captures: str) -> Database:
    """`tokenizer` is a fingerprint, and `captures` names what is recorded besides tokens, masks and logprobs."""
    database = Database(backend)
    try:
        await database.write(migrate, backend.types)
        await database.write(_start, tokenizer, captures)
    except (Unusable, Unavailable) as error:
        await database.close()
        raise Unusable(f"Cannot use the data in {backend.name}: {error.__cause__ or error}") from error
    return database


def _start(db: Connection, tokenizer: str, captures: str) -> None:
    stored_tokenizer, stored_captures = db.execute("SELECT tokenizer, captures FROM service").fetchone()
    if stored_tokenizer not in (None, tokenizer):
        raise Unusable("it was made for another tokenizer. Serve the model that it was made with, or use a new folder.")
    if stored_captures != captures and db.execute("SELECT 1 FROM turns LIMIT 1").fetchone():
        raise Unusable(
            f"its turns were recorded with {stored_captures or 'no capture flag'}, and one batch cannot mix them with "
            f"turns recorded with {captures or 'none'}. Keep the flags, or use a new folder."
        )
    db.execute("UPDATE service SET tokenizer = ?, captures = ?", (tokenizer, captures))


def tick(db: Connection, longest: float) -> None:
    """Advance the clock. A gap above `longest` seconds means that no router was running."""
    now = time.time()
    ticked_at, paused = db.execute("SELECT ticked_at, paused FROM service").fetchone()
    passed = 0 if paused else min(max(now - ticked_at, 0), longest)
    # Of several hosts, the one whose time is ahead keeps the clock. Each would else count their difference again.
    ticked_at = ticked_at if now < ticked_at < now + _LONGEST_SKEW else now
    db.execute("UPDATE service SET clock = clock + ?, ticked_at = ?", (passed, ticked_at))
