"""Waiting for a batch, and letting go of it. A waiting request holds nothing, so any process can take its place."""

import time
from typing import NamedTuple

from router.bell import Gone
from router.housekeeping import free_soon, rested
from router.service import Service
from sessions.errors import Conflict
from sessions.store import batches, cuts, queues
from sessions.store.backend import Connection
from sessions.store.batches import Batch
from sessions.training.filters import Drops, sort_out
from sessions.training.orders import BatchOrder, BatchRules


class Shortfall(NamedTuple):
    usable: int
    open: int
    drops: Drops


async def pull(service: Service, name: str, order: BatchOrder, gone: Gone) -> Batch | Shortfall:
    database, rules, start = service.database, order.rules, time.monotonic()
    async for _ in service.bell.chances(order.timeout, gone):
        while found := await database.read(_look, name, rules, service.pool.version):
            if isinstance(found, cuts.Plan):
                await database.write(cuts.commit, name, found, time.monotonic() - start)
            elif found.settled:
                return found
            else:
                await _settle(service, found)
    return await database.read(_shortfall, rules, service.pool.version)


def _look(db: Connection, name: str, rules: BatchRules, version: int) -> Batch | cuts.Plan | None:
    """The batch itself, or an unsettled one that is in its way, or a plan for it, or None if it must wait."""
    if batch := batches.find(db, name):
        batches.check_unacknowledged(batch)
        _check_same(batch, rules)
        return batch
    queue = queues.get(db, rules.queue)
    return batches.unsettled(db, queue.key) or cuts.plan(db, queue, rules, queues.current_version(db, version))


def _check_same(batch: Batch, rules: BatchRules) -> None:
    if other := [f"{field} {value!r}" for field, value in batch.rules if value != getattr(rules, field)]:
        raise Conflict(
            f"The batch {batch.name!r} was cut with {', '.join(other)}. Repeat its settings, or use a new name.",
            code="batch_exists",
        )


def _shortfall(db: Connection, rules: BatchRules, version: int) -> Shortfall:
    queue = queues.get(db, rules.queue)
    usable, drops = sort_out(queues.census(db, queue.key), rules, queues.current_version(db, version))
    return Shortfall(usable, queue.open, drops)


async def _settle(service: Service, batch: Batch) -> None:
    while await rested(service, lambda: service.database.write(cuts.settle, batch.queue)):
        pass


async def settled(service: Service, name: str) -> Batch:
    while not (batch := await service.database.read(batches.get, name)).settled:
        await _settle(service, batch)
    return batch


async def acknowledge(service: Service, name: str) -> None:
    await service.database.write(batches.acknowledge, (await settled(service, name)).key)
    await free_soon(service)


async def reset(service: Service, queue: str) -> None:
    await service.database.write(queues.reset, queue)
    await free_soon(service)
