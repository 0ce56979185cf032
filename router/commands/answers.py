"""What the commands read of the router's answers, beyond what the client reads."""

from typing import Literal

from msgspec import Struct

from router.client.answers import Ending, EvalReport, QueueStatus
from sessions.messages import JsonObject
from sessions.session import State
from sessions.training.filters import Drops
from sessions.turns import BranchReason, FinishReason

OVERVIEW = "/ui/api/overview"
"""The dashboard's, so that it and `status` never disagree."""


class SessionSummary(Ending, frozen=True):
    group_id: str | None
    prompt_id: str | None
    settings: JsonObject
    components: dict[str, float] | None
    metadata: JsonObject
    turn_count: int
    created_at: float
    finished_at: float | None


class SessionPage(Struct):
    sessions: list[SessionSummary]
    next_cursor: str | None


class Function(Struct):
    name: str
    arguments: str


class ToolCall(Struct):
    id: str
    function: Function


class Message(Struct):
    role: str
    content: str | None
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = []
    tool_call_id: str = ""
    name: str = ""


class Turn(Struct):
    turn: int
    parent: int | None
    branch_reason: BranchReason | None
    tools: list[JsonObject] | None
    chat_template_kwargs: JsonObject | None
    messages: list[Message]
    reply: Message
    sampling: JsonObject
    finish_reason: FinishReason
    prompt_tokens: int
    context_tokens: int
    completion_tokens: int


class SessionDetail(SessionSummary, frozen=True):
    turns: list[Turn]


class EvalPage(Struct):
    evals: list[EvalReport]
    next_cursor: str | None


class Engine(Struct):
    id: str
    name: str
    state: str
    reason: str | None
    load: int
    version: int | None
    cache_hit_rate: float | None


class Finding(Struct):
    level: Literal["problem", "warning"]
    title: str
    advice: str
    queue: str | None


class Rules(Struct):
    groups: int


class Recent(Struct):
    groups: int
    dropped: Drops


class Queue(Struct):
    counts: QueueStatus
    rules: Rules | None
    last_cut_at: float | None
    recent: Recent


class Endings(Struct):
    ended: int
    failed: int
    failures: list[tuple[str, int]]


class Overview(Struct):
    model: str
    version: int
    paused: bool
    now: float
    findings: list[Finding]
    engines: list[Engine]
    sessions: dict[State, int]
    endings: Endings
    queues: list[Queue]
    more_queues: bool
