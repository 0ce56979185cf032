import re
from pathlib import Path

import numpy as np
import pytest

from router.dashboard import routes, shell
from tests.fake_sglang import Reply
from tests.harness import assistant, ok, refused, user
from tests.router.dashboard import large
from tests.trainer import FAILED, cut, delete, played, until_empty

STATIC = Path(shell.__file__).with_name("static")


async def get(router, path, **params):
    return ok(await router.http.get(f"/ui/api/{path}", params=params))


async def rewards(router, **params):
    return [row["reward"] for row in (await get(router, "sessions", **params))["sessions"]]


async def key_of(router, session):
    [row] = (await get(router, "sessions", id_prefix=session.id))["sessions"]
    return row["key"]


async def scored(router, reward, **outcome):
    session = await router.session()
    await session.chat([user("Go")])
    await session.finish(reward=reward, **outcome)
    return session


async def test_the_files_need_no_key_and_every_data_route_does(start_router):
    router = await start_router(admin_key="secret")
    session = await router.session()
    router.http.headers.pop("authorization")
    for path in (path for path in STATIC.rglob("*") if path.is_file()):
        response = await router.http.get(f"/ui/{path.relative_to(STATIC)}")
        assert response.content == path.read_bytes()
        assert response.headers["content-security-policy"].startswith("default-src 'none'")
    assert (await router.http.get("/ui", follow_redirects=True)).text.startswith("<!doctype html>")
    for path in [re.sub(r"\{\w+\}", "1", route.path) for route in routes.routes.routes] + ["/ui/%2e%2e/shell.py"]:
        refused(await router.http.get(path), 401)
        refused(await router.http.get(path, headers={"authorization": f"Bearer {session.id}"}), 401)
    refused(await router.http.post("/ui/"), 401)


async def test_with_no_key_a_foreign_page_gets_nothing(router):
    for path in ("/ui/", "/ui/api/overview"):
        refused(await router.http.get(path, headers={"host": "rebound.invalid"}), 403, "foreign_host")


async def test_sessions_are_found_and_ordered_by_rewards_of_any_spelling(router):
    given = [0.1, -2.5, 1e-7, 1e30, 0, 1, 1 / 3, -1.2345678901234567e-200]
    for reward in given:
        await scored(router, reward, components={"reward": 9}, metadata={"reward": 9})
    await (await router.session()).finish(reward=0.5)
    await router.session()
    assert await rewards(router) == [None, None, *reversed(given)]
    assert await rewards(router, order="lowest") == sorted(given)
    assert await rewards(router, order="highest", min_reward=0, max_reward=1) == [1, 1 / 3, 0.1, 1e-7, 0]
    for reward in given:
        assert await rewards(router, min_reward=reward, max_reward=reward) == [reward]
    [failed] = (await get(router, "sessions", state="failed"))["sessions"]
    assert failed["error"] == "no model call was answered"


async def test_sessions_are_found_by_queue_group_and_the_start_of_their_id(router, fake):
    fake.replies.append("The first reply")
    group = await played(router, [1, 2], queue="a/b")
    await played(router, [3], queue="a/b")
    await played(router, [4])
    assert await rewards(router, queue="a/b") == [3, 2, 1]
    assert await rewards(router, group=group.id) == [2, 1]
    response = await router.http.get("/ui/api/sessions", params={"id_prefix": group.sessions[0].id[:12]})
    assert [row["last_reply"] for row in ok(response)["sessions"]] == ["The first reply"]
    assert group.sessions[0].id not in response.text


async def test_pages_stay_in_place_while_sessions_are_created(router):
    await large.many_sessions(router, 70)
    first = await get(router, "sessions")
    await router.session()
    second = await get(router, "sessions", offset=first["next"], up_to=first["up_to"])
    assert [row["key"] for row in first["sessions"] + second["sessions"]] == list(range(70, 0, -1))
    assert (second["previous"], second["next"]) == (0, None)
    assert second["counts"] == {"open": 1, "finished": 63, "failed": 7}


@pytest.mark.parametrize(
    "path", ["sessions?min_reward=nan", "sessions?offset=-1", "sessions?order=key", f"sessions/{2**63}", "sessions/x"]
)
async def test_a_bad_query_is_refused(router, path):
    refused(await router.http.get(f"/ui/api/{path}"), 400)


async def test_batch_metrics_come_in_pages_and_only_once(router):
    await large.many_batches(router, 501)
    [queue] = (await get(router, "overview"))["queues"]
    first = await get(router, f"queues/{queue['key']}/batches")
    rest = await get(router, f"queues/{queue['key']}/batches", after=first[-1]["key"])
    assert [batch["name"] for batch in first + rest] == [f"step-{n}" for n in range(501)]
    assert len(rest) == 1
    assert first[0]["metrics"] == ok(await router.http.get("/batches/step-0"))["metrics"]


async def test_failures_are_still_counted_once_their_sessions_are_freed(router):
    await played(router, [FAILED, 0, 1])
    await cut(router, "b", 1)
    await delete(router, "/batches/b")
    await until_empty(router, "sessions")
    assert (await get(router, "overview"))["endings"] == {"ended": 3, "failed": 1, "failures": [["crashed", 1]]}
    assert "acknowledged" in refused(await router.http.get("/ui/api/sessions/1"), 404)["message"]


async def test_a_branch_is_the_sample_that_trains_its_turn(router, fake):
    session = await router.session(top_k=20)
    fake.replies += ["你好 🦊", Reply("one two three four", abort_after=2, next_version=1)]
    history = [user("Go"), await session.chat([user("Go")]), user("On")]
    await session.chat(history)
    await session.chat(history)
    await session.chat([user("Go"), assistant("edited"), user("On")])
    key, samples = await key_of(router, session), await session.samples()
    tree = (await get(router, f"sessions/{key}"))["tree"]
    assert [(node["parent"], node["branch_reason"]) for node in tree] == [
        (None, None),
        (0, None),
        (0, "repeated"),
        (None, "reply_changed"),
    ]
    for turn, place in enumerate([0, 0, 1, 2]):
        branch, sample = await get(router, f"sessions/{key}/turns/{turn}/branch"), samples[place]
        assert (branch["sample"], branch["samples"]) == (place, 3)
        loss = [bit for step in branch["steps"] for bit in [0] * step["context"] + [step["trained"]] * step["sampled"]]
        assert loss == sample["loss_mask"]
        assert branch["arrays"]["tokens"] == sample["tokens"]
        for name, values in branch["arrays"].items():
            assert np.array_equal(np.compress(loss, values), np.compress(loss, sample[name]))
        text = "".join(branch["pieces"][str(token)] for token in sample["tokens"]).encode("latin-1").decode()
        assert text == fake.tokenizer.decode(sample["tokens"], skip_special_tokens=False)
    refused(await router.http.get(f"/ui/api/sessions/{key}/turns/4/branch"), 404, "turn_not_found")


async def test_each_token_has_its_own_mask(router):
    session = await router.session(top_k=20)
    await session.chat([user("Go")])
    [sample], key = await session.samples(), await key_of(router, session)
    sizes = [size for size in sample["mask_sizes"] if size]
    masks = [await get(router, f"sessions/{key}/turns/0/masks/{place}") for place in range(len(sizes))]
    assert [len(mask) for mask in masks] == sizes
    assert [id for mask in masks for id, _ in mask] == sample["mask_ids"]
    refused(await router.http.get(f"/ui/api/sessions/{key}/turns/0/masks/{len(sizes)}"), 404, "mask_not_found")
