"""A Chat Completions body, and the internal request that it stands for. Unknown fields are ignored."""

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
    arguments_text,
    frame_of,
    missing,
    refuse_used,
    stop_strings,
    unsupported,
    unsupported_type,
)
from sessions.messages import Demands, JsonObject, Message, Tool, ToolCall

MAX_CHOICES = 128


class Part(Struct, gc=False):
    type: str
    text: str | None = None
    refusal: str | None = None


class CalledFunction(Struct, gc=False):
    name: str
    arguments: str | JsonObject | None = None


class ChatToolCall(Struct, gc=False):
    function: CalledFunction
    id: str | None = None


class ChatMessage(Struct, gc=False):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ChatToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    audio: object = None
    function_call: object = None


class ChatTool(Struct):
    type: str = "function"
    function: Tool | None = None


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: Annotated[list[ChatTool], Meta(min_length=1)]


class ToolChoice(ChatTool):
    allowed_tools: AllowedTools | None = None


class NamedSchema(Struct):
    schema: JsonObject | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StreamOptions(Struct):
    include_usage: bool | None = None


class ChatRefused(Refused, kw_only=True):
    functions: object = None
    audio: object = None
    web_search_options: object = None


class ChatBody(ChatRefused, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[list[ChatTool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["auto", "none", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    response_format: ResponseFormat | None = None
    chat_template_kwargs: JsonObject | None = None
    reasoning_effort: str | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    stop: StopString | StopStrings | None = None
    stop_token_ids: Annotated[list[Annotated[int, Meta(ge=0, lt=2**31)]], Meta(max_length=256)] | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    modalities: list[str] | None = None
    add_generation_prompt: bool | None = None


def to_request(body: ChatBody) -> ChatRequest:
    refuse_used(body, ChatRefused)
    if body.add_generation_prompt is False:
        raise unsupported("`add_generation_prompt: false`", "add_generation_prompt")
    if body.modalities and body.modalities != ["text"]:
        raise unsupported("Output other than text", "modalities")
    return ChatRequest(
        messages=tuple(map(_message, body.messages)),
        sampling=body,
        frame=frame_of(_tools(body.tools or [], "tools"), body.chat_template_kwargs, effort=body.reasoning_effort),
        demands=_demands(body),
        max_tokens=body.max_completion_tokens or body.max_tokens,
        stop=stop_strings(body.stop),
        stop_tokens=tuple(body.stop_token_ids or ()),
        choices=body.n or 1,
        top_logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        stream=bool(body.stream),
    )


def _message(message: ChatMessage) -> Message:
    role, content = message.role, message.content
    if isinstance(content, list):
        content = "".join(map(_text, content))
    if role == "assistant":
        if message.audio or message.function_call:
            raise unsupported("`audio` or `function_call` in a message", "messages")
        calls = tuple(map(_tool_call, message.tool_calls)) if message.tool_calls else ()
        return Message(role, content or "", message.reasoning_content or message.reasoning or "", calls)
    if role == "tool":
        return Message(role, content or "", "", (), message.tool_call_id or "", message.name or "")
    if content is None:
        raise missing(f"A {role} message", "content", "messages")
    return Message("system" if role == "developer" else role, content, "", (), "", message.name or "")


def _text(part: Part) -> str:
    if part.type not in ("text", "refusal"):
        raise unsupported_type("Content", part.type, "messages")
    text = part.text if part.type == "text" else part.refusal
    if text is None:
        raise missing(f"A content part of type `{part.type}`", part.type, "messages")
    return text


def _tool_call(call: ChatToolCall) -> ToolCall:
    return ToolCall(call.id or "", call.function.name, arguments_text(call.function.arguments))


def _tools(tools: list[ChatTool], param: str) -> tuple[Tool, ...]:
    return tuple(_function(tool, param) for tool in tools)


def _function(tool: ChatTool, param: str) -> Tool:
    if tool.type != "function":
        raise unsupported_type("A tool", tool.type, param)
    if tool.function is None:
        raise missing("A tool of type `function`", "function", param)
    return tool.function


def _demands(body: ChatBody) -> Demands:
    choice, parallel, schema = body.tool_choice, body.parallel_tool_calls is not False, _schema(body.response_format)
    if not isinstance(choice, ToolChoice):
        return Demands(choice or "auto", (), parallel, schema)
    if allowed := choice.allowed_tools:
        return Demands(
            allowed.mode, tuple(tool.name for tool in _tools(allowed.tools, "tool_choice")), parallel, schema
        )
    return Demands("required", (_function(choice, "tool_choice").name,), False, schema)


def _schema(format: ResponseFormat | None) -> JsonObject | None:
    if format is None or format.type == "text":
        return None
    if format.type == "json_object":
        return {"type": "object"}
    if format.json_schema is None or format.json_schema.schema is None:
        raise missing("A response_format of type `json_schema`", "json_schema.schema", "response_format")
    return format.json_schema.schema
