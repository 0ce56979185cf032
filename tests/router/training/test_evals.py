import asyncio

import pytest

from tests.harness import ok, refused, user
from tests.trainer import FAILED, delete, new_group, played, put, until_empty


async def open_eval(router, name, step=0, groups=1, **fields):
    return ok(await router.http.put(f"/evals/{name}", json={"step": step, "groups": groups, **fields}))


async def report(router, name, timeout=0):
    return ok(await router.http.get(f"/evals/{name}", params={"timeout": timeout}))


async def test_a_late_eval_is_reported_whole_under_the_step_that_opened_it(router):
    await open_eval(router, "first", step=10, groups=4)
    for rewards in ([1, 1], [0, 0], [1, 0]):
        await played(router, rewards, eval="first")
    slow = await new_group(router, 2, eval="first")
    early = await report(router, "first", timeout=0.05)
    assert [early[key] for key in ("complete", "finished", "expected", "open")] == [False, 3, 4, 1]
    assert early["metrics"]["pass@2"] == pytest.approx(2 / 3)

    await router.restart()
    ok(await router.http.put("/weights", json={"version": 1, "model_path": "one"}))
    await open_eval(router, "second", step=20)
    await played(router, [0, 0], eval="second")
    waiting = asyncio.create_task(report(router, "first", timeout=60))
    await slow.play([1, 1])
    late = await asyncio.wait_for(waiting, 20)
    assert [late[key] for key in ("complete", "finished", "step")] == [True, 4, 10]
    assert [late["metrics"][key] for key in ("pass@1", "pass@2", "version/min", "version/max")] == [0.625, 0.75, 0, 1]
    listed = ok(await router.http.get("/evals"))["evals"]
    assert [(each["step"], each["metrics"]["reward/mean"]) for each in listed] == [(10, 0.625), (20, 0)]
    assert (await put(router, "b", 1)).json()["ready"] == 0


async def test_its_sessions_are_evaluation_sessions(router, fake):
    await open_eval(router, "e")
    [session] = (await new_group(router, 1, eval="e")).sessions
    await session.chat([user("Go")], temperature=0.2, top_p=0.5, presence_penalty=1)
    assert (await session.samples())[0]["mask_ids"] == []


async def test_an_eval_in_which_every_rollout_failed_has_null_means(router):
    assert (await open_eval(router, "e"))["metrics"]["pass@1"] is None
    await played(router, [FAILED, FAILED], eval="e")
    found = await report(router, "e")
    assert found["complete"]
    assert {key: value for key, value in found["metrics"].items() if value is not None} == {
        "groups/seen": 1,
        "rollouts/failed": 2,
        "tokens/mask_capped": 0,
    }


async def test_an_eval_takes_only_its_number_of_groups_and_its_own_settings(router):
    await open_eval(router, "e")
    await new_group(router, 1, eval="e")
    refused(await router.http.post("/groups", json={"size": 1, "eval": "e"}), 409, "eval_full")
    assert (await open_eval(router, "e"))["open"] == 1
    refused(await router.http.put("/evals/e", json={"step": 1, "groups": 1}), 409, "eval_exists")
    for fields in ({"step": 1}, {"step": -1, "groups": 1}, {"step": 1, "groups": 100_001}):
        refused(await router.http.put("/evals/f", json=fields), 400)
    refused(await router.http.get("/evals/f"), 404, "eval_not_found")
    refused(await router.http.get("/evals/e?timeout=nan"), 400)


async def test_a_closed_eval_keeps_what_it_has(router):
    await open_eval(router, "e", groups=3, max_reward=0.5)
    await played(router, [0.5, 0], eval="e")
    slow = await new_group(router, 2, eval="e")
    waiting = asyncio.create_task(report(router, "e", timeout=60))
    closed = ok(await router.http.post("/evals/e/close"))
    assert (closed["complete"], closed["finished"], closed["metrics"]["pass@1"]) == (True, 1, 0.5)
    assert await asyncio.wait_for(waiting, 20) == closed
    refused(await router.http.post("/groups", json={"size": 1, "eval": "e"}), 409, "eval_closed")
    await slow.play([1, 1])
    assert ok(await router.http.post("/evals/e/close")) == closed | {"open": 0}


async def test_deleting_an_eval_frees_its_sessions_and_its_name_and_keeps_its_metrics(router):
    await open_eval(router, "e", groups=2)
    await played(router, [1, 0], eval="e")
    [session] = (await new_group(router, 1, eval="e")).sessions
    for _ in range(2):
        await delete(router, "/evals/e")
    await until_empty(router, "turns", "sessions", "groups", "queues")
    refused(await session.post([user("Go")]), 404)
    found = await report(router, "e")
    assert (found["deleted"], found["finished"], found["open"], found["metrics"]["pass@1"]) == (True, 1, 0, 0.5)
    again = await open_eval(router, "e", step=5)
    assert (again["deleted"], again["complete"], again["metrics"]["groups/seen"]) == (False, False, 0)
