import asyncio

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from engines.embedded.memory import Row, Slab
from engines.embedded.model import Model
from engines.embedded.prefixes import PrefixCache
from engines.embedded.scheduler import PREFILL_TOKENS
from engines.errors import Faulty
from tests.engines.embedded.replies import answer, answer_together, ask, assert_replays, prompt


@pytest.fixture
def passes(engine, monkeypatch):
    """The chunk sizes of each forward pass of `engine`."""
    seen, compute = [], Model.compute

    def watch(model, chunks, adapter):
        seen.append([len(chunk.tokens) for chunk in chunks])
        return compute(model, chunks, adapter)

    monkeypatch.setattr(Model, "compute", watch)
    return seen


async def test_requests_share_each_pass_and_leave_when_done(engine, passes):
    await answer_together(engine, [ask(prompt(5 + n), max_new_tokens=n) for n in (3, 1, 2)])
    assert passes == [[8, 6, 7], [1, 1], [1]]


async def test_a_long_prompt_joins_a_running_reply_in_chunks(engine, passes, checkpoint):
    running = engine.generate(ask(prompt(3), max_new_tokens=8000, stream=True))
    await anext(running)
    request = ask(prompt(PREFILL_TOKENS + 100))
    reply = await answer(engine, request)
    await running.aclose()
    assert [1, PREFILL_TOKENS] in passes
    assert [1, 100] in passes
    assert_replays(checkpoint(), request, reply)


async def test_siblings_prefill_once_and_draw_apart(engine, passes, checkpoint):
    request = ask(prompt(40), temperature=2)
    replies = await answer_together(engine, [request] * 8)
    assert [reply.cached_tokens for reply in replies] == [0] + [39] * 7
    assert passes[:2] == [[40], [1] * 8]
    assert len({reply.tokens.tobytes() for reply in replies}) == 8
    for reply in replies:
        assert_replays(checkpoint(), request, reply)


async def test_later_turns_and_branches_reuse_what_they_share_under_one_salt(engine, checkpoint):
    first = await answer(engine, ask(prompt(20)))
    turn = [*prompt(20), *first.tokens, 5, 6, 7]
    for request, cached in [(ask(turn), 27), (ask([*turn[:11], 5, 5]), 11), (ask(turn, cache_salt="other"), 0)]:
        reply = await answer(engine, request)
        assert reply.cached_tokens == cached
        assert_replays(checkpoint(), request, reply)


async def test_requests_beyond_the_budget_wait_and_still_replay(start, checkpoint, monkeypatch):
    engine, used, compute = start(checkpoint(), kv_tokens=256), [], Model.compute

    def watch(model, chunks, adapter):
        used.append(sum(slab.rows * slab.length for slab in {chunk.row.slab for chunk in chunks}))
        return compute(model, chunks, adapter)

    monkeypatch.setattr(Model, "compute", watch)
    requests = [ask(prompt(10 + i), max_new_tokens=n) for i, n in enumerate([70, 130, 5, 60, 60, 5])]
    for request, reply in zip(requests, await answer_together(engine, requests), strict=True):
        assert (len(reply.tokens), reply.cached_tokens) == (request.max_new_tokens, 0)
        assert_replays(checkpoint(), request, reply)
    assert max(used) == (await engine.check()).context_length == 256


@pytest.mark.parametrize("stream", [True, False])
async def test_a_closed_or_cancelled_request_is_computed_no_further(engine, passes, stream):
    replies = engine.generate(ask(prompt(3), max_new_tokens=8000, stream=stream))
    if stream:
        await anext(replies)
        await replies.aclose()
    else:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(replies), 0.02)
    await answer(engine, ask(prompt(4), max_new_tokens=2))
    assert passes[-2:] == [[4], [1]]


@pytest.mark.parametrize("fault", ["exception", "nan"])
async def test_a_failing_request_takes_no_other_with_it(engine, checkpoint, fault):
    def poison(module, arguments, output):
        if fault == "exception" and (arguments[0] == 7).any():
            raise MemoryError("out of memory")
        return output.masked_fill((arguments[0] == 7)[..., None], torch.nan)

    engine._model._model.get_input_embeddings().register_forward_hook(poison)
    await engine.pause()
    long, short = ask(prompt(30), max_new_tokens=30), ask(prompt(2))
    good, bad = (asyncio.create_task(answer(engine, request)) for request in (long, ask([*prompt(20), 7])))
    await asyncio.sleep(0)
    await engine.resume()
    with pytest.raises(Faulty):
        await bad
    # This one takes over the row of the one that failed.
    reply = await answer(engine, short)
    assert_replays(checkpoint(), short, reply)
    assert_replays(checkpoint(), long, await good)


@given(st.lists(st.tuples(st.booleans(), st.lists(st.integers(1, 3), min_size=1, max_size=9))), st.integers(1, 30))
def test_the_prefix_cache_stays_in_budget_and_returns_only_what_was_stored_for_a_prefix(texts, budget):
    def fingerprints(scope, tokens):
        return scope + 2 * np.cumsum(tokens * 4 ** np.arange(len(tokens)))

    cache, row = PrefixCache(budget), Row(Slab([(1, 1)], 1, 9, torch.device("cpu")), 0)
    texts = [(scope, np.array(tokens)) for scope, tokens in texts]
    for scope, tokens in texts:
        row.fill(torch.tensor(fingerprints(scope, tokens))[:, None])
        cache.add(scope, tokens, row, fingerprints(scope, tokens))
        assert sum(length for _, length in cache.find(scope, tokens)) == min(len(tokens), budget)
    reachable = set()
    for scope, tokens in texts:
        path = cache.find(scope, tokens)
        states = [int(state) for node, length in path for state in node.states[:length]]
        experts = [routing for node, length in path for routing in node.experts[:length]]
        assert states == experts == list(fingerprints(scope, tokens)[: len(states)])
        reachable.update(node for node, _ in path)
    assert sum(len(node.tokens) for node in reachable) == cache.used <= budget
