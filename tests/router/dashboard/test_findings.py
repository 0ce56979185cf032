import pytest

from tests.harness import ok
from tests.trainer import FAILED, cut, delete, played


async def findings(router):
    return ok(await router.http.get("/ui/api/overview"))["findings"]


async def titles(router):
    return [finding["title"] for finding in await findings(router)]


async def push(router, version):
    ok(await router.http.put("/weights", json={"version": version, "model_path": "checkpoint"}))


async def test_a_run_that_learns_has_no_findings(router):
    assert await findings(router) == []
    for step in range(5):
        await played(router, [0, 0])
        await played(router, [0, 1])
        await cut(router, f"step-{step}", 1)
        await push(router, step + 1)
    assert await findings(router) == []


@pytest.mark.parametrize(
    ("rewards", "words"), [([0, 0], "scored 0"), ([1, 1], "was solved"), ([0.5, 0.5], "the same reward")]
)
async def test_drops_are_explained_before_the_first_batch(router, rewards, words):
    for _ in range(4):
        await played(router, rewards, queue="math")
    [finding] = await findings(router)
    assert (finding["title"], finding["queue"]) == ("4 of the last 4 groups are dropped", "math")
    assert words in finding["advice"]
    listed = ok(await router.http.get("/ui/api/sessions", params=finding["sessions"]))["sessions"]
    assert len(listed) == 8


async def test_drops_count_until_their_batch_is_no_longer_recent(router):
    for rewards in [[0, 0]] * 4 + [[0, 1]]:
        await played(router, rewards)
    await cut(router, "first", 1)
    assert await titles(router) == ["4 of the last 5 groups are dropped"]
    for step in range(5):
        await played(router, [0, 1])
        await cut(router, f"step-{step}", 1)
    [queue] = ok(await router.http.get("/ui/api/overview"))["queues"]
    assert (queue["recent"]["groups"], sum(queue["recent"]["dropped"].values())) == (5, 0)
    assert await titles(router) == ["The last 5 batches were all cut at version 0"]


async def test_failing_sessions_are_reported_with_their_most_common_cause(router):
    await played(router, [FAILED] * 4)
    await (await router.session()).finish(reward=1)
    [finding] = await findings(router)
    assert (finding["level"], finding["title"]) == ("problem", "5 of the last 5 sessions failed")
    assert finding["advice"].endswith("in 4: crashed")


async def test_a_flat_reward_is_reported_where_no_filter_drops_it(router):
    await played(router, [0, 0])
    await cut(router, "b", 1, drop_zero_variance=False)
    assert await titles(router) == ["The last batches have a mean reward of 0"]


async def test_truncation_and_a_backlog_are_reported(router):
    await played(router, [0, 1], truncated=(0, 1))
    await cut(router, "b", 1)
    for _ in range(4):
        await played(router, [0, 1])
    assert await titles(router) == ["100% of recent rollouts ran out of tokens", "Groups for 4 batches are waiting"]


async def test_a_pause_a_full_disk_and_the_lack_of_an_engine_are_reported(router, monkeypatch):
    ok(await router.http.post("/weights/pause"))
    assert await titles(router) == ["The engines are paused for a weight update"]
    ok(await router.http.post("/weights/resume", json={"version": 1}))
    [engine] = ok(await router.http.get("/engines"))["engines"]
    await delete(router, f"/engines/{engine['id']}")
    monkeypatch.setattr(router.service.database.backend, "nearly_full", lambda: True)
    assert await titles(router) == ["No engine is usable", "The store's disk is nearly full"]
