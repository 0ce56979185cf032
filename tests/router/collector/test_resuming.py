import pytest

from router.client import Invalid
from router.collector import AsyncCollector
from tests.router.collector.agents import Agent, numbered, settled


@pytest.fixture
def plan(tmp_path):
    return {"group_size": 2, "batch_groups": 2, "state": tmp_path / "state"}


async def test_prompts_in_flight_at_a_stop_are_run_again(client, plan):
    first, second = Agent(), Agent()
    first.hold(0, 2)
    async with AsyncCollector(client, iter(numbered(6)), first, **plan) as collector:
        await settled(collector, usable=2, open=2)
    assert (await client.queue()).open == 0
    async with AsyncCollector(client, iter(numbered(6)), second, **plan) as collector:
        ids = [id for name in "abc" for id in (await collector.batch(name)).report.prompt_ids]
    assert sorted(ids) == list("012345")
    assert sorted(second.started) == [0, 2, 4, 5]


async def test_prompts_that_an_outage_outlasted_are_left_to_the_next_run(client, plan, caplog):
    async def down(prompt, session):
        raise ConnectionError

    for agent in (down, Agent()):
        async with AsyncCollector(client, numbered(3), agent, **plan, epochs=1) as collector:
            await collector.wait()
    assert sorted(agent.started) == [0, 1, 2]
    assert caplog.text.count("is skipped") == 3


async def test_retired_prompts_stay_retired(client, plan):
    prompts, agent = [{"id": "easy", "rewards": [1]}, {"id": "fair"}], Agent()
    for epochs in (1, 3):
        async with AsyncCollector(client, prompts, agent, **plan, epochs=epochs, retire_after=1) as collector:
            await collector.wait()
    assert agent.started == {"easy": 2, "fair": 6}


async def test_other_prompts_are_not_taken_for_the_same(client, plan):
    async with AsyncCollector(client, numbered(3), Agent(), **plan, epochs=1) as collector:
        await collector.wait()
    for prompts in (numbered(3)[::-1], numbered(2)):
        with pytest.raises(Invalid, match="Prompt 3 is not the one"):
            await AsyncCollector(client, prompts, Agent(), **plan, epochs=1).__aenter__()


async def test_two_collectors_cannot_share_a_state_file(client, plan):
    for _ in range(2):
        async with AsyncCollector(client, [], Agent(), **plan):
            with pytest.raises(Invalid, match="another collector"):
                await AsyncCollector(client, [], Agent(), **plan).__aenter__()


async def test_a_file_that_is_no_state_file_is_left_alone(client, plan):
    plan["state"].write_text('{"id": 1}\n' * 99)
    with pytest.raises(Invalid, match="cannot be used"):
        await AsyncCollector(client, [], Agent(), **plan).__aenter__()
    assert plan["state"].read_text() == '{"id": 1}\n' * 99
