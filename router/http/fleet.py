"""The routes for engines and their weights."""

from dataclasses import asdict
from typing import Annotated

from fastapi import APIRouter, Request, Response
from pydantic import Field

from engines.errors import Faulty
from engines.pool import Pool, Update
from engines.pool.member import State
from router.http.bodies import answer, read, service_of, takes
from router.http.views import View
from router.options import Url
from sessions.errors import Conflict, Invalid, Unavailable
from sessions.session import Strict, Whole

routes = APIRouter(tags=["engines"])


class NewEngine(Strict):
    url: Annotated[Url, Field(max_length=2048)]


class Resume(Strict):
    version: Annotated[Whole, Field(ge=0)]
    """It counts pushes, and may not be lower than the current one."""


class Push(Resume):
    model_path: Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]
    """A checkpoint's folder, as the engines see it."""


class EngineView(View):
    id: str
    url: str
    state: State
    reason: str | None
    """Why it is not healthy."""
    load: int
    """Turns in flight from this router process."""
    version: int | None
    cache_hit_rate: float | None


class Engines(View):
    engines: list[EngineView]


class WeightsView(View):
    version: int
    paused: bool


class Failure(View):
    id: str
    error: str


class Updated(WeightsView):
    engines: list[str]
    """The IDs of the engines that did as told."""
    failed: list[Failure]
    """The others. They get no traffic until they have the current version."""


async def _fresh_pool(request: Request) -> Pool:
    service = service_of(request)
    await service.fleet.sync()
    return service.pool


def _engines(pool: Pool) -> list[EngineView]:
    return [EngineView(url=engine.name, **asdict(engine)) for engine in pool.describe()]


def _updated(pool: Pool, update: Update) -> Response:
    failed = [Failure(id=id, error=error) for id, error in update.failed.items()]
    return answer(Updated(version=pool.version, paused=pool.paused, engines=update.done, failed=failed))


@routes.get("/engines", response_model=Engines)
async def list_engines(request: Request) -> Response:
    return answer(Engines(engines=_engines(await _fresh_pool(request))))


@routes.post("/engines", response_model=EngineView, openapi_extra=takes(NewEngine))
async def add_engine(request: Request) -> Response:
    service = service_of(request)
    id = await service.fleet.add((await read(request, NewEngine)).url)
    return answer(next(engine for engine in _engines(service.pool) if engine.id == id))


@routes.delete("/engines/{engine_id}", status_code=204)
async def remove_engine(request: Request, engine_id: str) -> Response:
    await service_of(request).fleet.remove(engine_id)
    return Response(status_code=204)


@routes.get("/weights", response_model=WeightsView)
async def get_weights(request: Request) -> Response:
    pool = await _fresh_pool(request)
    return answer(WeightsView(version=pool.version, paused=pool.paused))


@routes.put("/weights", response_model=Updated, openapi_extra=takes(Push))
async def push_weights(request: Request) -> Response:
    service, push = service_of(request), await read(request, Push)
    update = await service.fleet.load(push.model_path, push.version)
    if update.done:
        return _updated(service.pool, update)
    if not update.failed:
        raise Unavailable("There is no engine to load the checkpoint. Add one with POST /engines.", code="no_engine")
    message = f"No engine loaded the checkpoint, so the version is still {service.pool.version}. "
    message += "; ".join(update.failed.values())
    if any(engine.state in ("healthy", "paused") for engine in service.pool.describe()):
        raise Invalid(message, code="checkpoint_refused", param="model_path")
    raise Faulty(message)


@routes.post("/weights/pause", response_model=Updated)
async def pause(request: Request) -> Response:
    service = service_of(request)
    return _updated(service.pool, await service.fleet.pause())


@routes.post("/weights/resume", response_model=Updated, openapi_extra=takes(Resume))
async def resume(request: Request) -> Response:
    service, version = service_of(request), (await read(request, Resume)).version
    update = await service.fleet.resume(version)
    if service.pool.version < version:
        raise Conflict("The engines are not paused. Call POST /weights/pause before the transfer.", code="not_paused")
    return _updated(service.pool, update)
