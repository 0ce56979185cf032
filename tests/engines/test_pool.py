import asyncio
import random
import resource

import pytest

from engines.errors import Faulty, Misfit, Overloaded, Rejected, Unreachable
from engines.protocol import Limits
from tests.engines.rig import EOS, PROMPT, ask, collect, draw, states, until
from tests.fake_sglang import Reply, expected_rows

TOKENS = [101, 102, 103, 104, EOS]


@pytest.mark.parametrize(
    "fields",
    [
        {"tokens": [1, 49152]},
        {"tokens": [1, -1]},
        {"tokens": []},
        {"stop_tokens": (49152,)},
        {"logit_bias": {-1: 1.0}},
        {"max_new_tokens": 0},
    ],
)
async def test_what_would_harm_an_engine_never_reaches_one(rig, fields):
    fake = await rig.fake()
    with pytest.raises(Rejected):
        await draw(await rig.pool(fake), ask(**fields))
    assert not fake.requests


async def test_top_k_is_clamped_and_the_cache_salted_on_a_copy(rig):
    fake, request = await rig.fake(launch_label="3"), ask(top_k=10**12)
    await draw(await rig.pool(fake), request)
    assert (fake.requests[0]["sampling_params"]["top_k"], fake.requests[0]["cache_salt"]) == (49152, "3")
    assert (request.top_k, request.cache_salt) == (10**12, "")


async def test_a_request_that_is_refused_is_not_tried_elsewhere(rig):
    a, b = await rig.fake(), await rig.fake()
    with pytest.raises(Rejected, match="context length"):
        await draw(await rig.pool(a, b), ask([5] * 5000))
    assert len(a.requests + b.requests) == 1


async def test_an_aborted_reply_goes_on_under_the_next_version_within_its_limit(rig, mode):
    fake = await rig.fake(launch_label="4", **mode[0])
    fake.replies.append(Reply(list(range(101, 120)), abort_after=3, next_version=5))
    pool = await rig.pool(fake)
    reply = await draw(pool, ask(max_new_tokens=5, masks=True, top_logprobs=2, **mode[1]))
    assert (reply.tokens.tolist(), reply.versions.tolist()) == ([101, 102, 103, 104, 105], [4, 4, 4, 5, 5])
    assert (reply.finish, len(reply.top_logprobs), pool.version) == ("length", 5, 5)
    assert fake.requests[1]["sampling_params"]["max_new_tokens"] == 2


async def test_aborted_tokens_without_masks_are_sampled_again(rig, mode):
    fake = await rig.fake(**mode[0])
    fake.replies.append(Reply([*range(100, 160), EOS], abort_after=55, abort_queued=True))
    request = ask(masks=True, max_new_tokens=100, **mode[1])
    reply = await draw(await rig.pool(fake), request)
    assert reply.tokens.tolist() == [*range(100, 160), EOS]
    assert len(fake.requests[1]["input_ids"]) == len(PROMPT) + (55 if request.stream else 0)


@pytest.mark.parametrize(("tokens", "finish"), [([101, EOS], "stop"), ([101, 102, 103], "length")])
async def test_an_abort_on_the_last_token_ends_the_reply(rig, tokens, finish):
    fake = await rig.fake()
    fake.replies.append(Reply(tokens, edit=lambda event: event["meta_info"].update(finish_reason={"type": "abort"})))
    reply = await draw(await rig.pool(fake), ask(max_new_tokens=3))
    assert (reply.tokens.tolist(), reply.finish, len(fake.requests)) == (tokens, finish, 1)


async def test_a_reply_cut_under_a_grammar_is_drawn_again_and_nothing_of_it_escapes(rig, mode):
    fake = await rig.fake(**mode[0])
    fake.replies += [Reply([7, 8, 9, EOS], abort_after=2), TOKENS]
    reply = await draw(await rig.pool(fake), ask(grammar="{}", masks=True, **mode[1]))
    assert reply.tokens.tolist() == TOKENS
    assert [body["input_ids"] for body in fake.requests] == [PROMPT, PROMPT]


@pytest.mark.parametrize("experts_from", [None, 0])
async def test_a_stop_string_is_matched_across_a_cut(rig, mode, experts_from):
    fake = await rig.fake(experts=(3, 2), **mode[0])
    tokens = fake.tokenizer.encode("one two three four five six").ids
    fake.replies.append(Reply(tokens, abort_after=2))
    reply = await draw(await rig.pool(fake), ask(stop=("wo three f",), experts_from=experts_from, **mode[1]))
    assert (reply.tokens.tolist(), reply.finish) == (tokens[:4], "stop")
    if experts_from is not None:
        assert reply.experts.tolist() == expected_rows(PROMPT + tokens[:4], (3, 2)).tolist()


async def test_a_reply_cut_too_near_the_end_of_the_context_ends_there(rig):
    fake = await rig.fake(context_length=20)
    fake.replies.append(Reply(list(range(100, 130)), abort_after=10))
    reply = await draw(await rig.pool(fake), ask(max_new_tokens=13))
    assert (len(reply.tokens), reply.finish) == (10, "length")


