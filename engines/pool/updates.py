"""Changing the fleet's weights. An engine takes a version's label only if it is known to hold those weights."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace

from engines.errors import Damaged, EngineError, Faulty, Outdated, Unreachable
from engines.pool.fleet import Fleet
from engines.pool.member import Member
from engines.pool.weights import Update, Weights


class UpdatableFleet(Fleet):
    """Updates run one at a time, and each runs to its end even if its caller is cancelled."""

    def __init__(self, *, check_interval: float, on_version: Callable[[int], None] | None) -> None:
        super().__init__(check_interval=check_interval, on_version=on_version)
        self._update_lock = asyncio.Lock()

    async def pause(self) -> Update:
        """Hold new requests, and return once every engine that answers is quiet."""
        return await self._alone(self._pause)

    async def resume(self, version: int) -> Update:
        """End a pause in which the weights of `version` were sent to the engines. Without a pause, none is labelled."""
        return await self._alone(lambda: self._resume(version))

    async def load(self, model_path: str, version: int) -> Update:
        """Pause, have every engine load the checkpoint, and resume. If none can, the version and the pause stay.

        A truncated or mismatched checkpoint kills SGLang. So one engine loads it before the others may.
        """
        return await self._alone(lambda: self._load(model_path, version))

    async def close(self) -> None:
        async with self._update_lock:
            await super().close()

    async def _alone(self, update: Callable[[], Awaitable[Update]]) -> Update:
        async def run() -> Update:
            async with self._update_lock:
                return await update()

        return await asyncio.shield(run())

    async def _pause(self) -> Update:
        earlier = self.weights.held if self.paused else None
        self._set(replace(self.weights, paused=True, held=earlier))
        held: dict[str, str | None] = {}

        async def stop(member: Member) -> None:
            was_paused = (await member.engine.status()).paused
            member.paused, member.owed_resume = True, False
            mark = await member.engine.pause()
            if earlier is None or (was_paused and (member.id, mark) in earlier.items()):
                held[member.id] = mark

        update = await self._command(self._fit(), stop)
        for member in self._among(update.failed):
            # It may still be sampling, from weights that are about to be overwritten.
            member.evict()
        self._set(replace(self.weights, paused=True, held=held))
        return update

    async def _resume(self, version: int) -> Update:
        self._refuse_lower(version)
        if not self.paused:
            return self._standing(version)
        held = self.weights.held or {}
        model_path = self.weights.model_path if version == self.version else None

        async def label(member: Member) -> None:
            was_suspect, member.suspect = member.suspect, True
            status = await member.engine.status()
            member.observe(status, self.weights)
            # A server that is starting looks paused too, so it must also be the run that the pause stopped.
            if not status.paused or (member.id, await member.engine.pause()) not in held.items():
                member.suspect = was_suspect
                raise Faulty(f"Engine {member.engine.name} did not stay paused throughout, so its weights are unknown")
            if model_path is not None and (was_suspect or member.outdated(version)):
                # A repeated version may end a pause in which nothing was sent.
                await member.engine.load(model_path, version)
            else:
                await member.engine.label(version)
            member.updated(version)

        update = await self._command(self._fit(), label)
        return await self._go_on(Weights(version, model_path), update)

    async def _load(self, model_path: str, version: int) -> Update:
        self._refuse_lower(version)
        before = self.weights
        stopped = await self._pause()

        harmed: list[str] = []

        async def load(member: Member) -> None:
            try:
                await member.engine.load(model_path, version)
            except (Damaged, Unreachable):
                member.suspect = True
                harmed.append(member.engine.name)
                raise
            member.updated(version)

        update, untried = Update([], stopped.failed), self._among(stopped.done)
        while untried and (update.done or not harmed):
            count = len(untried) if update.done else 1
            loaded, untried = await self._command(untried[:count], load), untried[count:]
            update = Update(update.done + loaded.done, update.failed | loaded.failed)
        for member in untried:
            update.failed[member.id] = f"Engine {member.engine.name} was spared a checkpoint that broke {harmed[0]}"
        if update.done:
            for member in self._among(update.failed):
                member.suspect = True
            return await self._go_on(Weights(version, model_path), update)
        if before.paused:
            return update
        return await self._go_on(replace(self.weights, paused=False, held=None), update)

    async def _go_on(self, weights: Weights, update: Update) -> Update:
        """Let the engines run again. One whose weights are unknown stays paused, which every process can see."""

        async def resume(member: Member) -> None:
            await member.engine.resume()
            member.paused = member.owed_resume = False

        self._set(replace(self.weights, version=weights.version, model_path=weights.model_path))
        for member in self._fit():
            member.owed_resume = member.paused and not member.suspect
            if member.behind(self.version):
                member.evict()
        resumed = await self._command([each for each in self._fit() if each.owed_resume], resume)
        self._set(replace(self.weights, paused=False, held=None))
        self._look_at_all()
        return Update([id for id in update.done if id not in resumed.failed], resumed.failed | update.failed)

    def _standing(self, version: int) -> Update:
        """The answer to a resume that is repeated, or that comes without a pause."""
        update = Update()
        for member in self._fit():
            if member.behind(version):
                update.failed[member.id] = f"Engine {member.engine.name} was not paused for version {version}"
            else:
                update.done.append(member.id)
        return update

    async def _command(self, members: list[Member], command: Callable[[Member], Awaitable[None]]) -> Update:
        failed: dict[str, str] = {}

        async def run(member: Member) -> None:
            async with member.lock:
                try:
                    if self._members.get(member.id) is not member:
                        raise Unreachable(f"Engine {member.engine.name} has been removed")
                    await command(member)
                except EngineError as error:
                    failed[member.id] = member.reason = str(error)
                    if isinstance(error, Unreachable):
                        member.lose(str(error))
                self._refresh()

        await asyncio.gather(*map(run, members))
        return Update([member.id for member in members if member.id not in failed], failed)

    def _fit(self) -> list[Member]:
        return [member for member in self._members.values() if not member.misfit]

    def _among(self, ids: Iterable[str]) -> list[Member]:
        return [self._members[id] for id in ids if id in self._members]

    def _refuse_lower(self, version: int) -> None:
        if version < self.version:
            raise Outdated(f"Version {version} is lower than the current version, {self.version}")
