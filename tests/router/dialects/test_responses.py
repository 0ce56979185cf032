import asyncio
from itertools import groupby

import openai
import pytest

from router.dialects.responses import RESPONSES as DIALECT
from tests.fake_sglang import Reply, assert_exact
from tests.harness import assistant, refused, user
from tests.router.dialects.wire import FUNCTION, RESPONSES, call, events_of, last_prompt, thought

TOOLS = RESPONSES.tools


def types(events):
    return [name.removeprefix("response.") for name, _ in groupby(event["type"] for event in events)]


async def test_events_come_in_openais_order(session, fake):
    fake.replies.append(thought("Let me see.", f"I will look.\n{call('Oslo')}"))
    events = await RESPONSES.events(session, "Hi", tools=TOOLS)

    def with_part(name):
        return ["content_part.added", f"{name}.delta", f"{name}.done", "content_part.done"]

    arguments = ["function_call_arguments.delta", "function_call_arguments.done"]
    items = [
        ["output_item.added", *inner, "output_item.done"]
        for inner in (with_part("reasoning_text"), with_part("output_text"), arguments)
    ]
    assert types(events) == ["created", "in_progress", *items[0], *items[1], *items[2], "completed"]
    usage = events[-1]["response"]["usage"]
    [sample] = await session.samples()
    assert (usage["output_tokens"], usage["total_tokens"]) == (sum(sample["loss_mask"]), len(sample["tokens"]))


async def test_the_stream_helper_gathers_the_response(openai_client, fake):
    fake.replies.append(thought("Hm.", f"Looking.\n{call('Oslo')}"))
    async with openai_client.responses.stream(model="any", input="Hi", tools=TOOLS) as stream:
        snapshots = [event.snapshot async for event in stream if hasattr(event, "snapshot")]
        response = await stream.get_final_response()
    assert snapshots[-2:] == ["Looking.", '{"city": "Oslo"}']
    assert [item.type for item in response.output] == ["reasoning", "message", "function_call"]


@pytest.mark.parametrize("dropped", ["reasoning", "ids", "both"])
@pytest.mark.parametrize("reply", [f"Looking.{call('Oslo')}Wait.", "Plain.", ""])
async def test_an_echo_matches_without_its_reasoning_or_its_ids(session, fake, reply, dropped):
    fake.replies.append(thought("Hm.", reply))
    items = await RESPONSES.answer(session, "Hi", True, tools=TOOLS)
    results = RESPONSES.results({id: "Warm." for id, *_ in RESPONSES.said(items).calls})
    if dropped != "ids":
        items = items[1:]
    if dropped != "reasoning":
        items = [item | {"id": None} for item in items]
    await RESPONSES.whole(session, [user("Hi"), *items, *results, user("Well?")], tools=TOOLS)
    assert "Hm." in last_prompt(fake)
    assert len(await session.samples()) == 1


async def test_replies_in_a_row_stay_apart(session, fake):
    fake.replies += ["One.", thought("Hm.", "Two."), "Three.", call("Oslo")]
    history = [user("Hi")]
    for _ in range(4):
        history += await RESPONSES.answer(session, history, False, tools=TOOLS)
    await RESPONSES.whole(session, [*history, *RESPONSES.results({history[-1]["call_id"]: "Warm."})], tools=TOOLS)
    assert len(await session.samples()) == 1


def test_items_without_ids_fold_by_their_order():
    body = b"""{"input": [
        {"role": "developer", "content": [{"type": "input_text", "text": "a"}, {"type": "input_text", "text": "b"}]},
        {"role": "assistant", "content": "one"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "not the reasoning"}]},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "two"}]},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_text", "text": "out"}]}
    ]}"""
    messages = DIALECT.translate(body, "any").request.messages
    assert [(each.role, each.content, each.reasoning, len(each.tool_calls)) for each in messages] == [
        ("system", "ab", "", 0),
        ("assistant", "one", "", 0),
        ("assistant", "two", "", 1),
        ("tool", "out", "", 0),
    ]


async def test_previous_response_id_continues_that_very_response_after_a_restart(router, session, fake):
    fake.replies += [thought("First.", "Same."), thought("Second.", "Same.")]
    first = await RESPONSES.whole(session, "Hi", instructions="Be brief.")
    await RESPONSES.whole(session, "Hi", instructions="Be brief.")
    await router.restart()
    response = await RESPONSES.whole(session, "More", instructions="Be brief.", previous_response_id=first["id"])
    assert response["previous_response_id"] == first["id"]
    assert (last_prompt(fake).count("Be brief."), "First." in last_prompt(fake)) == (1, True)
    samples = await session.samples()
    assert len(samples) == 2
    assert_exact(samples[1])


async def test_instructions_are_not_carried_over(session, fake):
    first = await RESPONSES.whole(session, "Hi", instructions="Be brief.")
    await RESPONSES.whole(session, "More", previous_response_id=first["id"])
    assert "Be brief." not in last_prompt(fake)


async def test_a_response_of_another_session_is_not_found(router, session):
    other = await RESPONSES.whole(await router.session(), "Hi")
    refused(await RESPONSES.post(session, "More", previous_response_id=other["id"]), 400, "previous_response_not_found")


