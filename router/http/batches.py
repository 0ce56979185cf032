"""The routes about batches."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from fastapi import APIRouter, Query, Request, Response

from router import batches
from router.http.bodies import answer, read, service_of, takes
from router.http.parameters import Cursor, Limit, PathName, next_cursor
from router.http.sessions import streamed
from router.http.views import View
from sessions.errors import Invalid
from sessions.export import Export, Format, export
from sessions.session import Name
from sessions.store import batches as stored
from sessions.store import queues
from sessions.store.backend import Connection
from sessions.training.filters import Cause, Drops
from sessions.training.metrics import Metrics
from sessions.training.orders import MAX_WORLD_SIZE, BatchOrder, BatchRules

routes = APIRouter(tags=["batches"])


class BatchView(View):
    name: str
    queue: str
    version: int
    """The current version when it was cut."""
    created_at: float
    acknowledged: bool
    settings: BatchRules
    metrics: Metrics

    @classmethod
    def of(cls, batch: stored.Batch, **more: Any) -> Self:
        # Not validated, since that would copy each of what may be very many dropped groups.
        return cls.model_construct(  # type: ignore[return-value]  # pydantic's plugin does not know that it is Self
            name=batch.name,
            queue=batch.rules.queue,
            version=batch.version,
            created_at=batch.created_at,
            acknowledged=bool(batch.acknowledged),
            settings=batch.rules,
            metrics=batch.metrics,
            **more,
        )


@dataclass(slots=True)
class DroppedGroup:
    group_id: str
    prompt_id: str | None
    cause: Cause


class BatchDetail(BatchView):
    group_ids: list[str]
    prompt_ids: list[str | None]
    """Of the groups in `group_ids`."""
    dropped_groups: list[DroppedGroup]


class BatchPage(View):
    batches: list[BatchView]
    next_cursor: str | None


class Waiting(View):
    ready: int
    """How many ready groups are usable."""
    needed: int
    """How many the batch takes in all."""
    open: int
    dropped: Drops
    """The ready groups that it would drop, by cause."""


def _detail(db: Connection, batch: stored.Batch) -> Response:
    groups = stored.groups(db, stored.again(db, batch))
    return answer(
        BatchDetail.of(
            batch,
            group_ids=[id for id, _, cause in groups if not cause],
            prompt_ids=[prompt for _, prompt, cause in groups if not cause],
            dropped_groups=[DroppedGroup(id, prompt, cause) for id, prompt, cause in groups if cause],
        )
    )


@routes.put(
    "/batches/{name}", response_model=BatchDetail, responses={202: {"model": Waiting}}, openapi_extra=takes(BatchOrder)
)
async def cut_batch(request: Request, name: PathName) -> Response:
    service, order = service_of(request), await read(request, BatchOrder)
    found = await batches.pull(service, name, order, request.is_disconnected)
    if isinstance(found, batches.Shortfall):
        return answer(Waiting(ready=found.usable, needed=order.groups, open=found.open, dropped=found.drops), 202)
    return await service.database.read(_detail, found)


@routes.get("/batches/{name}", response_model=BatchDetail)
async def inspect_batch(request: Request, name: PathName) -> Response:
    service = service_of(request)
    return await service.database.read(_detail, await batches.settled(service, name))


@routes.get("/batches/{name}/samples", response_class=Response)
async def read_batch(
    request: Request,
    name: PathName,
    format: Format = "safetensors",
    rank: Annotated[int | None, Query(ge=0)] = None,
    world_size: Annotated[int | None, Query(ge=1, le=MAX_WORLD_SIZE)] = None,
) -> Response:
    if (rank is None) != (world_size is None) or (rank or 0) >= (world_size or 1):
        raise Invalid("Give both rank and world_size, with rank below world_size, or neither.", param="rank")
    service = service_of(request)
    batch = await batches.settled(service, name)

    def prepare(db: Connection) -> Export:
        return export(service.database, stored.samples(db, stored.again(db, batch), rank or 0, world_size or 1), format)

    return streamed(await service.database.read(prepare))


@routes.delete("/batches/{name}", status_code=204)
async def acknowledge_batch(request: Request, name: PathName) -> Response:
    await batches.acknowledge(service_of(request), name)
    return Response(status_code=204)


@routes.get("/batches", response_model=BatchPage)
async def list_batches(
    request: Request,
    queue: Name | None = None,
    order: Literal["oldest", "newest"] = "oldest",
    cursor: Cursor = "",
    limit: Limit = 100,
) -> Response:
    def page(db: Connection) -> Response:
        key = None if queue is None else queues.get(db, queue).key
        found = stored.page(db, key, int(cursor or 0), limit + 1, newest_first=order == "newest")
        views = [BatchView.of(batch) for batch in found[:limit]]
        return answer(BatchPage(batches=views, next_cursor=next_cursor(found, limit)))

    return await service_of(request).database.read(page)
