"""Sessions and turns as the API shows them."""

from typing import Any, Self

import msgspec
from pydantic import BaseModel, ConfigDict

from router.dialects.chat.answer import wire_message
from sessions.messages import JsonObject
from sessions.sampling import Sampling
from sessions.session import Session, Settings, State
from sessions.turns import BranchReason, FinishReason, Turn


class View(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class SamplingView(View):
    model_config = ConfigDict(extra="allow")

    temperature: float
    top_p: float
    top_k: int

    @classmethod
    def of(cls, sampling: Sampling) -> Self:
        """The three that the engine always gets, and any other that is not neutral."""
        fields = msgspec.to_builtins(sampling)
        return cls(**{name: value for name, value in fields.items() if name not in ("masks", "capped")})


class Member(View):
    session_id: str
    base_url: str


class Created(Member):
    sampling: SamplingView
    """How a turn is sampled whose request says nothing."""


class Finished(View):
    session_id: str
    state: State
    reward: float | None
    error: str | None
    """Why it failed."""

    @classmethod
    def of(cls, session: Session, **more: Any) -> Self:
        return cls(session_id=session.id, state=session.state, reward=session.reward, error=session.failure, **more)


class SessionView(Finished):
    group_id: str | None
    prompt_id: str | None
    settings: Settings
    components: dict[str, float] | None
    metadata: JsonObject
    turn_count: int
    created_at: float
    finished_at: float | None

    @classmethod
    def of(cls, session: Session, **more: Any) -> Self:
        return super().of(
            session,
            group_id=session.group_id,
            prompt_id=session.prompt_id,
            settings=session.settings,
            components=session.outcome and session.outcome.components,
            metadata=session.metadata,
            turn_count=session.turn_count,
            created_at=session.created_at,
            finished_at=session.finished_at,
            **more,
        )


class SessionPage(View):
    sessions: list[SessionView]
    next_cursor: str | None


class TurnView(View):
    turn: int
    parent: int | None
    branch_reason: BranchReason | None
    tools: list[JsonObject] | None
    """On a turn with no parent; its descendants share them, and `chat_template_kwargs`."""
    chat_template_kwargs: JsonObject | None
    messages: list[JsonObject]
    """The messages that this turn added before its reply."""
    reply: JsonObject
    sampling: SamplingView
    finish_reason: FinishReason
    prompt_tokens: int
    context_tokens: int
    """The part of the prompt that this turn added."""
    completion_tokens: int
    created_at: int

    @classmethod
    def of(cls, turn: Turn) -> Self:
        exchange, frame = turn.exchange, turn.exchange.frame
        return cls(
            turn=turn.number,
            parent=turn.parent,
            branch_reason=exchange.branch,
            tools=None if frame is None else msgspec.to_builtins(list(frame.tools)),
            chat_template_kwargs=None if frame is None else frame.template_kwargs,
            messages=[wire_message(message) for message in exchange.messages],
            reply=wire_message(exchange.reply),
            sampling=SamplingView.of(exchange.sampling),
            finish_reason=exchange.finish_reason,
            prompt_tokens=exchange.prompt_tokens,
            context_tokens=len(turn.context),
            completion_tokens=len(turn.sampled),
            created_at=exchange.call.created,
        )


class SessionDetail(SessionView):
    turns: list[TurnView]
