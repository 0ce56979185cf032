"""The OpenAPI description. FastAPI knows only the trainer's routes, and takes their errors for its own."""

from typing import Any

import msgspec
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

from router.dialects.chat.request import ChatBody
from router.dialects.messages.request import MessagesBody
from router.dialects.responses.request import ResponsesBody

Json = dict[str, Any]

_REFERENCE = "#/components/schemas/{name}"
_AGENT_ROUTES = {
    "chat/completions": ("OpenAI's Chat Completions", ChatBody),
    "responses": ("OpenAI's Responses", ResponsesBody),
    "messages": ("Anthropic's Messages", MessagesBody),
    "messages/count_tokens": ("The length of a Messages prompt", MessagesBody),
    "models": ("The model that is served", None),
}
_ERRORS = {
    "4XX": "The request is refused. `error.message` names the cause and the mend.",
    "5XX": "An outage. Send the request again, after `Retry-After` if there is one.",
}
_REFUSED = {"x-refused": True}


class Cause(msgspec.Struct):
    message: str
    type: str
    code: str | None = None
    param: str | None = None


class Error(msgspec.Struct):
    """Anthropic's routes give Anthropic's shape, which has no `code` and no `param`."""

    error: Cause


def describe(api: FastAPI) -> Json:
    description = get_openapi(title=api.title, version=api.version, routes=api.routes)
    schemas, paths = description["components"]["schemas"], description["paths"]
    for name in ("HTTPValidationError", "ValidationError"):
        del schemas[name]
    schemas |= _structs()
    paths |= {
        f"{base}/v1/{route}": _agent_route(base, route)
        for base in ("/sessions/{session_id}", "")
        for route in _AGENT_ROUTES
    }
    paths["/health"]["get"]["security"] = []
    for operation in (operation for path in paths.values() for operation in path.values()):
        operation["responses"].pop("422", None)
        operation["responses"] |= {code: {"description": text, **_json(Error)} for code, text in _ERRORS.items()}
    description["security"] = [{"adminKey": []}]
    description["components"]["securitySchemes"] = {
        "adminKey": {"type": "http", "scheme": "bearer", "description": "Needed where --admin-key is set."},
        "sessionId": {"type": "http", "scheme": "bearer", "description": "A session's ID, as the API key."},
    }
    return description


def _structs() -> Json:
    """A field of type `object` is read only in order to be refused, and is left out."""
    types = [ChatBody, ResponsesBody, MessagesBody, Error]
    _, schemas = msgspec.json.schema_components(types, schema_hook=lambda _: _REFUSED, ref_template=_REFERENCE)
    for schema in schemas.values():
        if fields := schema.get("properties"):
            schema["properties"] = {name: field for name, field in fields.items() if "x-refused" not in field}
    return schemas


def _agent_route(base: str, route: str) -> Json:
    summary, body = _AGENT_ROUTES[route]
    content: Json = {"application/json": {"schema": {"type": "object"}}}
    operation: Json = {
        "tags": ["agents"],
        "summary": summary,
        "operationId": ("session_" if base else "") + route.replace("/", "_"),
        "security": [] if base else [{"sessionId": []}, {"adminKey": []}],
        "responses": {"200": {"description": "As that API answers.", "content": content}},
    }
    if base:
        operation["parameters"] = [{"name": "session_id", "in": "path", "required": True, "schema": {"type": "string"}}]
    if body is None:
        return {"get": operation}
    if not route.endswith("count_tokens"):
        content["text/event-stream"] = {}
    return {"post": operation | {"requestBody": {"required": True, **_json(body)}}}


def _json(struct: type) -> Json:
    return {"content": {"application/json": {"schema": {"$ref": _REFERENCE.format(name=struct.__name__)}}}}
