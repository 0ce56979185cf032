"""The route that Prometheus scrapes."""

import asyncio

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from router import metrics
from router.http.bodies import service_of
from sessions.errors import Unavailable
from sessions.store import queues

routes = APIRouter(tags=["operations"])

_MOST_QUEUES = 1000


@routes.get("/metrics", response_class=Response)
async def read_metrics(request: Request) -> Response:
    service = service_of(request)
    try:
        found = await service.database.read(queues.page, 0, _MOST_QUEUES)
    except Unavailable:
        # The rest matters most just when the store is down.
        found = []
    page = metrics.shared_page(service.pool, found) + await asyncio.to_thread(metrics.counted_page)
    return Response(page, media_type=CONTENT_TYPE_LATEST)
