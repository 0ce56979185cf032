"""One request, from start to finish. It ends in one whole reply or in an error, after a bounded number of setbacks."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
from tokenizers import Tokenizer

from engines.errors import EngineError, Faulty, Overloaded, Rejected, Spoiled, Unreachable
from engines.pool.draft import Draft
from engines.pool.member import Member
from engines.pool.updates import UpdatableFleet
from engines.pool.weights import Weights
from engines.protocol import Limits, Piece, Request

logger = logging.getLogger(__name__)

_MAX_SETBACKS = 8
_RETRY_SECONDS = 0.25


@dataclass(slots=True)
class _Setbacks:
    """What has gone wrong for a request since it last gained a token."""

    count: int = 0
    faulty: dict[str, Faulty] = field(default_factory=dict)
    full: set[str] = field(default_factory=set)
    waited: float = 0.0
    admitted: bool = False
    """It has been at an engine, so it is not turned away from a full queue."""


class Pool(UpdatableFleet):
    def __init__(
        self,
        *,
        tokenizer: Tokenizer,
        vocab_size: int,
        patience: float = 120,
        max_waiting: int = 16_384,
        check_interval: float = 2,
        on_version: Callable[[int], None] | None = None,
    ) -> None:
        """
        `patience` is how many seconds a request waits for an engine, pauses aside. `on_version` is called when an
        engine shows a version above the current one.
        """
        super().__init__(check_interval=check_interval, on_version=on_version)
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._patience = patience
        self._max_waiting = max_waiting
        self.waiting = 0
        """Requests that are held now."""

    async def generate(
        self, request: Request, *, session: str, group: str | None = None
    ) -> AsyncGenerator[Piece, None]:
        """Sample one whole reply. Raises `Rejected`, `Overloaded`, `Faulty` or `Unreachable`."""
        draft = Draft(self._admit(request), self._tokenizer)
        setbacks = _Setbacks()
        while True:
            rest, had = draft.rest(), draft.length
            if had and self.limits and len(rest.tokens) > self.limits.prompt_length:
                yield draft.end_early()
                return
            id = self._placement.acquire(session, group, setbacks.full.union(setbacks.faulty))
            member = self._members[id or await self._wait(session, group, setbacks)]
            asked, evictions = self.weights, member.evictions
            rest.cache_salt = str(asked.version)
            if member.limits:
                # The engine may have joined, with a shorter context, after the request was made.
                room = member.limits.context_length - len(rest.tokens)
                rest.max_new_tokens = max(min(rest.max_new_tokens, room), 1)
            pieces = member.engine.generate(rest)
            error = last = None
            try:
                while not (last or draft.cut) and (piece := await member.next_piece(pieces, evictions)):
                    if not self._is_current(member, piece, asked):
                        break
                    if not draft.length:
                        member.prompt_tokens += len(rest.tokens)
                        member.cached_tokens += piece.cached_tokens
                    if (ready := draft.take(piece)) and ready.finish:
                        last = ready
                    elif ready:
                        yield ready
            except (Faulty, Overloaded, Unreachable) as caught:
                error = caught
            finally:
                self._release(member)
                await pieces.aclose()
            if last:
                last.continued = setbacks.admitted
                yield last
                return
            draft.cut = True
            if draft.length > had:
                setbacks = _Setbacks(faulty=setbacks.faulty)
            self._note(setbacks, member, error)

    async def first_limits(self) -> Limits:
        """The limits, once an engine has answered. It waits as a request does."""
        setbacks = _Setbacks()
        while self.limits is None:
            await self._wait_for_change(setbacks)
        return self.limits

    def forget(self, session: str) -> None:
        """The session has ended, and needs its engine no longer."""
        self._placement.forget(session)

    def _admit(self, request: Request) -> Request:
        """A copy that no engine can choke on: SGLang dies of an ID outside its vocabulary."""
        size = self._vocab_size
        if not len(request.tokens) or request.max_new_tokens < 1:
            raise Rejected("A request needs a prompt, and room for at least one token")
        # Read as unsigned, a negative ID is too large, so one pass finds both kinds.
        ids = request.tokens.view(np.uint32)
        if ids.item(ids.argmax()) >= size:
            raise Rejected(f"The prompt has a token ID outside the vocabulary of {size}")
        for token in (*request.stop_tokens, *(request.logit_bias or ())):
            if not 0 <= token < size:
                raise Rejected(f"Token ID {token}, a stop token or in logit_bias, is outside the vocabulary of {size}")
        return replace(request, top_k=min(request.top_k, size), top_logprobs=min(request.top_logprobs, size))

    def _is_current(self, member: Member, piece: Piece, asked: Weights) -> bool:
        """Learn the engine's version from a piece, and say whether the piece is as new as was asked for."""
        if not len(piece.versions):
            return True
        oldest, newest = piece.versions.item(0), piece.versions.item(-1)
        if oldest < asked.version or asked.supersede(labelled=piece.labelled):
            # It has restarted unnoticed.
            member.version, member.checked = oldest, False
            member.look.set()
            self._refresh()
            return False
        member.replied = True
        if newest > (member.version or 0):
            member.version = newest
            self._see(newest)
            self._refresh()
        return True

    def _release(self, member: Member) -> None:
        self._placement.release(member.id)
        if member.draining and not self._placement.load[member.id]:
            self._refresh()

    def _note(self, setbacks: _Setbacks, member: Member, error: EngineError | None) -> None:
        """Record why an attempt fell short, and raise if it was the last."""
        setbacks.admitted = True
        if isinstance(error, Spoiled):
            raise error
        if isinstance(error, Overloaded):
            setbacks.full.add(member.id)
            return
        if isinstance(error, Faulty):
            logger.warning("%s", error)
            setbacks.faulty[member.id] = error
        elif isinstance(error, Unreachable) and member.answering:
            member.lose(str(error))
            member.look.set()
            self._refresh()
        setbacks.count += 1
        if setbacks.count >= _MAX_SETBACKS:
            raise error or Faulty(
                f"A reply was cut {_MAX_SETBACKS} times in a row, last by engine {member.engine.name}"
            )

    async def _wait(self, session: str, group: str | None, setbacks: _Setbacks) -> str:
        """Hold a request until an engine is acquired for it."""
        if self.waiting >= self._max_waiting and not setbacks.admitted:
            raise Overloaded(f"{self.waiting} requests are already waiting for an engine")
        self.waiting += 1
        try:
            while True:
                await self._wait_for_change(setbacks)
                if id := self._placement.acquire(session, group, setbacks.faulty):
                    return id
        finally:
            self.waiting -= 1

    async def _wait_for_change(self, setbacks: _Setbacks) -> None:
        others = [state for id, state in self._states.items() if id not in setbacks.faulty]
        if self._closed:
            raise Overloaded("The router is shutting down")
        if self.paused or ("paused" in others and not setbacks.full):
            setbacks.waited = 0
            await self._changed.wait()
            return
        if setbacks.faulty and "healthy" not in others:
            raise next(reversed(setbacks.faulty.values()))
        left = self._patience - setbacks.waited
        if left <= 0:
            cause = "had room" if setbacks.full else "been usable"
            raise Overloaded(f"No engine has {cause} for {self._patience:g} seconds")
        start = time.monotonic()
        with suppress(TimeoutError):
            # Nothing tells when an engine's queue has room again, so it is asked, less and less often.
            async with asyncio.timeout(min(left, _RETRY_SECONDS + setbacks.waited / 4) if setbacks.full else left):
                await self._changed.wait()
        setbacks.waited += time.monotonic() - start
        setbacks.full.clear()
