"""A completion as Chat Completions gives it, whole or in chunks."""

from collections import Counter

import msgspec

from router.dialects.chat.request import ChatBody, to_request
from router.dialects.events import event, left_open
from router.dialects.protocol import Choice, Completion, Logprob, Step
from router.dialects.reading import decode
from router.problems import Problem, openai_error
from sessions.messages import JsonObject, Message, ToolCall
from sessions.turns import CallKey

_decoder = msgspec.json.Decoder(ChatBody)


class ChatTranslation:
    def __init__(self, data: bytes, model: str) -> None:
        body = decode(_decoder, data)
        self.request = to_request(body)
        self._model = model
        self._include_usage = bool(body.stream_options and body.stream_options.include_usage)

    def reply(self, completion: Completion) -> bytes:
        choices = [
            _ending(index, choice) | {"message": wire_message(choice.message), "logprobs": _logprobs(choice.logprobs)}
            for index, choice in enumerate(completion.choices)
        ]
        head = self._head(completion.call, "chat.completion")
        return msgspec.json.encode(head | {"choices": choices, "usage": _usage(completion)})

    def begin(self, call: CallKey, prompt_tokens: int) -> bytes:
        self._chunk_head = self._head(call, "chat.completion.chunk")
        self._chunk_start = left_open(event(self._chunk_head))
        self._calls: Counter[int] = Counter()
        return b"".join(
            self._chunk(index, {"role": "assistant", "content": ""}) for index in range(self.request.choices)
        )

    def step(self, step: Step) -> bytes:
        chunks, logprobs = [], step.logprobs
        for delta in step.deltas:
            if delta.tool_call:
                change: JsonObject = {"tool_calls": [{"index": self._calls[step.choice]} | _call(delta.tool_call)]}
                self._calls[step.choice] += 1
            else:
                change = {"reasoning_content": delta.reasoning} if delta.reasoning else {"content": delta.content}
            chunks.append(self._chunk(step.choice, change, logprobs))
            logprobs = None
        return self._chunk(step.choice, {}, logprobs) if logprobs else b"".join(chunks)

    def heartbeat(self) -> bytes:
        return self._chunk(0, {})

    def end(self, completion: Completion) -> bytes:
        events = [
            event(self._chunk_head | {"choices": [_ending(index, choice) | {"delta": {}}]})
            for index, choice in enumerate(completion.choices)
        ]
        if self._include_usage:
            events.append(event(self._chunk_head | {"choices": [], "usage": _usage(completion)}))
        return b"".join(events) + b"data: [DONE]\n\n"

    def fail(self, problem: Problem) -> bytes:
        return event(msgspec.Raw(openai_error(problem)))

    def _head(self, call: CallKey, kind: str) -> JsonObject:
        return {"id": f"chatcmpl-{call.id}", "object": kind, "created": call.created, "model": self._model}

    def _chunk(self, index: int, delta: JsonObject, logprobs: list[Logprob] | None = None) -> bytes:
        choice = {"index": index, "delta": delta, "logprobs": _logprobs(logprobs), "finish_reason": None}
        return b'%b"choices":[%b]}\n\n' % (self._chunk_start, msgspec.json.encode(choice))


def wire_message(message: Message) -> JsonObject:
    wire: JsonObject = {"role": message.role, "content": message.content or (None if message.tool_calls else "")}
    if message.reasoning:
        wire["reasoning_content"] = message.reasoning
    if message.tool_calls:
        wire["tool_calls"] = [_call(call) for call in message.tool_calls]
    if message.tool_call_id:
        wire["tool_call_id"] = message.tool_call_id
    if message.name:
        wire["name"] = message.name
    return wire


def _call(call: ToolCall) -> JsonObject:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _ending(index: int, choice: Choice) -> JsonObject:
    return {"index": index, "finish_reason": choice.finish_reason}


def _logprobs(logprobs: list[Logprob] | None) -> JsonObject | None:
    return None if logprobs is None else {"content": logprobs, "refusal": None}


def _usage(completion: Completion) -> JsonObject:
    return {
        "prompt_tokens": completion.prompt_tokens,
        "completion_tokens": completion.completion_tokens,
        "total_tokens": completion.prompt_tokens + completion.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": completion.cached_tokens},
    }
