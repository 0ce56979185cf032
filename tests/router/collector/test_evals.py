import asyncio

import pytest

from router.collector import AsyncCollector
from tests.harness import until
from tests.router.collector.agents import Agent, numbered

SMALL = {"group_size": 2, "batch_groups": 1}


async def test_a_slow_eval_is_reported_whole_under_its_own_step(client):
    agent = Agent()
    slow = agent.hold(3)
    async with AsyncCollector(client, [{"id": "train"}], agent, **SMALL) as collector:
        await collector.start_eval("first", numbered(4), step=1, group_size=2)
        async with asyncio.timeout(20):
            while (early := await collector.wait_eval("first", timeout=0.01)).finished < 3:
                pass
        await collector.start_eval("second", numbered(2), step=2)
        assert (await collector.wait_eval("second")).complete
        assert (await collector.batch("b")).report.prompt_ids == ["train"]
        slow.set()
        report = await collector.wait_eval("first")
    assert not early.complete
    assert (report.step, report.finished, report.metrics["pass@1"], report.metrics["pass@2"]) == (1, 4, 0.5, 1)


async def test_the_end_of_a_run_waits_for_its_last_eval(client):
    agent = Agent()
    slow = agent.hold(0)
    async with AsyncCollector(client, [], agent, **SMALL) as collector:
        await collector.start_eval("last", numbered(2), step=9)
        asyncio.get_running_loop().call_later(0.2, slow.set)
    report = await client.eval("last")
    assert (report.finished, report.metrics["rollouts/failed"]) == (2, 0)


async def test_an_eval_in_which_every_rollout_fails_has_no_mean(client):
    async with AsyncCollector(client, [], Agent(), **SMALL) as collector:
        await collector.start_eval("e", [{"id": 0, "rewards": ["0.5"]}], step=0, group_size=3)
        metrics = (await collector.wait_eval("e")).metrics
    assert (metrics["reward/mean"], metrics["rollouts/failed"]) == (None, 3)


async def test_an_eval_that_was_cut_short_is_run_again_and_a_whole_one_is_not(client):
    agent = Agent()
    agent.hold(1)

    async def crash():
        async with AsyncCollector(client, [], agent, **SMALL) as collector:
            await collector.start_eval("e", numbered(2), step=0)
            await until(lambda: collector.progress.rollouts == 1 and len(agent.started) == 2)
            raise MemoryError

    with pytest.raises(MemoryError):
        await crash()
    agent.gates.clear()
    for _ in range(2):
        async with AsyncCollector(client, [], agent, **SMALL) as collector:
            await collector.start_eval("e", numbered(2), step=0)
            report = await collector.wait_eval("e")
    assert (report.finished, report.metrics["rollouts/failed"], agent.started) == (2, 0, {0: 2, 1: 2})


async def test_an_eval_that_is_closed_early_takes_no_more_prompts(client):
    agent = Agent()
    slow = agent.hold(0)
    async with AsyncCollector(client, [], agent, **SMALL, concurrency=1) as collector:
        await collector.start_eval("e", numbered(9), step=0)
        await until(lambda: agent.started)
        await client.close_eval("e")
        slow.set()
    assert list(agent.started) == [0]


async def test_an_evals_sampling_is_laid_over_that_of_training(client, fake):
    sampling = {"temperature": 0.8, "top_p": 0.9, "max_new_tokens": 5}
    async with AsyncCollector(client, [], Agent(), **SMALL, sampling=sampling) as collector:
        await collector.start_eval("e", numbered(1), step=0, sampling={"temperature": 0.2, "max_tokens": 7})
    sent = fake.requests[0]["sampling_params"]
    assert (sent["temperature"], sent["top_p"], sent["max_new_tokens"]) == (0.2, 0.9, 7)
