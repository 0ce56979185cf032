"""The pool, kept in step with the store. A pause is stored before it begins, and stays until its end is stored.

Only the process that holds the claim on updates changes an engine's weights, even to catch the engine up.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

import msgspec

from engines.errors import EngineError, NotReady, Unreachable
from engines.pool import Pool, Update, Weights
from router.engines import EMBEDDED, check_captures, embedded_engine, engine_id, sglang_engine
from router.model import Model
from router.options import ServeOptions
from router.problems import STOPPING
from sessions.errors import Conflict, Invalid, NotFound, Unavailable, Unusable
from sessions.store import fleet as store
from sessions.store.database import Database

logger = logging.getLogger(__name__)

_SYNC_SECONDS = 0.5
_CLAIM_SECONDS = 0.1


class Fleet:
    def __init__(self, options: ServeOptions, model: Model, database: Database) -> None:
        self._options = options
        self._model = model
        self._database = database
        self._version_seen = asyncio.Event()
        self._claim_lock = asyncio.Lock()
        self._weights_lock = asyncio.Lock()
        self._updating = self._claim_unreleased = self._stopping = False
        self._list_lock = asyncio.Lock()
        self._draining: dict[str, asyncio.Task[None]] = {}
        self._following: asyncio.Task[None] | None = None
        self._catching_up: asyncio.Task[None] | None = None
        self.pool = Pool(
            tokenizer=model.vocabulary.tokenizer,
            vocab_size=model.checkpoint.vocab_size,
            patience=options.engine_wait,
            check_interval=options.health_interval,
            on_version=lambda _: self._version_seen.set(),
        )
        self.pool.catches_up = False

    async def start(self, *, first: bool) -> None:
        """Only the first worker stores the flagged engines. A later one would bring back those removed since."""
        options = self._options
        check_captures(options, self._model)
        await self._sync_weights()
        known = await self._database.read(store.engines)
        flagged = {engine_id(url): url for url in options.engine}
        joins = [self._join_at_start(url, known=id in known) for id, url in flagged.items() if first or id in known]
        if not flagged:
            joins = [self._join_embedded()]
        for result in await asyncio.gather(*joins, return_exceptions=True):
            if isinstance(result, BaseException):
                raise Unusable(str(result)) if isinstance(result, EngineError) else result
        if first:
            await self._database.write(store.set_flagged, flagged)
        await self.sync()
        self._following, self._catching_up = asyncio.create_task(self._follow()), asyncio.create_task(self._catch_up())

    async def finish_updates(self) -> None:
        """Wait for the update that is under way, and begin no other. A catch-up is left to the next process."""
        self._stopping = True
        await _cancel(self._catching_up)
        async with self._claim_lock:
            pass

    async def close(self) -> None:
        await _cancel(self._following)
        await _cancel(self._catching_up)
        await self.pool.close()
        await asyncio.gather(*self._draining.values())

    async def sync(self) -> None:
        """Take over what other processes have stored. What this one is changing now is as fresh as can be."""
        async with self._weights_lock:
            if not self._updating:
                await self._sync_weights()
        if not self._list_lock.locked():
            await self._sync_list()

    async def add(self, url: str) -> str:
        id = engine_id(url)
        async with self._list_lock:
            if id in self._draining:
                raise Conflict("This engine is being drained. Add it again once it is gone.", code="engine_draining")
            if id not in self._ids():
                try:
                    await self._join(url)
                except Unreachable as error:
                    raise Invalid(str(error), code="engine_unreachable", param="url") from None
            await self._database.write(store.add_engine, id, url)
        return id

    async def remove(self, id: str) -> None:
        """Returns once the engine's turns have ended in this process."""
        await self._sync_list()
        async with self._list_lock:
            if id not in self._ids():
                raise NotFound("No such engine. GET /engines lists them.", code="engine_not_found")
            await self._database.write(store.remove_engine, id)
            draining = self._drain(id)
        await asyncio.shield(draining)

    async def pause(self) -> Update:
        return await asyncio.shield(self._update(self.pool.pause, pausing=True))

    async def resume(self, version: int) -> Update:
        return await asyncio.shield(self._update(lambda: self.pool.resume(version), version=version))

    async def load(self, model_path: str, version: int) -> Update:
        update = self._update(lambda: self.pool.load(model_path, version), version=version, pausing=True)
        return await asyncio.shield(update)

    async def _update(
        self, command: Callable[[], Awaitable[Update]], *, version: int | None = None, pausing: bool = False
    ) -> Update:
        async with self._claim():
            await self._sync_list()
            if version is not None and version < self.pool.version:
                raise Conflict(
                    f"Version {version} is lower than the current version, {self.pool.version}. Versions count pushes: "
                    "push an older checkpoint under a new version.",
                    code="version_outdated",
                    param="version",
                )
            if pausing:
                await self._database.write(store.begin_pause)
            update = await command()
            await self._save_weights()
            return update

    async def _save_weights(self) -> None:
        await self._database.write(store.save_weights, self._database.process, _stored(self.pool.weights))

    @asynccontextmanager
    async def _claim(self) -> AsyncIterator[None]:
        async with self._claim_lock:
            try:
                await self._take_claim()
                async with self._weights_lock:
                    await self._sync_weights()
                    self._updating = True
                yield
            finally:
                self._updating = False
                await self._release_claim()

    async def _take_claim(self) -> None:
        while not self._stopping:
            if await self._database.write(store.claim_updates, self._database.process):
                return
            await asyncio.sleep(_CLAIM_SECONDS)
        raise Unavailable(STOPPING.message, code=STOPPING.code)

    async def _release_claim(self) -> None:
        """A claim that cannot be released now is released as soon as the store is back."""
        self._claim_unreleased = True
        with suppress(Unavailable):
            await self._database.write(store.release_updates, self._database.process)
            self._claim_unreleased = False

    async def _catch_up(self) -> None:
        while True:
            await asyncio.sleep(min(_SYNC_SECONDS, self._options.health_interval))
            if self.pool.lagging or self._claim_unreleased:
                with suppress(Unavailable, Conflict):
                    async with self._claim():
                        await self.pool.catch_up(self._save_weights)

    async def _join(self, url: str) -> None:
        engine = sglang_engine(url, self._options, self._model)
        try:
            await self.pool.add(engine, id=engine_id(url))
        except EngineError:
            await engine.close()
            raise

    async def _join_at_start(self, url: str, *, known: bool) -> None:
        """An engine that has never answered is probably a mistake. One that served before may well come back."""
        try:
            await self._join(url)
        except Unreachable as error:
            if not known and not isinstance(error, NotReady):
                raise
            logger.warning("%s. It joins when it answers.", str(error).rstrip("."))

    async def _join_embedded(self) -> None:
        await self.pool.add(await embedded_engine(self._options, self._model), id=EMBEDDED)

    async def _follow(self) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._version_seen.wait(), _SYNC_SECONDS)
            self._version_seen.clear()
            with suppress(Unavailable):
                await self.sync()

    async def _sync_weights(self) -> None:
        weights = await self._database.read(store.weights)
        self.pool.adopt(_loaded(weights))
        if self.pool.version > weights.version:
            await self._database.write(store.raise_version, self.pool.version)

    async def _sync_list(self) -> None:
        async with self._list_lock:
            urls, present = await self._database.read(store.engines), self._ids()
            for id, url in urls.items():
                if id not in present:
                    self.pool.remember(sglang_engine(url, self._options, self._model), id=id)
            for id in present - urls.keys() - {EMBEDDED}:
                self._drain(id)

    def _drain(self, id: str) -> asyncio.Task[None]:
        if id not in self._draining:
            self._draining[id] = asyncio.create_task(self.pool.remove(id))
            self._draining[id].add_done_callback(lambda _: self._draining.pop(id))
        return self._draining[id]

    def _ids(self) -> set[str]:
        return {engine.id for engine in self.pool.describe()}


async def _cancel(task: asyncio.Task[None] | None) -> None:
    if task:
        task.cancel()
        await asyncio.wait([task])


def _loaded(stored: store.StoredWeights) -> Weights:
    held = msgspec.json.decode(stored.held, type=dict[str, str | None]) if stored.held else None
    return Weights(stored.version, stored.model_path, bool(stored.paused), held)


def _stored(weights: Weights) -> store.StoredWeights:
    held = None if weights.held is None else msgspec.json.encode(weights.held).decode()
    return store.StoredWeights(weights.version, weights.model_path, int(weights.paused), held)
