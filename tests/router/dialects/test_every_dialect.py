"""What holds whichever API an agent speaks."""

import asyncio
import json

import anthropic
import openai
import pytest

from router.dialects.reading import MAX_MESSAGES, MAX_TOOLS
from tests.fake_sglang import Reply, assert_exact
from tests.harness import user
from tests.router.dialects.wire import CHAT, MESSAGES, RESPONSES, WIRES, call, events_of, sdk, thought

every_dialect = pytest.mark.parametrize("wire", WIRES, ids=lambda wire: wire.route)
WAYS = [(wire, stream) for wire in WIRES for stream in (False, True)]


@pytest.mark.parametrize(
    ("reply", "reasoning", "text", "cities"),
    [
        (thought("Hm.", f"Looking. \n{call('Oslo')}\n{call('Orléans')}"), "Hm.", "Looking. ", ["Oslo", "Orléans"]),
        (f"Before{call('Oslo')}between{call('Rio')}after", "", "Beforebetweenafter", ["Oslo", "Rio"]),
        (call("Oslo"), "", "", ["Oslo"]),
        ('<tool_call>\n{"name": "weather", "argu', "", '<tool_call>\n{"name": "weather", "argu', []),
        (thought("Only this."), "Only this.", "", []),
        ("", "", "", []),
    ],
    ids=["everything", "text around calls", "a call alone", "a broken call", "reasoning alone", "nothing"],
)
async def test_the_same_engine_output_gives_the_same_reply_and_sample(router, fake, reply, reasoning, text, cities):
    arrays = []
    for wire, stream in WAYS:
        fake.replies += [reply, thought("So.", "Done.")]
        session, history = await router.session(), [{"role": "system", "content": "Be brief."}, user("Weather?")]
        echo = await wire.answer(session, history, stream, tools=wire.tools)
        said = wire.said(echo)
        assert (said.reasoning, said.text) == (reasoning, text)
        assert [each[1:] for each in said.calls] == [("weather", {"city": city}) for city in cities]
        following = wire.results({id: "Warm." for id, *_ in said.calls}) if cities else [user("Well?")]
        await wire.answer(session, [*history, *echo, *following], stream, tools=wire.tools)
        [sample] = await session.samples()
        assert_exact(sample)
        arrays.append([sample[name] for name in ("tokens", "loss_mask", "logprobs")])
    assert arrays == arrays[:1] * len(WAYS)


async def test_a_conversation_may_change_dialect_at_every_turn(session, fake):
    history = [user("Go")]
    for wire in (*WIRES, CHAT):
        fake.replies.append(thought("Hm.", wire.route))
        said = wire.said(await wire.answer(session, history, False, tools=wire.tools))
        history += [{"role": "assistant", "content": said.text}, user("On")]
    assert len(await session.samples()) == 1


@every_dialect
async def test_a_character_split_over_tokens_is_streamed_whole(session, fake, wire):
    text = "🦀 龘 \u2028 %s \\"
    assert "\ufffd" in fake.tokenizer.decode(fake.tokenizer.encode(text).ids[:1])
    fake.replies.append(Reply(thought(text, text), token_delay=0.002))
    events = await wire.events(session, [user("Hi")])
    assert "\ufffd" not in json.dumps(events, ensure_ascii=False)
    assert wire.said(wire.gather(events)) == (text, text, [])


@every_dialect
async def test_tokens_and_heartbeats_arrive_while_the_engine_is_silent(start_router, fake, wire):
    router, gate = await start_router(heartbeat=0.01), asyncio.Event()
    fake.replies.append(Reply("one two three", gate=gate, gate_after=1))
    session, events, beats = await router.session(), [], 0
    body = {wire.history_field: [user("Hi")], "stream": True}
    async with (
        asyncio.timeout(20),
        router.http.stream("POST", f"{session.path}/v1/{wire.route}", json=body) as response,
    ):
        async for line in response.aiter_lines():
            if line.startswith("data: "):
                events.append(json.loads(line[6:]) if line != "data: [DONE]" else "[DONE]")
                if not gate.is_set() and '"one"' in json.dumps(events):
                    beats += wire.is_heartbeat(events[-1])
            if beats == 3:
                gate.set()
    assert wire.said(wire.gather(wire.checked(events))).text == "one two three"


@every_dialect
async def test_a_stream_that_fails_ends_in_an_error_that_the_sdk_raises(session, fake, wire):
    fake.replies.append(Reply("one two three", gate=asyncio.Event(), gate_after=1))
    module = anthropic if wire is MESSAGES else openai
    async with sdk(module, session.base_url) as client:
        resource = client.chat.completions if wire is CHAT else getattr(client, wire.route)
        body = {"model": "any", wire.history_field: [user("Hi")], wire.limit_field: 50}
        stream = await resource.create(**body, stream=True)
        await session.finish(error="Stopped")
        with pytest.raises(module.APIError, match="session"):
            [event async for event in stream]
    assert await session.samples() == []


