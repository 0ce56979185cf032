"""A completion as Messages gives it, whole or in events."""

from msgspec import Raw
from msgspec.json import encode

from router.dialects.blocks import Block, BlockStream, blocks_of
from router.dialects.events import left_open, named_event
from router.dialects.messages.request import request_to_answer
from router.dialects.protocol import Choice, Completion
from router.problems import Problem
from sessions.messages import JsonObject
from sessions.turns import CallKey

_DELTAS = {
    "reasoning": b'"delta":{"type":"thinking_delta","thinking":',
    "text": b'"delta":{"type":"text_delta","text":',
    "call": b'"delta":{"type":"input_json_delta","partial_json":',
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# Clients drop thinking that has no signature. Nothing checks it: an echo is matched by its text.
_SIGNATURE = "cm9sbG91dC1yb3V0ZXI="


class MessagesTranslation(BlockStream):
    def __init__(self, data: bytes, model: str) -> None:
        super().__init__()
        self.request = request_to_answer(data)
        self._model = model

    def reply(self, completion: Completion) -> bytes:
        [choice] = completion.choices
        content = [_content(block, _SIGNATURE) for block in blocks_of(choice.message)]
        return encode(self._head(completion.call) | _ending(choice) | {"content": content, "usage": _usage(completion)})

    def begin(self, call: CallKey, prompt_tokens: int) -> bytes:
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        rest: JsonObject = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return named_event("message_start", message=self._head(call) | rest)

    def heartbeat(self) -> bytes:
        return named_event("ping")

    def end(self, completion: Completion) -> bytes:
        ending = named_event("message_delta", delta=_ending(completion.choices[0]), usage=_usage(completion))
        return self._close() + ending + named_event("message_stop")

    def fail(self, problem: Problem) -> bytes:
        return named_event("error", error=_error(problem))

    def _opening(self, index: int, block: Block) -> bytes:
        self._delta_start = left_open(named_event("content_block_delta", index=index)) + _DELTAS[block.kind]
        return named_event("content_block_start", index=index, content_block=_content(block, ""))

    def _delta(self, text: str) -> bytes:
        return b"%b%b}}\n\n" % (self._delta_start, encode(text))

    def _closing(self, index: int, block: Block) -> bytes:
        stop = named_event("content_block_stop", index=index)
        if block.kind != "reasoning":
            return stop
        signature = {"type": "signature_delta", "signature": _SIGNATURE}
        return named_event("content_block_delta", index=index, delta=signature) + stop

    def _head(self, call: CallKey) -> JsonObject:
        return {"id": f"msg_{call.id}", "type": "message", "role": "assistant", "model": self._model}


def anthropic_error(problem: Problem) -> bytes:
    return encode({"type": "error", "error": _error(problem)})


def _error(problem: Problem) -> JsonObject:
    """Below 500, Anthropic's types of error have the names of OpenAI's."""
    type = problem.type if problem.status < 500 else "overloaded_error" if problem.status == 503 else "api_error"
    return {"type": type, "message": problem.message}


def _content(block: Block, signature: str) -> JsonObject:
    if call := block.call:
        # The arguments of a call that was read are always a JSON object.
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": Raw(block.text or "{}")}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    return {"type": "text", "text": block.text}


def _ending(choice: Choice) -> JsonObject:
    if choice.finish_reason == "stop" and choice.matched_stop is not None:
        return {"stop_reason": "stop_sequence", "stop_sequence": choice.matched_stop}
    return {"stop_reason": _STOP_REASONS[choice.finish_reason], "stop_sequence": None}


def _usage(completion: Completion) -> JsonObject:
    """Anthropic's `input_tokens` leaves out the cached ones."""
    return {
        "input_tokens": completion.prompt_tokens - completion.cached_tokens,
        "cache_read_input_tokens": completion.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": completion.completion_tokens,
    }
