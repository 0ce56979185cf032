from sessions.store import backend
from tests.harness import ok, refused, user
from tests.trainer import counts, cut, delete, new_group, played, put, rows, until_empty


async def test_a_training_group_always_has_a_temperature(router, start_router):
    warm, greedy = await start_router(temperature=0.7), await start_router(temperature=0)
    for where, fields, temperature in (
        (router, {}, 1),
        (warm, {}, 0.7),
        (greedy, {}, 0),
        (warm, {"temperature": 2}, 2),
    ):
        group = await new_group(where, 1, **fields)
        assert group.created["sampling"]["temperature"] == temperature
        refused(await group.sessions[0].post([user("Go")], temperature=0.3), 400, "temperature_mismatch")


async def test_a_member_shows_its_group_wherever_it_is_read(router):
    group = await new_group(router, 1, prompt_id="p", top_k=5)
    [session] = group.sessions
    await router.restart()
    await session.chat([user("Go")])
    [listed], [sample] = ok(await router.http.get("/sessions"))["sessions"], await session.samples()
    for view in (listed, sample, await session.inspect()):
        assert (view["group_id"], view["prompt_id"]) == (group.id, "p")
    assert listed["settings"]["top_k"] == 5
    assert (await group.inspect())["state"] == "open"
    await session.finish(reward=2)
    view = await group.inspect()
    assert (view["state"], view["queue"], view["sessions"][0]["reward"]) == ("ready", "default", 2)


async def test_creation_honours_the_idempotency_key(router):
    def post(**fields):
        return router.http.post("/groups", json={"size": 2, **fields}, headers={"idempotency-key": "k"})

    first = ok(await post())
    await router.restart()
    assert ok(await post()) == first
    for other in ({"size": 3}, {"queue": "q"}, {"prompt_id": "p"}, {"top_p": 0.5}):
        refused(await post(**other), 409, "idempotency_key_reused")
    assert (await counts(router))["open"] == 1
    await delete(router, "/queues/default")
    assert ok(await post())["group_id"] != first["group_id"]


async def test_the_largest_group_has_distinct_sessions_and_a_larger_is_refused(router):
    group = await new_group(router, 1024)
    assert len({session.id for session in group.sessions}) == 1024
    for fields in ({"size": 1025}, {"size": 0}, {"size": "2"}, {}, {"size": 2, "top_k": 5000}, {"size": 2, "queue": 1}):
        refused(await router.http.post("/groups", json=fields), 400)
    refused(await router.http.post("/groups", json={"size": 2, "eval": "none"}), 404, "eval_not_found")
    assert (await rows(router, "groups"), await rows(router, "sessions")) == (1, 1024)


async def test_a_bad_reward_changes_nothing(router):
    group = await new_group(router, 2)
    for reward in ("NaN", "Infinity", "1e999", '"1"', "true", '1, "components": {"a": NaN}'):
        refused(await router.http.post(f"{group.sessions[0].path}/finish", content=f'{{"reward": {reward}}}'), 400)
    await group.play([1, 0])
    assert (await cut(router, "b", 1))["metrics"]["reward/mean"] == 0.5


async def test_a_full_disk_refuses_groups_but_not_batches(router, monkeypatch):
    await played(router, [1, 0])
    monkeypatch.setattr(backend, "RESERVE", 2**62)
    refused(await router.http.post("/groups", json={"size": 2}), 503, "disk_full")
    await cut(router, "b", 1)
    await delete(router, "/batches/b")


async def test_a_finished_member_cannot_be_deleted(router):
    group = await played(router, [1, 0])
    refused(await router.http.delete(group.sessions[0].path), 409, "session_in_group")
    refused(await router.http.delete(f"/groups/{group.id}"), 409, "group_in_use")


async def test_an_evaluation_group_outside_an_eval_is_in_no_queue(router):
    group = await played(router, [1, 0], evaluation=True)
    assert (await put(router, "b", 1)).status_code == 202
    view = await group.inspect()
    assert (view["state"], view["queue"], view["eval"]) == ("ready", None, None)
    await delete(router, f"/groups/{group.id}")
    refused(await router.http.get(f"/groups/{group.id}"), 404, "group_not_found")
    await until_empty(router, "turns", "sessions", "queues")
