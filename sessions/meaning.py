"""When two messages mean the same. Only what clients are known to alter in passing is forgiven."""

import re
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from sessions.messages import Frame, Message, ToolCall

_BILLING_LINE = "x-anthropic-billing-header:"
_THINK_TAG = re.compile(r"(</?think>)")


def without_billing_line(messages: tuple[Message, ...]) -> tuple[Message, ...]:
    """Claude Code opens its system prompt with a line that changes on every request, and says nothing to the model."""
    first = messages[0]
    if first.role != "system" or not first.content.startswith(_BILLING_LINE):
        return messages
    return (replace(first, content=first.content.partition("\n")[2].lstrip("\n")), *messages[1:])


def same_frame(a: Frame, b: Frame) -> bool:
    return a.template_kwargs == b.template_kwargs and same_tools(a, b)


def same_tools(a: Frame, b: Frame) -> bool:
    return a.tools == b.tools or {tool.name: tool for tool in a.tools} == {tool.name: tool for tool in b.tools}


def same_messages(stored: Sequence[Message], sent: Sequence[Message]) -> bool:
    return stored == sent or (len(stored) == len(sent) and all(map(_same_message, stored, sent)))


def _same_message(stored: Message, sent: Message) -> bool:
    if stored.role == "assistant":
        return same_reply(stored, sent)
    return (stored.role, stored.content) == (sent.role, sent.content) and (
        stored.role == "tool" or stored.name == sent.name
    )


def same_reply(reply: Message, echo: Message, stop: str | None = None) -> bool:
    """Whether `echo` repeats `reply`, which ended on the stop string `stop`."""
    return (
        echo.role == "assistant"
        and (echo.content == reply.content or _same_text(reply, echo.content, stop))
        and (not echo.reasoning or echo.reasoning.strip() == reply.reasoning.strip())
        and (
            echo.tool_calls == reply.tool_calls
            or (
                len(echo.tool_calls) == len(reply.tool_calls)
                and all(map(_same_call, reply.tool_calls, echo.tool_calls))
            )
        )
    )


def _same_text(reply: Message, echo: str, stop: str | None) -> bool:
    texts = [reply.content, reply.content + stop] if stop else [reply.content]
    if "think>" not in echo:
        return any(text.strip() == echo.strip() for text in texts)
    # Some clients move reasoning into the text, or put newlines around the tags that they find there.
    texts += [f"<think>{reply.reasoning}</think>{text}" for text in texts]
    return _sections(echo) in map(_sections, texts)


def _sections(text: str) -> list[str]:
    return [section.strip() for section in _THINK_TAG.split(text)]


def _same_call(a: ToolCall, b: ToolCall) -> bool:
    if a.name != b.name:
        return False
    if a.arguments == b.arguments:
        return True
    try:
        return _same_json(*(msgspec.json.decode(call.arguments.strip() or "{}") for call in (a, b)))
    except (msgspec.DecodeError, RecursionError):
        return False


def _same_json(a: object, b: object) -> bool:
    """Python's equality, except that `true` is not 1."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same_json(value, b[key]) for key, value in a.items())
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_same_json, a, b))
    return a == b and isinstance(a, bool) == isinstance(b, bool)