@every_dialect
async def test_a_retry_that_is_answered_from_the_store_streams_the_same_reply(session, fake, wire):
    fake.replies.append(thought("Hm.", f"Looking.\n{call('Oslo')}"))
    body, echoes = {wire.history_field: [user("Hi")], "tools": wire.tools, "stream": True}, []
    for _ in range(2):
        path, headers = f"{session.path}/v1/{wire.route}", {"idempotency-key": "once"}
        response = await session.router.http.post(path, json=body, headers=headers)
        echoes.append(wire.gather(wire.checked(events_of(response))))
    assert (len(fake.requests), echoes[0]) == (1, echoes[1])


@pytest.mark.parametrize(
    "demands",
    [
        (
            {"tool_choice": "required"},
            {"tool_choice": "required"},
            {"tool_choice": {"type": "any"}},
        ),
        (
            {"tool_choice": "required", "parallel_tool_calls": False},
            {"tool_choice": "required", "parallel_tool_calls": False},
            {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
        ),
        (
            {"tool_choice": {"type": "function", "function": {"name": "weather"}}},
            {"tool_choice": {"type": "function", "name": "weather"}},
            {"tool_choice": {"type": "tool", "name": "weather"}},
        ),
        ({"tool_choice": "none"}, {"tool_choice": "none"}, {"tool_choice": {"type": "none"}}),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "integer"}}}},
            {"text": {"format": {"type": "json_schema", "name": "count", "schema": {"type": "integer"}}}},
            {"output_config": {"format": {"type": "json_schema", "schema": {"type": "integer"}}}},
        ),
    ],
    ids=["required", "one call", "named", "none", "schema"],
)
async def test_the_same_demand_gives_the_engine_the_same_grammar(session, fake, demands):
    for wire, demand in zip(WIRES, demands, strict=True):
        await wire.whole(session, [user("Hi")], tools=wire.tools, **demand)
    assert len({request["sampling_params"]["structural_tag"] for request in fake.requests}) == 1


@every_dialect
async def test_sampling_reaches_the_engine_and_harmless_fields_are_ignored(session, fake, wire):
    sampling = {"temperature": 0.5, "top_p": 0.9, "top_k": 7}
    harmless = {"metadata": {"user_id": "u"}, "store": False, "return_sampling_mask": False, "lora_path": None}
    await wire.whole(session, [user("Hi")], **sampling, **harmless, **{wire.limit_field: 5})
    [request] = fake.requests
    assert request["sampling_params"].items() >= (sampling | {"max_new_tokens": 5}).items()
    assert request["return_sampling_mask"]


@every_dialect
async def test_a_bad_body_is_refused_by_the_name_of_its_field(session, fake, wire):
    for field, value in [
        ("input_ids", [1]),
        ("input_ids", []),
        ("lora_path", "other"),
        ("logprob_start_len", 0),
        ("ignore_eos", True),
        ("temperature", -1),
        ("temperature", "hot"),
        ("top_p", 0),
        (wire.limit_field, 0),
        ("stop_sequences" if wire is MESSAGES else "stop", ["x"] * 33),
        ("tools", wire.tools * (MAX_TOOLS + 1)),
        (wire.history_field, [user("")] * (MAX_MESSAGES + 1)),
        (wire.history_field, [{"role": "narrator", "content": "Hi"}]),
    ]:
        assert field in wire.refusal(await wire.post(session, [user("Hi")], **{field: value}))
    assert "messages" in wire.refusal(await wire.post(session, []))
    assert fake.requests == []


@every_dialect
async def test_a_body_that_cannot_be_read_is_a_400(session, wire):
    deep = b'{"chat_template_kwargs": {"a": %b}}' % (b"[" * 100_000)
    for body in (b"", b"[]", b"{}", b'{"messages": "\xff", "input": "\xff"}', deep):
        wire.refusal(await session.router.http.post(f"{session.path}/v1/{wire.route}", content=body))


@every_dialect
async def test_an_overflow_is_a_400_in_words_that_clients_know(router, wire):
    session = await router.session(max_seq_len=50)
    for stream in (False,) if wire is RESPONSES else (False, True):
        response = await wire.post(session, [user(" word" * 60)], stream=stream)
        assert wire.refusal(response).startswith("prompt is too long: ")


async def test_both_sdks_read_the_list_of_models(router, openai_client, anthropic_client):
    name = router.model.checkpoint.name
    for client, kind in ((openai_client, openai.types.Model), (anthropic_client, anthropic.types.ModelInfo)):
        assert [model.id async for model in client.models.list()] == [name]
        [model] = json.loads((await router.http.get("/v1/models")).content)["data"]
        kind.model_validate_json(json.dumps(model), strict=True)
