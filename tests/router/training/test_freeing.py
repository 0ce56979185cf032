import asyncio

from router import housekeeping
from sessions.store import batches, cuts, queues, receipts
from sessions.training.orders import BatchRules
from tests.fake_sglang import Reply, assert_exact
from tests.harness import ok, refused, until, user
from tests.trainer import NO_DROPS, counts, cut, delete, new_group, played, put, rows, samples, until_empty

GROUP_TABLES = ("turns", "sessions", "orphans", "rollouts", "rosters")


async def test_acknowledging_shrinks_the_data_folder_and_spares_the_rest(sqlite_only, router, fake, tmp_path):
    def size():
        return sum(file.stat().st_size for file in (tmp_path / "data").iterdir())

    fake.mask_width, fake.reply_length = 1000, 250
    for rewards in ([0] * 12, [1, 0] * 6):
        await played(router, rewards, top_k=1000)
    kept = await played(router, [1, 0])
    await cut(router, "b", 1)
    before = size()
    assert before > 24e6
    await delete(router, "/batches/b")
    await until(lambda: size() < before / 4)
    assert (tmp_path / "data" / "rollouts.db").stat().st_size < before / 4
    assert (await rows(router, "turns"), await rows(router, "sessions")) == (2, 2)
    assert (await cut(router, "c", 1))["group_ids"] == [kept.id]
    for sample in await samples(router, "c"):
        assert_exact(sample)


async def test_a_finish_can_be_repeated_for_a_while_after_the_acknowledgement(router, monkeypatch):
    group = await new_group(router, 3)
    outcomes = [{"reward": 1, "components": {"a": 1}, "metadata": {"log": "x"}}, {"reward": 0}, {"error": "crashed"}]
    answers = []
    for session, outcome in zip(group.sessions, outcomes, strict=True):
        await session.chat([user("Go")])
        answers.append(await session.finish(**outcome))
    await cut(router, "b", 1)
    await delete(router, "/batches/b")
    await until_empty(router, *GROUP_TABLES)
    assert [await each.finish(**outcome) for each, outcome in zip(group.sessions, outcomes, strict=True)] == answers
    refused(await router.http.post(f"{group.sessions[0].path}/finish", json={"reward": 0}), 409, "already_finished")
    refused(await router.http.get(group.sessions[0].path), 404)
    assert (await group.inspect())["state"] == "batched"
    monkeypatch.setattr(receipts, "KEPT_SECONDS", 0)
    await until_empty(router, "receipts")


async def test_a_reset_frees_names_and_aborts_open_sessions_and_spares_other_queues(router, fake):
    await played(router, [1, 0], queue="other")
    for _ in range(2):
        await played(router, [1, 0])
    await cut(router, "b", 1)
    [session] = (await new_group(router, 1)).sessions
    fake.replies.append(Reply(gate=asyncio.Event()))
    turn = asyncio.create_task(session.post([user("Go")]))
    await fake.wait_for(7)
    await delete(router, "/queues/default")
    refused(await turn, 404, "session_not_found")
    await until(lambda: fake.aborted)
    queue = await counts(router)
    assert (queue["open"], queue["ready"], queue["episodes"], queue["dropped"]) == (0, 0, 0, NO_DROPS)
    assert (await put(router, "b", 1)).status_code == 202
    await cut(router, "b", 1, queue="other")
    assert len(await samples(router, "b")) == 2
    await delete(router, "/queues/other")
    await until_empty(router, *GROUP_TABLES, "groups", "batches", "census", "queues")


async def test_a_name_is_free_before_its_old_batch_has_been_cleared_away(router, monkeypatch):
    monkeypatch.setattr(housekeeping.freeing, "free_groups", lambda db: None)
    for _ in range(2):
        group = await played(router, [1, 0])
        assert (await cut(router, "b", 1))["group_ids"] == [group.id]
        await delete(router, "/queues/default")


async def test_a_cut_and_a_freeing_that_were_interrupted_go_on_after_a_restart(router, monkeypatch):
    monkeypatch.setattr(cuts, "GROUPS_PER_STEP", 2)
    monkeypatch.setattr(housekeeping, "_TIDY_EVERY", 1000)
    await router.restart()
    late = await new_group(router, 2)
    for rewards in [[0, 0]] * 5:
        await played(router, rewards)
    usable = await played(router, [1, 0])

    def begin(db):
        cuts.commit(db, "b", cuts.plan(db, queues.get(db, "default"), BatchRules(groups=1), 0), 0)
        return batches.get(db, "b")

    assert not (await router.service.database.write(begin)).settled
    await late.play([1, 0])
    await router.restart()
    following = await cut(router, "c", 1)
    assert (following["group_ids"], following["dropped_groups"]) == ([late.id], [])
    batch = ok(await router.http.get("/batches/b"))
    assert (batch["group_ids"], len(batch["dropped_groups"])) == ([usable.id], 5)

    monkeypatch.setattr(housekeeping, "_PATIENCE", 0)
    for name in "bc":
        await delete(router, f"/batches/{name}")
    assert await rows(router, "sessions") == 14
    monkeypatch.undo()
    await router.restart()
    await until_empty(router, *GROUP_TABLES)
