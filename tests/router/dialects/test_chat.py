import pytest

from tests.fake_sglang import assert_exact
from tests.harness import assistant, user
from tests.router.dialects.wire import CHAT, FUNCTION, call, last_prompt, thought

HI = [user("Hi")]


async def test_the_stream_helper_gathers_reasoning_and_calls(openai_client, fake):
    fake.replies.append(thought("Hm.", f"{call('Oslo')}\n{call('Rio')}"))
    async with openai_client.chat.completions.stream(model="any", messages=HI, tools=CHAT.tools) as stream:
        [choice] = (await stream.get_final_completion()).choices
    assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "Hm.")
    assert [each.function.arguments for each in choice.message.tool_calls] == ['{"city": "Oslo"}', '{"city": "Rio"}']


@pytest.mark.parametrize("stream", [False, True])
async def test_n_choices_are_sibling_samples(session, fake, stream):
    fake.replies += [call("Oslo"), call("Rio"), "Neither."]
    if stream:
        chunks = await CHAT.events(session, HI, n=3, tools=CHAT.tools)
        echoes = [CHAT.gather(chunks, index) for index in range(3)]
        choices = [choice for chunk in chunks for choice in chunk["choices"] if choice["finish_reason"]]
    else:
        choices = (await CHAT.whole(session, HI, n=3, tools=CHAT.tools))["choices"]
        echoes = [[choice["message"]] for choice in choices]
    assert [choice["index"] for choice in choices] == [0, 1, 2]
    said = [(each.text or each.calls[0][2]["city"]) for each in map(CHAT.said, echoes)]
    endings = {text: choice["finish_reason"] for text, choice in zip(said, choices, strict=True)}
    assert endings == {"Oslo": "tool_calls", "Rio": "tool_calls", "Neither.": "stop"}
    samples = await session.samples()
    assert len(samples) == 3
    for sample in samples:
        assert_exact(sample)


async def test_logprobs_are_those_of_the_sample_streamed_or_not(session, fake):
    fake.replies += [thought("Hm.", "A 🦀.")] * 2
    whole = (await CHAT.whole(session, HI, logprobs=True, top_logprobs=2))["choices"][0]["logprobs"]["content"]
    chunks = await CHAT.events(session, HI, logprobs=True, top_logprobs=2)
    given = [chunk["choices"][0].get("logprobs") for chunk in chunks]
    assert [entry for logprobs in given if logprobs for entry in logprobs["content"]] == whole
    sample = (await session.samples())[0]
    assert [entry["logprob"] for entry in whole] == pytest.approx(sample["logprobs"][-len(whole) :])
    assert b"".join(bytes(entry["bytes"]) for entry in whole).decode() == thought("Hm.", "A 🦀.<|im_end|>")
    assert {len(entry["top_logprobs"]) for entry in whole} == {2}


async def test_usage_is_streamed_only_when_asked_for(session, fake):
    assert not any("usage" in chunk for chunk in await CHAT.events(session, HI))
    last = (await CHAT.events(session, HI, stream_options={"include_usage": True}))[-1]
    prompt = len(fake.requests[-1]["input_ids"])
    assert last["choices"] == []
    assert last["usage"] == {
        "prompt_tokens": prompt,
        "completion_tokens": fake.reply_length,
        "total_tokens": prompt + fake.reply_length,
        "prompt_tokens_details": {"cached_tokens": prompt - 1},
    }


async def test_json_object_and_allowed_tools_are_enforced(session, fake):
    await CHAT.whole(session, HI, response_format={"type": "text"})
    await CHAT.whole(session, HI, response_format={"type": "json_object"})
    tools = [*CHAT.tools, {"type": "function", "function": FUNCTION | {"name": "tides"}}]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:]}}
    await CHAT.whole(session, HI, tools=tools, tool_choice=choice)
    free, json_object, allowed = (request["sampling_params"].get("structural_tag") for request in fake.requests)
    assert (free, "object" in json_object, "tides" in allowed, "weather" in allowed) == (None, True, True, False)


async def test_no_effort_turns_thinking_off_unless_the_template_arguments_say_otherwise(session, fake):
    await CHAT.whole(session, HI, reasoning_effort="none")
    assert last_prompt(fake).endswith("<think>\n\n</think>\n\n")
    await CHAT.whole(session, HI, reasoning_effort="none", chat_template_kwargs={"enable_thinking": True})
    assert last_prompt(fake).endswith("assistant\n")


async def test_what_is_unsupported_or_incomplete_is_refused_by_name(session, fake):
    for name, body in {
        "image_url": {"messages": [user([{"type": "image_url", "image_url": {"url": "data:,"}}])]},
        "input_audio": {"messages": [user([{"type": "input_audio", "input_audio": {}}])]},
        "function_call": {"messages": [*HI, assistant("", function_call={"name": "f"}), *HI]},
        "`content`": {"messages": [{"role": "user"}]},
        "custom": {"tools": [{"type": "custom", "custom": {"name": "f"}}]},
        "`function`": {"tools": [{"type": "function"}]},
        "functions": {"functions": [FUNCTION]},
        "other than text": {"modalities": ["text", "audio"]},
        "add_generation_prompt": {"add_generation_prompt": False},
        "json_schema.schema": {"response_format": {"type": "json_schema"}},
        "top_logprobs": {"logprobs": True, "top_logprobs": 21},
        "n: ": {"n": 129},
    }.items():
        assert name in CHAT.refusal(await CHAT.post(session, HI, **body))
    assert fake.requests == []
