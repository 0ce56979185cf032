"""Holds the renderer to full renders of whole conversations, tokenized by the reference tokenizer.

A reply's tokens are cut out of the full render, and what the renderer appends to them must be all the rest of it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from sessions.errors import Invalid
from sessions.messages import Frame, Message, Tool, ToolCall
from sessions.prompts.renderer import Renderer

_PARAMETERS: dict[str, object] = {"type": "object", "properties": {"query": {"type": "string", "description": "What"}}}
_TOOLS = Frame((Tool("search", "Searches the web.", _PARAMETERS), Tool("recall", "Searches the notes.", _PARAMETERS)))

_SHAPES = {
    "user turns": (Frame(), "user reply user reply user reply user"),
    "turns under a system prompt": (Frame(), "system user reply user reply user"),
    "turns with reasoning": (Frame(), "user reasoned user reasoned user"),
    "turns with thinking off": (Frame((), {"enable_thinking": False}), "user reply user"),
    "tool turns": (_TOOLS, "system user call tool call tool reply user call tool user"),
    "parallel tool turns": (_TOOLS, "user calls tool tool reply user"),
    "system messages in mid-conversation": (_TOOLS, "user reply system user call tool system reply user system"),
    "assistant messages that were not sampled": (Frame(), "user reply user given user"),
}


@dataclass(frozen=True, slots=True)
class Report:
    exact: bool
    lines: list[str]
    """The verdict, then each fault, then what the router does about the template's habits."""


def check_template(renderer: Renderer) -> Report:
    faults = []
    for name, (frame, shape) in _SHAPES.items():
        if "calls" in shape and renderer.habits.single_calls:
            continue
        try:
            fault = next(_faults(renderer, frame, shape.split()), None)
        except Invalid as error:
            fault = str(error)
        if fault:
            faults.append(f"In {name}: {fault}")
    verdict = (
        "The router cannot guarantee that a continued prompt is what this chat template would render. "
        "Samples still hold the tokens that the model saw. Give another template with --chat-template."
        if faults
        else "The chat template continues exactly: each new turn has the tokens that it has in a full render."
    )
    return Report(not faults, [verdict, *faults, *_notes(renderer)])


def _word(index: int) -> str:
    return f"Zq{chr(ord('a') + index)}x"


def _conversation(steps: Sequence[str]) -> list[Message]:
    """Each message ends on the word of its index."""
    messages, unanswered = [], []
    for index, step in enumerate(steps):
        text = f"Say {_word(index)}"
        if step in ("call", "calls"):
            calls = [ToolCall(f"call_{index}", "search", f'{{"query": "{text}"}}')]
            calls[:0] = [ToolCall(f"call_{index}_first", "recall", '{"query": "this"}')] if step == "calls" else []
            unanswered = [call.id for call in calls]
            messages.append(Message("assistant", tool_calls=tuple(calls)))
        elif step == "tool":
            messages.append(Message("tool", text, tool_call_id=unanswered.pop(0)))
        elif step in ("user", "system"):
            messages.append(Message("user" if step == "user" else "system", text))
        else:
            messages.append(Message("assistant", text, "Let me think." if step == "reasoned" else ""))
    return messages


def _faults(renderer: Renderer, frame: Frame, steps: Sequence[str]) -> Iterator[str]:
    messages = _conversation(steps)
    text = renderer.render(frame, messages, generation_prompt=True)
    for index, message in enumerate(messages):
        if _word(index) not in text:
            yield f"the template leaves out message {index + 1} ({message.role})."
    expected = renderer.vocabulary.tokenizer.encode(text, add_special_tokens=False).ids
    yield from _difference(renderer, "the first prompt", renderer.opening(frame, messages).tolist(), expected)
    replies = [index for index, step in enumerate(steps) if step in ("reply", "reasoned", "call", "calls")]
    for reply, following in pairwise([*replies, len(steps)]):
        yield from _turn_faults(renderer, frame, messages[:following], reply)


def _turn_faults(renderer: Renderer, frame: Frame, messages: Sequence[Message], reply: int) -> Iterator[str]:
    text = renderer.render(frame, messages, generation_prompt=True)
    encoding = renderer.vocabulary.tokenizer.encode(text, add_special_tokens=False)
    ids = encoding.ids
    said = text.find(_word(reply)) + len(_word(reply))
    next_said = len(text.partition(_word(reply + 1))[0])
    between = [n for n, (start, _) in enumerate(encoding.offsets) if said <= start < next_said]
    stop = next((n + 1 for n in between if ids[n] in renderer.stop_tokens), None)
    ends = {"a whole reply": stop} if stop else {}
    if between and not messages[reply].tool_calls:
        ends["a cut reply"] = between[0]
    if not ends:
        yield f"no token ends message {reply + 1}, so the model would not stop there."
    for name, end in ends.items():
        sampled = np.array(ids[:end], np.int32)
        added = renderer.continuation(frame, messages[: reply + 1], sampled, messages[reply + 1 :])
        yield from _difference(renderer, f"what follows {name} (message {reply + 1})", added.tolist(), ids[end:])


def _difference(renderer: Renderer, where: str, ours: list[int], full: list[int]) -> Iterator[str]:
    if ours != full:
        start = max(next((n for n, (a, b) in enumerate(zip(ours, full, strict=False)) if a != b), len(ours)) - 3, 0)
        got, wanted = (renderer.vocabulary.decode(ids[start : start + 12]) for ids in (ours, full))
        yield f"{where} has the tokens of {got!r} where a full render has those of {wanted!r}."


def _notes(renderer: Renderer) -> Iterator[str]:
    habits = renderer.habits
    stops = " ".join(renderer.vocabulary.decode([token]) for token in renderer.stop_tokens)
    yield f"A reply ends on: {stops}" if stops else "No token ends a reply; only a length or a stop string will."
    if not habits.native_tools:
        yield "The template has no tool support, so tools are offered in the system prompt, in the Hermes convention."
    if habits.call_example:
        yield "The template does not list the tools, so the router lists them in the system prompt."
    if renderer.repeats_tools:
        yield "The template writes the tools beside the last user message, so each user turn repeats them."
    if any(kind == "system" for _, kind in habits.refused):
        yield "A system message that the template would refuse, drop or move is rendered in place as a user message."
    chat = _conversation(["system", "user", "reply", "user"])
    first, later = (renderer.render(Frame(), part, generation_prompt=True) for part in (chat[:2], chat))
    if not later.startswith(first):
        yield "The template rewrites earlier turns as a conversation grows. The router keeps what the model saw."
