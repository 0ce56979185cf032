import asyncio
import signal

import httpx
import pytest

from router import bell
from sessions.store import cuts
from tests.fake_sglang import assert_exact
from tests.harness import RouterProcess, ok, refused, until, user
from tests.trainer import FAILED, NO_DROPS, counts, cut, delete, new_group, played, put, samples


@pytest.fixture
def looks(monkeypatch):
    """One entry for each time that a pull has looked at its queue."""
    seen, plan = [], cuts.plan

    def counted(*arguments):
        seen.append(plan(*arguments))
        return seen[-1]

    monkeypatch.setattr(cuts, "plan", counted)
    return seen


async def test_a_batch_is_the_earliest_created_usable_groups_and_looks_no_further(router):
    late = await new_group(router, 2)
    first, second = await new_group(router, 2, prompt_id="a"), await new_group(router, 2)
    for group in (second, first):
        await group.play([1, 0])
    beyond = await played(router, [0, 0], prompt_id="hard")
    batch = await cut(router, "1", 2)
    assert (batch["group_ids"], batch["prompt_ids"], batch["dropped_groups"]) == (
        [first.id, second.id],
        ["a", None],
        [],
    )
    await late.play([0, 1])
    last = await played(router, [0, 1])
    batch = await cut(router, "2", 2)
    assert batch["group_ids"] == [late.id, last.id]
    assert batch["dropped_groups"] == [{"group_id": beyond.id, "prompt_id": "hard", "cause": "all_zero"}]
    assert batch["metrics"]["episodes"] == 8
    assert [(await beyond.inspect())[key] for key in ("state", "batch", "cause")] == ["dropped", "2", "all_zero"]


async def test_a_rollout_counts_once_in_the_baseline_however_many_samples_it_has(router):
    group = await new_group(router, 2, prompt_id="p", metadata={"task": 1})
    for text in "AB":
        await group.sessions[0].chat([user(text)])
    await group.play([1, 0])
    batch = await cut(router, "b", 1, advantage="centered")
    found = await samples(router, "b")
    assert [sample["advantage"] for sample in found] == [0.5, 0.5, 0.5, -0.5]
    assert (batch["metrics"]["rollouts/trained"], batch["metrics"]["reward/mean"]) == (2, 0.5)
    assert batch["metrics"]["tokens/trained"] == sum(sum(sample["loss_mask"]) for sample in found)
    for sample in found:
        assert (sample["group_id"], sample["prompt_id"], sample["metadata"]) == (group.id, "p", {"task": 1})
        assert_exact(sample)


async def test_a_failed_rollout_leaves_its_group_and_is_counted(router):
    await played(router, [1, 0, FAILED])
    metrics = (await cut(router, "b", 1))["metrics"]
    assert (metrics["reward/mean"], metrics["rollouts/failed"], metrics["stop_rate"]) == (0.5, 1, 1)
    assert [sample["advantage"] for sample in await samples(router, "b")] == [0.5 / 0.500001, -0.5 / 0.500001]


async def test_metrics_are_taken_before_the_filter(router):
    for rewards in ([1, 1], [1, 1], [1, 0]):
        await played(router, rewards)
    metrics = (await cut(router, "b", 1))["metrics"]
    assert metrics["reward/mean"] == metrics["solve_rate"] == pytest.approx(5 / 6)
    assert (metrics["reward/mean_trained"], metrics["groups/seen"], metrics["groups/dropped/all_solved"]) == (0.5, 3, 2)


async def test_a_truncated_rollout_is_masked_but_counts_in_the_baseline(router):
    await played(router, [1, 0], truncated={0, 1}, queue="cut")
    await played(router, [1, 0, 0, 0], truncated={0})
    metrics = (await cut(router, "b", 1, mask_truncated=True, advantage="centered"))["metrics"]
    assert (metrics["stop_rate"], metrics["rollouts/masked_truncated"], metrics["rollouts/trained"]) == (0.75, 1, 3)
    assert (metrics["reward/mean"], metrics["reward/mean_trained"], metrics["length/min"]) == (0.25, 0, 3)
    assert [(each["advantage"], each["finish_reason"]) for each in await samples(router, "b")] == [(-0.25, "stop")] * 3
    assert (await put(router, "c", 1, queue="cut", mask_truncated=True)).json()["dropped"]["truncated"] == 1
    await cut(router, "c", 1, queue="cut")
    assert [(each["truncated"], each["finish_reason"]) for each in await samples(router, "c")] == [(True, "length")] * 2


