"""What a tool's JSON schema says of its arguments. The reader and the grammar both ask here, so they agree."""

from sessions.messages import JsonObject

_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def as_object(value: object) -> JsonObject:
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else []


def type_name(value: object) -> str | None:
    return _TYPE_NAMES.get(type(value))


def alternatives(schema: object, root: JsonObject) -> list[JsonObject]:
    """The schemas, each of one type or of none, of which a value must satisfy one."""
    found: list[JsonObject] = []
    pending = [schema]
    followed: set[int] = set()  # References can form a cycle.
    while pending:
        current = as_object(pending.pop())
        if isinstance(reference := current.get("$ref"), str):
            if id(target := _target(reference, root)) not in followed:
                followed.add(id(target))
                pending.append(target)
        elif parts := _parts(current):
            pending += reversed(parts)
        else:
            found.append(current)
    return found or [{}]


def _target(reference: str, root: JsonObject) -> object:
    target: object = root
    for step in reference.split("/")[1:]:
        target = as_object(target).get(step.replace("~1", "/").replace("~0", "~"))
    return target


def _parts(schema: JsonObject) -> list[object]:
    if values := as_list(schema.get("enum")):
        return [{"type": type_name(value), "const": value} for value in values]
    if "const" in schema and "type" not in schema:
        return [{**schema, "type": type_name(schema["const"])}]
    if schema.get("nullable") is True:
        return [{**schema, "nullable": False}, {"type": "null"}]
    if types := as_list(schema.get("type")):
        return [{**schema, "type": name} for name in _TYPE_NAMES.values() if name in types]
    if len(all_of := as_list(schema.get("allOf"))) == 1:
        return all_of
    return [] if "type" in schema else as_list(schema.get("anyOf") or schema.get("oneOf"))


def arguments_object(parameters: JsonObject) -> JsonObject:
    """The schema of the arguments as a whole, which may stand behind a reference."""
    return alternatives(parameters, parameters)[0]
