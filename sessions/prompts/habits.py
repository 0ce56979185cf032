"""What a template accepts and what it loses, as `probes` finds it. The defaults ask for no change to a conversation."""

from typing import Literal

from msgspec import Struct

from sessions.messages import Message

Kind = Literal["start", "preamble", "system", "user", "assistant", "call", "tool"]
"""A role, told apart further: `preamble` is a system message that comes first, `call` a reply with tool calls."""


class Habits(Struct, frozen=True):
    content_parts: bool = False
    """It reads content as a list of parts."""
    refused: frozenset[tuple[Kind, Kind]] = frozenset()
    """Neighbours of which it refuses, drops or moves the second."""
    preamble_needs_question: bool = False
    """It drops the system prompt unless the last message is a user's."""
    refuses_empty: frozenset[str] = frozenset()
    """Roles whose messages must have content."""
    native_tools: bool = True
    """It renders tool calls and their results."""
    call_example: str = ""
    """A call in its own format, if it renders calls but not the tools' definitions."""
    needs_descriptions: bool = False
    text_arguments: bool = False
    """It takes a call's arguments as JSON text only."""
    verbatim_arguments: bool = False
    """It prints arguments that it is given as text."""
    short_call_ids: bool = False
    single_calls: bool = False
    """It takes one call in a message."""
    silent_calls: bool = False
    """It refuses a call that has both content and reasoning."""


def kind_of(message: Message) -> Kind:
    return "call" if message.tool_calls else message.role
