"""A retry gets the reply of the attempt that it repeats, and a reply that nobody waits for is not trained on."""

import asyncio

import openai
import pytest

from tests.fake_sglang import Reply
from tests.harness import ok, refused, until, user

HI = [user("Hi")]
RETRY = {"x-stainless-retry-count": "1"}


async def abandon(session, fake, **body):
    """Send a request, and hang up once it has reached the engine."""
    arrived = len(fake.requests)
    request = asyncio.create_task(session.post(HI, **body))
    await fake.wait_for(arrived + 1)
    request.cancel()
    await asyncio.wait([request])
    await until(lambda: not any(call.heard for call in session.router.service.running[session.id]))


async def test_an_sdk_that_times_out_and_retries_gets_one_generation_and_one_turn(session, fake):
    gate, attempts = asyncio.Event(), []
    fake.replies.append(Reply("Worth the wait", gate=gate))

    async def release_on_retry(request):
        attempts.append(request)
        if len(attempts) == 2:
            gate.set()

    http = openai.DefaultAsyncHttpxClient(event_hooks={"request": [release_on_retry]})
    async with openai.AsyncOpenAI(base_url=session.base_url, api_key="-", timeout=0.5, http_client=http) as client:
        completion = await client.chat.completions.create(model="any", messages=HI)
    assert completion.choices[0].message.content == "Worth the wait"
    assert (len(fake.requests), len(await session.samples())) == (1, 1)


async def test_a_retry_joins_a_stream_from_its_beginning(session, fake):
    gate = asyncio.Event()
    fake.replies.append(Reply("one two three", gate=gate, gate_after=2))
    await abandon(session, fake, stream=True)
    retry = asyncio.create_task(session.post(HI, RETRY, stream=True))
    await until(lambda: session.router.service.running[session.id][0].heard)
    gate.set()
    events = (await retry).text
    assert all(word in events for word in ("one", "two", "three", "[DONE]"))
    assert len(fake.requests) == 1


@pytest.mark.parametrize(("first", "again"), [({}, RETRY), ({"idempotency-key": "k"},) * 2])
async def test_a_retry_of_a_finished_call_gets_its_reply_also_after_a_restart(router, session, fake, first, again):
    await session.post(HI, n=2, logprobs=True, top_logprobs=2)
    original = ok(await session.post(HI, first, n=2, logprobs=True, top_logprobs=2))
    await router.restart()
    assert ok(await session.post(HI, again, n=2, logprobs=True, top_logprobs=2)) == original
    assert len(fake.requests) == 4
    assert (await session.finish(reward=1))["state"] == "finished"


async def test_a_retry_of_a_finished_stream_is_streamed_again(session, fake):
    fake.replies.append("Hello")
    await session.post(HI, stream=True)
    events = (await session.post(HI, RETRY, stream=True)).text
    assert '"content":"Hello"' in events
    assert events.endswith("[DONE]\n\n")
    assert len(fake.requests) == 1


async def test_a_retry_of_a_failed_call_is_a_new_draw_and_not_an_older_reply(session, fake):
    fake.replies += ["Old", Reply(status=500), "New"]
    await session.chat(HI)
    refused(await session.post(HI), 502)
    assert (await session.chat(HI, headers=RETRY))["content"] == "New"


async def test_an_idempotency_key_is_for_one_body(session):
    await session.chat(HI, headers={"idempotency-key": "k"})
    refused(await session.post([user("Other")], {"idempotency-key": "k"}), 400, "idempotency_key_reused")


@pytest.mark.parametrize("stream", [False, True])
async def test_a_call_whose_client_has_gone_is_aborted_and_not_trained_on(start_router, fake, stream):
    session = await (await start_router(retry_grace=0.2)).session()
    fake.replies.append(Reply(gate=asyncio.Event(), gate_after=3))
    await abandon(session, fake, stream=stream)
    await until(lambda: fake.aborted)
    assert await session.samples() == []


async def test_a_reply_that_is_finished_after_its_client_has_gone_is_not_trained_on(start_router, fake):
    router = await start_router(retry_grace=0.5)
    session, gate = await router.session(), asyncio.Event()
    fake.replies.append(Reply(gate=gate))
    await abandon(session, fake)
    gate.set()
    await until(lambda: not router.service.running)
    assert (fake.aborted, await session.samples()) == ([], [])


@pytest.mark.parametrize("grace", [0.05, 60])
async def test_a_client_that_gives_up_during_a_pause_has_met_an_outage(start_router, grace):
    router = await start_router(retry_grace=grace)
    session = await router.session()
    await session.chat(HI)
    ok(await router.http.post("/weights/pause"))
    request = asyncio.create_task(session.post([user("Held")]))
    await until(lambda: router.service.running)
    request.cancel()
    await until(lambda: grace > 1 or not router.service.running)
    assert (await session.finish(reward=0))["state"] == "failed"
