"""Say how a run is doing, and what is wrong with it. Exits with 1 if the router is unhealthy."""

import json

import msgspec
from pydantic import Field
from pydantic_settings import SettingsConfigDict

from router.client.answers import BatchPage
from router.commands import terminal
from router.commands.answers import OVERVIEW, EvalPage, Overview
from router.commands.remote import Failed, Remote, talk
from router.commands.status_screen import Status, screen
from router.options import RemoteOptions

_HEALTH_SECONDS = 10


class Options(RemoteOptions):
    model_config = SettingsConfigDict(env_prefix_target="all")

    as_json: bool = Field(False, alias="json")
    """Print one JSON object, with every metric."""


def run(options: Options) -> int:
    status = talk(options, _read)
    terminal.write([json.dumps(msgspec.to_builtins(status))] if options.as_json else screen(status))
    return 0 if status.healthy else 1


async def _read(remote: Remote, _: Options) -> Status:
    fault = await _fault(remote)
    status = Status(url=remote.url, healthy=fault is None, fault=str(fault) if fault else None)
    try:
        await _add_run(remote, status)
    except Failed:
        # With its store away, the fault is all that a router has to tell.
        if not fault or fault.code != "store_unavailable":
            raise
    return status


async def _fault(remote: Remote) -> Failed | None:
    try:
        await remote.get("/health", object, seconds=_HEALTH_SECONDS)
    except Failed as error:
        if error.code is None:
            raise
        return error
    return None


async def _add_run(remote: Remote, status: Status) -> None:
    status.run = await remote.get(OVERVIEW, Overview)
    for queue in status.run.queues:
        page = await remote.get("/batches", BatchPage, queue=queue.counts.name, order="newest", limit=1)
        status.latest_batches |= {batch.queue: batch for batch in page.batches}
    cursor: str | None = ""
    while cursor is not None:
        evals = await remote.get("/evals", EvalPage, cursor=cursor, limit=1000)
        cursor = evals.next_cursor
        for report in evals.evals:
            status.latest_eval = report
            if report.complete:
                status.latest_complete_eval = report