async def test_a_reply_cut_by_length_is_incomplete(session, fake):
    fake.replies += ["one two three"] * 2
    whole = await RESPONSES.whole(session, "Hi", max_output_tokens=2)
    events = await RESPONSES.events(session, "Hi", max_output_tokens=2)
    assert events[-1]["type"] == "response.incomplete"
    for response in (whole, events[-1]["response"]):
        assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
        [message] = response["output"]
        assert (message["status"], message["content"][0]["text"]) == ("incomplete", "one two")


async def test_logprobs_are_those_of_the_sample_streamed_or_not(session, fake):
    fake.replies += [Reply(thought("Hm.", "A b."), token_delay=0.001)] * 2
    asked = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
    whole = (await RESPONSES.whole(session, "Hi", **asked))["output"][-1]["content"][0]["logprobs"]
    events = await RESPONSES.events(session, "Hi", **asked)
    assert RESPONSES.gather(events)[-1]["content"][0]["logprobs"] == whole
    in_deltas = [entry for event in events if "delta" in event for entry in event.get("logprobs", ())]
    assert in_deltas in (whole, whole[:-1])  # The stop token has no text.
    sample = (await session.samples())[0]
    assert [entry["logprob"] for entry in whole] == pytest.approx(sample["logprobs"][-sum(sample["loss_mask"]) :])


async def test_a_failing_stream_ends_in_response_failed(session, fake):
    fake.replies.append(Reply("one two", gate=asyncio.Event(), gate_after=1))
    body = {"input": "Hi", "stream": True}
    async with session.router.http.stream("POST", f"{session.path}/v1/responses", json=body) as response:
        await session.finish(error="Stopped")
        await response.aread()
    events = RESPONSES.checked(events_of(response))
    assert types(events)[-3:] == ["output_text.delta", "error", "failed"]
    assert events[-1]["response"]["status"] == "failed"


async def test_a_streamed_overflow_is_a_400_but_a_failed_response_for_codex(session, openai_client):
    await RESPONSES.whole(session, "Hi")
    body, codex = {"input": " word" * 5000, "stream": True}, {"originator": "codex_cli_rs"}
    events = events_of(await session.router.http.post(f"{session.base_url}/responses", json=body, headers=codex))
    assert types(events) == ["created", "in_progress", "error", "failed"]
    assert events[-1]["response"]["error"]["code"] == "context_length_exceeded"
    assert [sample["truncated"] for sample in await session.samples()] == [True]
    with pytest.raises(openai.BadRequestError, match="prompt is too long") as raised:
        await openai_client.responses.create(model="any", **body)
    assert raised.value.code == "context_length_exceeded"


async def test_effort_stop_json_object_and_allowed_tools_reach_the_engine(session, fake):
    await RESPONSES.whole(session, "Hi", reasoning={"effort": "none", "summary": "auto"}, stop="END")
    assert last_prompt(fake).endswith("<think>\n\n</think>\n\n")
    await RESPONSES.whole(session, "Hi", text={"format": {"type": "json_object"}})
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "tides"}]}
    tools = [*TOOLS, {"type": "function", **FUNCTION, "name": "tides"}]
    assert (await RESPONSES.whole(session, "Hi", tools=tools, tool_choice=choice))["tool_choice"] == choice
    stopped, json_object, allowed = (request["sampling_params"] for request in fake.requests)
    assert stopped["stop"] == ["END"]
    assert "object" in json_object["structural_tag"]
    assert ("tides" in allowed["structural_tag"], "weather" in allowed["structural_tag"]) == (True, False)


async def test_what_is_unsupported_or_incomplete_is_refused_by_name(session, fake):
    image = {"type": "input_image", "image_url": "data:,"}
    for name, body in [
        ("item_reference", {"input": [{"type": "item_reference", "id": "msg_1"}]}),
        ("item_reference", {"input": [{"id": "msg_1"}]}),
        ("input_image", {"input": [user([image])]}),
        ("input_image", {"input": [{"type": "function_call_output", "call_id": "c", "output": [image]}]}),
        ("input_file", {"input": [user([{"type": "input_file", "file_id": "f"}])]}),
        ("computer_call_output", {"input": [{"type": "computer_call_output", "output": {"type": "screenshot"}}]}),
        ("compaction", {"input": [assistant("Hi"), {"type": "compaction", "encrypted_content": "x"}]}),
        ("`output`", {"input": [{"type": "function_call_output", "call_id": "c"}]}),
        ("`name`", {"input": [{"type": "function_call", "call_id": "c"}]}),
        ("`role`", {"input": [{"content": "Hi"}]}),
        ("`content`", {"input": [{"role": "user"}]}),
        ("`text`", {"input": [user([{"type": "input_text"}])]}),
        ("`input`", {"input": None}),
        ("web_search", {"tools": [{"type": "web_search"}]}),
        ("custom", {"tools": [{"type": "custom", "name": "apply_patch"}]}),
        ("`name`", {"tools": [{"type": "function", "function": FUNCTION}]}),
        ("file_search", {"tool_choice": {"type": "file_search"}}),
        ("`mode`", {"tool_choice": {"type": "allowed_tools"}}),
        ("`schema`", {"text": {"format": {"type": "json_schema"}}}),
        ("conversation", {"conversation": "conv_1"}),
        ("background", {"background": True}),
        ("prompt", {"prompt": {"id": "pmpt_1"}}),
        ("context_management", {"context_management": [{"type": "compaction"}]}),
        ("truncation", {"truncation": "auto"}),
    ]:
        assert name in RESPONSES.refusal(await RESPONSES.post(session, "Hi", **body))
    assert fake.requests == []
