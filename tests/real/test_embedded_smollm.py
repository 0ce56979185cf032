"""The embedded engine on the default model's real weights."""

import asyncio
import json
import re
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from engines.embedded import EmbeddedEngine
from tests.conftest import MODEL
from tests.engines.embedded.replies import EOS, answer, ask, assert_replays


@pytest.fixture(scope="module")
def folder():
    return Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"], ignore_patterns=["*/*"]))


@pytest.fixture(scope="module")
def tokenizer(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.fixture
async def engine(folder, tokenizer):
    engine = EmbeddedEngine(folder, tokenizer)
    yield engine
    await engine.close()


def turn(tokenizer, question):
    return tokenizer.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n").ids


async def test_concurrent_conversations_of_three_turns_replay(engine, folder, tokenizer):
    async def converse(**sampling):
        history, turns = [], []
        for question in ("Name a river.", "How long is it?", "Say that in French."):
            request = ask(history + turn(tokenizer, question), max_new_tokens=12, logit_bias=None, **sampling)
            reply = await answer(engine, request)
            assert reply.cached_tokens >= len(history) - 1
            history = [*request.tokens, *reply.tokens]
            turns.append((request, reply))
        return turns

    conversations = await asyncio.gather(
        converse(temperature=1.0),
        converse(temperature=0.3),
        converse(temperature=0, masks=True),
        converse(temperature=0.7, top_k=40, masks=True, stream=True),
        converse(temperature=1.4, top_k=2048, top_p=0.9, min_p=0.001, masks=True),
    )
    for turns in conversations:
        for request, reply in turns:
            assert_replays(folder, request, reply)


async def test_the_model_answers_and_stops(engine, tokenizer):
    question = turn(tokenizer, "What is the capital of France?")
    reply = await answer(engine, ask(question, temperature=0, max_new_tokens=40, logit_bias=None, stop=(".",)))
    assert "Paris" in tokenizer.decode(list(reply.tokens))
    assert reply.finish == "stop"


async def test_a_reply_forced_by_a_grammar_replays(engine, folder, tokenizer):
    grammar = json.dumps({"type": "structural_tag", "format": {"type": "regex", "pattern": r"<sum>\d{1,3}</sum>"}})
    fields = {"grammar": grammar, "top_k": 2048, "masks": True, "max_new_tokens": 30, "logit_bias": None}
    request = ask(turn(tokenizer, "What is 2 + 2?"), **fields)
    reply = await answer(engine, request)
    assert re.fullmatch(r"<sum>\d{1,3}</sum>", tokenizer.decode(list(reply.tokens)))
    assert reply.tokens[-1] == EOS
    assert_replays(folder, request, reply)