async def test_however_a_reply_is_cut_it_adds_up_to_the_uncut_one(rig, mode):
    fake = await rig.fake(experts=(3, 2), indexer=(2, 2), **mode[0])
    pool, chance = await rig.pool(fake), random.Random(0)
    text = "alpha beta gamma délta 🙂 epsilon zeta eta theta iota kappa"
    tokens = [*fake.tokenizer.encode(text).ids, EOS]
    for _ in range(40):
        start = chance.randrange(len(text))
        stop = chance.choice([(), (text[start : start + 9],)])
        fields = {"masks": chance.random() < 0.5, "max_new_tokens": chance.randint(1, 25), "stop": stop}
        request = ask(experts_from=chance.randint(0, 4), indexer_from=chance.randint(0, 4), **fields, **mode[1])
        fake.replies.clear()
        fake.replies.append(tokens)
        uncut = await draw(pool, request)
        cuts = chance.randint(1, 4)

        def cut_again(prompt, whole=PROMPT + tokens):
            nonlocal cuts
            cuts -= 1
            after = chance.randint(0, 5) if cuts >= 0 else None
            return Reply(whole[len(prompt) :], abort_after=after, abort_queued=chance.random() < 0.4)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(fake, "_next_reply", cut_again)
            reply = await draw(pool, request)
        for field in ("tokens", "logprobs", "experts", "indexer", *(["mask_ids"] if request.masks else [])):
            assert getattr(reply, field).tolist() == getattr(uncut, field).tolist()
        assert reply.finish == uncut.finish


async def test_a_reply_goes_on_elsewhere_when_its_engine_dies(rig, mode):
    a, b = await rig.fake(**mode[0]), await rig.fake(**mode[0])
    request = ask(**mode[1])
    a.replies.append(Reply(TOKENS, die_after=2))
    b.replies.append(TOKENS[2:] if request.stream else TOKENS)
    pool = await rig.pool(a, b)
    assert (await draw(pool, request)).tokens.tolist() == TOKENS
    assert states(pool) == ["down", "healthy"]


@pytest.mark.parametrize("fault", [Reply(null_logprob=1), Reply(status=500), Reply(abort_after=1, abort_status=500)])
async def test_a_fault_is_tried_elsewhere_and_else_names_the_engine(rig, mode, fault):
    a, b = await rig.fake(**mode[0]), await rig.fake(**mode[0])
    pool = await rig.pool(a, b)
    a.replies.append(fault)
    await draw(pool, ask(**mode[1]))
    a.replies.append(fault)
    b.replies.append(fault)
    with pytest.raises(Faulty, match=a.url):
        await draw(pool, ask(**mode[1]))
    assert (len(a.requests), len(b.requests)) == (2, 2)


async def test_a_turn_succeeds_just_as_the_engine_closes_its_idle_connections(rig):
    fake = await rig.fake()
    pool = await rig.pool(fake, check_interval=0.05)
    for _ in range(3):
        await draw(pool)
        fake.drop_connections()


async def test_aborts_that_gain_nothing_end_in_an_error(rig):
    fake = await rig.fake()
    fake.replies += [Reply(abort_after=0)] * 100
    with pytest.raises(Faulty, match="cut 8 times"):
        await draw(await rig.pool(fake))


async def test_aborts_that_each_gain_a_token_never_do(rig):
    fake = await rig.fake()
    fake.replies += [Reply(abort_after=1)] * 30
    assert len((await draw(await rig.pool(fake), ask(max_new_tokens=30))).tokens) == 30


async def test_a_full_engine_passes_the_request_on_or_is_asked_again(rig):
    a, b = await rig.fake(), await rig.fake()
    a.replies.append(Reply(status=503))
    b.replies.append(Reply(status=503))
    await draw(await rig.pool(a, b))
    assert sorted([len(a.requests), len(b.requests)]) == [1, 2]


async def test_engines_that_stay_full_are_an_overload(rig):
    fake = await rig.fake()
    fake.replies += [Reply(status=503)] * 100
    with pytest.raises(Overloaded, match="had room"):
        await draw(await rig.pool(fake, patience=0.05))


async def test_with_no_engine_a_request_waits_for_one_and_then_gives_up(rig):
    fake = await rig.fake()
    patient, impatient = await rig.pool(fake, check_interval=0.02), await rig.pool(fake, patience=0.05)
    await fake.stop()
    waiting = asyncio.create_task(draw(patient))
    with pytest.raises(Overloaded, match="No engine has been usable"):
        await draw(impatient)
    assert (patient.usable, patient.holding, patient.limits.context_length) == (False, True, 4094)
    await fake.start()
    await waiting
    assert (patient.usable, patient.holding) == (True, False)


