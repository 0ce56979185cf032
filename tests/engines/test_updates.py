import asyncio
from dataclasses import replace

import msgspec
import pytest

from engines.errors import Outdated
from engines.pool import Update, Weights
from tests.engines.rig import EOS, ask, draw, states, until
from tests.fake_sglang import Reply

TOKENS = [101, 102, 103, 104, EOS]


async def halfway(pool, fake, **fields):
    """A reply that has three tokens, and the gate that lets it go on."""
    gate = asyncio.Event()
    fake.replies.append(Reply(TOKENS, gate=gate, gate_after=3))
    turn = asyncio.create_task(draw(pool, ask(masks=True, **fields)))
    await until(lambda: any(len(job.tokens) == 3 for job in fake.jobs.values()))
    return turn, gate


async def test_weights_that_change_in_mid_reply_give_each_token_its_version(rig, mode):
    fake = await rig.fake(launch_label="4", **mode[0])
    pool = await rig.pool(fake)
    turn, gate = await halfway(pool, fake, **mode[1])
    assert await pool.load("/step-5", 5) == Update(["a"], {})
    gate.set()
    reply = await turn
    assert (reply.tokens.tolist(), reply.versions.tolist(), len(fake.requests)) == (TOKENS, [4, 4, 4, 5, 5], 1)
    assert (pool.weights, fake.model_path) == (Weights(5, "/step-5"), "/step-5")


async def test_a_stream_with_tokens_from_both_sides_of_an_update_in_one_event_is_continued(rig):
    fake = await rig.fake(context_length=8192)
    pool = await rig.pool(fake)
    gate = asyncio.Event()
    fake.replies.append(Reply(TOKENS, gate=gate, gate_after=2))
    turn = asyncio.create_task(draw(pool, ask(stream=True, max_new_tokens=8000)))
    await until(lambda: any(len(job.tokens) == 2 for job in fake.jobs.values()))
    await pool.load("/step-1", 1)
    fake.replies.append(TOKENS[1:])
    gate.set()
    assert (await turn).versions.tolist() == [0, 1, 1, 1, 1]


async def test_a_pause_holds_requests_past_all_patience_and_marks_no_engine_dead(rig):
    fake = await rig.fake()
    pool = await rig.pool(fake, patience=0.01, check_interval=0.01)
    assert await pool.pause() == await pool.pause() == Update(["a"], {})
    turn = asyncio.create_task(draw(pool))
    await asyncio.sleep(0.2)
    assert (states(pool), pool.usable, pool.holding, fake.requests) == (["paused"], True, True, [])
    assert await pool.resume(1) == await pool.resume(1) == Update(["a"], {})
    assert set((await turn).versions) == {1}


async def test_an_engine_that_someone_else_paused_is_waited_for_and_left_alone(rig):
    fake, seen = await rig.fake(), []
    pool = await rig.pool(fake, patience=0.01, check_interval=0.01, on_version=seen.append)
    trainer = rig.engine(fake)
    await trainer.pause()
    await until(lambda: states(pool) == ["paused"])
    turn = asyncio.create_task(draw(pool))
    await asyncio.sleep(0.1)
    assert (fake.paused, turn.done()) == (True, False)
    await trainer.label(6)
    await trainer.resume()
    assert set((await turn).versions) == {6}
    assert (seen, fake.requests[0]["cache_salt"]) == ([6], "6")


async def test_a_lower_version_is_refused_and_an_equal_one_allowed(rig):
    pool = await rig.pool(await rig.fake(launch_label="4"))
    for update in (pool.load("/old", 3), pool.resume(3)):
        with pytest.raises(Outdated):
            await update
    assert not pool.paused
    assert (await pool.load("/same", 4)).done == ["a"]


async def test_a_resume_without_a_pause_labels_nothing(rig):
    fake = await rig.fake()
    pool = await rig.pool(fake)
    assert list((await pool.resume(3)).failed) == ["a"]
    assert (pool.version, fake.version, states(pool)) == (0, 0, ["healthy"])


