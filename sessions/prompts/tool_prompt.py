"""Tools as plain text, for a template that would leave them out. The convention is Hermes'."""

import json
from collections.abc import Sequence

from msgspec.structs import replace

from sessions.messages import JsonObject, Message

_PROMPT = """\
You can call these tools:
<tools>
{definitions}
</tools>

To call one, write:
{example}"""
_HERMES_EXAMPLE = '<tool_call>\n{"name": "tool_name", "arguments": {"parameter": "value"}}\n</tool_call>'


def tool_prompt(definitions: Sequence[JsonObject], example: str) -> str:
    lines = "\n".join(json.dumps(definition, ensure_ascii=False) for definition in definitions)
    return _PROMPT.format(definitions=lines, example=example or _HERMES_EXAMPLE)


def call_as_text(name: str, arguments: object) -> str:
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def result_as_text(result: Message) -> Message:
    return replace(result, role="user", content=f"<tool_response>\n{result.content}\n</tool_response>", name="")
