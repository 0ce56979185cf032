"""The router as a process: killed under load, stopped gently, or unable to start."""

import asyncio
import signal
import socket
import subprocess
import sys

import httpx
import pytest

from tests.fake_sglang import Reply, assert_exact
from tests.families import family_checkpoint
from tests.harness import RouterProcess, refused, until, user
from tests.servers import free_port

RETRY = {"x-stainless-retry-count": "1"}


async def test_kill_9_under_load_loses_no_answered_turn_and_the_sessions_go_on(serve_flags):
    async def talk(session, history):
        try:
            for _ in range(200):
                history += [user("On"), await session.chat([*history, user("On")], top_k=3, headers=RETRY)]
        except httpx.TransportError:
            return

    async with RouterProcess(*serve_flags) as router:
        histories = {await router.session(): [] for _ in range(16)}
        for goal in (100, 200):
            load = asyncio.gather(*(talk(*pair) for pair in histories.items()))
            await until(lambda goal=goal: sum(map(len, histories.values())) >= 2 * goal, 120)
            router.process.kill()
            await load
            await router.restart()
        for session, history in histories.items():
            history += [user("Last"), await session.chat([*history, user("Last")])]
            turns = (await session.inspect())["turns"]
            path, turn = [], turns[-1]
            while turn:
                path = [*turn["messages"], turn["reply"], *path]
                assert len(turn["messages"]) == 1, "an answered turn had to be rendered again"
                turn = turn["parent"] is not None and turns[turn["parent"]]
            assert path == history
            for sample in await session.samples():
                assert_exact(sample)
            assert (await session.finish(reward=1))["state"] == "finished"


async def test_a_router_that_is_told_to_stop_finishes_its_turns_first(serve_flags, fake):
    async with RouterProcess(*serve_flags) as router:
        session, gate = await router.session(), asyncio.Event()
        fake.replies.append(Reply("In time", gate=gate))
        turn = asyncio.create_task(session.chat([user("Hi")]))
        await fake.wait_for(1)
        router.process.send_signal(signal.SIGTERM)
        await asyncio.sleep(0.5)
        gate.set()
        assert (await turn)["content"] == "In time"
        assert await router.process.wait() == 0
    assert "Traceback" not in router.log


async def test_a_drain_ends_waiting_pulls_at_once_and_late_turns_with_503(serve_flags, fake):
    async with RouterProcess(*serve_flags, "--drain-timeout", 1) as router:
        session = await router.session()
        await session.chat([user("Hi")])
        fake.replies.append(Reply(gate=asyncio.Event()))
        pull = asyncio.create_task(router.http.put("/batches/b", json={"groups": 1, "timeout": 600}))
        turn = asyncio.create_task(session.post([user("Slow")]))
        await fake.wait_for(2)
        router.process.send_signal(signal.SIGTERM)
        assert (await pull).status_code == 202
        refused(await turn, 503, "shutting_down")
        assert await router.process.wait() == 0
        await router.restart()
        assert "outage" in (await session.finish(reward=0, all_calls_answered=True))["error"]
    assert "Traceback" not in router.log


async def test_a_store_that_fails_gives_503_and_the_session_counts_it_as_an_outage(router, session):
    await session.chat([user("Hi")])
    backend = router.service.database.backend
    backend.begin_write, working = "BEGIN BROKEN", backend.begin_write
    refused(await session.post([user("Again")]), 503, "store_unavailable")
    backend.begin_write = working
    assert (await session.finish(reward=0))["state"] == "failed"
    assert len(await session.samples()) == 1


async def failed_start(*arguments):
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "router", "serve", "--port", "0", *map(str, arguments), stderr=subprocess.PIPE
    )
    _, errors = await process.communicate()
    assert (process.returncode, errors.count(b"\n")) == (1, 1), errors.decode()
    return errors.decode()


async def test_a_missing_model_is_one_line(serve_flags, tmp_path):
    assert str(tmp_path / "nothing") in await failed_start(*serve_flags, "--model", tmp_path / "nothing")


@pytest.mark.parametrize("workers", [1, 3])
async def test_an_unreachable_engine_is_one_line(serve_flags, fake, workers):
    await fake.stop()
    assert fake.url in await failed_start(*serve_flags, "--workers", workers)


@pytest.mark.parametrize("password", ["top-secret", "top@secret", "top/secret", "top%secret"])
async def test_a_database_that_cannot_be_reached_is_one_line_without_its_password(serve_flags, password):
    line = await failed_start(*serve_flags, "--database", f"postgresql://me:{password}@127.0.0.1:{free_port()}/runs")
    assert "database" in line
    assert "secret" not in line


async def test_a_port_in_use_is_one_line(serve_flags):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in await failed_start(*serve_flags, "--port", taken.getsockname()[1])


async def test_a_data_folder_of_another_tokenizer_is_one_line(serve_flags, router, model_dir, tmp_path):
    await router.stop()
    other = family_checkpoint("llama3", tmp_path / "other", model_dir)
    assert "another tokenizer" in await failed_start(*serve_flags, "--model", other)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--host", "0.0.0.0"], "--admin-key"),
        (["--public-url", "https://router.example"], "--admin-key"),
        (["--temperature", "nan"], "--temperature"),
        (["--engine", "localhost:30000"], "--engine"),
        (["--workers", "2"], "--workers needs --engine"),
        (["--database", "sqlite:///rollouts.db"], "--data-dir"),
    ],
)
async def test_a_wrong_flag_is_one_line(flags, cause):
    assert cause in await failed_start(*flags)
