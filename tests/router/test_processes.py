"""Several processes on one store."""

import asyncio
import signal
import socket
import threading

import httpx
import pytest

from tests.fake_sglang import FakeSGLang, Reply, assert_exact
from tests.harness import RouterProcess, Session, ok, refused, until, user

HI = [user("Hi")]


@pytest.fixture
async def other(start_router, router):
    return await start_router()


@pytest.fixture
async def process(router, serve_flags):
    async with RouterProcess(*serve_flags) as process:
        yield process


def through(router, session):
    return Session(router, session.created)


def refuses_connections(router):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", router.http.base_url.port)) != 0


def push(router, version):
    return router.http.put("/weights", json={"version": version, "model_path": f"/checkpoints/{version}"})


def commands(fake):
    return [path for path, _ in fake.calls if path.endswith(("_generation", "_from_disk"))]


async def test_turns_on_alternating_processes_make_one_sample(router, other, session):
    history = []
    for each in (router, other, other, router, other):
        history += [user("On"), await through(each, session).chat([*history, user("On")])]
    [sample] = await session.samples()
    assert_exact(sample)
    assert sum(sample["loss_mask"]) == 5 * 12


@pytest.mark.parametrize(("method", "route", "status"), [("POST", "/finish", 403), ("DELETE", "", 404)])
async def test_ending_a_session_aborts_its_turn_in_another_process(router, other, session, fake, method, route, status):
    gate = asyncio.Event()
    fake.replies += [Reply(gate=gate), Reply(gate=gate)]
    turn = asyncio.create_task(session.post(HI))
    unrecorded = asyncio.create_task(router.http.post("/v1/chat/completions", json={"messages": HI}))
    await fake.wait_for(2)
    assert (await other.http.request(method, session.path + route, json={"reward": 1})).is_success
    refused(await asyncio.wait_for(turn, 20), status)
    await until(lambda: fake.aborted)
    gate.set()
    ok(await unrecorded)


async def test_a_process_that_comes_and_goes_in_good_order_fails_no_session(start_router, session):
    await session.chat(HI)
    await (await start_router()).stop()
    assert (await session.finish(reward=0))["state"] == "finished"


async def test_a_call_on_an_open_connection_is_answered_by_a_process_that_has_begun_to_stop(router, other, session):
    path = f"{other.url}{session.path}/v1/chat/completions"
    ok(await router.http.post(path, json={"messages": HI}))
    stopping = asyncio.create_task(other.stop())
    await asyncio.sleep(0.3)
    answer = await router.http.post(path, json={"messages": HI})
    assert (answer.status_code, answer.headers["connection"]) == (200, "close")
    await stopping


async def drain_with_a_turn(process, fake, how=signal.SIGTERM):
    """Gives the session and the turn that keep it draining, once its port is closed."""
    session, arrived = await process.session(), len(fake.requests) + 1
    await session.chat(HI)
    fake.replies.append(Reply(gate=asyncio.Event()))
    turn = asyncio.gather(session.post([user("Slow")]), return_exceptions=True)
    await fake.wait_for(arrived + 1)
    process.process.send_signal(how)
    await until(lambda: refuses_connections(process))
    return session, turn


async def test_a_port_that_was_closed_is_an_interruption_though_a_process_drained_throughout(
    start_router, serve_flags, fake
):
    async with RouterProcess(*serve_flags) as old:
        session = await old.session()
        await session.chat(HI)
        _, turn = await drain_with_a_turn(old, fake)
        with pytest.raises(httpx.ConnectError):
            await session.post([user("Refused")])
        finished = await through(await start_router(), session).finish(reward=0)
    await turn
    assert finished["state"] == "failed"


async def test_a_finish_that_reaches_the_last_process_after_its_port_has_closed_fails(router, session):
    await session.chat(HI)
    async with router._client(None) as harness:
        ok(await harness.get("/health"))
        stopping = asyncio.create_task(router.stop())
        await until(lambda: refuses_connections(router))
        finished = ok(await harness.post(f"{session.path}/finish", json={"reward": 0}))
    await stopping
    assert finished["state"] == "failed"


async def test_a_drain_that_is_cut_short_fails_the_sessions_of_its_turns_and_no_other(router, process, session, fake):
    await session.chat(HI)
    unlucky, turn = await drain_with_a_turn(process, fake, signal.SIGINT)
    process.process.send_signal(signal.SIGINT)
    await asyncio.gather(turn, process.process.wait())
    assert (await through(router, unlucky).finish(reward=0))["state"] == "failed"
    assert (await session.finish(reward=0))["state"] == "finished"


async def test_a_process_that_dies_for_good_fails_the_sessions_whose_calls_it_may_have_lost(router, process):
    doubtful, continued = await router.session(), await router.session()
    history = [*HI, await continued.chat(HI), user("On")]
    await doubtful.chat(HI)
    await process.stop()
    assert "may have been lost" in (await doubtful.finish(reward=0))["error"]
    await continued.chat(history)
    assert (await continued.finish(reward=0))["state"] == "finished"


