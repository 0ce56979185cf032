"""The one request and the one kind of answer that every dialect translates."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from msgspec import Struct

from router.problems import Problem
from sessions.messages import Demands, Frame, Message
from sessions.replies.reader import Delta
from sessions.sampling import Asked
from sessions.turns import CallKey, FinishReason


@dataclass(slots=True, kw_only=True)
class ChatRequest:
    messages: tuple[Message, ...]
    sampling: Asked
    frame: Frame = field(default_factory=Frame)
    demands: Demands = field(default_factory=Demands)
    instructions: str | None = None
    """A system message that goes first, and that a later request which names this one as `previous` replaces."""
    previous: str | None = None
    """The ID of the call whose conversation `messages` continue."""
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    stop_tokens: tuple[int, ...] = ()
    choices: int = 1
    top_logprobs: int | None = None
    """Report logprobs, with this many alternatives for each token."""
    stream: bool = False


class Logprob(Struct, omit_defaults=True, gc=False):
    token: str
    logprob: float
    bytes: tuple[int, ...]
    top_logprobs: "list[Logprob] | None" = None


@dataclass(slots=True)
class Step:
    """What one choice gained. The deltas of a choice's steps add up to its message."""

    choice: int
    deltas: list[Delta]
    logprobs: list[Logprob] | None = None


@dataclass(slots=True, kw_only=True)
class Choice:
    message: Message
    finish_reason: FinishReason
    matched_stop: str | None
    completion_tokens: int
    logprobs: list[Logprob] | None


@dataclass(slots=True, kw_only=True)
class Completion:
    call: CallKey
    choices: list[Choice]
    prompt_tokens: int
    cached_tokens: int

    @property
    def completion_tokens(self) -> int:
        return sum(choice.completion_tokens for choice in self.choices)


class Translation(Protocol):
    """One request in some dialect, and the bytes of its answer. A stream is `begin`, steps, then `end` or `fail`."""

    request: ChatRequest

    def reply(self, completion: Completion) -> bytes: ...

    def begin(self, call: CallKey, prompt_tokens: int) -> bytes: ...

    def step(self, step: Step) -> bytes: ...

    def heartbeat(self) -> bytes:
        """An event that says nothing, but that clients count as a sign of life."""

    def end(self, completion: Completion) -> bytes: ...

    def fail(self, problem: Problem) -> bytes: ...


@dataclass(frozen=True, slots=True)
class Dialect:
    translate: Callable[[bytes, str], Translation]
    """Read a body, for the model of the given name. Raises `Invalid`."""
    error_body: Callable[[Problem], bytes]
    failed_streams: frozenset[str] = frozenset()
    """The codes of the refusals that Codex gets as a stream that fails, not as an HTTP error, if it asks for one."""
