"""The routes about queues."""

from typing import Annotated, Self

from fastapi import APIRouter, Query, Request, Response
from pydantic import ConfigDict

from router import batches
from router.http.bodies import answer, service_of
from router.http.parameters import Cursor, Limit, PathName, next_cursor
from router.http.views import View
from sessions.store import queues
from sessions.store.backend import Connection
from sessions.store.batches import latest
from sessions.training.filters import Drops, sort_out
from sessions.training.orders import Filter

routes = APIRouter(tags=["queues"])


class FilterQuery(Filter):
    model_config = ConfigDict(strict=False)


class QueueView(View):
    name: str
    open: int
    """Groups with a session that has not ended."""
    ready: int
    """Groups that wait for a batch."""
    usable: int
    """Those of the ready groups that a batch would take."""
    unusable: Drops
    """The rest of them, by cause."""
    trained: int
    """Groups that batches have taken."""
    dropped: Drops
    """Groups that batches have dropped, by cause."""
    batches: int
    episodes: int
    version: int
    """The current version."""

    @classmethod
    def of(cls, db: Connection, queue: queues.Queue, version: int, asked: Filter | None = None) -> Self:
        """Groups are judged as the latest batch judged them, but for what is `asked`."""
        rules = batch.rules if (batch := latest(db, queue.key)) else Filter()
        rules = rules.model_copy(update=asked.model_dump(exclude_unset=True) if asked else None)
        version = queues.current_version(db, version)
        usable, unusable = sort_out(queues.census(db, queue.key), rules, version)
        return cls(**queue._asdict(), usable=usable, unusable=unusable, batches=queue.cuts, version=version)


class QueuePage(View):
    queues: list[QueueView]
    next_cursor: str | None


@routes.get("/queues/{name}", response_model=QueueView)
async def inspect_queue(request: Request, name: PathName, asked: Annotated[FilterQuery, Query()]) -> Response:
    service = service_of(request)
    # FastAPI passes each default as if it had been given.
    given = Filter(**asked.model_dump(include=set(request.query_params)))
    version = service.pool.version
    return answer(await service.database.read(lambda db: QueueView.of(db, queues.get(db, name), version, given)))


@routes.delete("/queues/{name}", status_code=204)
async def reset_queue(request: Request, name: PathName) -> Response:
    await batches.reset(service_of(request), name)
    return Response(status_code=204)


@routes.get("/queues", response_model=QueuePage)
async def list_queues(request: Request, cursor: Cursor = "", limit: Limit = 100) -> Response:
    service = service_of(request)

    def page(db: Connection, version: int) -> Response:
        found = queues.page(db, int(cursor or 0), limit + 1)
        views = [QueueView.of(db, queue, version) for queue in found[:limit]]
        return answer(QueuePage(queues=views, next_cursor=next_cursor(found, limit)))

    return await service.database.read(page, service.pool.version)
