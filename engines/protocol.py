"""What every engine is asked, and what it answers. A piece holds only tokens whose data is complete."""

from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
Finish = Literal["stop", "length", "abort"]


@dataclass(slots=True, kw_only=True)
class Request:
    tokens: Ints
    max_new_tokens: int
    temperature: float
    """Below 1e-6 the draw is greedy."""
    top_p: float
    """Measured on the whole distribution, then intersected with `top_k` and `min_p`."""
    top_k: int
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    stop: tuple[str, ...] = ()
    """The reply ends with the token that completes one of these in its text, special tokens spelled out."""
    stop_tokens: tuple[int, ...] = ()
    """The reply ends with one of these, which is kept."""
    grammar: str | None = None
    """An xgrammar structural tag, as JSON, which the whole reply must satisfy."""
    masks: bool = False
    """Report each token's sampling mask, and its logprob over that mask. Needs a finite `top_k`."""
    top_logprobs: int = 0
    experts_from: int | None = None
    """Report the routed experts of every position from this one on."""
    indexer_from: int | None = None
    """Report the indexer's top-k of every position from this one on."""
    adapter: str | None = None
    cache_salt: str = ""
    stream: bool = False
    """Yield tokens as they are sampled. Otherwise there is one piece."""


@dataclass(slots=True, kw_only=True)
class Piece:
    """The tokens sampled since the piece before. The last piece has `finish`, and may have no tokens."""

    tokens: Ints
    logprobs: Floats
    """Log-softmax of logits / temperature: over the mask if masks were asked for, else over the vocabulary."""
    versions: Ints
    mask_sizes: Ints | None = None
    mask_ids: Ints | None = None
    top_logprobs: list[list[tuple[int, float]]] | None = None
    """For each token, the likeliest (ID, logprob) pairs."""
    experts: Ints | None = None
    """On the last piece: [prompt + reply - 1 - experts_from, layers, k]."""
    indexer: Ints | None = None
    """On the last piece: [prompt + reply - 1 - indexer_from, indexer layers, k]."""
    cached_tokens: int = 0
    labelled: bool = True
    """As in `Status`, when the reply began. Only an engine that can restart unnoticed reports it."""
    finish: Finish | None = None
    continued: bool = False
    """On the pool's last piece: the reply took more than one attempt."""


@dataclass(frozen=True, slots=True)
class Limits:
    context_length: int
    """The longest prompt plus reply that the engine completes."""
    prompt_length: int
    """The longest prompt that it takes."""
    mask_size: int


@dataclass(frozen=True, slots=True)
class Status:
    version: int
    paused: bool
    labelled: bool = True
    """False for launch weights that nobody gave a version. They count as version 0."""


class Engine(Protocol):
    name: str

    async def check(self) -> Limits:
        """Make sure that the engine gives exact samples for the model. Raises `Misfit` or `Unreachable`."""

    async def status(self) -> Status:
        """Answer at once, also while paused. Raises `Unreachable`."""

    def generate(self, request: Request) -> AsyncGenerator[Piece, None]:
        """Sample a reply. Closing the generator, or cancelling its task, aborts the work at the engine."""

    async def pause(self) -> str | None:
        """Return once nothing is being computed. Open requests wait, and lose their KV cache. May be repeated.

        An engine in another process returns a mark that differs after it has restarted.
        """

    async def load(self, model_path: str, version: int) -> None:
        """While paused: read a checkpoint's weights, drop every KV cache, and take the version."""

    async def label(self, version: int) -> None:
        """While paused: drop every KV cache and take the version, for weights that arrived another way."""

    async def resume(self) -> None: ...

    async def close(self) -> None: ...