async def test_a_last_call_that_overflowed_truncates_the_rollout(router):
    group = await new_group(router, 2, max_seq_len=100)
    for reward, session in enumerate(group.sessions):
        await session.chat([user("Go")])
        if reward:
            refused(await session.post([user("long " * 200)]), 400, "context_length_exceeded")
        await session.finish(reward=reward)
    assert (await cut(router, "b", 1))["metrics"]["stop_rate"] == 0.5


async def test_half_a_reward_is_unsolved_and_components_are_averaged_where_given(router):
    group = await new_group(router, 2, top_p=0.9)
    for session, reward, components in zip(group.sessions, (0.5, 0), ({"a": 1, "b": 4}, {"a": 0}), strict=True):
        await session.chat([user("Go")])
        await session.finish(reward=reward, components=components)
    metrics = (await cut(router, "b", 1))["metrics"]
    assert (metrics["solve_rate"], metrics["length/solved_mean"], metrics["length/unsolved_mean"]) == (0, None, 12)
    assert (metrics["reward/components/a"], metrics["reward/components/b"]) == (0.5, 4)


async def test_tokens_that_met_the_mask_cap_are_counted(router, fake):
    fake.mask_width = 2048
    await played(router, [1, 0], truncated={0, 1}, top_p=0.9)
    assert (await cut(router, "b", 1))["metrics"]["tokens/mask_capped"] == 6


async def test_staleness_is_judged_when_the_batch_is_cut(router, fake):
    await played(router, [1, 0])
    ok(await router.http.put("/weights", json={"version": 2, "model_path": "two"}))
    fresh = await played(router, [1, 0])
    ok(await router.http.put("/weights", json={"version": 3, "model_path": "three"}))
    assert [(await counts(router, max_staleness=limit))["usable"] for limit in (0, 1, 3)] == [0, 1, 2]
    batch = await cut(router, "b", 1, max_staleness=1)
    assert (batch["group_ids"], batch["version"]) == ([fresh.id], 3)
    metrics = batch["metrics"]
    assert (metrics["groups/dropped/stale"], metrics["staleness/max_trained"], metrics["version/min"]) == (1, 1, 0)


async def test_equal_rewards_give_202_with_the_causes_and_consume_nothing(router):
    for rewards in ([0.1] * 3, [0, 0], [1, 1], [1, FAILED]):
        await played(router, rewards)
    await new_group(router, 2)
    response = await put(router, "b", 2, timeout=0.05)
    drops = NO_DROPS | {"all_equal": 1, "all_zero": 1, "all_solved": 1, "failed": 1}
    assert (response.status_code, response.json()) == (202, {"ready": 0, "needed": 2, "open": 1, "dropped": drops})
    queue = await counts(router)
    assert (queue["ready"], queue["usable"], queue["unusable"], queue["dropped"]) == (4, 0, drops, NO_DROPS)
    await cut(router, "b", 3, drop_zero_variance=False)
    assert {sample["advantage"] for sample in await samples(router, "b")} == {0}
    assert (await counts(router))["usable"] == 1
    assert (await counts(router, drop_zero_variance=True))["usable"] == 0


@pytest.mark.parametrize("ending", ["finish", "delete"])
async def test_a_waiting_pull_is_woken_by_the_last_session(router, monkeypatch, looks, ending):
    monkeypatch.setattr(bell, "RECHECK_SECONDS", 1000)
    group = await new_group(router, 3)
    for reward, session in enumerate(group.sessions[:2]):
        await session.chat([user("Go")])
        await session.finish(reward=reward)
    pull = asyncio.create_task(cut(router, "b", 1, timeout=1000))
    await until(lambda: looks)
    await (group.sessions[2].finish(reward=0) if ending == "finish" else delete(router, group.sessions[2].path))
    assert (await asyncio.wait_for(pull, 20))["metrics"]["rollouts/failed"] == 1


async def test_a_waiting_pull_is_woken_by_an_idle_session_failing(start_router, monkeypatch):
    monkeypatch.setattr(bell, "RECHECK_SECONDS", 1000)
    router = await start_router(idle_timeout=1)
    done, _ = (await new_group(router, 2)).sessions
    await done.chat([user("Go")])
    await done.finish(reward=1)
    batch = await asyncio.wait_for(cut(router, "b", 1, timeout=1000, drop_zero_variance=False), 20)
    assert batch["metrics"]["rollouts/failed"] == 1


