import asyncio
import inspect
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from msgspec import structs

from router.client import AsyncClient, AsyncSession, Client, Invalid, Refused, RouterError, Session, answers
from router.client.sampling import sort_sampling
from router.http import batches, evals, fleet, groups, queues, views
from tests.fake_sglang import Reply
from tests.harness import until, user


async def test_a_reward_ends_the_session(client):
    async with client.session(metadata={"task": 1}) as session:
        await session.chat([user("Hi")])
        ending = await session.finish(np.float32(0.5), components={"format": True}, metadata={"n": np.int64(2)})
    detail = await session.inspect()
    assert (ending.state, ending.reward) == ("finished", 0.5)
    assert (detail["components"], detail["metadata"]) == ({"format": 1}, {"task": 1, "n": 2})


@pytest.mark.parametrize("error", [ValueError("no \ud800 tool"), TimeoutError(), KeyboardInterrupt()])
async def test_an_exception_is_a_failed_rollout_and_is_raised_on(client, error):
    session = await client.create_session()
    await session.chat([user("Hi")])
    with pytest.raises(type(error)):
        async with session:
            raise error
    detail = await session.inspect()
    assert (detail["state"], detail["error"].split(":")[0]) == ("failed", type(error).__name__)


async def test_cancellation_is_a_failed_rollout_and_stops_the_engine(client, fake):
    fake.replies.append(Reply(gate=asyncio.Event()))
    session = await client.create_session()

    async def rollout():
        async with session:
            await session.chat([user("Hi")])

    task = asyncio.create_task(rollout())
    await until(lambda: fake.jobs)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (await session.inspect())["error"] == "CancelledError"
    await until(lambda: not fake.jobs)


async def test_a_session_left_without_a_reward_fails(client, caplog):
    async with client.session() as session:
        await session.chat([user("Hi")])
    assert (await session.inspect())["state"] == "failed"
    assert "without a reward" in caplog.text


async def test_an_exception_after_the_reward_leaves_the_reward(client):
    session = await client.create_session()
    await session.chat([user("Hi")])
    await session.finish(1)
    with pytest.raises(OSError, match="clean-up"):
        async with session:
            raise OSError("clean-up")
    assert (await session.inspect())["reward"] == 1


async def test_an_absent_router_does_not_hide_the_rollouts_exception(router, caplog):
    async with AsyncClient(router.url, patience=0) as client:
        session = await client.create_session()
        await router.stop()
        with pytest.raises(KeyError):
            async with session:
                raise KeyError
    assert "stays open" in caplog.text


async def test_a_trainers_whole_sampling_dictionary_is_taken(client, fake):
    sampling = {
        "temperature": np.float64(0.7),
        "top_p": 0.9,
        "top_k": 40.0,
        "max_new_tokens": 3,
        "stop": None,
        "n": 8,
        "stop_token_ids": [7],
        "skip_special_tokens": False,
        "no_stop_trim": True,
        "repetition_penalty": 1.0,
        "min_p": 0.0,
        "logit_bias": {},
        "ignore_eos": False,
    }
    [session] = (await client.create_group(1, sampling=sampling)).sessions
    await session.chat([user("Hi")])
    sent = fake.requests[0]["sampling_params"]
    assert [sent[name] for name in ("temperature", "top_p", "top_k", "max_new_tokens")] == [0.7, 0.9, 40, 3]
    assert 7 in sent["stop_token_ids"]


def test_the_names_of_transformers_are_understood():
    settings, limits = sort_sampling({"do_sample": False, "temperature": 0.7, "top_k": 0, "eos_token_id": 0})
    assert (settings, limits) == ({"temperature": 0, "top_k": -1}, {"stop_token_ids": [0]})


def test_stops_under_two_names_all_count():
    limits = sort_sampling({"stop_token_ids": [5, 2], "eos_token_id": 2, "stop": "a", "stop_strings": ["b"]}).limits
    assert limits == {"stop_token_ids": [5, 2], "stop": ["a", "b"]}


