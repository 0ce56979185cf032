"""The parts of an xgrammar structural tag, as plain JSON. Only what xgrammar 0.2.7 knows is used."""

import re
from collections.abc import Iterable

from sessions.messages import JsonObject

Tag = JsonObject

_PLACEHOLDER = re.compile(r"\{(\w+)\}")


def literal(text: str) -> Tag:
    return {"type": "const_string", "value": text}


def pattern(expression: str) -> Tag:
    return {"type": "regex", "pattern": expression}


def text_without(excludes: Iterable[str]) -> Tag:
    return {"type": "any_text", "excludes": list(excludes)}


def json_value(schema: JsonObject, max_whitespace: int) -> Tag:
    return {"type": "json_schema", "json_schema": schema, "max_whitespace_cnt": max_whitespace}


def sequence(*parts: Tag | str) -> Tag:
    elements = [literal(part) if isinstance(part, str) else part for part in parts if part] or [literal("")]
    return elements[0] if len(elements) == 1 else {"type": "sequence", "elements": elements}


def either(choices: list[Tag]) -> Tag:
    return choices[0] if len(choices) == 1 else {"type": "or", "elements": choices}


def optional(tag: Tag) -> Tag:
    return {"type": "optional", "content": tag}


def repeated(tag: Tag) -> Tag:
    return {"type": "star", "content": tag}


_ALWAYS: dict[str, Tag | str] = {"newline": optional(literal("\n")), "space": optional(literal(" "))}


def fill(form: str, **values: Tag | str) -> Tag:
    """`form` with each `{placeholder}` replaced. `{newline}` and `{space}` are that character, or nothing."""
    values |= _ALWAYS
    parts: list[Tag | str] = []
    for index, piece in enumerate(_PLACEHOLDER.split(form)):
        part = values.get(piece, f"{{{piece}}}") if index % 2 else piece
        if isinstance(part, str) and parts and isinstance(last := parts[-1], str):
            parts[-1] = last + part
        else:
            parts.append(part)
    return sequence(*parts)
