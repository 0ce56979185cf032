import asyncio
import sqlite3
from contextlib import closing

import pytest

from sessions.errors import Invalid, Unusable
from sessions.session import Settings
from sessions.store import sessions
from sessions.store.schema import MIGRATIONS, migrate
from sessions.store.service import open_store
from sessions.store.sqlite import SQLite


@pytest.fixture
def backend(tmp_path):
    return SQLite(tmp_path / "data")


@pytest.fixture
async def database(backend):
    database = await open_store(backend, tokenizer="a", captures="")
    yield database
    await database.close()


async def test_sqlite_commits_to_disk(database):
    def pragmas(db):
        return [db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("journal_mode", "synchronous")]

    assert await database.write(pragmas) == ["wal", 2]


async def test_concurrent_writes_share_a_commit(database):
    statements = []
    await database.write(lambda db: db.set_trace_callback(statements.append))
    statements.clear()
    await asyncio.gather(*(database.write(sessions.create, Settings(), None) for _ in range(100)))
    assert statements.count("COMMIT") == 1


async def test_a_write_that_fails_is_undone_and_spares_its_neighbours(database):
    def create_and_fail(db):
        sessions.create(db, Settings(top_k=2), None)
        raise Invalid("No")

    before, failure, after = await asyncio.gather(
        database.write(sessions.create, Settings(top_k=1), None),
        database.write(create_and_fail),
        database.write(sessions.create, Settings(top_k=3), None),
        return_exceptions=True,
    )
    assert isinstance(failure, Invalid)
    assert await database.read(sessions.page, None, 0, 10) == [before, after]


async def test_a_migration_runs_once_keeps_the_data_and_bars_older_releases(backend, database):
    session = await database.write(sessions.create, Settings(), None)
    later = [*MIGRATIONS, ["ALTER TABLE sessions ADD COLUMN extra {blob}"]]
    for _ in range(2):
        await database.write(migrate, backend.types, later)
    assert await database.read(sessions.get, session.id) == session
    with pytest.raises(Unusable, match="Upgrade"):
        await open_store(backend, tokenizer="a", captures="")


async def test_a_migration_that_fails_leaves_the_schema_as_it_was(backend, database, tmp_path):
    with pytest.raises(Exception, match="syntax"):
        await database.write(migrate, backend.types, [*MIGRATIONS, ["DROP TABLE turns", "NONSENSE"]])
    with closing(sqlite3.connect(tmp_path / "data" / "rollouts.db")) as db:
        assert db.execute("SELECT COUNT(*), (SELECT MAX(version) FROM migrations) FROM turns").fetchone() == (
            0,
            len(MIGRATIONS),
        )


@pytest.mark.parametrize("obstacle", ["data", "data/rollouts.db"])
async def test_a_folder_that_holds_something_else_is_refused(backend, tmp_path, obstacle):
    (tmp_path / obstacle).parent.mkdir(exist_ok=True)
    (tmp_path / obstacle).write_text("Not a database, but long enough for its header to be read. " * 4)
    with pytest.raises(Unusable, match="Cannot use the data in"):
        await open_store(backend, tokenizer="a", captures="")
