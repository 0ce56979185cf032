"""The grammar of one tool's arguments. Whatever it allows is read back as a value that fits the tool's schema."""

import json
from collections.abc import Iterator

import msgspec

from sessions.messages import JsonObject
from sessions.replies import tags
from sessions.replies.layout import Pairs
from sessions.replies.schemas import alternatives, arguments_object, as_list, as_object
from sessions.replies.tags import Tag

_MAX_WHITESPACE = 1
_BYTES_PER_WAY = 100
_ANY_KEY = tags.pattern("[A-Za-z_][A-Za-z0-9_]{0,63}")
_SINGLE_QUOTED = tags.pattern(r"""'([^'\\\n\r]|\\['"\\nrt])*'""")
_PYTHON_CONSTANTS = {"boolean": ("True", "False"), "null": ("None",)}


def arguments_tag(parameters: JsonObject | None, pairs: Pairs | None) -> Tag:
    root = parameters or {}
    whole = arguments_object(root)
    if pairs:
        return _pairs_tag(whole, root, pairs)
    if _takes_nothing(whole):
        return tags.literal("{}")
    return tags.json_value(root if "$ref" in root else {"type": "object", **root}, _MAX_WHITESPACE)


def pair_sizes(parameters: JsonObject | None, pairs: Pairs) -> Iterator[int]:
    """Roughly the bytes that each way to write an argument adds to the tag, which can dwarf the schema."""
    root = parameters or {}
    whole, definitions = arguments_object(root), len(msgspec.json.encode(_definitions(root)))
    properties, required = as_object(whole.get("properties")), as_list(whole.get("required"))
    copies = 1
    if pairs.separator:
        copies += next((index for index, key in enumerate(properties) if key in required), len(properties))
    for key, schema in [*properties.items(), ("", whole.get("additionalProperties"))]:
        for choice in alternatives(schema, root):
            is_text = "const" in choice or (pairs.text and choice.get("type") == "string")
            yield copies * (_BYTES_PER_WAY + len(key) + len(msgspec.json.encode(choice)) + definitions * (not is_text))


def _definitions(root: JsonObject) -> JsonObject:
    return {key: root[key] for key in ("$defs", "definitions") if key in root}


def _takes_nothing(whole: JsonObject) -> bool:
    return not any(
        map(whole.get, ("properties", "additionalProperties", "patternProperties", "anyOf", "oneOf", "allOf"))
    )


def _pairs_tag(whole: JsonObject, root: JsonObject, pairs: Pairs) -> Tag:
    """The arguments in the schema's order, as xgrammar has it for JSON."""
    required = as_list(whole.get("required"))
    entries = [
        (_pair(key, schema, root, pairs), key in required) for key, schema in as_object(whole.get("properties")).items()
    ]
    more: Tag | str = ""
    if other := whole.get("additionalProperties"):
        extra = _pair(_ANY_KEY, other, root, pairs)
        entries.append((extra, False))
        more = tags.repeated(tags.sequence(pairs.separator, extra))
    later = [tags.sequence(pairs.separator, pair) for pair, _ in entries]
    later = [tag if needed else tags.optional(tag) for tag, (_, needed) in zip(later, entries, strict=True)]
    if not pairs.separator:
        return tags.sequence(*later, more)
    # The first one written has no separator, and it can be any up to the first that is required.
    starts = []
    for index, (pair, needed) in enumerate(entries):
        starts.append(tags.sequence(pair, *later[index + 1 :], more))
        if needed:
            return tags.either(starts)
    return tags.either([*starts, tags.literal("")])


def _pair(key: Tag | str, schema: object, root: JsonObject, pairs: Pairs) -> Tag:
    texts: list[Tag] = []
    values: list[Tag] = []
    for choice in alternatives(schema, root):
        kind = choice.get("type")
        if pairs.text and kind in ("string", None):
            texts.append(_bare_string(choice, pairs))
        if not (pairs.text and kind == "string"):
            values += _json_spellings(choice, root, pairs)
    forms = [(pairs.text, texts), (pairs.json, values)]
    return tags.either([tags.fill(form, key=key, value=tags.either(ways)) for form, ways in forms if form and ways])


def _bare_string(schema: JsonObject, pairs: Pairs) -> Tag:
    if isinstance(constant := schema.get("const"), str):
        return tags.literal(constant)
    if isinstance(expression := schema.get("pattern"), str):
        return tags.pattern(expression)
    text = tags.text_without(pairs.excludes)
    return text | {"max_chars": schema["maxLength"]} if "maxLength" in schema else text


def _json_spellings(schema: JsonObject, root: JsonObject, pairs: Pairs) -> list[Tag]:
    python = _python_spellings(schema) if pairs.python else []
    if "const" in schema:
        return [tags.literal(json.dumps(schema["const"], ensure_ascii=False)), *python]
    return [tags.json_value(_definitions(root) | schema, _MAX_WHITESPACE), *python]


def _python_spellings(schema: JsonObject) -> list[Tag]:
    if "const" in schema:
        return [tags.literal(repr(schema["const"]))]
    if schema.get("type") == "string" and not schema.keys() & {"pattern", "format", "minLength", "maxLength"}:
        return [_SINGLE_QUOTED]
    return [tags.literal(each) for each in _PYTHON_CONSTANTS.get(str(schema.get("type")), ())]
