"""From a request to the tokens of its prompt. Stored tokens are reused, and only the rest is rendered."""

import asyncio
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from engines.protocol import Limits
from router.dialects.protocol import ChatRequest
from router.model import Model
from sessions.errors import ContextOverflow, Invalid
from sessions.freeform import flaw
from sessions.meaning import without_billing_line
from sessions.messages import Demands, Frame, Message
from sessions.reasoning import match_as_template
from sessions.replies.grammar import reply_grammar
from sessions.session import Settings
from sessions.tree import Draft, Tree
from sessions.turns import Ints, Turn

# Less than this many bytes take about as long to tokenize as to hand to a thread and back a few times.
_INLINE_BYTES = 32_000
_BYTES_PER_MESSAGE = 70


@dataclass(frozen=True, slots=True)
class Window:
    context_length: int
    longest_prompt: int

    @classmethod
    def of(cls, limits: Limits, settings: Settings) -> "Window":
        length = min(limits.context_length, settings.max_seq_len or limits.context_length)
        return cls(length, min(limits.prompt_length, length - 1))

    def room_after(self, prompt_length: int) -> int:
        if prompt_length > self.longest_prompt:
            raise ContextOverflow(prompt_length, self.longest_prompt, self.context_length)
        return self.context_length - prompt_length


def named_turn(tree: Tree, call_id: str) -> Turn | None:
    return next((turn for turn in reversed(tree.turns.values()) if turn.exchange.call.id == call_id), None)


def conversation(tree: Tree, request: ChatRequest) -> tuple[Message, ...]:
    messages = request.messages
    if request.previous is not None:
        turn = named_turn(tree, request.previous)
        if turn is None:
            raise Invalid(
                "previous_response_id names no response of this session.",
                code="previous_response_not_found",
                param="previous_response_id",
            )
        messages = (*tree.history(turn)[turn.exchange.has_instructions :], *messages)
    if request.instructions is not None:
        messages = (Message("system", request.instructions), *messages)
    if not messages:
        raise Invalid("The request has no messages.", param="messages")
    return without_billing_line(messages)


def place(model: Model, settings: Settings, tree: Tree, frame: Frame, messages: tuple[Message, ...]) -> Draft:
    if settings.chat_template_kwargs:
        frame = Frame(frame.tools, settings.chat_template_kwargs | frame.template_kwargs)
    if settings.earlier_reasoning == "template":
        _check_frame(frame)
        return match_as_template(tree, frame, messages, model.renderer.dropped_reasoning)
    return tree.match(frame, messages)


def grammar_for(model: Model, frame: Frame, demands: Demands, prompt: Ints) -> str | None:
    if found := flaw(demands.json_schema):
        raise Invalid(f"The schema of response_format {found}.", param="response_format")
    return reply_grammar(model.reply_format, model.vocabulary, frame=frame, demands=demands, prompt=prompt)


def stop_tokens_for(model: Model, demands: Demands) -> tuple[int, ...]:
    """A grammar holds back only EOS until its form is complete. The template's other stop tokens are text to it."""
    forced = demands.tool_choice == "required" or demands.json_schema is not None
    return model.checkpoint.stop_tokens if forced else model.renderer.stop_tokens


async def render(model: Model, draft: Draft, messages: tuple[Message, ...], window: Window | None) -> Ints:
    """The tokens that the draft adds to its path."""
    if window is not None:
        # Text that cannot possibly fit is refused without being tokenized.
        window.room_after(sum(map(_characters, draft.messages)) // model.longest_token)
    if _is_small(draft):
        return _render(model, draft, messages)
    return await asyncio.to_thread(_render, model, draft, messages)


def _characters(message: Message) -> int:
    return len(message.content) + sum(len(call.arguments) for call in message.tool_calls)


def _is_small(draft: Draft) -> bool:
    """Any field of a message can be long, and so can the frame, which a branch's first prompt spells out."""
    if not draft.path and len(draft.frame.tools) >= 8:
        return False
    try:
        size = len(msgspec.json.encode(draft.messages if draft.path else (draft.frame, draft.messages)))
    except RecursionError:
        return False
    return size + _BYTES_PER_MESSAGE * len(draft.messages) < _INLINE_BYTES


def _render(model: Model, draft: Draft, messages: tuple[Message, ...]) -> Ints:
    if not draft.path:
        _check_frame(draft.frame)
        return model.renderer.opening(draft.frame, draft.messages)
    *history, echo = messages[: len(messages) - len(draft.messages)]
    # The echo may have lost the reply's reasoning, but its call IDs are the ones that the results name.
    history.append(replace(draft.path[-1].exchange.reply, tool_calls=echo.tool_calls))
    # The branch's own frame, which may list the same tools in another order.
    frame = draft.path[0].exchange.frame or draft.frame
    return model.renderer.continuation(frame, history, draft.path[-1].sampled, draft.messages)


def _check_frame(frame: Frame) -> None:
    if found := flaw(frame.template_kwargs):
        raise Invalid(f"chat_template_kwargs {found}.", param="chat_template_kwargs")
    for tool in frame.tools:
        if found := flaw(tool.parameters):
            raise Invalid(f"The schema of the tool `{tool.name[:64]}` {found}.", param="tools")
