"""What the agents of a workload do, and the text of one round of it. Every system gets the same round."""

import json
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import numpy as np
import orjson
from tokenizers import Tokenizer

from benchmarks.corpus import Corpus, Ints
from benchmarks.dialects import Chat, Streamed, Tools
from benchmarks.stub import HEADROOM

_TEXT = {"type": "string", "description": "What to pass to it."}
_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": f"Use this to {name} a file of the repository.",
            "parameters": {"type": "object", "properties": {"path": _TEXT, "text": _TEXT}, "required": ["path"]},
        },
    }
    for name in ("write", "read", "append", "search", "patch", "run", "format", "remove")
]


@dataclass(frozen=True)
class Shape:
    sessions: int
    at_once: int
    prompt: int
    sampled: int
    turns: int = 1
    added: int = 0
    """Prompt tokens of each turn after the first."""
    masks: bool = False
    delay: float = 0
    """The engine's seconds for a reply, or for each token of a stream."""
    gather: bool = False
    """The engine holds every turn until all are open."""
    dialect: Chat = field(default_factory=Chat)
    branching: Literal["none", "pairs", "fan"] = "none"
    """In pairs, every second turn takes the place of the one before. In a fan, all continue the first."""

    def parent(self, turn: int) -> int | None:
        if turn == 0:
            return None
        return {"none": turn - 1, "pairs": (turn - 1) // 2 * 2, "fan": 0}[self.branching]

    def with_sessions(self, sessions: int) -> Self:
        return replace(self, sessions=max(sessions, 1), at_once=max(min(self.at_once, sessions), 1))

    def warm_up(self) -> Self:
        small = self.with_sessions(min(self.sessions, 16))
        return replace(small, turns=min(self.turns, 3), sampled=min(self.sampled, 256), delay=min(self.delay, 0.001))

    @property
    def limit(self) -> int:
        return self.sampled + HEADROOM

    @property
    def fields(self) -> dict[str, object]:
        """Of every request."""
        fields: dict[str, object] = {"model": "model", self.dialect.limit: self.limit, "temperature": 1.0}
        if self.masks:
            fields |= {"top_p": 0.95, "top_k": 64, "return_sampling_mask": True}
        if isinstance(self.dialect, Streamed):
            fields["stream"] = True
        if isinstance(self.dialect, Tools):
            fields["tools"] = _TOOLS
        return fields


SHORT = Shape(sessions=1024, at_once=64, prompt=200, sampled=64)
AGENT = Shape(sessions=32, at_once=32, prompt=2000, sampled=256, turns=30, added=700)
REASONING = Shape(sessions=64, at_once=32, prompt=200, sampled=8192)


class Script:
    def __init__(self, shape: Shape, corpus: Corpus, tokenizer: Tokenizer) -> None:
        """`tokenizer` is the model's, which may add control tokens to the corpus's."""
        self.shape, self.tokenizer, self._corpus = shape, tokenizer, corpus
        sizes = [shape.prompt] + [shape.added] * (shape.turns - 1)
        self.prompts = [[orjson.dumps(corpus.text(size)) for size in sizes] for _ in range(shape.sessions)]
        self.replies: dict[str, Ints] = {}
        """By the text that an agent gets of each, stripped."""
        while len(self.replies) < shape.sessions * shape.turns:
            text, tokens = self._call() if isinstance(shape.dialect, Tools) else self._text()
            if text.strip():
                self.replies[text.strip()] = tokens

    def _text(self) -> tuple[str, Ints]:
        tokens = self._corpus.tokens(self.shape.sampled - 1)
        return self._corpus.decode(tokens), np.concatenate([tokens, self._encode("<|im_end|>")])

    def _call(self) -> tuple[str, Ints]:
        """As Qwen3 writes one. The reasoning fills what the call leaves."""
        text = self._corpus.text(self.shape.sampled // 5)
        call = json.dumps({"name": "write", "arguments": {"path": "src/module.py", "text": text}})
        head = self._encode("<think>\n")
        tail = self._encode(f"\n</think>\n\n<tool_call>\n{call}\n</tool_call><|im_end|>")
        reasoning = self._corpus.tokens(max(self.shape.sampled - len(head) - len(tail), 0))
        thought = self._corpus.decode(reasoning).strip()
        return thought + text if thought else "", np.concatenate([head, reasoning, tail])

    def _encode(self, text: str) -> Ints:
        return np.array(self.tokenizer.encode(text, add_special_tokens=False).ids, np.int32)
