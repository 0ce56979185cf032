"""Reads the text of a tool call. It is read whole, with a JSON object for its arguments, or not at all."""

import ast
import base64
import json
import os
import warnings

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import ResponseTemplate

from sessions.messages import JsonObject, Tool, ToolCall
from sessions.replies.schemas import alternatives, arguments_object, as_object, type_name

_UNTYPED_NOTATIONS = ("xml-inline", "kv-lines")
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
_to_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


def read_calls(text: str, template: ResponseTemplate, tools: tuple[Tool, ...]) -> list[ToolCall]:
    """The calls in `text`, which some formats write as one list. There are none if any of them is malformed."""
    (field,) = template.fields.values()
    typed_by = tools if field.content in _UNTYPED_NOTATIONS else None
    try:
        parser = ResponseParser(template, prefix="")
        parser.feed(text)
        parsed = parser.finalize()[0][field.name]
        return [_call(as_object(each), typed_by) for each in (parsed if isinstance(parsed, list) else [parsed])]
    except (ValueError, KeyError, TypeError, RecursionError):
        return []


def _call(parsed: JsonObject, typed_by: tuple[Tool, ...] | None) -> ToolCall:
    function = as_object(parsed.get("function", parsed))
    name = function["name"]
    # Arguments under a key of the model's own invention must not pass for no arguments.
    arguments = {} if function.keys() == {"name"} else function["arguments"]
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("a call needs a name and an object of arguments")
    if typed_by is not None:
        arguments = _cast_all(arguments, next((tool.parameters or {} for tool in typed_by if tool.name == name), {}))
    text = _to_json(arguments)
    (name + text).encode()  # An escaped half of a surrogate pair is valid JSON, but could be neither sent nor stored.
    return ToolCall(_fresh_id(), name, text)


def _fresh_id() -> str:
    """Nine letters and digits: the one shape that Mistral's templates take, and everything else takes it too."""
    return base64.b64encode(os.urandom(9), b"Aa")[:9].decode()


def _cast_all(arguments: JsonObject, parameters: JsonObject) -> JsonObject:
    whole = arguments_object(parameters)
    properties, other = as_object(whole.get("properties")), whole.get("additionalProperties")
    return {
        key: _cast(value, alternatives(properties.get(key, other), parameters)) if isinstance(value, str) else value
        for key, value in arguments.items()
    }


def _cast(text: str, schemas: list[JsonObject]) -> object:
    """A bare value is a string, spaces and all, unless it spells a value of another type that its schema allows."""
    types = [schema.get("type") for schema in schemas]
    if all(each == "string" for each in types) or any(schema.get("const") == text for schema in schemas):
        return text
    try:
        value = _literal(text.strip())
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text
    name = type_name(value)
    allowed = "string" not in types or name in types or (name == "integer" and "number" in types)
    return value if allowed and name != "string" else text


def _literal(text: str) -> object:
    if text.lower() in _CONSTANTS:
        return _CONSTANTS[text.lower()]
    try:
        value = json.loads(text)
    except ValueError:
        if not text.startswith(("[", "{")):
            raise
        # Some templates print lists and objects as Python does, and their models have learned to.
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(text)
    _to_json(value)  # Python reads NaN, sets and bytes, which JSON lacks.
    return value
