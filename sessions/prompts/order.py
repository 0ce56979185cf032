"""Rearranges a conversation into one that the template renders whole and in order.

No text is lost, and a conversation that the template takes as it is stays as it is. docs/templates.md lists the rules.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby, takewhile

from msgspec.structs import replace

from sessions.messages import Message
from sessions.prompts.forms import parsed_arguments
from sessions.prompts.habits import Habits, Kind, kind_of
from sessions.prompts.tool_prompt import call_as_text, result_as_text

FILLER = "..."


def arrange(messages: Sequence[Message], habits: Habits) -> list[Message]:
    if not habits.native_tools:
        messages = list(_tools_as_text(messages))
    elif habits.single_calls:
        messages = list(_one_call_each(messages))
    arranged: list[Message] = []
    for message in messages:
        _append(arranged, message, habits)
    if habits.preamble_needs_question and arranged and arranged[0].role == "system" and arranged[-1].role != "user":
        return arrange([replace(arranged[0], role="user"), *arranged[1:]], habits)
    return [_filled(message, habits) for message in arranged] if habits.refuses_empty else arranged


def _append(arranged: list[Message], message: Message, habits: Habits) -> None:
    before, kind = _last_kind(arranged), kind_of(message)
    if (before, kind) not in habits.refused:
        arranged.append(message)
    elif (before, kind) in {("preamble", "system"), ("user", "user"), ("tool", "user")}:
        arranged[-1] = replace(arranged[-1], content=f"{arranged[-1].content}\n\n{message.content}")
    elif kind == "system":
        _append(arranged, replace(message, role="user"), habits)
    elif kind == "tool":
        _append(arranged, result_as_text(message), habits)
    elif before == "call":
        arranged[-1] = _calls_as_text(arranged[-1])
        _append(arranged, message, habits)
    elif message.role == "assistant":
        arranged += [Message("user", FILLER), message]
    else:
        arranged.append(message)


def _last_kind(messages: list[Message]) -> Kind:
    if not messages:
        return "start"
    return "preamble" if len(messages) == 1 and messages[0].role == "system" else kind_of(messages[-1])


def _filled(message: Message, habits: Habits) -> Message:
    is_refused = message.role in habits.refuses_empty and not (message.content or message.tool_calls)
    return replace(message, content=FILLER) if is_refused else message


def _calls_as_text(message: Message) -> Message:
    calls = [call_as_text(call.name, parsed_arguments(call.arguments)) for call in message.tool_calls]
    return replace(message, content="\n".join(filter(None, [message.content, *calls])), tool_calls=())


def _tools_as_text(messages: Sequence[Message]) -> Iterator[Message]:
    for are_results, run in groupby(messages, lambda message: message.role == "tool"):
        if are_results:
            yield Message("user", "\n".join(result_as_text(result).content for result in run))
        else:
            yield from (_calls_as_text(message) if message.tool_calls else message for message in run)


def _one_call_each(messages: Sequence[Message]) -> Iterator[Message]:
    """Parallel calls become a series, each followed by its result."""
    index = 0
    while index < len(messages):
        message = messages[index]
        index += 1
        if len(message.tool_calls) < 2:
            yield message
            continue
        results = list(takewhile(lambda later: later.role == "tool", messages[index:]))
        index += len(results)
        for number, call in enumerate(message.tool_calls):
            yield replace(Message("assistant") if number else message, tool_calls=(call,))
            if answer := next((result for result in results if result.tool_call_id == call.id), None):
                results.remove(answer)
                yield answer
        yield from results
