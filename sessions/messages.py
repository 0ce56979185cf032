"""A conversation in the one form that every API dialect translates to."""

from typing import Literal

from msgspec import Struct

Role = Literal["system", "user", "assistant", "tool"]
JsonObject = dict[str, object]
"""JSON whose shape is the user's own: a schema, template arguments, metadata."""


class ToolCall(Struct, frozen=True, gc=False):
    id: str
    name: str
    arguments: str
    """JSON text. Agents may echo text that is not valid JSON."""


class Message(Struct, frozen=True, omit_defaults=True, gc=False):
    role: Role
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    name: str = ""


class Tool(Struct, frozen=True, omit_defaults=True):
    name: str
    description: str | None = None
    parameters: JsonObject | None = None


class Frame(Struct, frozen=True, omit_defaults=True):
    """What a template is given besides the messages. It is the same all along a branch."""

    tools: tuple[Tool, ...] = ()
    template_kwargs: JsonObject = {}


class Demands(Struct, frozen=True):
    """What a request demands of the reply's form."""

    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool_names: tuple[str, ...] = ()
    """If any, only these tools may be called. A named `tool_choice` is `required` with one name, not parallel."""
    parallel_tool_calls: bool = True
    json_schema: JsonObject | None = None
    """The content must be JSON that satisfies this."""
