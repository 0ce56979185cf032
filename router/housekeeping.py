"""What a process does by the clock: it keeps time, lets go of idle and ended sessions, and gives disk space back."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import count

from router import metrics
from router.lifecycle import note_rollout, release
from router.service import Service
from sessions.errors import Unavailable
from sessions.session import ID_PREFIX
from sessions.store import cuts, freeing, processes, receipts, sessions
from sessions.store.backend import Backend, Connection
from sessions.store.service import tick
from sessions.store.statements import slices

logger = logging.getLogger(__name__)

_TICKS_PER_TIMEOUT = 20
_IDS_PER_WRITE = 64
_IDS_PER_READ = 512
_TICKS_PER_CACHE_CHECK = 10
_TIDY_EVERY = 1.0
_PATIENCE = 0.25
_LONGEST_REST = 0.01


async def keep_house(service: Service) -> None:
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(_keep_time(service))
        tasks.create_task(_keep_tidy(service))


async def _keep_time(service: Service) -> None:
    timeout = service.options.idle_timeout
    interval = min(1, timeout / _TICKS_PER_TIMEOUT)
    ticks_per_sweep = min(30, max(1, int(timeout / _TICKS_PER_TIMEOUT / interval)))
    for ticks in count(1):
        await asyncio.sleep(interval)
        metrics.calls_in_flight.set(sum(map(len, service.running.values())))
        metrics.calls_held.set(service.pool.waiting)
        try:
            if await _tick(service, 2 * interval) > 1:
                cached = () if ticks % _TICKS_PER_CACHE_CHECK else service.cache.ids()
                await _release_ended(service, [id for id in {*service.running, *cached} if id.startswith(ID_PREFIX)])
            if ticks % ticks_per_sweep == 0:
                # A session's last activity was read off a clock that may have been a tick behind.
                await _sweep(service, timeout + 2 * interval)
        except Unavailable as error:
            logger.warning("%s", error)


async def _tick(service: Service, longest: float) -> int:
    """Gives the number of processes that use the store."""
    outages = list(service.unnoted_outages)
    service.unnoted_outages.clear()
    try:
        return await service.database.write(_note_and_tick, outages, longest)
    except Unavailable:
        service.unnoted_outages.update(outages)
        raise


def _note_and_tick(db: Connection, outages: Sequence[str], longest: float) -> int:
    for id in outages:
        sessions.note_call(db, id, "error")
    tick(db, longest)
    return len(processes.roll_call(db))


async def _release_ended(service: Service, ids: Sequence[str]) -> None:
    """Let go of those that another process has finished or deleted."""
    for some in slices(ids, _IDS_PER_READ):
        for id, state in (await service.database.read(sessions.ended, some)).items():
            release(service, id, sessions.closed(state) if state else sessions.unknown())


async def _sweep(service: Service, timeout: float) -> None:
    database = service.database
    for ids in slices(list(service.running), _IDS_PER_WRITE):
        await database.write(sessions.keep_active, ids)
    for ids in slices(await database.read(sessions.idle, timeout), _IDS_PER_WRITE):
        if quiet := [id for id in ids if id not in service.running]:
            for session in await database.write(sessions.expire, quiet, timeout):
                note_rollout(session)
                release(service, session.id, sessions.closed(session.state))


async def free_soon(service: Service) -> None:
    """Spend a moment on sessions that were just let go of, so that a few are gone by the time of the answer."""
    deadline = time.monotonic() + _PATIENCE
    with suppress(Unavailable):
        while time.monotonic() < deadline and await rested(service, partial(_free_groups, service)):
            pass


async def _keep_tidy(service: Service) -> None:
    while True:
        await asyncio.sleep(_TIDY_EVERY)
        try:
            while await rested(service, partial(_tidy, service)):
                pass
        except Unavailable as error:
            logger.warning("%s", error)


async def rested(service: Service, step: Callable[[], Awaitable[bool]]) -> bool:
    """Take a step, then leave the writer to the turns, if there are any. True if there may be more to do."""
    start = time.monotonic()
    more = await step()
    if more and service.running:
        await asyncio.sleep(min(time.monotonic() - start, _LONGEST_REST))
    return more


async def _tidy(service: Service) -> bool:
    return await _free_groups(service) or await service.database.write(_tidy_store, service.database.backend)


async def _free_groups(service: Service) -> bool:
    were_open = await service.database.write(freeing.free_groups)
    for id in were_open or ():
        release(service, id, sessions.unknown())
    return were_open is not None


def _tidy_store(db: Connection, backend: Backend) -> bool:
    return cuts.settle(db) or freeing.free_turns(db) or receipts.discard_old(db) or backend.reclaim(db)
