import asyncio
import itertools
import logging

import pytest

from router.client import Client, Invalid, Shortfall
from router.collector import AsyncCollector, Collector
from tests.fake_sglang import assert_exact
from tests.harness import ok, until, user
from tests.router.collector.agents import Agent, numbered, settled

SMALL = {"group_size": 2, "batch_groups": 2}


async def test_it_stays_one_batch_ahead_of_the_trainer(client):
    agent = Agent()
    async with AsyncCollector(client, ({"id": n} for n in itertools.count()), agent, **SMALL) as collector:
        await settled(collector, usable=4, open=0)
        batch = await collector.batch("b")
        await settled(collector, usable=4, open=0, trained=2)
    assert sorted(agent.started) == list(range(6))
    assert sorted(batch.rewards) == [0, 0, 1, 1]
    for sample in batch:
        assert_exact(sample.arrays())


async def test_every_dropped_group_is_replaced(client):
    kinds = [[1], [0], [0.5], ["not a number", 1], [0, 1]]
    prompts = [{"id": n, "rewards": kinds[n % 5]} for n in range(50)]
    async with AsyncCollector(client, prompts, Agent(), **SMALL, max_staleness=0) as collector:
        batch = await collector.batch("b")
    assert batch.report.prompt_ids == ["4", "9"]
    assert [batch.metrics[f"groups/dropped/{cause}"] for cause in ("all_solved", "all_zero", "all_equal")] == [2, 2, 2]
    assert 2 <= batch.metrics["groups/dropped/failed"] <= 2 * 3


async def test_groups_that_go_stale_are_replaced(client):
    async with AsyncCollector(client, numbered(9), Agent(), **SMALL, max_staleness=0) as collector:
        await settled(collector, usable=2, open=0)
        await client.push_weights("new", 1)
        batch = await collector.batch("b")
    assert (sorted(batch.report.prompt_ids), batch.metrics["groups/dropped/stale"]) == (["2", "3"], 2)


async def test_on_policy_nothing_starts_between_a_batch_and_the_push(client):
    agent = Agent()
    async with AsyncCollector(client, numbered(99), agent, **SMALL, max_staleness=0) as collector:
        for step in range(3):
            batch = await collector.batch(f"b{step}")
            assert (batch.metrics["groups/seen"], batch.metrics["version/min"]) == (2, step)
            await client.acknowledge(f"b{step}")
            await settled(collector, batches=step + 1, usable=0, open=0)
            assert len(agent.started) == 2 * (step + 1)
            await client.push_weights("new", step + 1)


async def test_quick_tasks_do_not_make_a_slow_one_stale(client):
    agent = Agent()
    slow = agent.hold(0)
    async with AsyncCollector(client, numbered(99), agent, **SMALL, max_staleness=1) as collector:
        await collector.batch("b0")
        await client.push_weights("new", 1)
        second = asyncio.create_task(collector.batch("b1"))
        await settled(collector, version=1, usable=1, open=1)
        assert not second.done()
        slow.set()
        assert "0" in (await second).report.prompt_ids


@pytest.mark.parametrize("remote", [False, True])
async def test_a_trainer_that_never_pushes_is_not_left_waiting(client, remote):
    async with AsyncCollector(client, numbered(99), Agent(), **SMALL, max_staleness=0) as collector:
        for name in "abc":
            batch = await (client.batch(name, 2, timeout=20) if remote else collector.batch(name, timeout=20))
            await client.acknowledge(name)
    assert sorted(batch.report.prompt_ids) == ["4", "5"]


async def test_no_more_rollouts_run_at_once_than_allowed(client):
    running = peak = 0

    async def agent(prompt, session):
        nonlocal running, peak
        peak = max(peak, running := running + 1)
        await session.chat([user("Hello")])
        running -= 1
        return 1

    async with AsyncCollector(client, range(12), agent, group_size=2, batch_groups=9, concurrency=4, epochs=1) as c:
        await c.start_eval("e", range(9), step=0)
        await c.wait()
    assert (peak, c.progress.rollouts) == (4, 33)


async def raises(session):
    raise KeyError(session.base_url)


async def hangs(session):
    await asyncio.Event().wait()


async def scores_its_timeout(session):
    try:
        await hangs(session)
    except asyncio.CancelledError:
        return 0


async def cancels_itself(session):
    raise asyncio.CancelledError


async def exits(session):
    raise SystemExit(2)


async def forgets(session):
    pass


async def returns_nan(session):
    return float("nan")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (raises, "KeyError"),
        (hangs, "ran for more than"),
        (scores_its_timeout, "ran for more than"),
        (cancels_itself, "CancelledError"),
        (exits, "SystemExit"),
        (forgets, "without a reward"),
        (returns_nan, "reward: Input should be"),
    ],
)
async def test_an_agents_fault_is_a_failed_rollout(client, router, caplog, fault, cause):
    caplog.set_level(logging.INFO, "httpx")
    caplog.set_level(logging.DEBUG, "router.collector")

    async def agent(prompt, session):
        await session.chat([user("Hello")])
        return await fault(session)

    seconds = 0.2 if "ran for" in cause else 60
    async with AsyncCollector(client, [0], agent, **SMALL, epochs=1, rollout_timeout=seconds) as collector:
        await collector.wait()
    sessions = ok(await router.http.get("/sessions"))["sessions"]
    assert [(each["state"], cause in each["error"]) for each in sessions] == [("failed", True)] * 6
    assert cause in caplog.text
    assert not any(each["session_id"] in caplog.text for each in sessions)


