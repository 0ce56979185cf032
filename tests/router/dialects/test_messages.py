from itertools import groupby

import anthropic
import pytest
from anthropic.types import MessageTokensCount

from tests.fake_sglang import Reply
from tests.harness import assistant, ok, user
from tests.router.dialects.wire import MESSAGES, call, last_prompt, sdk, thought, valid

HI, TOOLS = [user("Hi")], MESSAGES.tools


def text(words, **more):
    return {"type": "text", "text": words, **more}


async def count(session, messages, **body):
    path = f"{session.path}/v1/messages/count_tokens?beta=true"
    response = await session.router.http.post(path, json={"model": "any", "messages": messages, **body})
    return valid(MessageTokensCount, ok(response))["input_tokens"]


async def test_events_come_in_anthropics_order(session, fake):
    fake.replies.append(thought("Let me see.", f"I will look.\n{call('Oslo')}"))
    events = await MESSAGES.events(session, HI, tools=TOOLS)
    names = [name for name, _ in groupby(event.get("delta", {}).get("type", event["type"]) for event in events)]
    start, stop = "content_block_start", "content_block_stop"
    assert names == [
        "message_start",
        *(start, "thinking_delta", "signature_delta", stop),
        *(start, "text_delta", stop),
        *(start, "input_json_delta", stop),
        *("message_delta", "message_stop"),
    ]


@pytest.mark.parametrize("suffix", ["", "/v1"])
async def test_the_sdk_gets_the_same_message_streamed_or_not_with_or_without_v1(session, fake, suffix):
    fake.replies += [thought("Hm.", f"Looking.\n{call('Oslo')}")] * 2
    body = {"model": "any", "max_tokens": 99, "messages": HI, "tools": TOOLS}
    async with sdk(anthropic, session.base_url.removesuffix(suffix)) as client:
        whole = await client.messages.create(**body)
        async with client.messages.stream(**body) as stream:
            streamed = await stream.get_final_message()
    prompt = len(fake.requests[0]["input_ids"])
    for message, cached in ((whole, 0), (streamed, prompt - 1)):
        thinking, said, use = message.content
        assert (thinking.thinking, said.text, use.input) == ("Hm.", "Looking.", {"city": "Oslo"})
        assert thinking.signature
        assert message.stop_reason == "tool_use"
        assert (message.usage.input_tokens, message.usage.cache_read_input_tokens) == (prompt - cached, cached)


@pytest.mark.parametrize(
    ("body", "said", "ending"),
    [
        ({}, "one two three", ("end_turn", None)),
        ({"max_tokens": 2}, "one two", ("max_tokens", None)),
        ({"stop_sequences": ["four", " tw"]}, "one", ("stop_sequence", " tw")),
    ],
)
async def test_the_stop_reason_says_why_the_reply_ended(session, fake, body, said, ending):
    fake.replies += ["one two three"] * 2
    whole, events = await MESSAGES.whole(session, HI, **body), await MESSAGES.events(session, HI, **body)
    assert whole["content"] == MESSAGES.gather(events)[0]["content"] == [text(said)]
    for given in (whole, events[-2]["delta"]):
        assert (given["stop_reason"], given["stop_sequence"]) == ending