async def test_a_waiting_pull_sees_what_another_process_finishes(router, start_router, looks):
    pull = asyncio.create_task(cut(router, "b", 1, timeout=60))
    await until(lambda: looks)
    group = await played(await start_router(), [1, 0])
    batch = await asyncio.wait_for(pull, 20)
    assert batch["group_ids"] == [group.id]
    assert batch["metrics"]["time/waited"] > 0


async def test_a_pull_whose_trainer_has_left_takes_nothing(router, looks):
    with pytest.raises(httpx.ReadTimeout):
        await router.http.put("/batches/lost", json={"groups": 1}, timeout=0.2)
    await played(router, [1, 0])
    await cut(router, "b", 1)
    refused(await router.http.get("/batches/lost"), 404, "batch_not_found")


async def test_racing_pulls_of_one_name_get_one_batch_and_of_others_the_next(router):
    ids = [(await played(router, [1, 0])).id for _ in range(5)]
    answers = await asyncio.gather(*(cut(router, name, 2) for name in "aabb"))
    assert (answers[0], answers[2]) == (answers[1], answers[3])
    assert sorted([answers[0]["group_ids"], answers[2]["group_ids"]]) == sorted([ids[:2], ids[2:4]])


async def test_a_batch_is_the_same_after_kill_9_until_it_is_acknowledged(model_dir, fake, tmp_path):
    async with RouterProcess("--model", model_dir, "--engine", fake.url, "--data-dir", tmp_path) as router:
        for _ in range(2):
            await played(router, [1, 0])
        batch, data = await cut(router, "b", 1), (await router.http.get("/batches/b/samples")).content
        await router.stop(signal.SIGKILL)
        await router.start()
        assert await cut(router, "b", 1, timeout=5) == batch == ok(await router.http.get("/batches/b"))
        assert (await router.http.get("/batches/b/samples")).content == data
        assert "groups 1" in refused(await put(router, "b", 2), 409, "batch_exists")["message"]
        for _ in range(2):
            await delete(router, "/batches/b")
        refused(await put(router, "b", 1), 409, "batch_acknowledged")
        refused(await router.http.get("/batches/b/samples"), 409, "batch_acknowledged")
        assert ok(await router.http.get("/batches/b")) == batch | {"acknowledged": True}


@pytest.mark.parametrize("name", ["run/7/samples", "100% ü?#%2F", "'; DROP TABLE batches"])
async def test_names_are_text(router, name):
    await played(router, [1, 0], queue=name)
    assert (await cut(router, name, 1, queue=name))["name"] == name
    assert len(await samples(router, name)) == 2
    assert (await counts(router, name))["trained"] == 1


async def test_batches_and_queues_are_listed_in_pages(router):
    for name, queue in zip("abc", "xyx", strict=True):
        await played(router, [1, 0], queue=queue)
        await cut(router, name, 1, queue=queue)

    async def names(kind, **params):
        found, cursor = [], ""
        while cursor is not None:
            page = ok(await router.http.get(f"/{kind}", params={"limit": 1, "cursor": cursor, **params}))
            found, cursor = found + [each["name"] for each in page[kind]], page["next_cursor"]
        return "".join(found)

    assert (await names("batches"), await names("batches", queue="x", order="newest")) == ("abc", "ca")
    assert ok(await router.http.get("/batches"))["batches"][0]["metrics"]["reward/mean"] == 0.5
    await delete(router, "/queues/x")
    assert (await names("batches"), await names("queues"), await names("batches", queue="x")) == ("b", "y", "")


async def test_bad_pulls_are_refused_and_change_nothing(router):
    await played(router, [1, 0])
    before = await counts(router)
    for fields in (
        *({"groups": groups} for groups in (0, 1.5, "1", True, 16_385)),
        *({"timeout": -1}, {"timeout": 3601}, {"max_staleness": -1}, {"advantage": "rank"}, {"queue": ""}, {"size": 1}),
    ):
        error = refused(await router.http.put("/batches/b", json={"groups": 1, **fields}), 400)
        assert error["param"] == next(iter(fields))
    for name in ("x" * 257, "%00", "%ff"):
        refused(await router.http.put(f"/batches/{name}", json={"groups": 1}), 400)
    for query in ("max_staleness=x", "max_reward=nan", "stale=1"):
        refused(await router.http.get(f"/queues/default?{query}"), 400)
    refused(await router.http.delete("/batches/b"), 404, "batch_not_found")
    assert await counts(router) == before
    assert "/batches/{name}" in ok(await router.http.get("/openapi.json"))["paths"]
