"""Input items as messages. The items of one reply fold back into the one message that they were made from."""

from typing import Literal

from msgspec import Struct

from router.dialects.reading import arguments_text, missing, unsupported_type
from sessions.errors import Invalid
from sessions.messages import JsonObject, Message, ToolCall

_TEXT_PARTS = frozenset({"input_text", "output_text", "reasoning_text", "text"})


class Part(Struct, gc=False):
    type: str = ""
    text: str | None = None
    refusal: str | None = None


class Item(Struct, gc=False):
    """Any item. It is loose enough to take the unsupported kinds too, so that they are refused by name."""

    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | JsonObject | None = None
    output: str | list[Part] | JsonObject | None = None


def item_id(prefix: str, call_id: str, index: int) -> str:
    return f"{prefix}_{call_id}_{index}"


def _call_id(item: Item) -> str:
    """Empty unless the item still has its `item_id`."""
    return item.id.partition("_")[2].rpartition("_")[0] if item.id else ""


def messages_of(items: list[Item]) -> tuple[Message, ...]:
    messages: list[Message] = []
    content, reasoning, calls = "", "", list[ToolCall]()
    last: Item | None = None  # Of the reply that is being folded.
    for item in items:
        kind = item.type
        of_reply = kind == "function_call" or kind == "reasoning" or item.role == "assistant"
        if last is not None and not (of_reply and (calls or _continues(last, item))):
            messages.append(Message("assistant", content, reasoning, tuple(calls)))
            content, reasoning, calls, last = "", "", [], None
        if not of_reply:
            messages.append(_message(item))
            continue
        if kind == "function_call":
            if item.name is None:
                raise missing("An item of type `function_call`", "name", "input")
            calls.append(ToolCall(item.call_id or "", item.name, arguments_text(item.arguments)))
        elif kind == "reasoning":
            reasoning += _text(item.content)
        else:
            content += _text(item.content)
        last = item
    if last is not None:
        messages.append(Message("assistant", content, reasoning, tuple(calls)))
    return tuple(messages)


def _continues(last: Item, item: Item) -> bool:
    """Whether two items are of one reply. A reply that makes no call ends in a message."""
    if last.type == "reasoning":
        return True
    earlier, later = _call_id(last), _call_id(item)
    return earlier == later if earlier and later else item.type == "function_call"


def _message(item: Item) -> Message:
    if item.type == "function_call_output":
        if item.output is None or isinstance(item.output, dict):
            raise Invalid("An item of type `function_call_output` needs `output`, as text or parts.", param="input")
        return Message("tool", _text(item.output), "", (), item.call_id or "")
    if item.type not in (None, "message"):
        raise unsupported_type("An item", item.type or "", "input")
    if item.role is None:
        if item.type is None and item.id and item.content is None:
            raise unsupported_type("An item", "item_reference", "input")
        raise missing("A message", "role", "input")
    if item.content is None:
        raise missing(f"A {item.role} message", "content", "input")
    return Message("system" if item.role == "developer" else item.role, _text(item.content))


def _text(content: str | list[Part] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    text = ""
    for part in content:
        if part.type in _TEXT_PARTS and part.text is not None:
            text += part.text
        elif part.type == "refusal":
            text += part.refusal or ""
        elif part.type in _TEXT_PARTS:
            raise missing(f"A content part of type `{part.type}`", "text", "input")
        else:
            raise unsupported_type("Content", part.type, "input")
    return text
