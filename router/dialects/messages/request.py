"""A Messages body, and the internal request that it stands for. Unknown fields are ignored."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from router.dialects.messages.content import ContentBlock, InputMessage, messages_of, text_of
from router.dialects.protocol import ChatRequest
from router.dialects.reading import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Count,
    Refused,
    StopStrings,
    decode,
    frame_of,
    missing,
    refuse_used,
    stop_strings,
    unsupported,
    unsupported_type,
)
from sessions.messages import Demands, JsonObject, Message, Tool


class MessagesTool(Struct):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: JsonObject | None = None


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class Format(Struct):
    type: Literal["json_schema"]
    schema: JsonObject


class OutputConfig(Struct):
    effort: str | None = None
    format: Format | None = None


class MessagesRefused(Refused, kw_only=True):
    compaction: object = None
    container: object = None
    mcp_servers: object = None
    resumption: object = None
    thread: object = None


class MessagesBody(MessagesRefused, kw_only=True):
    messages: Annotated[list[InputMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: str | list[ContentBlock] | None = None
    tools: Annotated[list[MessagesTool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: Format | None = None
    """Where older clients put `output_config.format`."""
    chat_template_kwargs: JsonObject | None = None
    max_tokens: Count | None = None
    stop_sequences: StopStrings | None = None
    stream: bool | None = None


_decoder = msgspec.json.Decoder(MessagesBody)


def request_to_answer(data: bytes) -> ChatRequest:
    request = request_to_count(data)
    if request.messages[-1].role == "assistant":
        raise unsupported("Prefill, a last message from the assistant,", "messages")
    return request


def request_to_count(data: bytes) -> ChatRequest:
    body = decode(_decoder, data)
    refuse_used(body, MessagesRefused)
    system = [Message("system", text_of(body.system, "system"))] if body.system else []
    output = body.output_config or OutputConfig()
    format = output.format or body.output_format
    thinking = body.thinking.type != "disabled" if body.thinking else None
    tools = tuple(map(_tool, body.tools or ()))
    return ChatRequest(
        messages=(*system, *messages_of(body.messages)),
        sampling=body,
        frame=frame_of(tools, body.chat_template_kwargs, effort=output.effort, thinking=thinking),
        demands=_demands(body.tool_choice or ToolChoice("auto"), format.schema if format else None),
        max_tokens=body.max_tokens,
        stop=stop_strings(body.stop_sequences),
        stream=bool(body.stream),
    )


def _tool(tool: MessagesTool) -> Tool:
    if tool.type and tool.type != "custom":
        raise unsupported_type("A tool", tool.type, "tools")
    if tool.name is None:
        raise missing("A tool", "name", "tools")
    return Tool(tool.name, tool.description, tool.input_schema)


def _demands(choice: ToolChoice, schema: JsonObject | None) -> Demands:
    if choice.type != "tool":
        return Demands(
            "required" if choice.type == "any" else choice.type, (), not choice.disable_parallel_tool_use, schema
        )
    if choice.name is None:
        raise missing("A tool_choice of type `tool`", "name", "tool_choice")
    return Demands("required", (choice.name,), False, schema)
