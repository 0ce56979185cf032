"""The route from which Miles' trainer reads a session. Miles never finishes one, so an outage is caught here."""

from typing import Annotated

from fastapi import APIRouter, Request, Response
from pydantic import Field

from router.http.bodies import read, service_of, takes
from sessions import miles
from sessions.arrays import Run, arrays_of
from sessions.errors import Conflict
from sessions.messages import JsonObject
from sessions.prompts.vocabulary import Vocabulary
from sessions.samples import lay_out
from sessions.session import Outcome, Session, Strict, Whole, failure_of
from sessions.split import Split, misfit
from sessions.store import doubts, layouts, processes, sessions, turns
from sessions.store.backend import Connection
from sessions.store.samples import read_array

routes = APIRouter(tags=["sessions"])


class MilesOrder(Strict):
    max_seq_len: Annotated[Whole, Field(ge=1)] | None = None
    """Longer samples are cut, and marked as truncated."""
    metadata: JsonObject | None = None
    """Merged over the session's in the answer, and not stored. Its `reward` is each sample's reward."""


@routes.post("/sessions/{session_id}/samples", response_class=Response, openapi_extra=takes(MilesOrder))
async def read_samples_for_miles(request: Request, session_id: str) -> Response:
    service, order = service_of(request), await read(request, MilesOrder)
    # A write, because looking for lost processes strikes them out.
    if reason := await service.database.write(_withheld, session_id, service.in_outage(session_id)):
        body = miles.encode_empty(reason)
    else:
        body = await service.database.read(_answer, session_id, order, service.model.vocabulary)
    return Response(body, media_type="application/octet-stream")


def _withheld(db: Connection, id: str, outage: bool) -> miles.EmptyReason | None:
    """An open session is judged as if it were finished now."""
    session = sessions.get(db, id)
    if session.turn_count == 0:
        return "no_records"
    if session.state != "open":
        return "failed" if session.state == "failed" else None
    processes.roll_call(db)
    return "failed" if outage or failure_of(session, Outcome(reward=0)) or doubts.about(db, session) else None


def _answer(db: Connection, id: str, order: MilesOrder, vocabulary: Vocabulary) -> bytes:
    session = sessions.get(db, id)
    branches = [kept for branch in _branches(db, session) if (kept := branch.within(order.max_seq_len))]
    if not branches:
        return miles.encode_empty("all_truncated")
    if not session.settings.evaluation and (why := misfit([branch.split for branch in branches])):
        raise Conflict(f"Miles cannot replay this session: {why}.", code="not_replayable")
    given = order.metadata or {}
    return miles.encode(
        branches,
        vocabulary,
        reward=given.get("reward", session.reward),
        metadata=session.metadata | given,
        # Miles names no version of itself. Those that send top_k at creation read spans, and would refuse names.
        spans=session.settings.top_k is not None,
    )


def _branches(db: Connection, session: Session) -> list[miles.Branch]:
    samples = lay_out(session, layouts.read(db, session.key))
    exchanges = [turn.exchange for turn in turns.load(db, session)]
    branches = []
    for sample in samples:
        run = Run.of([sample])
        arrays = {array.name: read_array(db, array, run) for array in arrays_of([sample])}
        path = [exchanges[number] for number in run.shapes["number"]]
        branches.append(
            miles.Branch(
                Split(arrays, start=path[0].prompt_tokens),
                sample.info.truncated,
                prompt_tokens=sum(exchange.prompt_tokens for exchange in path),
                cached_tokens=sum(exchange.cached_tokens for exchange in path),
            )
        )
    return branches
