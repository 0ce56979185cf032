"""A completion as Responses gives it, whole or in events. A stream's last event repeats the items that it sent."""

from itertools import count

import msgspec
from msgspec.json import encode

from router.dialects.blocks import Block, BlockStream, blocks_of
from router.dialects.events import left_open, named_event
from router.dialects.protocol import Choice, Completion, Logprob, Step
from router.dialects.reading import decode
from router.dialects.responses.items import item_id
from router.dialects.responses.request import ID_PREFIX, ResponsesBody, to_request
from router.problems import Problem
from sessions.errors import ContextOverflow
from sessions.messages import JsonObject
from sessions.turns import CallKey

_decoder = msgspec.json.Decoder(ResponsesBody)

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENTS = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


class ResponsesTranslation(BlockStream):
    def __init__(self, data: bytes, model: str) -> None:
        super().__init__()
        body = decode(_decoder, data)
        self.request = to_request(body)
        self._settings = {
            "model": model,
            "instructions": body.instructions,
            "previous_response_id": body.previous_response_id,
            "tools": body.tools or [],
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "max_output_tokens": body.max_output_tokens,
        }
        self._numbers = count()
        self._unsent_logprobs: list[Logprob] = []
        self._cut_block: Block | None = None

    def reply(self, completion: Completion) -> bytes:
        [choice] = completion.choices
        self._call, self._blocks = completion.call, blocks_of(choice.message)
        self._note_cut(choice)
        if _says_nothing(choice):
            self._blocks.append(Block("text"))
        self._give_to_last_message(choice.logprobs or [])
        return encode(self._finished(completion))

    def begin(self, call: CallKey, prompt_tokens: int) -> bytes:
        self._call = call
        return self._event("response.created", response=self._response("in_progress")) + self.heartbeat()

    def step(self, step: Step) -> bytes:
        if step.logprobs:
            self._unsent_logprobs += step.logprobs
        return super().step(step)

    def heartbeat(self) -> bytes:
        return self._event("response.in_progress", response=self._response("in_progress"))

    def end(self, completion: Completion) -> bytes:
        [choice] = completion.choices
        self._note_cut(choice)
        events = self._open(Block("text")) if _says_nothing(choice) else b""
        self._give_to_last_message(self._unsent_logprobs)
        events += self._close()
        response = self._finished(completion)
        return events + self._event(f"response.{response['status']}", response=response)

    def fail(self, problem: Problem) -> bytes:
        """OpenAI's SDK raises on the first event's `error`, and Codex reads the second."""
        error = {"code": problem.code, "message": problem.message, "param": problem.param}
        # Codex retries a failed response unless it knows the code.
        code = "server_error" if problem.status >= 500 else "invalid_prompt"
        cause = error if problem.code == ContextOverflow.code else error | {"code": code}
        raised = self._event("error", **error, error=error | {"type": problem.type})
        return raised + self._event("response.failed", response=self._response("failed") | {"error": cause})

    def _opening(self, index: int, block: Block) -> bytes:
        place, item = self._place(index, block), self._item(index, block) | {"status": "in_progress"}
        self._delta_start = left_open(named_event(f"{_EVENTS[block.kind]}.delta", **place))
        if block.call:
            return self._event("response.output_item.added", output_index=index, item=item)
        added = self._event("response.output_item.added", output_index=index, item=item | {"content": []})
        return added + self._event("response.content_part.added", **place, part=_part(block))

    def _delta(self, text: str) -> bytes:
        logprobs = b'"logprobs":[],' if self._open_kind == "text" else b""
        if logprobs and self._unsent_logprobs:
            logprobs = b'"logprobs":%b,' % encode(self._unsent_logprobs)
            self._give_to_last_message(self._unsent_logprobs)
            self._unsent_logprobs = []
        fields = (self._delta_start, logprobs, next(self._numbers), encode(text))
        return b'%b%b"sequence_number":%d,"delta":%b}\n\n' % fields

    def _closing(self, index: int, block: Block) -> bytes:
        name, place = f"{_EVENTS[block.kind]}.done", self._place(index, block)
        if block.call:
            events = self._event(name, **place, arguments=block.text)
        else:
            logprobs = {"logprobs": block.logprobs} if block.kind == "text" else {}
            events = self._event(name, **place, **logprobs, text=block.text)
            events += self._event("response.content_part.done", **place, part=_part(block))
        return events + self._event("response.output_item.done", output_index=index, item=self._item(index, block))

    def _event(self, name: str, **fields: object) -> bytes:
        return named_event(name, sequence_number=next(self._numbers), **fields)

    def _note_cut(self, choice: Choice) -> None:
        """A call is reported only when it is whole, so it is never the block that was cut."""
        if choice.finish_reason == "length" and self._blocks and not self._blocks[-1].call:
            self._cut_block = self._blocks[-1]

    def _give_to_last_message(self, logprobs: list[Logprob]) -> None:
        """Only a message has a place for logprobs."""
        if logprobs and (block := next((each for each in reversed(self._blocks) if each.kind == "text"), None)):
            block.logprobs += logprobs

    def _id(self, index: int, block: Block) -> str:
        return item_id(_ID_PREFIXES[block.kind], self._call.id, index)

    def _place(self, index: int, block: Block) -> JsonObject:
        place: JsonObject = {"item_id": self._id(index, block), "output_index": index}
        return place if block.call else place | {"content_index": 0}

    def _item(self, index: int, block: Block) -> JsonObject:
        status = "incomplete" if block is self._cut_block else "completed"
        item: JsonObject = {"id": self._id(index, block), "status": status}
        if call := block.call:
            return item | {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": block.text}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        return item | {"type": "message", "role": "assistant", "content": [_part(block)]}

    def _response(self, status: str) -> JsonObject:
        return {
            "id": ID_PREFIX + self._call.id,
            "object": "response",
            "created_at": self._call.created,
            "status": status,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **self._settings,
        }

    def _finished(self, completion: Completion) -> JsonObject:
        cut = completion.choices[0].finish_reason == "length"
        return self._response("incomplete" if cut else "completed") | {
            "output": [self._item(index, block) for index, block in enumerate(self._blocks)],
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "usage": _usage(completion),
        }


def _says_nothing(choice: Choice) -> bool:
    """Such a reply gets an empty message, or a client that drops reasoning would have nothing of it to echo."""
    return not (choice.message.content or choice.message.tool_calls)


def _part(block: Block) -> JsonObject:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": block.logprobs}


def _usage(completion: Completion) -> JsonObject:
    return {
        "input_tokens": completion.prompt_tokens,
        "input_tokens_details": {"cached_tokens": completion.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": completion.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": completion.prompt_tokens + completion.completion_tokens,
    }
