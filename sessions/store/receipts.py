"""How a freed session ended, kept for a while so that a harness that repeats its finish gets the same answer."""

from collections.abc import Sequence

from sessions.session import Outcome, Session, Settings
from sessions.store.backend import Connection
from sessions.store.statements import values

KEPT_SECONDS = 3600
_ROWS_PER_STEP = 128


def issue(db: Connection, ended: Sequence[Session]) -> None:
    if ended:
        (clock,) = db.execute("SELECT clock FROM service").fetchone()
        rows, parameters = values([(each.id, clock, each.failure, _brief(each.outcome)) for each in ended])
        db.execute(f"INSERT INTO receipts (id, issued_at, failure, outcome) {rows}", parameters)


def _brief(outcome: Outcome | None) -> str | None:
    return outcome.model_dump_json(exclude={"metadata"}, exclude_defaults=True) if outcome else None


def find(db: Connection, id: str, repeated: Outcome) -> Session | None:
    """The session as it ended. Its metadata is gone, so that of the `repeated` outcome is taken on trust."""
    row = db.execute("SELECT failure, outcome FROM receipts WHERE id = ?", (id,)).fetchone()
    if row is None:
        return None
    failure, brief = row
    outcome = Outcome.model_validate_json(brief) if brief else repeated
    return Session(
        key=0,
        id=id,
        settings=Settings(),
        created_at=0,
        state="finished" if failure is None else "failed",
        outcome=outcome.model_copy(update={"metadata": repeated.metadata}),
        failure=failure,
    )


def discard_old(db: Connection) -> bool:
    """One step. True if there may be more to do."""
    old = "SELECT id FROM receipts WHERE issued_at < (SELECT clock FROM service) - ? LIMIT ?"
    rows = db.execute(f"DELETE FROM receipts WHERE id IN ({old}) RETURNING id", (KEPT_SECONDS, _ROWS_PER_STEP))
    return len(rows.fetchall()) == _ROWS_PER_STEP
