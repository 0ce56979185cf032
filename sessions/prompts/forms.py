"""Messages and tools as the plain data that a template reads, in the form that this template expects."""

import hashlib
from collections.abc import Sequence

import msgspec

from sessions.freeform import flaw
from sessions.messages import JsonObject, Message, Tool, ToolCall
from sessions.prompts.habits import Habits

_SHORT_ID_LENGTH = 9


def tool_form(tool: Tool, habits: Habits) -> JsonObject:
    function: JsonObject = {"name": tool.name}
    if tool.description is not None or habits.needs_descriptions:
        function["description"] = tool.description or ""
    if tool.parameters is not None or habits.needs_descriptions:
        function["parameters"] = tool.parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": function}


def message_forms(messages: Sequence[Message], habits: Habits) -> list[JsonObject]:
    called: dict[str, str] = {}
    forms = []
    for message in messages:
        for call in message.tool_calls:
            called[call.id] = call.name
        forms.append(_message_form(message, message.name or called.get(message.tool_call_id, ""), habits))
    return forms


def parsed_arguments(text: str) -> JsonObject | str:
    """The arguments as an object, or the text itself if it is not one or is too deep to be written out again."""
    try:
        arguments = msgspec.json.decode(text.strip() or "{}", type=JsonObject)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return text
    return text if flaw(arguments) else arguments


def call_id_form(call_id: str, habits: Habits) -> str:
    if not habits.short_call_ids or (len(call_id) == _SHORT_ID_LENGTH and call_id.isalnum()):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:_SHORT_ID_LENGTH]


def _message_form(message: Message, name: str, habits: Habits) -> JsonObject:
    content, reasoning = message.content, message.reasoning
    if habits.silent_calls and message.tool_calls and content and reasoning:
        content, reasoning = "", f"{reasoning}\n\n{content}"
    form: JsonObject = {
        "role": message.role,
        "content": [{"type": "text", "text": content}] if habits.content_parts else content,
    }
    if reasoning:
        form.update(reasoning_content=reasoning, reasoning=reasoning, thinking=reasoning)
    if message.tool_calls:
        form["tool_calls"] = [_call_form(call, habits) for call in message.tool_calls]
    if message.role == "tool":
        form["tool_call_id"] = call_id_form(message.tool_call_id, habits)
    if name:
        form["name"] = name
    return form


def _call_form(call: ToolCall, habits: Habits) -> JsonObject:
    arguments = (call.arguments or "{}") if habits.text_arguments else parsed_arguments(call.arguments)
    if isinstance(arguments, str) and not (habits.text_arguments or habits.verbatim_arguments):
        arguments = {"arguments": arguments}
    function = {"name": call.name, "arguments": arguments}
    return {"id": call_id_form(call.id, habits), "type": "function", "function": function}
