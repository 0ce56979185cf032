"""Turns what a request demands of a reply into an xgrammar structural tag. No demand is ever silently dropped."""

from itertools import accumulate

import msgspec
import numpy as np
from numpy.typing import NDArray

from sessions.errors import Invalid
from sessions.messages import Demands, Frame, Tool
from sessions.prompts.vocabulary import Vocabulary
from sessions.replies import tags
from sessions.replies.arguments import arguments_tag, pair_sizes
from sessions.replies.layout import Calls, Notation, Pairs, Reasoning, ReplyFormat
from sessions.replies.reader import prompt_tail
from sessions.replies.tags import Tag

_BLANK_LINES = tags.pattern(r"\n{0,2}")
_BEFORE_JSON = tags.pattern(r"[ \n]{0,2}")
_CALL_ID = tags.pattern("[A-Za-z0-9]{9}")
_MAX_WHITESPACE = 12
"""In JSON content: enough to indent it, and too little to loop in."""
_MAX_BYTES = 8 * 2**20


def reply_grammar(
    format: ReplyFormat, vocabulary: Vocabulary, *, frame: Frame, demands: Demands, prompt: NDArray[np.int32]
) -> str | None:
    """The tag as JSON text, or None if nothing needs forcing. Raises `Invalid` if the demands cannot be met."""
    tools = _callable_tools(frame, demands)
    if tools and format.warning:
        raise Invalid(format.warning, param="tools")
    param = _forcing_parameter(format, frame, demands, tools)
    if param is None:
        return None
    if format.notation is None:
        raise Invalid(
            f"`{param}` cannot be enforced: the reply format {format.name!r} has no grammar. "
            "Leave it out, or start the router with a reply format that has one.",
            param=param,
        )
    notation, reasoning = format.notation, format.reasoning
    if notation.calls.pairs:
        _check_size(tools, notation.calls.pairs)
    lead = _reasoning(reasoning, _gap(notation), prompt_tail(vocabulary, prompt)) if reasoning else ""
    reply = tags.sequence(lead, _answer(notation, reasoning, demands, tools))
    return msgspec.json.encode({"type": "structural_tag", "format": reply}).decode()


def _callable_tools(frame: Frame, demands: Demands) -> tuple[Tool, ...]:
    if demands.tool_choice == "none":
        return ()
    if demands.tool_choice == "required" and not frame.tools:
        raise Invalid("`tool_choice` demands a tool call, but the request has no `tools`.", param="tool_choice")
    if not demands.tool_names:
        return frame.tools
    if unknown := set(demands.tool_names) - {tool.name for tool in frame.tools}:
        raise Invalid(f"`tool_choice` names {min(unknown)!r}, which is not among the `tools`.", param="tool_choice")
    return tuple(tool for tool in frame.tools if tool.name in demands.tool_names)


def _forcing_parameter(format: ReplyFormat, frame: Frame, demands: Demands, tools: tuple[Tool, ...]) -> str | None:
    if demands.json_schema is not None:
        return "response_format"
    if not tools:
        # Where calls cannot be forbidden, it is enough that the reader takes them for text.
        return "tool_choice" if frame.tools and format.notation and not format.warning else None
    if demands.tool_choice == "required" or demands.tool_names:
        return "tool_choice"
    return None if demands.parallel_tool_calls else "parallel_tool_calls"


def _check_size(tools: tuple[Tool, ...], pairs: Pairs) -> None:
    sizes = (size for tool in tools for size in pair_sizes(tool.parameters, pairs))
    if any(total > _MAX_BYTES for total in accumulate(sizes)):
        raise Invalid(
            f"The grammar for these tools would be larger than {_MAX_BYTES // 2**20} MiB. "
            "Simplify their schemas, or allow fewer of them.",
            param="tools",
        )


def _gap(notation: Notation) -> Tag | str:
    """Blank lines before reasoning or calls. Where each part of a reply has a header, there are none."""
    return "" if notation.content_open else _BLANK_LINES


def _reasoning(reasoning: Reasoning, gap: Tag | str, prompt: str) -> Tag | str:
    rest = tags.sequence(tags.text_without([reasoning.close]), reasoning.close + reasoning.then)
    if prompt.rstrip().endswith(reasoning.open.rstrip()):
        return rest
    if prompt.rstrip().endswith(reasoning.close):
        return ""
    return tags.optional(tags.sequence(gap, reasoning.open, rest))


def _answer(notation: Notation, reasoning: Reasoning | None, demands: Demands, tools: tuple[Tool, ...]) -> Tag:
    if not tools:
        return _content(notation, reasoning, demands)
    calls = _calls(notation.calls, tools, parallel=demands.parallel_tool_calls)
    if demands.tool_choice == "required":
        return tags.sequence(_gap(notation), calls)
    content = _content(notation, reasoning, demands)
    if notation.calls.follow_text and demands.json_schema is None:
        return tags.sequence(content, tags.optional(calls))
    return tags.either([content, tags.sequence(_gap(notation), calls)])


def _content(notation: Notation, reasoning: Reasoning | None, demands: Demands) -> Tag:
    if demands.json_schema is not None:
        body = tags.sequence(_BEFORE_JSON, tags.json_value(demands.json_schema, _MAX_WHITESPACE))
    else:
        # Reasoning that free text could open would never have to close, and would swallow a call.
        body = tags.text_without([*notation.markers, reasoning.open] if reasoning else notation.markers)
    return tags.sequence(notation.content_open, body, notation.content_close)


def _calls(calls: Calls, tools: tuple[Tool, ...], *, parallel: bool) -> Tag:
    one = tags.either(
        [
            tags.fill(form, name=tool.name, arguments=arguments_tag(tool.parameters, calls.pairs), id=_CALL_ID)
            for tool in tools
            for form in calls.forms
        ]
    )
    more: Tag | str = ""
    if parallel and calls.separator is not None:
        more = tags.repeated(tags.sequence(tags.fill(calls.separator), one))
    return tags.sequence(tags.fill(calls.before), one, more, tags.fill(calls.after))