async def test_the_queue_is_bounded_and_a_cancelled_request_leaves_it(rig):
    pool = await rig.pool(await rig.fake(), max_waiting=2)
    await pool.pause()
    first, second = (asyncio.create_task(draw(pool)) for _ in range(2))
    await until(lambda: pool.waiting == 2)
    with pytest.raises(Overloaded, match="already waiting"):
        await draw(pool)
    first.cancel()
    await until(lambda: pool.waiting == 1)
    await pool.resume(0)
    await second


async def test_two_thousand_slow_turns_are_two_thousand_requests_at_the_engines(rig):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4500), hard))
    a, b, gate = await rig.fake(), await rig.fake(), asyncio.Event()
    for fake in (a, b):
        fake.replies += [Reply([EOS], gate=gate)] * 2000
    pool = await rig.pool(a, b)
    turns = asyncio.gather(*(draw(pool, session=str(number)) for number in range(2000)))
    await until(lambda: (len(a.jobs), len(b.jobs)) == (1000, 1000), timeout=60)
    gate.set()
    await turns
    assert [engine.load for engine in pool.describe()] == [0, 0]


async def test_a_session_stays_with_its_cache_and_a_group_together(rig):
    a, b = await rig.fake(), await rig.fake()
    pool = await rig.pool(a, b)
    for session, group in [("1", "g"), ("2", "g"), ("3", None), ("1", "g"), ("3", None)]:
        await draw(pool, session=session, group=group)
    assert (len(a.requests), len(b.requests)) == (3, 2)
    assert [engine.cache_hit_rate for engine in pool.describe()] == [8 / 15, 4 / 10]


async def test_giving_up_a_reply_aborts_it_and_frees_its_place(rig, mode):
    fake = await rig.fake(**mode[0])
    fake.replies.append(Reply(gate=asyncio.Event(), gate_after=1))
    pool = await rig.pool(fake)
    task = asyncio.create_task(collect(pool.generate(ask(**mode[1]), session="s")))
    await fake.wait_for(1)
    task.cancel()
    await until(lambda: fake.aborted)
    assert (task.cancelled(), pool.describe()[0].load) == (True, 0)


async def test_removing_an_engine_waits_for_its_work_and_gives_it_no_more(rig):
    a, b, gate = await rig.fake(context_length=100), await rig.fake(mask_limit=64), asyncio.Event()
    a.replies.append(Reply(TOKENS, gate=gate))
    pool = await rig.pool(a, b)
    assert pool.limits == Limits(98, 93, 64)
    turn = asyncio.create_task(draw(pool))
    await a.wait_for(1)
    removal = asyncio.create_task(pool.remove("a"))
    await until(lambda: states(pool) == ["draining", "healthy"])
    await draw(pool)
    assert not removal.done()
    gate.set()
    await removal
    assert ((await turn).tokens.tolist(), len(a.requests), states(pool)) == (TOKENS, 1, ["healthy"])
    await pool.remove("b")
    assert pool.limits == Limits(4094, 4089, 64)


async def test_an_engine_that_fails_its_check_does_not_join(rig):
    good, bad = await rig.fake(), await rig.fake(original_logprobs=True)
    pool = await rig.pool(good)
    with pytest.raises(Misfit):
        await pool.add(rig.engine(bad), id="b")
    await bad.stop()
    with pytest.raises(Unreachable):
        await pool.add(rig.engine(bad), id="b")
    assert states(pool) == ["healthy"]


async def test_a_remembered_engine_is_checked_each_time_it_returns(rig):
    fake = await rig.fake(original_logprobs=True)
    await fake.stop()
    pool = await rig.pool(fake, remember=True, check_interval=0.01)
    assert (states(pool), pool.limits) == (["down"], None)
    for misfit in (True, False, True):
        fake.original_logprobs = misfit
        await fake.start()
        await until(lambda: states(pool) != ["down"])
        assert states(pool) == ["misfit" if misfit else "healthy"]
        assert not misfit or "temperature" in pool.describe()[0].reason
        await fake.stop()
        await until(lambda: states(pool) == ["down"])


async def test_requests_leave_an_engine_that_keeps_its_connections_but_answers_nothing(rig, monkeypatch):
    a, b = await rig.fake(), await rig.fake()
    a.replies.append(Reply(gate=asyncio.Event()))
    pool = await rig.pool(a, b, check_interval=0.01)
    turn = asyncio.create_task(draw(pool))
    await a.wait_for(1)

    async def time_out():
        raise Unreachable("timed out")

    monkeypatch.setattr(pool._members["a"].engine, "status", time_out)
    await turn
    assert len(b.requests) == 1


async def test_closing_ends_the_requests_that_run_and_those_that_wait(rig):
    fake = await rig.fake()
    fake.replies.append(Reply(gate=asyncio.Event()))
    pool = await rig.pool(fake)
    running = asyncio.create_task(draw(pool))
    await fake.wait_for(1)
    await pool.pause()
    waiting = asyncio.create_task(draw(pool))
    await until(lambda: pool.waiting)
    await pool.close()
    assert [type(error) for error in await asyncio.gather(running, waiting, return_exceptions=True)] == [Overloaded] * 2
    assert fake.aborted
