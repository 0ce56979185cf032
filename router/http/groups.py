"""The routes about groups."""

from fastapi import APIRouter, Request, Response

from router import lifecycle
from router.housekeeping import free_soon
from router.http.asgi import idempotency_key
from router.http.bodies import answer, read, service_of, takes
from router.http.parameters import PathName
from router.http.sessions import base_url
from router.http.views import Finished, Member, SamplingView, View
from sessions.store import groups
from sessions.store.backend import Connection
from sessions.training.filters import Cause
from sessions.training.orders import GroupOrder

routes = APIRouter(tags=["groups"])


class CreatedGroup(View):
    group_id: str
    sessions: list[Member]
    sampling: SamplingView
    """How a turn is sampled whose request says nothing."""


class GroupView(View):
    group_id: str
    prompt_id: str | None
    state: groups.GroupState
    queue: str | None
    eval: str | None
    batch: str | None
    """The batch that took or dropped it."""
    cause: Cause | None
    size: int
    open: int
    """How many of its sessions have not ended."""
    created_at: float
    sessions: list[Finished]
    """Those that are still stored."""


@routes.post("/groups", response_model=CreatedGroup, openapi_extra=takes(GroupOrder))
async def create_group(request: Request) -> Response:
    order, key = await read(request, GroupOrder), idempotency_key(dict(request.scope["headers"]))
    group, sampling = await lifecycle.create_group(service_of(request), order, key)
    members = [Member(session_id=id, base_url=base_url(request, id)) for id in group.session_ids]
    return answer(CreatedGroup(group_id=group.id, sessions=members, sampling=SamplingView.of(sampling)))


@routes.get("/groups/{group_id}", response_model=GroupView)
async def inspect_group(request: Request, group_id: PathName) -> Response:
    def view(db: Connection) -> Response:
        group = groups.get(db, group_id)
        members = [
            Finished(session_id=id, state=state, reward=reward, error=failure)
            for id, state, reward, failure in groups.members(db, group.key)
        ]
        return answer(GroupView(**group._asdict(), state=group.state, sessions=members))

    return await service_of(request).database.read(view)


@routes.delete("/groups/{group_id}", status_code=204)
async def delete_group(request: Request, group_id: PathName) -> Response:
    """Free a group of evaluation sessions that is in no eval."""
    service = service_of(request)
    await service.database.write(groups.delete, group_id)
    await free_soon(service)
    return Response(status_code=204)
