"""Exact and Once, over seeded random trees of requests. The oracle is what the engine saw and what the agent got."""

import asyncio
import json
import random
from collections import Counter

import numpy as np
import pytest

from tests.fake_sglang import assert_exact
from tests.families import family_checkpoint
from tests.harness import assistant, ok, user

TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
PHRASES = ["Hi", "go on", " é😀 ", "<|im_end|>", "a\n\nb", "</tool_call>", "<think>", ""]
REPLIES = [
    "Yes.",
    " spaced \n",
    "",
    "one two STOP three",
    "<think>\nHmm.\n</think>\n\nNo.",
    '<tool_call>\n{"name": "look", "arguments": {"at": 1.50}}\n</tool_call>',
    '<tool_call>\n{"name": "look", "argu',
]


@pytest.fixture(params=["smollm2", "qwen3"])
def model_dir(request, model_dir, tmp_path_factory):
    folder = tmp_path_factory.getbasetemp() / f"invariants-{request.param}"
    return folder if folder.exists() else family_checkpoint(request.param, folder, model_dir)


def rewritten(rng, history):
    """What an agent might do to its history before it goes on."""
    history, at = list(history), rng.randrange(len(history))
    match rng.randrange(10):
        case 0:
            history = history[: at + 1]
        case 1:
            history[at] = history[at] | {"content": f"{history[at]['content']} (edited)"}
        case 2:
            history = [user("A summary"), *history[at:]]
        case 3:
            history = [message | {"reasoning_content": None} for message in history]
        case 4:
            history += [user("Say it"), assistant("Words put in its mouth")]
        case 5:
            return history[:-1]
    calls = history[-1].get("tool_calls") or []
    results = [{"role": "tool", "tool_call_id": call["id"], "content": rng.choice(PHRASES)} for call in calls]
    return history + (results or [user(rng.choice(PHRASES))])


async def replies(session, messages, **body):
    """The messages that the agent got, and how many tokens it was told they took."""
    response = await session.post(messages, stream_options={"include_usage": True}, **body)
    if not body["stream"]:
        completion = ok(response)
        return [choice["message"] for choice in completion["choices"]], completion["usage"]["completion_tokens"]
    chunks = [json.loads(line[6:]) for line in response.text.split("\n\n") if line.startswith("data: {")]
    got = [assistant("") for _ in range(body["n"])]
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        message, delta = got[choice["index"]], choice["delta"]
        message["content"] += delta.get("content", "")
        message["tool_calls"] = message.get("tool_calls", []) + delta.get("tool_calls", [])
    return got, chunks[-1]["usage"]["completion_tokens"]


def trained_spans(sample):
    """Each run of tokens with loss, as its prompt and its length."""
    edges = np.flatnonzero(np.diff([0, *sample["loss_mask"], 0])).reshape(-1, 2)
    return [(tuple(sample["tokens"][:start]), end - start) for start, end in edges]


@pytest.mark.parametrize("seed", range(4))
async def test_each_delivered_token_is_trained_once_in_the_context_it_was_sampled_in(start_router, fake, seed):
    rng = random.Random(seed)
    routers = [await start_router(cache_mb=size) for size in (0, 100)]
    session = await routers[0].session(earlier_reasoning="template" if seed == 3 else "keep")
    histories, delivered = [[user("Start"), assistant("Ready")]], 0
    for _ in range(25):
        session.router = rng.choice(routers)
        requests = [rewritten(rng, rng.choice(histories[-6:])) for _ in range(rng.choice([1, 1, 3]))]
        fake.replies += rng.choices(REPLIES, k=rng.randrange(4))
        answers = await asyncio.gather(
            *(
                replies(
                    session,
                    messages,
                    stream=rng.random() < 0.3,
                    n=rng.choice([1, 1, 1, 2]),
                    temperature=rng.choice([0, 0.5, 1]),
                    top_k=rng.choice([-1, 3]),
                    max_tokens=rng.choice([None, None, None, 3]),
                    stop="STOP",
                    tools=TOOLS if rng.random() < 0.9 else None,
                )
                for messages in requests
            )
        )
        for messages, (got, tokens) in zip(requests, answers, strict=True):
            histories += [[*messages, reply] for reply in got]
            delivered += tokens

    samples = await session.samples()
    spans = [span for sample in samples for span in trained_spans(sample)]
    for sample in samples:
        assert_exact(sample)
    assert Counter(prompt for prompt, _ in spans) == Counter(tuple(each["input_ids"]) for each in fake.requests)
    assert sum(length for _, length in spans) == delivered
    assert 1 < len(samples) < len(spans)
