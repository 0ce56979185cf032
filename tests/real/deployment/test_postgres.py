"""A PostgreSQL server that crashes or hangs, and a replica that hangs."""

import asyncio
import signal
import threading

import pytest

from sessions.store import postgres as backend
from tests.harness import ok, refused, user
from tests.servers import PASSWORD, Postgres, query

HI = [user("Hi")]


@pytest.fixture(scope="module")
def server():
    with Postgres(synchronous_commit="off") as server:
        yield server


@pytest.fixture
def database_url(server):
    return server.new_database() + "?connect_timeout=2"


async def test_commits_are_synchronous_whatever_the_server_is_set_to(router):
    assert await router.service.database.write(lambda db: db.execute("SHOW synchronous_commit").fetchone()) == ("on",)


async def read_on_every_connection(session):
    return await asyncio.gather(*(session.router.http.get(session.path) for _ in range(40)))


async def test_a_crash_gives_503_and_loses_nothing_and_leaves_no_503_behind(router, session, server, caplog):
    history = [*HI, await session.chat(HI), user("On")]
    unlucky = await router.session()
    await unlucky.chat(HI)
    await read_on_every_connection(session)
    await asyncio.to_thread(server.stop)
    try:
        answer = await unlucky.post([user("Lost")])
        refused(await router.http.get("/health"), 503, "store_unavailable")
    finally:
        await asyncio.to_thread(server.start)
    refused(answer, 503, "store_unavailable")
    assert PASSWORD not in answer.text + caplog.text
    for answer in await read_on_every_connection(session):
        assert ok(answer)["turn_count"] == 1
    await session.chat(history)
    ok(await router.http.get("/health"))
    assert (await session.finish(reward=1))["state"] == "finished"
    assert (await unlucky.finish(reward=0))["state"] == "failed"


async def test_a_server_that_hangs_gives_503_however_many_requests_wait(router, session, server, monkeypatch):
    monkeypatch.setattr(backend, "ANSWER_SECONDS", 1)
    await read_on_every_connection(session)
    server.signal_all(signal.SIGSTOP)
    try:
        # Forty reads that each waited for a connection in turn would take twenty seconds.
        async with asyncio.timeout(16):
            turn, reads = await asyncio.gather(session.post(HI), read_on_every_connection(session))
    finally:
        monkeypatch.undo()
        server.signal_all(signal.SIGCONT)
    for answer in (turn, *reads):
        refused(answer, 503, "store_unavailable")
    await session.chat(HI)


async def test_a_replica_that_hangs_in_a_write_holds_up_the_others_only_for_a_while(start_router, session):
    begun, thaw = threading.Event(), threading.Event()

    def hang(db):
        db.execute("UPDATE service SET version = 7")
        begun.set()
        thaw.wait(60)

    stuck = await start_router()
    write = stuck.service.database.write(hang)
    await asyncio.to_thread(begun.wait)
    try:
        await session.chat(HI)
    finally:
        thaw.set()
    with pytest.raises(Exception, match="not available"):
        await write
    assert ok(await stuck.http.get("/weights"))["version"] == 0


async def test_a_session_is_found_by_its_prefix_whatever_the_databases_collation(server, start_router):
    query(server.url(), "CREATE DATABASE danish TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'da-DK'")
    router = await start_router(database=server.url("danish"))
    await router.session()
    await router.service.database.write(lambda db: db.execute("UPDATE sessions SET id = 'rrs_1aa0'"))
    assert len(ok(await router.http.get("/sessions?id_prefix=rrs_1"))["sessions"]) == 1
