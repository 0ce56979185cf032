"""The routes that a trainer or a harness calls about sessions."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse

from router import lifecycle
from router.http.asgi import idempotency_key
from router.http.bodies import answer, read, service_of, takes
from router.http.parameters import Cursor, Limit, next_cursor
from router.http.views import Created, Finished, SamplingView, SessionDetail, SessionPage, SessionView, TurnView
from sessions.export import Export, Format, export
from sessions.session import ID_PREFIX, Outcome, Settings, State
from sessions.store import samples, sessions, turns
from sessions.store.backend import Connection

routes = APIRouter(tags=["sessions"])


def base_url(request: Request, session_id: str) -> str:
    host = request.headers.get("host") or "{}:{}".format(*request.scope["server"])
    return f"{service_of(request).options.public_url or f'http://{host}'}/sessions/{session_id}/v1"


def streamed(samples: Export) -> Response:
    """A read that fails half-way drops the connection, so it never looks complete."""
    headers = {} if samples.size is None else {"content-length": str(samples.size)}
    return StreamingResponse(samples.chunks, headers=headers, media_type=samples.media_type)


@routes.post("/sessions", response_model=Created, openapi_extra=takes(Settings))
async def create_session(request: Request) -> Response:
    settings, key = await read(request, Settings), idempotency_key(dict(request.scope["headers"]))
    session, sampling = await lifecycle.create(service_of(request), settings, key)
    return answer(
        Created(session_id=session.id, base_url=base_url(request, session.id), sampling=SamplingView.of(sampling))
    )


@routes.post("/sessions/{session_id}/finish", response_model=Finished, openapi_extra=takes(Outcome))
async def finish_session(request: Request, session_id: str) -> Response:
    return answer(Finished.of(await lifecycle.finish(service_of(request), session_id, await read(request, Outcome))))


@routes.get("/sessions/{session_id}/samples", response_class=Response)
async def read_samples(request: Request, session_id: str, format: Format = "safetensors") -> Response:
    database = service_of(request).database
    return streamed(export(database, await database.read(samples.of_session, session_id), format))


@routes.delete("/sessions/{session_id}", status_code=204)
async def delete_session(request: Request, session_id: str) -> Response:
    await lifecycle.delete(service_of(request), session_id)
    return Response(status_code=204)


@routes.get("/sessions/{session_id}", response_model=SessionDetail)
async def inspect_session(request: Request, session_id: str) -> Response:
    def detail(db: Connection) -> Response:
        session = sessions.get(db, session_id)
        return answer(SessionDetail.of(session, turns=[TurnView.of(turn) for turn in turns.load(db, session)]))

    return await service_of(request).database.read(detail)


@routes.get("/sessions", response_model=SessionPage)
async def list_sessions(
    request: Request,
    state: State | Literal[""] = "",
    id_prefix: Annotated[str, Query(pattern=rf"^({ID_PREFIX}[0-9a-f]*)?$")] = "",
    cursor: Cursor = "",
    limit: Limit = 100,
) -> Response:
    def page(db: Connection) -> Response:
        found = sessions.page(db, state or None, int(cursor or 0), limit + 1, id_prefix)
        views = [SessionView.of(session) for session in found[:limit]]
        return answer(SessionPage(sessions=views, next_cursor=next_cursor(found, limit)))

    return await service_of(request).database.read(page)
