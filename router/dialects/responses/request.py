"""A Responses body, and the internal request that it stands for. Unknown fields are ignored."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from router.dialects.protocol import ChatRequest
from router.dialects.reading import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Alternatives,
    Count,
    Refused,
    StopString,
    StopStrings,
    frame_of,
    missing,
    refuse_used,
    stop_strings,
    unsupported,
    unsupported_type,
)
from router.dialects.responses.items import Item, messages_of
from sessions.errors import Invalid
from sessions.messages import Demands, JsonObject, Message, Tool

ID_PREFIX = "resp_"


class ResponsesTool(Struct, omit_defaults=True):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class ToolChoice(ResponsesTool):
    mode: Literal["auto", "required"] | None = None
    tools: list[ResponsesTool] | None = None


class Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    schema: JsonObject | None = None


class Text(Struct):
    format: Format | None = None


class Reasoning(Struct):
    effort: str | None = None


class ResponsesRefused(Refused, kw_only=True):
    background: object = None
    context_management: object = None
    conversation: object = None
    prompt: object = None


class ResponsesBody(ResponsesRefused, kw_only=True):
    input: str | Annotated[list[Item], Meta(max_length=MAX_MESSAGES)] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: Annotated[list[ResponsesTool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["auto", "none", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: Text | None = None
    reasoning: Reasoning | None = None
    chat_template_kwargs: JsonObject | None = None
    max_output_tokens: Count | None = None
    stop: StopString | StopStrings | None = None
    include: list[str] | None = None
    top_logprobs: Alternatives | None = None
    truncation: Literal["auto", "disabled"] | None = None
    stream: bool | None = None


def to_request(body: ResponsesBody) -> ChatRequest:
    refuse_used(body, ResponsesRefused)
    if body.truncation == "auto":
        raise unsupported("`truncation: auto`", "truncation")
    if body.input is None and not body.previous_response_id:
        raise missing("The body", "input", "input")
    effort = body.reasoning.effort if body.reasoning else None
    logprobs = body.top_logprobs or "message.output_text.logprobs" in (body.include or ())
    return ChatRequest(
        messages=(Message("user", body.input),) if isinstance(body.input, str) else messages_of(body.input or []),
        sampling=body,
        frame=frame_of(_tools(body.tools or [], "tools"), body.chat_template_kwargs, effort=effort),
        demands=_demands(body),
        instructions=body.instructions or None,
        previous=body.previous_response_id.removeprefix(ID_PREFIX) if body.previous_response_id else None,
        max_tokens=body.max_output_tokens,
        stop=stop_strings(body.stop),
        top_logprobs=(body.top_logprobs or 0) if logprobs else None,
        stream=bool(body.stream),
    )


def _tools(tools: list[ResponsesTool], param: str) -> tuple[Tool, ...]:
    return tuple(_function(tool, param) for tool in tools)


def _function(tool: ResponsesTool, param: str) -> Tool:
    if tool.type != "function":
        raise unsupported_type("A tool", tool.type, param)
    if tool.name is None:
        raise missing("A tool of type `function`", "name", param)
    return Tool(tool.name, tool.description, tool.parameters)


def _demands(body: ResponsesBody) -> Demands:
    choice, parallel = body.tool_choice, body.parallel_tool_calls is not False
    schema = _schema(body.text.format) if body.text and body.text.format else None
    if not isinstance(choice, ToolChoice):
        return Demands(choice or "auto", (), parallel, schema)
    if choice.type != "allowed_tools":
        return Demands("required", (_function(choice, "tool_choice").name,), False, schema)
    if not (choice.mode and choice.tools):
        raise Invalid("A tool_choice of type `allowed_tools` needs `mode` and `tools`.", param="tool_choice")
    return Demands(choice.mode, tuple(tool.name for tool in _tools(choice.tools, "tool_choice")), parallel, schema)


def _schema(format: Format) -> JsonObject | None:
    if format.type != "json_schema":
        return {"type": "object"} if format.type == "json_object" else None
    if format.schema is None:
        raise missing("A format of type `json_schema`", "schema", "text.format")
    return format.schema
