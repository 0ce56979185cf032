"""`--workers`: one supervisor, and the processes under it."""

import asyncio
import signal

import psutil
import pytest

from tests.fake_sglang import Reply
from tests.harness import RouterProcess, ok, until, user
from tests.router.test_processes import refuses_connections


@pytest.fixture
async def router(serve_flags):
    async with RouterProcess(*serve_flags, "--workers", 2) as router:
        yield router


def workers(router):
    return set(psutil.Process(router.process.pid).children())


def have_ended(processes):
    return not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in processes)


async def test_dead_workers_are_replaced_and_none_outlives_the_supervisor(router):
    session, first = await router.session(), workers(router)
    history = [user("Hi"), await session.chat([user("Hi")]), user("On")]
    assert len(first) == 2
    for worker in first:
        worker.kill()
    await until(lambda: len(workers(router) - first) == 2)
    await session.chat(history)
    assert len(await session.samples()) == 1
    assert "rollout_router_turns_total 2.0" in (await router.http.get("/metrics")).text
    second = workers(router)
    router.process.kill()
    await until(lambda: have_ended(second), 60)


async def test_a_signal_closes_the_port_and_drains_every_worker(router, fake):
    sessions, gate, started = [await router.session() for _ in range(8)], asyncio.Event(), workers(router)
    fake.replies += [Reply(gate=gate) for _ in sessions]
    turns = asyncio.gather(*(session.post([user("Hi")]) for session in sessions))
    await fake.wait_for(len(sessions))
    router.process.send_signal(signal.SIGTERM)
    await until(lambda: refuses_connections(router))
    gate.set()
    for answer in await turns:
        ok(answer)
    assert await router.process.wait() == 0
    assert have_ended(started)


async def test_one_ctrl_c_drains_though_the_supervisor_passes_it_on_before_it_arrives(router, fake):
    session, gate = await router.session(), asyncio.Event()
    fake.replies.append(Reply(gate=gate))
    turn = asyncio.create_task(session.post([user("Hi")]))
    await fake.wait_for(1)
    router.process.send_signal(signal.SIGINT)
    await until(lambda: refuses_connections(router))
    for worker in workers(router):
        worker.send_signal(signal.SIGINT)
    assert not (await asyncio.wait([turn], timeout=4))[0]
    gate.set()
    ok(await turn)


@pytest.mark.parametrize("shut_down", [False, True])
async def test_a_replaced_worker_leaves_a_removed_engine_removed(router, fake, shut_down):
    [engine], first = ok(await router.http.get("/engines"))["engines"], workers(router)
    assert (await router.http.delete(f"/engines/{engine['id']}")).status_code == 204
    if shut_down:
        await fake.stop()
    for worker in first:
        worker.kill()
    await until(lambda: len(workers(router) - first) == 2)
    assert ok(await router.http.get("/engines", timeout=30))["engines"] == []
