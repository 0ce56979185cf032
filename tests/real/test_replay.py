"""Every recorded logprob of a real model is one that a trainer can reproduce, on both engines."""

import json

import numpy as np
import openai
import pytest

from tests.harness import RouterProcess, user
from tests.replay import replay

SAMPLINGS = [
    {"temperature": 1.0},
    {"temperature": 0.6},
    {"temperature": 1.4, "top_k": 20},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 0.3, "top_p": 0.95, "top_k": 50},
    {"temperature": 0.7, "top_k": 1},
    {"temperature": 0.0},
]
SUBMIT = {
    "type": "function",
    "function": {
        "name": "submit",
        "description": "Submit the answer.",
        "parameters": {
            "type": "object",
            "properties": {"answer": {"enum": ["yes", "no"]}},
            "required": ["answer"],
            "additionalProperties": False,
        },
    },
}


@pytest.fixture(params=["embedded", "sglang"])
async def router(request, tmp_path):
    engine = ["--engine", request.getfixturevalue("sglang_url")] if request.param == "sglang" else []
    async with RouterProcess("--data-dir", tmp_path, *engine) as router:
        yield router


async def assert_replays(session, model):
    [sample] = await session.samples()
    gap = np.abs(replay(model, sample) - sample["logprobs"]).max()
    print(f"{session.created['sampling']}: {sum(sample['loss_mask'])} tokens, largest gap {gap:.1e}")
    assert gap < 1e-3
    return sample


async def test_three_turn_conversations_replay(router, reference_model):
    for sampling in SAMPLINGS:
        session, messages, sampled = await router.session(**sampling), [], 0
        async with openai.AsyncOpenAI(base_url=session.base_url, api_key="unused") as client:
            for question in ("Name a colour.", "Why that one?", "Say it in French: été, 夏."):
                messages.append(user(question))
                completion = await client.chat.completions.create(model="any", messages=messages, max_tokens=12)
                messages.append(completion.choices[0].message)
                sampled += completion.usage.completion_tokens
        sample = await assert_replays(session, reference_model)
        assert sum(sample["loss_mask"]) == sampled
        assert bool(sample["mask_ids"]) == (len(sampling) > 1 or sampling["temperature"] == 0)


async def test_a_forced_tool_call_and_a_streamed_json_reply_replay(router, reference_model):
    session, messages = await router.session(temperature=0.8), [user("Is the sky blue?")]
    async with openai.AsyncOpenAI(base_url=session.base_url, api_key="unused") as client:
        forced = {"type": "function", "function": {"name": "submit"}}
        completion = await client.chat.completions.create(
            model="any", messages=messages, tools=[SUBMIT], tool_choice=forced
        )
        [call] = completion.choices[0].message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)["answer"] in ("yes", "no")) == ("submit", True)

        messages += [completion.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "Again."}]
        format = {"type": "json_schema", "json_schema": {"name": "a", "schema": SUBMIT["function"]["parameters"]}}
        stream = await client.chat.completions.create(
            model="any", messages=messages, tools=[SUBMIT], tool_choice="none", response_format=format, stream=True
        )
        text = "".join([chunk.choices[0].delta.content or "" async for chunk in stream])
        assert json.loads(text)["answer"] in ("yes", "no")

        messages += [{"role": "assistant", "content": text}, user("Now tell a story.")]
        stream = await client.chat.completions.create(
            model="any", messages=messages, tools=[SUBMIT], max_tokens=12, stream=True, extra_body={"min_p": 0.05}
        )
        assert [chunk async for chunk in stream][-1].choices[0].finish_reason
    sample = await assert_replays(session, reference_model)
    assert [size > 0 for size in sample["mask_sizes"]] == [loss == 1 for loss in sample["loss_mask"]]
