"""What the pool knows of one engine. Its state follows from those facts, and is never set."""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Literal

from engines.errors import Unreachable
from engines.pool.weights import Weights
from engines.protocol import Engine, Limits, Piece, Status

State = Literal["healthy", "down", "behind", "draining", "misfit", "paused"]


@dataclass(frozen=True, slots=True)
class EngineInfo:
    id: str
    name: str
    state: State
    reason: str | None
    """The latest failure, for an engine that is not healthy."""
    load: int
    """This pool's requests in flight."""
    version: int | None
    cache_hit_rate: float | None
    """The share of prompt tokens that the engine found in its prefix cache."""


@dataclass(slots=True, eq=False)
class Member:
    id: str
    engine: Engine
    limits: Limits | None = None
    version: int | None = None
    reason: str | None = None
    answering: bool = False
    checked: bool = False
    """It has passed its check since it was last down."""
    misfit: bool = False
    paused: bool = False
    draining: bool = False
    suspect: bool = False
    """An update failed, so its weights are unknown whatever its label says."""
    superseded: bool = False
    """It has its launch weights, though a checkpoint was pushed."""
    owed_resume: bool = False
    """It was paused by this pool and should run again, but has not confirmed that it does."""
    misses: int = 0
    """Health checks in a row that it did not answer."""
    retry_at: float = 0.0
    """A failed check or catch-up is not tried again before this time."""
    replied: bool = False
    """It has sampled since the last health check, which makes the next one needless."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    evictions: int = 0
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held for each health check and each command, so that neither acts on what the other has made untrue."""
    look: asyncio.Event = field(default_factory=asyncio.Event)
    """Asks for a health check now."""
    _waits: set[asyncio.Timeout] = field(default_factory=set)

    def state(self, version: int) -> State:
        if self.draining:
            return "draining"
        if self.misfit:
            return "misfit"
        if not self.answering:
            return "down"
        if self.behind(version):
            return "behind"
        if self.paused:
            return "paused"
        return "healthy" if self.checked else "down"

    def behind(self, version: int) -> bool:
        return self.suspect or self.outdated(version)

    def outdated(self, version: int) -> bool:
        return self.superseded or (self.version or 0) < version

    def describe(self, version: int, load: int) -> EngineInfo:
        state = self.state(version)
        reason = None if state == "healthy" else self.reason
        hit_rate = self.cached_tokens / self.prompt_tokens if self.prompt_tokens else None
        return EngineInfo(self.id, self.engine.name, state, reason, load, self.version, hit_rate)

    def observe(self, status: Status, weights: Weights) -> None:
        self.version, self.paused = status.version, status.paused
        self.superseded = weights.supersede(labelled=status.labelled)

    def updated(self, version: int) -> None:
        """It is known to hold this version's weights."""
        self.version, self.suspect, self.superseded = version, False, False

    def lose(self, reason: str) -> None:
        """It may come back as another server, so it will be checked again."""
        self.answering = self.checked = self.misfit = False
        self.reason, self.retry_at = reason, 0

    def evict(self) -> None:
        """Make every request that is open on this engine fail as `Unreachable`, and so go elsewhere."""
        self.evictions += 1
        while self._waits:
            self._waits.pop().reschedule(0)

    async def next_piece(self, pieces: AsyncGenerator[Piece, None], evictions: int) -> Piece | None:
        """The next piece of a request that began after so many evictions, or None if it has been evicted since."""
        if evictions != self.evictions:
            return None
        try:
            async with asyncio.timeout(None) as wait:
                self._waits.add(wait)
                return await anext(pieces)
        except TimeoutError:
            return None
        except StopAsyncIteration:
            raise Unreachable(f"Engine {self.engine.name} ended a reply without finishing it") from None
        finally:
            self._waits.discard(wait)
