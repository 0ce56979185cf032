"""The engines and their health. Only an engine that is checked, running and on the current version is offered work."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

from engines.errors import EngineError, Misfit, NotReady, Unreachable
from engines.pool.member import EngineInfo, Member, State
from engines.pool.placement import Placement
from engines.pool.weights import Weights
from engines.protocol import Engine, Limits

logger = logging.getLogger(__name__)

_MISSES_TO_EVICT = 3
_INTERVALS_TO_RETRY = 10


class Fleet:
    def __init__(self, *, check_interval: float, on_version: Callable[[int], None] | None) -> None:
        self.weights = Weights()
        self.limits: Limits | None = None
        """The smallest over the engines. It keeps its last value when none is left."""
        self.catches_up = True
        """Whether engines that are behind are caught up unasked. Processes that share them take turns instead."""
        self._interval = check_interval
        self._on_version = on_version
        self._members: dict[str, Member] = {}
        self._states: dict[str, State] = {}
        self._watchers: dict[str, asyncio.Task[None]] = {}
        self._placement = Placement()
        self._changed = asyncio.Event()
        self._closed = False

    @property
    def version(self) -> int:
        return self.weights.version

    @property
    def paused(self) -> bool:
        return self.weights.paused

    @property
    def holding(self) -> bool:
        """New requests would wait now."""
        return self.paused or "healthy" not in self._states.values()

    @property
    def usable(self) -> bool:
        """An engine is healthy, or requests wait only for the end of a pause."""
        return self.paused or any(state in ("healthy", "paused") for state in self._states.values())

    @property
    def lagging(self) -> bool:
        """`catch_up` has something to do."""
        return not self.paused and (any(map(self._lags, self._members.values())) or self._held() != self.weights.held)

    async def catch_up(self, save: Callable[[], Awaitable[None]]) -> None:
        """Load the current checkpoint into the engines that are behind, and let them run.

        `save` stores the weights, so that the next process knows an engine that this one left paused.
        """

        async def catch_up(member: Member) -> None:
            await self._check(member, catch_up=True)
            await self._check(member, catch_up=False)

        if self.lagging:
            members = list(filter(self._lags, self._members.values()))
            self._set(replace(self.weights, held=self._held(*members)))
            await save()
            await asyncio.gather(*map(catch_up, members))
            self._set(replace(self.weights, held=self._held()))
            await save()

    def _lags(self, member: Member) -> bool:
        state = member.state(self.version)
        behind = state == "behind" or (state == "paused" and self._is_held(member))
        return behind and self.weights.model_path is not None and time.monotonic() >= member.retry_at

    def _is_held(self, member: Member) -> bool:
        return member.id in (self.weights.held or ())

    def _held(self, *joining: Member) -> dict[str, str | None] | None:
        """The engines whose catch-up has begun, and that are not yet healthy."""
        earlier = [each for each in self._members.values() if self._is_held(each)]
        return {each.id: None for each in (*earlier, *joining) if each.state(self.version) != "healthy"} or None

    def describe(self) -> list[EngineInfo]:
        return [member.describe(self.version, self._placement.load[id]) for id, member in self._members.items()]

    def adopt(self, weights: Weights) -> None:
        """Take over what another process, or an earlier run, has stored. No engine is told anything."""
        if weights.version < self.version:
            weights = replace(weights, version=self.version, model_path=self.weights.model_path)
        if weights != self.weights:
            for member in self._members.values():
                member.owed_resume &= not weights.paused
            self._set(weights)
            self._look_at_all()

    async def add(self, engine: Engine, *, id: str) -> None:
        """Check the engine and use it. After `Misfit` or `Unreachable` it is still the caller's to close."""
        member = Member(id, engine, limits=await engine.check(), answering=True, checked=True)
        status = await engine.status()
        member.observe(status, self.weights)
        self._enrol(member)
        self._see(status.version)
        if member.behind(self.version):
            member.look.set()

    def remember(self, engine: Engine, *, id: str) -> None:
        """Add an engine that may be down or paused now. It is checked when it answers."""
        member = Member(id, engine, reason="It has not answered yet")
        member.look.set()
        self._enrol(member)

    async def remove(self, id: str) -> None:
        """Give the engine no more work, wait for what it has, and close it. An unknown ID is a `KeyError`."""
        member = self._members[id]
        member.draining = True
        self._refresh()
        while self._placement.load[id] and not self._closed:
            await self._changed.wait()
        async with member.lock:
            if self._members.get(id) is member:
                await self._dismiss(member)

    async def close(self) -> None:
        self._closed = True
        for member in self._members.values():
            member.evict()
        await asyncio.gather(*map(self._dismiss, list(self._members.values())))
        self._refresh()

    def _enrol(self, member: Member) -> None:
        if member.id in self._members:
            raise ValueError(f"There is already an engine with the ID {member.id}")
        self._members[member.id] = member
        self._watchers[member.id] = asyncio.create_task(self._watch(member))
        self._refresh()

    async def _dismiss(self, member: Member) -> None:
        if self._members.pop(member.id, None):
            watcher = self._watchers.pop(member.id)
            watcher.cancel()
            self._refresh()
            await asyncio.wait([watcher])
            await member.engine.close()

    def _set(self, weights: Weights) -> None:
        self.weights = weights
        self._refresh()

    def _see(self, version: int) -> None:
        """An engine has this version. If it is new, someone updated the engine directly."""
        if version > self.version:
            self._set(replace(self.weights, version=version, model_path=None))
            self._look_at_all()
            if self._on_version:
                self._on_version(version)

    def _look_at_all(self) -> None:
        for member in self._members.values():
            member.retry_at = 0
            member.look.set()

    def _refresh(self) -> None:
        """Work out everything that follows from the members and the weights, and wake whoever waits for a change."""
        states = {id: member.state(self.version) for id, member in self._members.items()}
        for id, state in states.items():
            if state != self._states.get(id, state):
                info = self._members[id].describe(self.version, 0)
                level = logging.WARNING if info.reason else logging.INFO
                logger.log(level, "Engine %s is now %s. %s", info.name, state, info.reason or "")
        self._states = states
        self._placement.use(id for id, state in states.items() if state == "healthy" and not self.paused)
        serving = (self._members[id] for id, state in states.items() if state not in ("misfit", "draining"))
        if limits := [member.limits for member in serving if member.limits]:
            self.limits = Limits(
                min(each.context_length for each in limits),
                min(each.prompt_length for each in limits),
                min(each.mask_size for each in limits),
            )
        self._changed.set()
        self._changed = asyncio.Event()

    async def _watch(self, member: Member) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._interval):
                    await member.look.wait()
            needless = member.replied and not member.look.is_set() and self._states[member.id] == "healthy"
            member.replied = False
            if not needless:
                await self._check(member, catch_up=self.catches_up)

    async def _check(self, member: Member, *, catch_up: bool) -> None:
        async with member.lock:
            if self._members.get(member.id) is not member:
                return
            member.look.clear()
            before = member.state(self.version), member.limits
            try:
                await self._examine(member, catch_up)
            except Exception:
                logger.exception("The health check of engine %s broke", member.engine.name)
                member.lose("Its health check broke; see the log")
            if before != (member.state(self.version), member.limits) or before[0] != self._states.get(member.id):
                self._refresh()

    async def _examine(self, member: Member, catch_up: bool) -> None:
        try:
            if member.owed_resume and not self.paused:
                await member.engine.resume()
                member.owed_resume = False
            status = await member.engine.status()
            if not member.answering:
                member.reason = None
            member.answering, member.misses = True, 0
            member.observe(status, self.weights)
            if time.monotonic() >= member.retry_at:
                await self._restore(member, catch_up)
        except Unreachable as error:
            member.lose(str(error))
            member.misses += 1
            if member.misses >= _MISSES_TO_EVICT:
                member.evict()
        except EngineError as error:
            member.misfit |= isinstance(error, Misfit)
            member.reason = str(error)
            member.retry_at = time.monotonic() + _INTERVALS_TO_RETRY * self._interval

    async def _restore(self, member: Member, catch_up: bool) -> None:
        """Take an engine that answers as far towards healthy as it can go."""
        waits_unchecked = member.paused and member.limits and not member.misfit and not member.behind(self.version)
        if not member.checked and not waits_unchecked:
            try:
                member.limits, member.checked = await member.engine.check(), True
            except NotReady as error:
                member.limits, member.paused = error.limits, True
            member.misfit = False
        if self.paused:
            return
        if member.checked:
            self._see(member.version or 0)
        model_path = None if member.draining else self.weights.model_path
        if model_path is None and not member.paused:
            # A failed update left it paused, so someone has restarted or mended it since.
            member.suspect = False
        if catch_up and member.paused and self._is_held(member):
            # An earlier catch-up was cut short.
            member.suspect = True
        if member.behind(self.version):
            if member.paused:
                member.evict()
            if catch_up and model_path is not None:
                await self._reload(member, model_path, self.version)

    async def _reload(self, member: Member, model_path: str, version: int) -> None:
        member.suspect = True
        self._refresh()
        await member.engine.pause()
        member.paused = True
        member.evict()
        await member.engine.load(model_path, version)
        member.updated(version)
        member.owed_resume = True
        member.look.set()
