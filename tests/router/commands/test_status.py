import json

from sessions.errors import Unavailable
from tests.harness import ok
from tests.trainer import FAILED, cut, delete, new_group, played


def words(text):
    return " ".join(text.split())


async def test_a_new_router_is_healthy_and_has_nothing_wrong(router, fake, command):
    text = (await command(router, "status")).text
    assert f"{router.url} is healthy" in text
    assert f"{fake.url}: healthy, version 0" in text
    assert not any(word in text for word in ("PROBLEM", "WARNING", "PAUSED", "Failures"))


async def test_it_shows_progress_drops_and_the_latest_metrics(router, command):
    for rewards in ([0, 1], [0, 1], [1, 1], [0, 1], [0, 1]):
        await played(router, rewards)
        if (await router.http.get("/queues/default")).json()["usable"] == 2:
            await cut(router, f"step-{(await router.http.get('/queues/default')).json()['batches']}", 2)
    await played(router, [0, 1])
    await played(router, [0, 0])
    await new_group(router, 2)
    for step, rewards in enumerate(([0, 0], [0, 1], None)):
        ok(await router.http.put(f"/evals/math-{step}", json={"step": step, "groups": 1}))
        if rewards:
            await played(router, rewards, eval=f"math-{step}")

    text = words((await command(router, "status")).text)
    assert "default: 1 of 2 groups usable for the next batch, 1 open; to be dropped: 1 all_zero" in text
    assert "4 groups trained in 2 batches; dropped: 1 all_solved" in text
    assert "latest batch: step-1" in text
    assert "reward 0.667" in text
    assert "math-0" not in text
    assert "math-1: step 1, complete, 1 of 1 group reward 0.5" in text
    assert "pass@1 0.5, pass@2 1" in text
    assert "math-2: step 2, running, 0 of 1 group" in text

    status = json.loads((await command(router, "status", "--json")).text)
    assert status["healthy"]
    assert status["latest_batches"]["default"]["metrics"] == ok(await router.http.get("/batches/step-1"))["metrics"]
    assert status["latest_complete_eval"]["metrics"]["pass@2"] == 1


async def test_it_says_why_nothing_is_learnt(router, command):
    for _ in range(4):
        await played(router, [0, 0, FAILED])
    await (await router.session()).finish(error="\x1b[2Jsandbox\ndied")
    ok(await router.http.post("/weights/pause"))
    text = words((await command(router, "status")).text)
    assert "version 0, PAUSED" in text
    assert "4 of the last 4 groups are dropped (queue default)" in text
    assert "5 of the last 13 sessions failed" in text
    assert r"4 x crashed 1 x \x1b[2Jsandbox\ndied" in text


async def test_with_no_engine_it_exits_with_1(router, command, monkeypatch):
    [engine] = ok(await router.http.get("/engines"))["engines"]
    await delete(router, f"/engines/{engine['id']}")
    result = await command(router, "status")
    assert result.status == 1
    assert "UNHEALTHY" in result.out
    assert "Add one with POST /engines" in result.out
    monkeypatch.setenv("ROLLOUT_ROUTER_JSON", "1")
    result = await command(router, "status")
    assert (result.status, json.loads(result.out)["healthy"]) == (1, False)


async def test_with_its_store_away_it_says_that_much(router, command, monkeypatch):
    async def away(*_):
        raise Unavailable("The store is away.", code="store_unavailable")

    with monkeypatch.context() as patch:
        patch.setattr(router.service.database, "read", away)
        patch.setattr(router.service.database, "failure", "away")
        result = await command(router, "status")
    assert result.status == 1
    assert "UNHEALTHY. The store is not available" in result.out