@pytest.mark.parametrize(
    "lost", [{"min_p": 0.05}, {"repetition_penalty": 1.1}, {"typical_p": 0}, {"min_new_tokens": 1}, {"temprature": 0}]
)
def test_what_changes_the_distribution_is_never_dropped(lost):
    with pytest.raises(Invalid, match=next(iter(lost))):
        sort_sampling({"top_p": 1, **lost})


async def test_a_refusal_keeps_its_code(client):
    session = await client.create_session(temperature=1)
    with pytest.raises(Invalid) as caught:
        await session.chat([user("Hi")], temperature=0)
    assert (caught.value.status, caught.value.code, caught.value.param) == (400, "temperature_mismatch", "temperature")


async def test_the_url_and_key_come_from_the_environment(start_router, monkeypatch):
    router = await start_router(admin_key="secret")
    monkeypatch.setenv("ROLLOUT_ROUTER_URL", router.url)
    monkeypatch.setenv("ROLLOUT_ROUTER_ADMIN_KEY", "secret")
    async with AsyncClient() as client, AsyncClient(admin_key="wrong") as stranger:
        assert (await client.weights()).version == 0
        with pytest.raises(Refused, match="admin key"):
            await stranger.weights()


async def test_threads_share_a_blocking_client(router):
    def rollout(session):
        with session:
            session.chat([user("Hi")])
            session.finish(1 / len(session.samples()))

    def work():
        with Client(router.url) as client, ThreadPoolExecutor(4) as threads:
            list(threads.map(rollout, client.create_group(4).sessions))
            with pytest.raises(KeyboardInterrupt), client.session() as session:
                raise KeyboardInterrupt
            batch = client.batch("b", 1, drop_zero_variance=False)
        with pytest.raises(RouterError, match="closed"):
            client.weights()
        return batch, session.ending

    batch, ending = await asyncio.to_thread(work)
    assert (batch.rewards.tolist(), ending.error) == ([1] * 4, "KeyboardInterrupt")


async def test_a_program_that_never_closes_its_client_ends_quietly(router):
    code = "import sys; from router.client import Client; print(Client(sys.argv[1]).weights().version)"
    command = [sys.executable, "-X", "dev", "-c", code, router.url]
    done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("0\n", "")


def test_a_forked_client_says_so_and_does_not_hang(monkeypatch):
    with Client() as client, monkeypatch.context() as child:
        child.setattr(os, "getpid", lambda: -1)
        with pytest.raises(RouterError, match="fork"):
            client.create_session(top_k=0)


@pytest.mark.parametrize(("blocking", "asynchronous"), [(Client, AsyncClient), (Session, AsyncSession)])
def test_both_faces_have_the_same_methods(blocking, asynchronous):
    for name, method in inspect.getmembers(asynchronous, inspect.isfunction):
        if not name.startswith("_"):
            assert inspect.signature(getattr(blocking, name)).parameters == inspect.signature(method).parameters


def test_answers_have_only_fields_that_the_router_sends():
    for ours, theirs in {
        answers.CreatedSession: views.Created,
        answers.Ending: views.Finished,
        answers.CreatedGroup: groups.CreatedGroup,
        answers.GroupStatus: groups.GroupView,
        answers.QueueStatus: queues.QueueView,
        answers.Waiting: batches.Waiting,
        answers.BatchSummary: batches.BatchView,
        answers.BatchReport: batches.BatchDetail,
        answers.EvalReport: evals.EvalView,
        answers.Engine: fleet.EngineView,
        answers.Update: fleet.Updated,
    }.items():
        assert {field.name for field in structs.fields(ours)} <= set(theirs.model_fields)


def test_importing_it_loads_neither_torch_nor_the_server():
    code = "import sys, router.client, router.collector; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "router.client" in loaded
    assert not loaded & {"torch", "transformers", "tokenizers", "fastapi", "uvicorn", "engines", "router.http"}