@pytest.mark.parametrize("outage", [range(8), range(40), range(1, 40)])
@pytest.mark.parametrize("count", [4, 24])
async def test_an_outage_skips_no_prompt(client, monkeypatch, outage, count):
    monkeypatch.setattr("router.collector.feeder._LONGEST_BACKOFF", 0.01)
    monkeypatch.setattr("router.collector.source._PATIENCE", 60)
    agent, calls = Agent(), itertools.count()

    async def flaky(prompt, session):
        if next(calls) in outage:
            raise ConnectionError
        return await agent(prompt, session)

    plan = {"group_size": 2, "batch_groups": count, "concurrency": 4, "epochs": 1}
    async with AsyncCollector(client, numbered(count), flaky, **plan) as collector:
        assert sorted(map(int, (await collector.batch("b")).report.prompt_ids)) == list(range(count))


async def test_a_prompt_that_fails_while_others_do_not_is_skipped_aloud(client, caplog):
    agent, prompts = Agent(), [{"id": "broken", "rewards": ["not a number"]}, *numbered(99)]
    async with AsyncCollector(client, prompts, agent, group_size=2, batch_groups=1, max_staleness=0) as collector:
        for name in "abcd":
            await collector.batch(name)
    assert agent.started["broken"] == 3 * 2
    assert "'broken' is skipped" in caplog.text


async def test_it_says_loudly_that_nearly_everything_is_dropped(client, caplog):
    async with AsyncCollector(client, [{"id": 0, "rewards": [0]}], Agent(), **SMALL) as collector:
        await until(lambda: "NEARLY ALL DROPPED" in caplog.text)
        with pytest.raises(Shortfall, match="all_zero"):
            await collector.batch("b", timeout=0.01)
    [record] = [record for record in caplog.records if "NEARLY" in record.message]
    assert record.levelno == logging.WARNING
    assert "No rollout earns a reward" in record.message


async def test_a_healthy_run_shows_progress_and_no_warning(client, caplog):
    caplog.set_level(logging.INFO, "router.collector")
    async with AsyncCollector(client, numbered(24), Agent(), group_size=2, batch_groups=24, epochs=1) as collector:
        await collector.wait()
    [line] = caplog.messages
    assert "0 open, 24 usable, 0 trained | dropped: none | 48 rollouts" in line
    assert "reward 0.500" in line


async def test_solved_prompts_are_retired(client):
    agent, prompts = Agent(), [{"id": "easy", "rewards": [1]}, {"id": "fair"}]
    plan = {"group_size": 2, "batch_groups": 1, "max_staleness": 0, "retire_after": 2}
    async with AsyncCollector(client, prompts, agent, **plan) as collector:
        for name in "abcd":
            await collector.batch(name)
    assert (agent.started, collector.progress.retired) == ({"easy": 4, "fair": 8}, 1)


async def test_running_out_of_prompts_is_an_error_and_not_a_wait(client):
    async with AsyncCollector(client, [{"id": 0, "rewards": [1]}], Agent(), **SMALL, retire_after=1) as collector:
        with pytest.raises(Shortfall, match="no prompts left"):
            await collector.batch("b")


async def test_what_stops_the_background_work_reaches_the_trainer(client):
    def prompts():
        yield {"id": 0}
        raise OSError("the data set is gone")

    with pytest.raises(OSError, match="data set"):
        async with AsyncCollector(client, prompts(), Agent(), **SMALL) as collector:
            await collector.batch("b")


async def test_it_goes_on_across_a_restart_of_the_router(client, router):
    async with AsyncCollector(client, numbered(99), Agent(), **SMALL) as collector:
        first = await collector.batch("a")
        await router.restart()
        batches = [first, *[await collector.batch(name) for name in "bcd"]]
    assert len({id for batch in batches for id in batch.report.group_ids}) == 8


async def test_a_blocking_trainer_has_it_work_in_the_background(router):
    def train():
        with Client(router.url) as client, Collector(client, numbered(9), Agent(), **SMALL) as collector:
            asyncio.run(settled(collector, usable=4))
            collector.start_eval("e", numbered(3), step=0, group_size=2)
            return collector.batch("b"), collector.wait_eval("e")

    batch, report = await asyncio.to_thread(train)
    assert (len(batch), report.metrics["pass@1"]) == (4, 0.5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"group_size": 1}, "no variance"),
        ({"max_stalenes": 1}, "max_stalenes"),
        ({"sampling": {"min_p": 0.1}}, "min_p"),
        ({"settings": {"max_seq_len": 1}}, "max_seq_len"),
        ({"prompts": "prompts.jsonl"}, "read_prompts"),
        ({"prompts": iter([1]), "shuffle": 1}, "sequence"),
        ({"agent": forgets}, "two arguments"),
    ],
)
def test_a_mistake_is_refused_before_any_work(change, message):
    with pytest.raises(Invalid, match=message):
        AsyncCollector(None, **{"prompts": [1], "agent": Agent(), **SMALL, **change})


async def test_groups_are_judged_by_the_rules_of_the_batch_that_is_awaited(client):
    plan = {"group_size": 2, "batch_groups": 1}
    prompts = [{"id": number, "rewards": [0]} for number in range(6)]
    async with AsyncCollector(client, prompts, Agent(), **plan, drop_zero_variance=False) as collector:
        await collector.batch("unfiltered")
    async with AsyncCollector(client, [*prompts, {"id": "varied"}], Agent(), **plan) as collector:
        assert (await collector.batch("filtered", timeout=10)).report.prompt_ids == ["varied"]
