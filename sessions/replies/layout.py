"""A reply format as data: a transformers `response_template` to read replies by, and a notation to force them in."""

from dataclasses import dataclass, field, replace
from typing import Literal

import regex
from msgspec import Struct
from transformers.utils.chat_parsing.response_templates import (
    ResponseTemplate,
    ResponseTemplateField,
    load_response_template,
)

from sessions.messages import JsonObject

Kind = Literal["content", "reasoning", "call"]

_KINDS: dict[str, Kind] = {
    "tool_calls": "call",
    "reasoning": "reasoning",
    "reasoning_content": "reasoning",
    "thinking": "reasoning",
}
_JSON_STRING = r'(?<!\\)"(?:[^"\\\n]++|\\[^\n])*+"'
_QUOTED = {"json": _JSON_STRING, "python-call-list": _JSON_STRING + "|" + _JSON_STRING.replace('"', "'")}
_NEVER = r"\ud800"
"""No decoded text holds a surrogate, and a literal is searched for far faster than `(?!)`."""


class Reasoning(Struct, frozen=True, forbid_unknown_fields=True):
    open: str
    close: str
    then: str = ""
    """What stands between the closed reasoning and the rest of the reply."""


class Pairs(Struct, frozen=True, forbid_unknown_fields=True):
    """Arguments that are written one by one, each with a `{key}` and a `{value}`, and not as one JSON object."""

    json: str
    text: str | None = None
    """For a string that is written bare. Without it, strings are JSON too."""
    separator: str = ""
    excludes: tuple[str, ...] = ()
    """What would end a bare string early."""
    python: bool = False
    """Python's spellings are allowed too: `True`, `None` and, where strings are not bare, single quotes."""


class Calls(Struct, frozen=True, forbid_unknown_fields=True):
    forms: tuple[str, ...]
    """The ways to write one call, with a `{name}` and its `{arguments}`."""
    before: str = ""
    separator: str | None = None
    """None if a reply can hold only one call."""
    after: str = ""
    pairs: Pairs | None = None
    follow_text: bool = True


class Notation(Struct, frozen=True, forbid_unknown_fields=True):
    calls: Calls
    markers: tuple[str, ...]
    """Text that holds none of these is never read as a call."""
    reasoning: Reasoning | None = None
    content_open: str = ""
    content_close: str = ""


class FormatFile(Struct, frozen=True, forbid_unknown_fields=True):
    response_template: JsonObject
    grammar: Notation | None = None


@dataclass(slots=True, eq=False)
class Region:
    """A stretch of a reply, and the delimiters that lead out of it."""

    kind: Kind | None
    """None for text outside every field, which a template with no field for it declares to be framing."""
    exits: dict[str, "Region"] = field(default_factory=dict)
    """Where each named alternative of `delimiter` leads."""
    delimiter: regex.Pattern[str] = field(init=False)
    undecided: regex.Pattern[str] = field(init=False)
    """Never matches in full. It matches in part wherever more text could change what `delimiter` finds."""
    call_template: ResponseTemplate | None = None

    def watch(self, exits: list[tuple[str, "Region"]]) -> None:
        self.exits = {f"exit{index}": target for index, (_, target) in enumerate(exits)}
        either = "|".join(f"(?P<exit{index}>{pattern})" for index, (pattern, _) in enumerate(exits)) or _NEVER
        self.delimiter = regex.compile(either, regex.DOTALL)
        self.undecided = regex.compile(f"(?>{either})(?!)", regex.DOTALL)


class ReplyFormat:
    """How one model writes its replies. With a `warning`, its tool calls cannot be read."""

    def __init__(self, name: str, file: FormatFile, *, reasons: bool = True) -> None:
        template = load_response_template(file.response_template)
        fields = [each for each in template.fields.values() if reasons or _kind(each) != "reasoning"]
        self.name = name
        self.warning: str | None = None
        self.notation = file.grammar
        self.reasoning = file.grammar.reasoning if file.grammar and reasons else None
        self._anchor: regex.Pattern[str] = template.start_anchor_re
        self.with_calls = _outermost(template, fields)
        self.without_calls = _outermost(template, [each for each in fields if _kind(each) != "call"])

    def prefill(self, prompt: str) -> str:
        """What the end of a prompt wrote of the reply."""
        starts = [anchor.end() for anchor in self._anchor.finditer(prompt)]
        return prompt[starts[-1] :] if starts else ""


def _kind(declared: ResponseTemplateField) -> Kind:
    return _KINDS.get(declared.name, "content")


def _outermost(template: ResponseTemplate, fields: list[ResponseTemplateField]) -> Region:
    outer = Region("content" if template.implicit else None)
    exits = [(each.open_re.pattern, _inner(template, each, outer)) for each in fields if each.open_re]
    exits += [(each.close_re.pattern, outer) for each in fields if each.close_re and not each.open_re]
    outer.watch(exits)
    return outer


def _inner(template: ResponseTemplate, declared: ResponseTemplateField, outer: Region) -> Region:
    region = Region(_kind(declared))
    exits = [(declared.close_re.pattern if declared.close_re else r"\Z", outer)]
    if region.kind == "call":
        # The parser is handed one call whose end is already known, so it must not look for another.
        alone = replace(declared, close_re=None, close_literals=None, repeats=False, join=None)
        region.call_template = replace(template, defaults={}, fields={alone.name: alone}, implicit=None)
        if declared.content in _QUOTED and "string_delims" not in declared.content_args:
            exits.append((_QUOTED[declared.content], region))  # A closing tag inside a string closes nothing.
    region.watch(exits)
    return region
