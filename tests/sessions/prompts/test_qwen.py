"""Qwen3 on its real vocabulary, against the hand-written Qwen3 renderer of the `renderers` library."""

import base64
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from renderers.configs import Qwen3RendererConfig
from renderers.qwen3 import Qwen3Renderer
from tokenizers import normalizers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

from sessions.messages import Frame
from sessions.prompts.checkpoint import read_checkpoint
from sessions.prompts.renderer import Renderer
from sessions.prompts.vocabulary import Vocabulary
from tests.families import TAGS, template_of
from tests.sessions.prompts import chat
from tests.sessions.prompts.chat import TOOLS, assistant, call, calls, reference, result, system, user

SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CODE = "def f(x):\n\treturn x  # 你好, cafe\u0301 🎉\n\n"
START = [system("Be brief."), user(CODE)]
CALLED = '<think>\nHm\n</think>\n\n<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


class Converter(TikTokenConverter):
    @staticmethod
    def load_tiktoken_bpe(path):
        return {base64.b64decode(text): int(rank) for text, rank in map(str.split, Path(path).read_text().splitlines())}


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    ranks = Path(find_spec("qwen_agent").origin).parent / "utils" / "qwen.tiktoken"
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tokenizer = Converter(vocab_file=str(ranks), pattern=SPLIT, extra_special_tokens=special).converted()
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_tokens(list(TAGS))
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "config.json").write_text('{"vocab_size": 151936, "max_position_embeddings": 40960}')
    (folder / "generation_config.json").write_text('{"eos_token_id": [151645, 151643]}')
    (folder / "chat_template.jinja").write_text(template_of("qwen3"), encoding="utf-8")
    checkpoint = read_checkpoint(str(folder))
    return Renderer(checkpoint, Vocabulary(checkpoint))


@pytest.fixture(scope="module")
def tokenizer(ours):
    return PreTrainedTokenizerFast(tokenizer_object=ours.vocabulary.tokenizer)


@pytest.fixture(params=[True, False], ids=["thinking", "not thinking"])
def pair(request, tokenizer):
    config = Qwen3RendererConfig(enable_thinking=request.param, thinking_retention="all")
    return Frame(TOOLS.tools, {"enable_thinking": request.param}), Qwen3Renderer(tokenizer, config)


def as_dicts(messages):
    return [chat.openai_message(message) for message in messages]


def test_the_fast_tokenizer_is_used(ours):
    assert ours.vocabulary.is_fast


def test_an_opening_agrees(ours, tokenizer):
    messages = [
        *START,
        assistant("Hi", "Hm"),
        user("More"),
        calls(call("Oslo"), call("Rome")),
        result(CODE),
        result("2"),
    ]
    theirs = Qwen3Renderer(tokenizer)
    expected = theirs.render_ids(as_dicts(messages), tools=chat.openai_tools(TOOLS), add_generation_prompt=True)
    assert ours.opening(TOOLS, messages).tolist() == expected


@pytest.mark.parametrize(
    ("reply", "sampled", "messages"),
    [
        (assistant("Hi", "Hm"), "<think>\nHm\n</think>\n\nHi<|im_end|>", [user(CODE)]),
        (assistant("Hi"), "Hi<|endoftext|>", [system("Note"), user("\nMore")]),
        (assistant("Hi"), "Hi", [user("More")]),
        (call("Oslo"), f"{CALLED}<|im_end|>", [result(CODE), result("Two"), user("More")]),
        (call("Oslo"), CALLED, [result("Rain")]),
    ],
    ids=["closer", "another EOS", "cut", "call", "cut call"],
)
def test_a_continuation_agrees(ours, pair, reply, sampled, messages):
    frame, theirs = pair
    prompt, tokens = ours.opening(frame, START).tolist(), reference(ours, sampled)
    expected = theirs.bridge_to_next_turn(prompt, tokens, as_dicts(messages), tools=chat.openai_tools(frame))
    added = ours.continuation(frame, [*START, reply], np.array(tokens), messages)
    assert prompt + tokens + added.tolist() == expected.token_ids


def test_a_reply_cut_in_its_reasoning_agrees(ours, tokenizer):
    theirs = Qwen3Renderer(tokenizer, Qwen3RendererConfig(thinking_retention="all"))
    prompt, tokens = ours.opening(Frame(), START).tolist(), reference(ours, "<think>\nHm")
    added = ours.continuation(Frame(), [*START, assistant("", "Hm")], np.array(tokens), [user("More")])
    expected = theirs.bridge_to_next_turn(prompt, tokens, as_dicts([user("More")]))
    assert prompt + tokens + added.tolist() == expected.token_ids
