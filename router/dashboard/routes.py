"""The dashboard's own reads. Each is built and encoded off the event loop.

They name a session by its row's key, since its ID is a secret and a view's address gets shared.
"""

import time
from collections.abc import Callable
from typing import Annotated

import msgspec
from fastapi import APIRouter, Path, Query, Request, Response
from pydantic import BaseModel, Field, FiniteFloat

from router.dashboard import branches
from router.dashboard.findings import findings
from router.dashboard.overview import Stored
from router.http.bodies import service_of
from router.http.views import SessionView
from router.logs import short_id
from sessions.session import Name, Session, State
from sessions.store import browsing, groups
from sessions.store.backend import Connection

routes = APIRouter(prefix="/ui/api", include_in_schema=False)

Key = Annotated[int, Path(ge=0, lt=2**63)]
Count = Annotated[int, Field(ge=0, lt=2**63)]

_SESSIONS_PER_PAGE = 50
_BATCHES_PER_PAGE = 500
_MASK_IDS = 64

_encode = msgspec.json.Encoder(enc_hook=lambda view: msgspec.Raw(view.model_dump_json())).encode


class SessionQuery(BaseModel):
    state: State | None = None
    min_reward: FiniteFloat | None = None
    max_reward: FiniteFloat | None = None
    queue: Name | None = None
    group: Name | None = None
    id_prefix: Name | None = None
    up_to: Count | None = None
    order: browsing.Order = "newest"
    offset: Count = 0


async def _read(request: Request, query: Callable[[Connection], object]) -> Response:
    body = await service_of(request).database.read(lambda db: _encode(query(db)))
    return Response(body, headers={"cache-control": "no-store"}, media_type="application/json")


@routes.get("/overview")
async def overview(request: Request) -> Response:
    service = service_of(request)
    engines, version, paused = service.pool.describe(), service.pool.version, service.pool.paused

    def query(db: Connection) -> object:
        stored = Stored.of(db, version)
        found = findings(engines, stored, paused=paused, disk_full=service.database.backend.nearly_full())
        run = {"model": service.options.model, "version": version, "paused": paused, "now": time.time()}
        return {**run, "engines": engines, "findings": found, **dict(stored)}

    return await _read(request, query)


@routes.get("/queues/{queue}/batches")
async def batch_metrics(request: Request, queue: Key, after: Count = 0) -> Response:
    def query(db: Connection) -> object:
        rows = browsing.batch_metrics(db, queue, after, _BATCHES_PER_PAGE)
        return [{"key": key, "name": name, "metrics": msgspec.Raw(metrics)} for key, name, metrics in rows]

    return await _read(request, query)


@routes.get("/sessions")
async def find_sessions(request: Request, asked: Annotated[SessionQuery, Query()]) -> Response:
    def query(db: Connection) -> object:
        wanted = browsing.Search(**asked.model_dump(exclude={"offset"}))
        found = browsing.search(db, wanted, asked.offset, _SESSIONS_PER_PAGE + 1)
        return {
            "sessions": [_row(db, session) for session in found[:_SESSIONS_PER_PAGE]],
            "previous": max(asked.offset - _SESSIONS_PER_PAGE, 0) if asked.offset else None,
            "next": asked.offset + _SESSIONS_PER_PAGE if len(found) > _SESSIONS_PER_PAGE else None,
            "up_to": asked.up_to or browsing.newest_key(db),
            "counts": browsing.count_by_state(db),
        }

    return await _read(request, query)


def _row(db: Connection, session: Session) -> object:
    return {
        "key": session.key,
        "short_id": short_id(session.id),
        "state": session.state,
        "evaluation": session.settings.evaluation,
        "reward": session.reward,
        "error": session.failure and session.failure[: browsing.FAILURE_LENGTH],
        "last_reply": branches.last_reply(db, session),
        "prompt_id": session.prompt_id,
        "turn_count": session.turn_count,
        "created_at": session.created_at,
        "finished_at": session.finished_at,
    }


@routes.get("/sessions/{key}")
async def show_session(request: Request, key: Key) -> Response:
    def query(db: Connection) -> object:
        session = browsing.with_key(db, key)
        return {
            "short_id": short_id(session.id),
            "session": SessionView.of(session),
            "group": groups.get(db, session.group_id)._asdict() if session.group_id else None,
            "tree": branches.tree(db, key),
        }

    return await _read(request, query)


@routes.get("/sessions/{key}/turns/{turn}/branch")
async def show_branch(request: Request, key: Key, turn: Key) -> Response:
    vocabulary = service_of(request).model.vocabulary
    return await _read(request, lambda db: branches.branch(db, vocabulary, key, turn))


@routes.get("/sessions/{key}/turns/{turn}/masks/{place}")
async def show_mask(request: Request, key: Key, turn: Key, place: Key) -> Response:
    vocabulary = service_of(request).model.vocabulary

    def query(db: Connection) -> object:
        return list(branches.pieces(vocabulary, browsing.mask(db, key, turn, place, _MASK_IDS).tolist()).items())

    return await _read(request, query)
