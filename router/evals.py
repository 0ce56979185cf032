"""Waiting for an eval and reporting it. A complete eval's metrics are worked out once."""

from typing import NamedTuple

from router.bell import Gone
from router.housekeeping import free_soon
from router.service import Service
from sessions.store import evals, queues
from sessions.store.backend import Connection
from sessions.store.evals import Eval
from sessions.training.metrics import Metrics


class Report(NamedTuple):
    eval: Eval
    metrics: Metrics


async def wait(service: Service, name: str, timeout: float, gone: Gone) -> Report:
    async for _ in service.bell.chances(timeout, gone):
        if (await service.database.read(evals.get, name)).complete:
            break
    return await report(service, name)


async def report(service: Service, name: str) -> Report:
    found, metrics = await service.database.read(_report, name)
    if found.complete and found.final_metrics is None:
        await service.database.write(evals.keep, found.key, metrics)
    return Report(found, metrics)


def _report(db: Connection, name: str) -> Report:
    found = evals.get(db, name)
    return Report(found, evals.metrics(db, found))


async def close(service: Service, name: str) -> Report:
    await service.database.write(evals.close, name)
    service.bell.ring()
    return await report(service, name)


async def delete(service: Service, name: str) -> None:
    found = (await close(service, name)).eval
    # If it is not closed, another request has deleted it and opened the name again.
    if found.closed:
        await service.database.write(queues.delete, found.key)
        await free_soon(service)
