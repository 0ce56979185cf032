"""Reads sampled tokens as a message.

The deltas add up to the message, and the message is the same however the tokens were chunked. Nothing that a model
emits is an error: a call that cannot be read stays in the content as it was sampled.
"""

import codecs

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from sessions.messages import Demands, Frame, Message, ToolCall
from sessions.prompts.vocabulary import Vocabulary
from sessions.replies.calls import read_calls
from sessions.replies.layout import ReplyFormat
from sessions.replies.splitter import Segment, Splitter
from sessions.replies.stops import StopStrings

_PROMPT_TAIL = 32


class Delta(Struct, frozen=True, gc=False):
    """Exactly one field is set."""

    content: str = ""
    reasoning: str = ""
    tool_call: ToolCall | None = None


def prompt_tail(vocabulary: Vocabulary, prompt: NDArray[np.int32]) -> str:
    """Enough of a prompt's end to hold whatever it wrote of the reply."""
    return vocabulary.bytes_of(prompt[-_PROMPT_TAIL:].tolist()).decode(errors="replace")


class ReplyReader:
    """Reads one reply. `message` is set by `finish`."""

    message: Message

    def __init__(
        self,
        format: ReplyFormat,
        vocabulary: Vocabulary,
        *,
        frame: Frame,
        demands: Demands,
        prompt: NDArray[np.int32],
        stop: tuple[str, ...],
        stop_tokens: tuple[int, ...],
    ) -> None:
        may_call = frame.tools and demands.tool_choice != "none" and not format.warning
        outermost = format.with_calls if may_call else format.without_calls
        self._splitter = Splitter(outermost, format.prefill(prompt_tail(vocabulary, prompt)))
        self._stops = StopStrings(stop) if stop else None
        self._vocabulary = vocabulary
        self._stop_tokens = stop_tokens
        self._tools = frame.tools
        self._stop_token = b""
        self._unfinished_character = b""
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[ToolCall] = []

    @property
    def matched_stop(self) -> str | None:
        return self._stops.matched if self._stops else None

    def feed(self, tokens: NDArray[np.int32]) -> list[Delta]:
        ids = tokens.tolist()
        if not ids:
            return []
        # A stop token is text after all if more tokens follow it.
        data = self._unfinished_character + self._stop_token
        self._stop_token = self._vocabulary.token_bytes(ids.pop()) if ids[-1] in self._stop_tokens else b""
        data += self._vocabulary.bytes_of(ids)
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._unfinished_character = data[used:]
        if self._stops:
            text = self._stops.feed(text)
        return self._read(self._splitter.feed(text))

    def finish(self) -> list[Delta]:
        """What was held back. A character that the reply's end cut in two is left out."""
        stop_token = "" if self.matched_stop else self._stop_token.decode(errors="replace")
        deltas = self._read(self._splitter.finish(self._stops.held if self._stops else "", stop_token))
        self.message = Message("assistant", "".join(self._content), "".join(self._reasoning), tuple(self._calls))
        return deltas

    def _read(self, segments: list[Segment]) -> list[Delta]:
        deltas = []
        for region, text, call in segments:
            if region.kind == "reasoning":
                self._reasoning.append(text)
                deltas.append(Delta(reasoning=text))
            elif call and region.call_template and (calls := read_calls(call, region.call_template, self._tools)):
                self._calls += calls
                deltas += [Delta(tool_call=each) for each in calls]
            elif text:
                self._content.append(text)
                deltas.append(Delta(text))
        return deltas
