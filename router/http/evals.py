"""The routes about evals."""

from typing import Annotated, Self

from fastapi import APIRouter, Query, Request, Response

from router import evals
from router.http.bodies import answer, read, service_of, takes
from router.http.parameters import Cursor, Limit, PathName, next_cursor
from router.http.views import View
from sessions.store import evals as stored
from sessions.training.metrics import Metrics
from sessions.training.orders import MAX_TIMEOUT, EvalOrder

routes = APIRouter(tags=["evals"])


class EvalView(View):
    name: str
    complete: bool
    """All its groups have finished, or it was closed. Its metrics will not change."""
    step: int
    finished: int
    expected: int
    open: int
    """Groups with a session that has not ended."""
    closed: bool
    deleted: bool
    max_reward: float
    created_at: float
    metrics: Metrics

    @classmethod
    def of(cls, report: evals.Report) -> Self:
        return cls(**report.eval._asdict(), complete=report.eval.complete, metrics=report.metrics)


class EvalPage(View):
    evals: list[EvalView]
    next_cursor: str | None


@routes.put("/evals/{name}", response_model=EvalView, openapi_extra=takes(EvalOrder))
async def open_eval(request: Request, name: PathName) -> Response:
    service = service_of(request)
    await service.database.write(stored.create, name, await read(request, EvalOrder))
    return answer(EvalView.of(await evals.report(service, name)))


@routes.get("/evals/{name}", response_model=EvalView)
async def inspect_eval(
    request: Request, name: PathName, timeout: Annotated[float, Query(ge=0, le=MAX_TIMEOUT)] = 0
) -> Response:
    return answer(EvalView.of(await evals.wait(service_of(request), name, timeout, request.is_disconnected)))


@routes.post("/evals/{name}/close", response_model=EvalView)
async def close_eval(request: Request, name: PathName) -> Response:
    return answer(EvalView.of(await evals.close(service_of(request), name)))


@routes.delete("/evals/{name}", status_code=204)
async def delete_eval(request: Request, name: PathName) -> Response:
    await evals.delete(service_of(request), name)
    return Response(status_code=204)


@routes.get("/evals", response_model=EvalPage)
async def list_evals(request: Request, cursor: Cursor = "", limit: Limit = 100) -> Response:
    service = service_of(request)
    found = await service.database.read(stored.page, int(cursor or 0), limit + 1)
    views = [EvalView.of(await evals.report(service, each.name)) for each in found[:limit]]
    return answer(EvalPage(evals=views, next_cursor=next_cursor(found, limit)))