async def test_a_client_that_tires_of_a_pause_fails_its_session_in_every_process(router, other, session):
    await session.chat(HI)
    ok(await router.http.post("/weights/pause"))
    turn = asyncio.create_task(session.post([user("Held")]))
    await until(lambda: router.service.pool.waiting)
    [call] = router.service.running[session.id]
    turn.cancel()
    await until(lambda: not call.heard and not router.service.unnoted_outages)
    assert "outage" in (await through(other, session).finish(reward=0))["error"]


async def lose_the_answer_to_the_commit_of(session, messages):
    """The turn is stored, and the router is told that the connection broke."""
    database, stored = session.router.service.database, []

    def break_after_a_turn(db):
        execute = db.execute

        def failing(sql, *parameters):
            rows = execute(sql, *parameters)
            stored.extend([sql] * sql.startswith("INSERT INTO turns"))
            if sql == "COMMIT" and stored:
                raise database.backend.failures[0]("the connection was lost")
            return rows

        db.execute = failing

    await database.write(break_after_a_turn)
    refused(await session.post(messages), 503, "store_unavailable")
    assert (await session.inspect())["turn_count"] == 1


@pytest.mark.parametrize("place", ["here", "elsewhere"])
async def test_a_retry_gets_the_reply_of_a_commit_whose_outcome_was_unknown(router, other, session, fake, place):
    await lose_the_answer_to_the_commit_of(session, HI)
    await through(router if place == "here" else other, session).chat(HI, headers={"x-stainless-retry-count": "1"})
    assert (len(fake.requests), len(await session.samples())) == (1, 1)
    assert (await session.finish(reward=1))["state"] == "finished"


async def test_a_reply_that_was_never_received_is_not_trained_beside_an_unmarked_retry(other, session):
    await lose_the_answer_to_the_commit_of(session, HI)
    await through(other, session).chat(HI)
    assert "never have been received" in (await session.finish(reward=1))["error"]


async def test_a_reply_whose_client_left_during_its_commit_is_not_trained_beside_its_retry(router, other, session):
    database, gate = router.service.database, threading.Event()
    commit = database._commit
    database._commit = lambda group: gate.wait(60) and commit(group)
    try:
        first = asyncio.create_task(session.post(HI))
        await until(lambda: any(call.task is None for call in router.service.running.get(session.id, ())))
        [call] = router.service.running[session.id]
        first.cancel()
        await until(lambda: not call.heard)
        reply = await through(other, session).chat(HI, headers={"x-stainless-retry-count": "1"})
    finally:
        gate.set()
    await session.chat([*HI, reply, user("On")])
    assert len(await session.samples()) == 2
    assert "never have been received" in (await session.finish(reward=1, all_calls_answered=True))["error"]


async def test_every_process_shows_the_engines_and_weights_at_once(router, other, model_dir):
    ok(await push(router, 1))
    assert ok(await other.http.get("/weights")) == {"version": 1, "paused": False}
    ok(await other.http.post("/weights/pause"))
    assert ok(await router.http.get("/weights")) == {"version": 1, "paused": True}
    assert ok(await router.http.post("/weights/resume", json={"version": 2}))["failed"] == []
    refused(await push(other, 1), 409, "version_outdated")
    async with FakeSGLang(model_dir, launch_label="2") as engine:
        added = ok(await router.http.post("/engines", json={"url": engine.url}))
        assert (await other.http.delete(f"/engines/{added['id']}")).status_code == 204


async def test_pushes_from_two_processes_take_turns(router, other, fake):
    for version in range(1, 4):
        fake.calls.clear()
        for answer in await asyncio.gather(push(router, version), push(other, version)):
            assert ok(answer)["failed"] == []
        assert commands(fake) == ["/pause_generation", "/update_weights_from_disk", "/continue_generation"] * 2


async def test_the_turn_of_a_process_that_died_passes_on(router, process):
    def give_it_the_turn(db):
        db.execute("UPDATE service SET updater = (SELECT key FROM processes WHERE key <> ?)", (database.process,))

    database = router.service.database
    await database.write(give_it_the_turn)
    pushing = asyncio.create_task(push(router, 1))
    assert not (await asyncio.wait([pushing], timeout=0.5))[0]
    await process.stop()
    assert ok(await pushing)["version"] == 1


async def test_a_push_that_outlasts_the_drain_gets_503_and_is_still_seen_through(router, other, fake, monkeypatch):
    pool, gate = router.service.pool, asyncio.Event()
    load = pool.load

    async def slow_load(*arguments):
        await gate.wait()
        return await load(*arguments)

    monkeypatch.setattr(pool, "load", slow_load)
    pushing = asyncio.create_task(other.http.put(f"{router.url}/weights", json={"version": 1, "model_path": "/new"}))
    await until(lambda: other.service.pool.paused)
    stopping = asyncio.create_task(router.stop())
    try:
        refused(await pushing, 503, "shutting_down")
    finally:
        gate.set()
    await stopping
    assert (ok(await other.http.get("/weights")), fake.paused) == ({"version": 1, "paused": False}, False)


async def test_only_one_process_catches_an_engine_up(start_router, fake):
    routers = [await start_router(health_interval=0.02) for _ in range(3)]
    ok(await push(routers[0], 1))
    await fake.stop()
    fake.calls.clear()
    await fake.start()
    for router in routers:
        await (await router.session()).chat(HI)
    assert commands(fake) == ["/pause_generation", "/update_weights_from_disk", "/continue_generation"]