@pytest.mark.parametrize("since", ["running", "looking paused as it starts", "paused again"])
async def test_an_engine_that_restarted_in_a_pause_is_not_labelled(rig, since):
    a, b = await rig.fake(), await rig.fake()
    pool = await rig.pool(a, b)
    await pool.pause()
    await a.stop()
    await a.start()
    if since == "looking paused as it starts":
        await rig.engine(a).pause()
    elif since == "paused again":
        await pool.pause()
    update = await pool.resume(1)
    assert (update.done, list(update.failed), a.version, b.version) == (["b"], ["a"], 0, 1)
    assert states(pool) == ["behind", "healthy"]
    await pool.pause()
    assert (await pool.resume(2)).done == ["a", "b"]


async def test_an_engine_that_restarts_unnoticed_has_its_reply_drawn_again(rig, mode):
    a, b = await rig.fake(launch_label="3", **mode[0]), await rig.fake(launch_label="3", **mode[0])
    pool = await rig.pool(a, b)
    a.version = 0
    for session in "123":
        assert set((await draw(pool, ask(**mode[1]), session)).versions) == {3}
    assert (states(pool), len(a.requests)) == (["behind", "healthy"], 1)


async def test_an_engine_that_returns_with_its_launch_weights_gets_no_traffic_until_it_has_caught_up(rig):
    fake = await rig.fake()
    pool = await rig.pool(fake, check_interval=0.01)
    await pool.load("/step-2", 2)
    await fake.stop()
    await until(lambda: states(pool) == ["down"])
    turn = asyncio.create_task(draw(pool))
    fake.load_error = "The disk is not mounted yet"
    await fake.start()
    await until(lambda: "not mounted" in (pool.describe()[0].reason or ""))
    assert (states(pool), fake.requests) == (["behind"], [])
    fake.load_error = None
    assert set((await turn).versions) == {2}
    assert (fake.model_path, len(fake.requests)) == ("/step-2", 1)


async def test_an_engine_that_joins_after_a_push_of_version_0_loads_it_once(rig):
    a, b = await rig.fake(), await rig.fake()
    pool = await rig.pool(a, check_interval=0.01)
    await pool.load("/step-0", 0)
    await pool.add(rig.engine(b), id="b")
    assert states(pool) == ["healthy", "behind"]
    await until(lambda: states(pool) == ["healthy"] * 2)
    await asyncio.sleep(0.1)
    for fake in (a, b):
        assert [body["model_path"] for path, body in fake.calls if path.endswith("_from_disk")] == ["/step-0"]


@pytest.mark.parametrize("version", [0, 2])
async def test_a_reply_begun_on_launch_weights_is_drawn_again_though_its_engine_is_caught_up_meanwhile(rig, version):
    fake = await rig.fake()
    pool, other_process = await rig.pool(fake), rig.engine(fake)
    await pool.load("/new", version)
    [member] = pool._members.values()
    await until(lambda: not member.look.is_set() and not member.lock.locked())
    fake.label = "default"
    turn, gate = await halfway(pool, fake)
    await other_process.pause()
    await other_process.load("/new", version)
    await other_process.resume()
    gate.set()
    await turn
    first, second = (request["input_ids"] for request in fake.requests if request.get("cache_salt"))
    assert first == second


async def test_a_push_of_version_0_cuts_no_reply_that_began_before_it(rig, mode):
    fake = await rig.fake(**mode[0])
    pool = await rig.pool(fake)
    turn, gate = await halfway(pool, fake, **mode[1])
    await pool.load("/new", 0)
    gate.set()
    assert ((await turn).tokens.tolist(), len(fake.requests)) == (TOKENS, 1)


@pytest.mark.parametrize("version", [0, 2])
async def test_a_resume_that_repeats_a_checkpoints_version_loads_it_into_an_engine_that_was_behind(rig, version):
    a, b = await rig.fake(), await rig.fake()
    pool = await rig.pool(a, b)
    pool.catches_up = False
    await pool.load("/new", version)
    await a.stop()
    await a.start()
    await pool.pause()
    b.calls.clear()
    assert await pool.resume(version) == Update(["a", "b"], {})
    assert (a.model_path, a.label) == ("/new", str(version))
    assert "/update_weights_from_disk" not in [path for path, _ in b.calls]


