import asyncio

import pytest

from sessions.errors import Invalid, NotFound, Unusable
from sessions.session import Settings
from sessions.store import processes, sessions
from sessions.store.postgres import PostgreSQL
from sessions.store.schema import MIGRATIONS, migrate
from sessions.store.service import open_store
from sessions.store.sqlite import SQLite


@pytest.fixture
def backend(tmp_path, database_url):
    return PostgreSQL(database_url, tmp_path) if database_url else SQLite(tmp_path / "data")


@pytest.fixture
async def database(backend):
    database = await open_store(backend, tokenizer="a", captures="")
    yield database
    await database.close()


async def test_sqlite_commits_to_disk(sqlite_only, database):
    def pragmas(db):
        return [db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("journal_mode", "synchronous")]

    assert await database.write(pragmas) == ["wal", 2]


async def test_concurrent_writes_share_a_commit(database):
    transactions = []
    database.on_transaction = lambda kind, _: transactions.append(kind)
    await asyncio.gather(*(database.write(sessions.create, Settings(), None) for _ in range(100)))
    assert transactions == ["write"]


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


async def test_a_migration_that_fails_leaves_the_schema_as_it_was(backend, database):
    with pytest.raises(Exception, match="syntax"):
        await database.write(migrate, backend.types, [*MIGRATIONS, ["DROP TABLE turns", "NONSENSE"]])
    query = "SELECT COUNT(*), (SELECT MAX(version) FROM migrations) FROM turns"
    assert await database.read(lambda db: db.execute(query).fetchone()) == (0, len(MIGRATIONS))


@pytest.fixture
async def other(backend, database):
    other = await open_store(backend, tokenizer="a", captures="")
    yield other
    await other.close()


async def test_writers_of_two_processes_take_turns(database, other):
    def add_one(db):
        (version,) = db.execute("SELECT version FROM service").fetchone()
        db.execute("UPDATE service SET version = ?", (version + 1,))
        return version

    async def count(store):
        return [await store.write(add_one) for _ in range(100)]

    first, second = await asyncio.gather(count(database), count(other))
    assert sorted(first + second) == list(range(200))


async def test_a_read_sees_one_snapshot(database, other):
    loop = asyncio.get_running_loop()

    async def create():
        await other.write(sessions.create, Settings(), None)

    def look_twice(db):
        before = sessions.page(db, None, 0, 10)
        asyncio.run_coroutine_threadsafe(create(), loop).result()
        return before, sessions.page(db, None, 0, 10)

    assert await database.read(look_twice) == ([], [])
    assert len(await database.read(sessions.page, None, 0, 10)) == 1


def interruptions(db):
    processes.roll_call(db)
    return db.execute("SELECT interruptions FROM service").fetchone()[0]


async def test_joining_others_and_leaving_in_good_order_interrupt_nothing(backend, database):
    await database.join()
    before = await database.write(interruptions)
    visitor = await open_store(backend, tokenizer="a", captures="")
    await visitor.join()
    assert len(await database.write(processes.roll_call)) == 2
    await visitor.close()
    assert await database.write(processes.roll_call) == [database.process]
    assert await database.write(interruptions) == before


async def test_a_process_that_loses_its_connection_carries_on_and_counts_an_interruption(database):
    await database.join()
    before = await database.write(interruptions)
    (await database.write(lambda db: db)).close()
    assert await database.write(interruptions) == before + 1
    assert await database.write(processes.roll_call) == [database.process]


async def test_an_id_that_no_database_can_store_names_no_session(database):
    with pytest.raises(NotFound):
        await database.read(sessions.get, "rrs_\0")


@pytest.mark.parametrize("obstacle", ["data", "data/rollouts.db"])
async def test_a_folder_that_holds_something_else_is_refused(sqlite_only, backend, tmp_path, obstacle):
    (tmp_path / obstacle).parent.mkdir(exist_ok=True)
    (tmp_path / obstacle).write_text("Not a database, but long enough for its header to be read. " * 4)
    with pytest.raises(Unusable, match="Cannot use the data in"):
        await open_store(backend, tokenizer="a", captures="")
