"""Content blocks as messages. A reply's blocks fold back into one message, and each tool result is one of its own."""

from itertools import groupby
from typing import Literal

from msgspec import Struct

from router.dialects.reading import arguments_text, missing, unsupported_type
from sessions.errors import Invalid
from sessions.messages import JsonObject, Message, ToolCall


class ContentBlock(Struct, gc=False):
    """Any block. It is loose enough to take the unsupported kinds too, so that they are refused by name."""

    type: str
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: JsonObject | None = None
    tool_use_id: str | None = None
    content: "str | list[ContentBlock] | JsonObject | None" = None


class InputMessage(Struct, gc=False):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock]


def messages_of(given: list[InputMessage]) -> list[Message]:
    messages: list[Message] = []
    for role, run in groupby(given, lambda message: message.role):
        if role == "assistant":
            # As at Anthropic, assistant messages in a row are one.
            messages.append(_reply([block for message in run for block in _blocks(message.content)]))
            continue
        for message in run:
            if role == "user" and message.content and isinstance(message.content, list):
                _add_user_blocks(messages, message.content)
            else:
                messages.append(Message(role, text_of(message.content, "messages")))
    return messages


def text_of(content: str | list[ContentBlock], param: str) -> str:
    """Text blocks are paragraphs."""
    return content if isinstance(content, str) else "\n\n".join([_text(block, param) for block in content])


def _add_user_blocks(messages: list[Message], blocks: list[ContentBlock]) -> None:
    texts: list[ContentBlock] = []
    for block in blocks:
        if block.type != "tool_result":
            texts.append(block)
        elif isinstance(block.content, dict):
            raise Invalid("The `content` of a tool_result is text or a list of blocks.", param="messages")
        else:
            messages.append(Message("tool", text_of(block.content or "", "messages"), "", (), block.tool_use_id or ""))
    if texts:
        messages.append(Message("user", text_of(texts, "messages")))


def _blocks(content: str | list[ContentBlock]) -> list[ContentBlock]:
    return [ContentBlock("text", content)] if isinstance(content, str) else content


def _reply(blocks: list[ContentBlock]) -> Message:
    content, reasoning, calls = list[str](), list[str](), list[ToolCall]()
    for block in blocks:
        if block.type == "tool_use":
            if block.name is None:
                raise missing("A block of type `tool_use`", "name", "messages")
            calls.append(ToolCall(block.id or "", block.name, arguments_text(block.input)))
        elif block.type == "thinking":
            reasoning.append(block.thinking or "")
        elif block.type != "redacted_thinking":
            content.append(_text(block, "messages"))
    return Message("assistant", "".join(content), "".join(reasoning), tuple(calls))


def _text(block: ContentBlock, param: str) -> str:
    if block.type != "text":
        raise unsupported_type("Content", block.type, param)
    if block.text is None:
        raise missing("A block of type `text`", "text", param)
    return block.text