async def test_requests_shaped_as_claude_codes_make_one_sample(session, fake):
    def body(number):
        billing = text(f"x-anthropic-billing-header: cc_version=2; cch={number};")
        return {
            "system": [billing, text("You code."), text("Be brief.", cache_control={"type": "ephemeral"})],
            "tools": TOOLS,
            "thinking": {"type": "adaptive"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        }

    fake.replies += [thought("Hm.", f"Looking.\n{call('Oslo')}"), "Warm."]
    history = [user([text("A reminder."), text("Weather?")])]
    [reply] = await MESSAGES.answer(session, history, True, **body(1))
    result = {"type": "tool_result", "tool_use_id": reply["content"][-1]["id"], "content": [text("20"), text("dry")]}
    history += [assistant([block]) for block in reply["content"]]
    history += [user([result, text("And?")]), {"role": "system", "content": [text("Few tokens left.")]}]
    await MESSAGES.answer(session, history, True, **body(2))
    prompt = last_prompt(fake)
    assert prompt.startswith("<|im_start|>system\nYou code.\n\nBe brief.")
    parts = ["A reminder.\n\nWeather?", "Hm.", "<tool_response>\n20\n\ndry\n", "user\nAnd?", "Few tokens left."]
    assert sorted(parts, key=prompt.index) == parts
    assert len(await session.samples()) == 1


async def test_assistant_messages_in_a_row_are_one(session):
    use = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
    run = [assistant("One, "), assistant([{"type": "thinking", "thinking": "Hmm."}, text("two.")]), assistant([use])]
    ok(await session.router.http.post(f"{session.path}/v1/messages", json={"messages": [*HI, *run, *HI, *HI]}))
    [turn] = (await session.inspect())["turns"]
    _, reply, _, _ = turn["messages"]
    assert (reply["content"], reply["reasoning_content"], len(reply["tool_calls"])) == ("One, two.", "Hmm.", 1)


async def test_thinking_switches_the_templates_reasoning(router, fake):
    off, on = {"type": "disabled"}, {"type": "enabled", "budget_tokens": 1024}
    session = await router.session(chat_template_kwargs={"enable_thinking": False})
    for where, thinking, thinks in ((await router.session(), off, False), (session, None, False), (session, on, True)):
        await MESSAGES.whole(where, HI, thinking=thinking)
        assert last_prompt(fake).endswith("</think>\n\n") != thinks


async def test_count_tokens_gives_the_prompt_that_the_turn_then_has(session, fake):
    body = {"system": "Be brief.", "tools": TOOLS}
    fake.replies.append(thought("A long thought that the client drops.", "Hello."))
    for history in (HI, [*HI, assistant("Hello."), user("More")]):
        counted = await count(session, history, **body)
        await MESSAGES.whole(session, history, **body)
        assert counted == len(fake.requests[-1]["input_ids"])
    assert "A long thought" in last_prompt(fake)


async def test_count_tokens_changes_nothing_even_past_the_context(session, anthropic_client, fake):
    await MESSAGES.whole(session, HI)
    before = await session.inspect(), await session.samples()
    counted = await anthropic_client.messages.count_tokens(model="any", messages=[user(" word" * 5000)])
    assert counted.input_tokens > 5000
    assert (await session.inspect(), await session.samples()) == before
    assert len(fake.requests) == 1


async def test_every_error_has_anthropics_shape(router, session, fake):
    async def error(method, path, status, **options):
        response = await router.http.request(method, path, json={"messages": HI}, **options)
        MESSAGES.refusal(response, status)
        return response.json()["error"]["type"]

    fake.replies += [Reply(status=500)] * 10
    assert await error("POST", f"{session.path}/v1/messages", 502) == "api_error"
    assert await error("GET", f"{session.path}/v1/messages", 405) == "invalid_request_error"
    assert await error("POST", f"{session.path}/v1/messages/batches", 404) == "not_found_error"
    assert await error("GET", "/sessions/none/v1/models", 404, headers={"anthropic-version": "1"}) == "not_found_error"
    await session.finish(reward=0)
    for route in ("messages", "messages/count_tokens"):
        assert await error("POST", f"/sessions/none/v1/{route}", 404) == "not_found_error"
        assert await error("POST", f"{session.path}/v1/{route}", 403) == "permission_error"


async def test_a_call_that_names_no_session_needs_the_admin_key(start_router):
    router = await start_router(admin_key="a-key-for-this-test")
    for route in ("messages", "messages/count_tokens"):
        response = await router.http.post(f"/v1/{route}", json={"messages": HI}, headers={"authorization": ""})
        assert "admin key" in MESSAGES.refusal(response, 401)
        ok(await router.http.post(f"/v1/{route}", json={"messages": HI}))


async def test_what_is_unsupported_or_incomplete_is_refused_by_name(session, fake):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    hosted = {"type": "web_fetch_tool_result", "tool_use_id": "c", "content": {"type": "web_fetch_result"}}
    for name, body in [
        ("Prefill", {"messages": [*HI, assistant("The answer is")]}),
        ("image", {"messages": [user([image])]}),
        ("image", {"messages": [user([{"type": "tool_result", "tool_use_id": "c", "content": [image]}])]}),
        ("image", {"system": [image]}),
        ("document", {"messages": [user([{"type": "document", "source": {}}])]}),
        ("web_fetch_tool_result", {"messages": [*HI, assistant([hosted]), *HI]}),
        ("`text`", {"messages": [user([{"type": "text"}])]}),
        ("`name`", {"messages": [*HI, assistant([{"type": "tool_use", "id": "c", "input": {}}]), *HI]}),
        ("tool_result", {"messages": [user([{"type": "tool_result", "content": {"a": 1}}])]}),
        ("web_search_20250305", {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}),
        ("`name`", {"tools": [{"input_schema": {}}]}),
        ("`name`", {"tools": TOOLS, "tool_choice": {"type": "tool"}}),
        ("mcp_servers", {"mcp_servers": [{"type": "url", "name": "m"}]}),
        ("container", {"container": "c"}),
    ]:
        assert name in MESSAGES.refusal(await MESSAGES.post(session, HI, **body))
    assert fake.requests == []
