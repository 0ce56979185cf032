"""What a process does by the clock: it keeps time, fails idle sessions, and gives disk space back."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from itertools import count

from router.lifecycle import release
from router.service import Service
from sessions.errors import Unavailable
from sessions.store import sessions
from sessions.store.backend import Connection
from sessions.store.service import tick

logger = logging.getLogger(__name__)

_TICKS_PER_TIMEOUT = 20
_IDS_PER_WRITE = 500


async def keep_house(service: Service) -> None:
    timeout = service.options.idle_timeout
    interval = min(1, timeout / _TICKS_PER_TIMEOUT)
    ticks_per_sweep = min(30, max(1, int(timeout / _TICKS_PER_TIMEOUT / interval)))
    for ticks in count(1):
        await asyncio.sleep(interval)
        try:
            await _tick(service, 2 * interval)
            if ticks % ticks_per_sweep == 0:
                # A session's last activity was read off a clock that may have been a tick behind.
                await _sweep(service, timeout + 2 * interval)
            while await service.database.write(service.database.backend.reclaim):
                pass
        except Unavailable as error:
            logger.warning("%s", error)


async def _tick(service: Service, longest: float) -> None:
    outages = list(service.unnoted_outages)
    service.unnoted_outages.clear()
    try:
        await service.database.write(_note_and_tick, outages, longest)
    except Unavailable:
        service.unnoted_outages.update(outages)
        raise


def _note_and_tick(db: Connection, outages: Sequence[str], longest: float) -> None:
    for id in outages:
        sessions.note_call(db, id, "error")
    tick(db, longest)


async def _sweep(service: Service, timeout: float) -> None:
    database = service.database
    for ids in _in_slices(list(service.running)):
        await database.write(sessions.keep_active, ids)
    for ids in _in_slices(await database.read(sessions.idle, timeout)):
        if quiet := [id for id in ids if id not in service.running]:
            for session in await database.write(sessions.expire, quiet, timeout):
                release(service, session.id, sessions.closed(session.state))


def _in_slices(ids: list[str]) -> Iterator[list[str]]:
    return (ids[start : start + _IDS_PER_WRITE] for start in range(0, len(ids), _IDS_PER_WRITE))
