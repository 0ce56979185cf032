"""A turn holds only its own new context and its reply, and never changes once it is stored."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from sessions.messages import Frame, Message
from sessions.sampling import Sampling

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
TopLogprobs = list[list[tuple[int, float]]]
FinishReason = Literal["stop", "length", "tool_calls"]
BranchReason = Literal[
    "repeated",
    "reply_changed",
    "reply_dropped",
    "reasoning_stripped",
    "tools_changed",
    "template_kwargs_changed",
    "messages_changed",
    "new_conversation",
]


class CallKey(Struct, frozen=True, omit_defaults=True, gc=False):
    """The request that a turn answered. The choices of one request share it."""

    id: str
    body_hash: str
    created: int
    idempotency_key: str | None = None


class Exchange(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A turn in words."""

    call: CallKey
    frame: Frame | None = None
    """On a turn with no parent; its descendants share it."""
    messages: tuple[Message, ...]
    reply: Message
    sampling: Sampling
    finish_reason: FinishReason
    matched_stop: str | None = None
    branch: BranchReason | None = None
    has_instructions: bool = False
    """The conversation's first message was given as instructions, which a request that names this turn replaces."""
    prompt_tokens: int
    cached_tokens: int = 0
    top_logprobs: TopLogprobs | None = None


@dataclass(slots=True, kw_only=True, eq=False)
class Turn:
    number: int = -1
    """Its place in the order in which the session's turns were stored."""
    parent: int | None
    exchange: Exchange
    context: Ints
    sampled: Ints
    logprobs: Floats


@dataclass(slots=True, kw_only=True)
class Trace:
    """What only a trainer needs of a turn. It goes to the store and is not kept in memory."""

    versions: Ints
    mask_sizes: Ints | None = None
    mask_ids: Ints | None = None
    routed_experts: Ints | None = None
    """One row for each position from the parent's last token up to, and without, this turn's last."""
    indexer_topk: Ints | None = None
