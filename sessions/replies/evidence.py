"""What a template writes for a few known replies, and how much of that a format reads back."""

import json
from os.path import commonprefix
from typing import NamedTuple

from sessions.errors import Invalid
from sessions.messages import Frame, Message, Tool, ToolCall
from sessions.prompts.renderer import Renderer
from sessions.replies.calls import read_calls
from sessions.replies.layout import ReplyFormat
from sessions.replies.splitter import Segment, Splitter

_ARGUMENTS = {"city": "New York", "days": 3}
_TOOL = Tool(
    "get_weather",
    "Gets the forecast.",
    {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "Where."},
            "days": {"type": "integer", "description": "How far ahead."},
        },
        "required": ["city", "days"],
    },
)
_QUESTION = Message("user", "Will it rain?")
_CALL = Message("assistant", tool_calls=(ToolCall("a1b2c3d4e", _TOOL.name, json.dumps(_ARGUMENTS)),))
_ANSWER = Message("assistant", "It will not.", "The sky is clear.")


class Written(NamedTuple):
    """A reply as a model that had learned its template would sample it."""

    prompt: str
    text: str
    stop_token: str


class Score(NamedTuple):
    calls: bool
    content: bool
    reasoning: bool
    knows_reasoning: bool
    """Many templates never write reasoning back, but name its tags in order to strip it."""


def written(renderer: Renderer, frame: Frame, reply: Message) -> Written:
    prompt = renderer.render(frame, [_QUESTION], generation_prompt=True).rpartition(_QUESTION.content)[2]
    whole = renderer.render(frame, [_QUESTION, reply], generation_prompt=False).rpartition(_QUESTION.content)[2]
    shared = commonprefix([prompt, whole])  # noqa: RUF071 (not paths)
    if shared != prompt and shared.rfind("<") > shared.rfind(">"):  # They part inside a tag, such as `<think>`.
        shared = shared[: shared.rfind("<")]
    text = whole[len(shared) :]
    stops = [renderer.vocabulary.decode([token]) for token in renderer.stop_tokens]
    end, stop = min(((text.find(stop), stop) for stop in stops if stop and stop in text), default=(len(text), ""))
    return Written(shared, text[:end], stop)


class Evidence:
    def __init__(self, renderer: Renderer) -> None:
        self._call = _attempt(renderer, Frame((_TOOL,)), _CALL)
        self._answer = _attempt(renderer, Frame(), _ANSWER)

    def score(self, format: ReplyFormat) -> Score:
        calls = [
            (call.name, json.loads(call.arguments))
            for region, _, text in _segments(format, self._call)
            if text and region.call_template
            for call in read_calls(text, region.call_template, (_TOOL,))
        ]
        answer = _segments(format, self._answer)
        content, reasoning = (
            "".join(segment.text for segment in answer if segment.region.kind == kind).strip()
            for kind in ("content", "reasoning")
        )
        return Score(
            calls=calls == [(_TOOL.name, _ARGUMENTS)],
            content=content == _ANSWER.content,
            reasoning=reasoning == _ANSWER.reasoning,
            knows_reasoning=format.reasoning is not None,
        )


def _attempt(renderer: Renderer, frame: Frame, reply: Message) -> Written:
    try:
        return written(renderer, frame, reply)
    except Invalid:
        return Written("", "", "")


def _segments(format: ReplyFormat, reply: Written) -> list[Segment]:
    return Splitter(format.with_calls, format.prefill(reply.prompt)).finish(reply.text, reply.stop_token)
