"""The list of engines, and the state of their weights. The stored version never goes down."""

import time
from typing import NamedTuple

from sessions.errors import Conflict
from sessions.store import processes
from sessions.store.backend import Connection


class StoredWeights(NamedTuple):
    version: int
    model_path: str | None
    paused: int
    held: str | None


def weights(db: Connection) -> StoredWeights:
    return StoredWeights(*db.execute("SELECT version, model_path, paused, held FROM service").fetchone())


def engines(db: Connection) -> dict[str, str]:
    """Each engine's URL by its ID."""
    return dict(db.execute("SELECT id, url FROM engines ORDER BY added_at, id").fetchall())


def claim_updates(db: Connection, process: int) -> bool:
    """Become the one process that may change the engines' weights, unless another that is alive is."""
    (updater,) = db.execute("SELECT updater FROM service").fetchone()
    if updater not in (None, process) and updater in processes.roll_call(db):
        return False
    db.execute("UPDATE service SET updater = ?", (process,))
    return True


def release_updates(db: Connection, process: int) -> None:
    db.execute("UPDATE service SET updater = NULL WHERE updater = ?", (process,))


def save_weights(db: Connection, process: int, new: StoredWeights) -> None:
    if not db.execute("SELECT 1 FROM service WHERE updater = ?", (process,)).fetchone():
        raise Conflict(
            "This process lost the store during the update, and another process has begun one since.",
            code="update_superseded",
        )
    db.execute("UPDATE service SET version = ?, model_path = ? WHERE version <= ?", (*new[:2], new.version))
    db.execute("UPDATE service SET paused = ?, held = ?", (new.paused, new.held))


def begin_pause(db: Connection) -> None:
    db.execute("UPDATE service SET paused = 1, held = NULL WHERE paused = 0")


def raise_version(db: Connection, version: int) -> None:
    """An engine was updated directly, so no checkpoint is known for its version."""
    db.execute("UPDATE service SET version = ?, model_path = NULL WHERE version < ?", (version, version))


def add_engine(db: Connection, id: str, url: str, flagged: bool = False) -> None:
    db.execute(
        "INSERT INTO engines (id, url, added_at, flagged) VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING",
        (id, url, time.time(), int(flagged)),
    )


def remove_engine(db: Connection, id: str) -> None:
    db.execute("DELETE FROM engines WHERE id = ?", (id,))


def set_flagged(db: Connection, urls: dict[str, str]) -> None:
    """An engine that came from the command line stays only for as long as it is named there."""
    for (id,) in db.execute("SELECT id FROM engines WHERE flagged = 1").fetchall():
        if id not in urls:
            remove_engine(db, id)
    for id, url in urls.items():
        add_engine(db, id, url, flagged=True)