async def test_an_older_checkpoint_is_never_loaded_under_a_newer_version(rig):
    a, b = await rig.fake(), await rig.fake()
    pool = await rig.pool(a, b, check_interval=0.01)
    await pool.load("/step-1", 1)
    b.version = 2
    await until(lambda: pool.version == 2)
    await asyncio.sleep(0.1)
    assert (pool.weights, a.version, states(pool)) == (Weights(2), 1, ["behind", "healthy"])


@pytest.mark.parametrize("version", [0, 1])
async def test_requests_leave_an_engine_that_failed_to_update(rig, mode, version):
    a, b = await rig.fake(**mode[0]), await rig.fake(**mode[0])
    pool = await rig.pool(a, b)
    turn, _ = await halfway(pool, a, **mode[1])
    a.load_error = "Out of memory"
    update = await pool.load("/new", version)
    assert update.done == ["b"]
    assert "Out of memory" in update.failed["a"]
    assert (await turn).versions[-1] == version
    assert (states(pool), a.paused, len(b.requests)) == (["behind", "healthy"], True, 1)


async def test_a_push_that_no_engine_can_load_changes_nothing(rig):
    a, b = await rig.fake(), await rig.fake()
    pool = await rig.pool(a, b)
    turn, gate = await halfway(pool, a)
    update = await pool.load("/missing", 1)
    gate.set()
    assert (update.done, list(update.failed), pool.weights) == ([], ["a", "b"], Weights())
    assert (states(pool), (await turn).tokens.tolist()) == (["healthy"] * 2, TOKENS)


async def test_a_failed_push_does_not_end_a_trainers_pause(rig):
    fake = await rig.fake()
    pool = await rig.pool(fake)
    await pool.pause()
    await pool.load("/missing", 1)
    assert (pool.paused, fake.paused) == (True, True)


async def test_a_checkpoint_that_kills_engines_costs_only_one(rig):
    a, b, c = [await rig.fake() for _ in range(3)]
    pool = await rig.pool(a, b, c, check_interval=0.01)
    update = await pool.load("/truncated", 1)
    assert (update.done, pool.version, states(pool)) == ([], 0, ["down", "healthy", "healthy"])
    assert a.url in update.failed["c"]
    await a.start()
    await until(lambda: states(pool) == ["healthy"] * 3)


async def test_an_update_runs_to_its_end_when_its_caller_goes(rig):
    fake = await rig.fake()
    pool = await rig.pool(fake)
    push = asyncio.create_task(pool.load("/step-1", 1))
    await until(lambda: pool.paused)
    push.cancel()
    await until(lambda: pool.weights == Weights(1, "/step-1") and not fake.paused)


async def test_a_stored_pause_outlives_the_router_and_is_ended_by_the_next(rig):
    fake = await rig.fake()
    first = await rig.pool(fake)
    await first.pause()
    stored = msgspec.json.encode(first.weights)
    await first.close()
    second = await rig.pool(fake, remember=True, check_interval=0.01)
    second.adopt(msgspec.json.decode(stored, type=Weights))
    turn = asyncio.create_task(draw(second))
    await until(lambda: states(second) == ["paused"] and second.limits)
    assert (second.paused, fake.paused, fake.requests) == (True, True, [])
    assert await second.resume(1) == Update(["a"], {})
    assert set((await turn).versions) == {1}


async def test_a_process_that_adopts_the_state_commands_no_engine(rig):
    fake = await rig.fake()
    leader, follower = await rig.pool(fake), await rig.pool(fake)
    await leader.pause()
    follower.adopt(leader.weights)
    turn = asyncio.create_task(draw(follower))
    await until(lambda: follower.waiting)
    await leader.load("/step-1", 1)
    fake.calls.clear()
    follower.adopt(leader.weights)
    assert set((await turn).versions) == {1}
    assert not fake.calls
    follower.adopt(replace(leader.weights, version=0, model_path="/stale"))
    assert follower.weights == leader.weights
