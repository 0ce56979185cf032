"""Finds a template's habits by rendering small conversations and looking at what comes out. It knows no model."""

from collections.abc import Sequence

from msgspec.structs import replace

from sessions.errors import Invalid, Unusable
from sessions.messages import Frame, Message, Tool, ToolCall
from sessions.prompts import marks
from sessions.prompts.habits import Habits, Kind
from sessions.prompts.template import Template
from sessions.prompts.writer import Writer

TOOL = Tool("tool_name", "A tool.", {"type": "object", "properties": {"parameter": {"type": "string"}}})
WITH_TOOL = Frame((TOOL,))
CALL_ID = "a1b2c3d4e"

_WAYS_TO: dict[Kind, tuple[Kind, ...]] = {
    "start": (),
    "preamble": ("system",),
    "user": ("user",),
    "assistant": ("user", "assistant"),
    "system": ("user", "system"),
    "call": ("user", "call"),
    "tool": ("user", "call", "tool"),
}
_WAYS_ON: dict[Kind, tuple[Kind, ...]] = {
    "system": ("system", "assistant", "user"),
    "user": ("user", "assistant", "user"),
    "assistant": ("assistant", "user"),
    "call": ("call", "tool", "assistant", "user"),
    "tool": ("tool", "assistant", "user"),
}
"""They go on for a turn, since a template that counts turns may object only later."""


def placed_call(number: int, call_id: str = CALL_ID, name: str = TOOL.name) -> ToolCall:
    return ToolCall(call_id, name, f'{{"parameter": "{marks.place(number)}"}}')


def conversation(*kinds: Kind) -> list[Message]:
    """Messages that each hold the place mark of their index."""
    return [_placed(kind, index) for index, kind in enumerate(kinds)]


def parallel_calls() -> list[Message]:
    """Places 1 and 2 are calls in one message, and 3 and 4 their results."""
    other = CALL_ID[::-1]
    calls = Message("assistant", tool_calls=(placed_call(1), placed_call(2, other)))
    return [_placed("user", 0), calls, _placed("tool", 3), Message("tool", marks.place(4), tool_call_id=other)]


def attempt(writer: Writer, frame: Frame, messages: Sequence[Message], *, generation_prompt: bool = True) -> str:
    """The render, or nothing if the template refuses."""
    try:
        return writer.write(frame, messages, generation_prompt=generation_prompt)
    except Invalid:
        return ""


def find_habits(template: Template) -> Habits:
    habits = _content_habits(template)
    habits = _tool_habits(template, habits)
    writer = Writer(template, habits)
    asked, answered = conversation("system", "user"), conversation("system", "user", "assistant")
    return replace(
        habits,
        refused=_refused_neighbours(writer),
        preamble_needs_question=_keeps(writer, Frame(), asked) and not _keeps(writer, Frame(), answered),
        refuses_empty=_refused_if_empty(writer),
    )


def _placed(kind: Kind, number: int) -> Message:
    if kind == "call":
        return Message("assistant", tool_calls=(placed_call(number),))
    assert kind != "start"
    role = "system" if kind == "preamble" else kind
    return Message(role, marks.place(number), tool_call_id=CALL_ID if kind == "tool" else "")


def _places(text: str) -> list[int]:
    return [int(number) for number in marks.PLACE.findall(text)]


def _keeps(writer: Writer, frame: Frame, messages: Sequence[Message]) -> bool:
    return _places(attempt(writer, frame, messages)) == list(range(len(messages)))


def _content_habits(template: Template) -> Habits:
    chat = conversation("user", "assistant", "user")
    for habits in (Habits(), Habits(content_parts=True)):
        if _keeps(Writer(template, habits), Frame(), chat):
            return habits
    try:
        Writer(template, Habits()).write(Frame(), chat)
    except Invalid as error:
        raise Unusable(f"The chat template cannot render a plain conversation: {error.__cause__!r}") from error
    raise Unusable("The chat template does not render each message of a plain conversation once and in order.")


def _tool_habits(template: Template, habits: Habits) -> Habits:
    exchange = conversation("user", "call", "tool")
    as_object, as_text = Writer(template, habits), Writer(template, replace(habits, text_arguments=True))
    verbatim = placed_call(1).arguments in attempt(as_text, WITH_TOOL, exchange)
    prints_python = placed_call(1).arguments.replace('"', "'") in attempt(as_object, WITH_TOOL, exchange)
    writer = as_text if (prints_python and verbatim) or not _keeps(as_object, WITH_TOOL, exchange) else as_object
    defines = "A tool." in attempt(writer, WITH_TOOL, exchange[:1])
    call_example = "" if defines else _call_example(writer)
    if not (_keeps(writer, WITH_TOOL, exchange) and (defines or call_example)):
        return replace(habits, native_tools=False)
    long_id = f"call_{CALL_ID * 3}"
    long_call = Message("assistant", tool_calls=(placed_call(1, long_id),))
    talking_call = replace(exchange[1], content="Content.", reasoning="Reasoning.")
    return replace(
        writer.habits,
        call_example=call_example,
        needs_descriptions=not attempt(writer, Frame((Tool(TOOL.name),)), exchange),
        verbatim_arguments=verbatim,
        short_call_ids=not attempt(
            writer, WITH_TOOL, [exchange[0], long_call, replace(exchange[2], tool_call_id=long_id)]
        ),
        single_calls=sorted(_places(attempt(writer, WITH_TOOL, parallel_calls()))) != [0, 1, 2, 3, 4],
        silent_calls=not attempt(writer, WITH_TOOL, [exchange[0], talking_call, exchange[2]]),
    )


def _call_example(writer: Writer) -> str:
    """What the template writes for a call, less what it writes around any reply."""
    text = attempt(writer, Frame(), conversation("user", "assistant"), generation_prompt=False)
    call = attempt(writer, Frame(), conversation("user", "call"), generation_prompt=False)
    before, _, after = text.partition(marks.place(1))
    example = call.removeprefix(before).removesuffix(after) if call.startswith(before) else ""
    return example.replace(marks.place(1), "value")


def _refused_neighbours(writer: Writer) -> frozenset[tuple[Kind, Kind]]:
    refused: set[tuple[Kind, Kind]] = set()
    for before, way_to in _WAYS_TO.items():
        for kind, way_on in _WAYS_ON.items():
            # A first system message is the template's to place, even beside the last question.
            is_opening = before in ("start", "preamble") and kind in ("system", "user")
            kinds = (*way_to, *dict.fromkeys([kind, "user"])) if is_opening else (*way_to, *way_on)
            if not writer.habits.native_tools and {"call", "tool"} & set(kinds):
                continue
            if not _keeps(writer, Frame(), conversation(*kinds)):
                refused.add((before, kind))
    return frozenset(refused)


def _refused_if_empty(writer: Writer) -> frozenset[str]:
    chat = conversation("user", "assistant", "user")
    emptied = {role: [Message(role) if m.role == role else m for m in chat] for role in ("user", "assistant")}
    return frozenset(role for role, messages in emptied.items() if not attempt(writer, Frame(), messages))
