"""Creating and ending sessions: the store first, then this process's cache and calls."""

import logging
import time

from router import metrics
from router.attempts import abort_calls
from router.logs import short_id
from router.problems import problem_of
from router.service import Service
from sessions.errors import Refusal, Unavailable
from sessions.sampling import Asked, Sampling, resolve
from sessions.session import Outcome, Session, Settings
from sessions.store import groups, sessions
from sessions.store.backend import Connection
from sessions.training.orders import GroupOrder

logger = logging.getLogger(__name__)

_GROUP_TEMPERATURE = 1.0


def admit(service: Service, settings: Settings, temperature: float | None) -> tuple[Settings, Sampling]:
    """The settings to store for a new session, with `temperature` registered if it trains and gives none."""
    if settings.temperature is None and temperature is not None and not settings.evaluation:
        settings = settings.model_copy(update={"temperature": temperature})
    service.model.renderer.check_arguments(settings.chat_template_kwargs or {})
    sampling = resolve(settings, Asked(), mask_limit=service.limits.mask_size)
    if service.database.backend.nearly_full():
        raise Unavailable(
            "The store's disk is nearly full. Acknowledge batches, delete sessions or add space.", code="disk_full"
        )
    return settings, sampling


async def create(service: Service, settings: Settings, idempotency_key: str | None) -> tuple[Session, Sampling]:
    settings, sampling = admit(service, settings, service.options.temperature)
    session = await service.database.write(sessions.create, settings, idempotency_key)
    if session.state == "open" and session.turn_count == 0:
        service.cache.put(session)
    return session, sampling


async def create_group(
    service: Service, order: GroupOrder, idempotency_key: str | None
) -> tuple[groups.Created, Sampling]:
    temperature = service.options.temperature
    settings, sampling = admit(service, order.settings, _GROUP_TEMPERATURE if temperature is None else temperature)
    group = await service.database.write(groups.create, order, settings, idempotency_key)
    for session in group.fresh:
        service.cache.put(session)
    return group, sampling


async def finish(service: Service, id: str, outcome: Outcome) -> Session:
    asked_at = time.time()
    session = await service.database.write(_finish, id, outcome, service.in_outage(id))
    if (session.finished_at or 0) >= asked_at:
        note_rollout(session)
    release(service, id, sessions.closed(session.state))
    return session


def _finish(db: Connection, id: str, outcome: Outcome, outage: bool) -> Session:
    if outage:
        sessions.note_call(db, id, "error")
    return sessions.finish(db, id, outcome)


async def delete(service: Service, id: str) -> None:
    await service.database.write(sessions.delete, id)
    release(service, id, sessions.unknown())


def release(service: Service, id: str, reason: Refusal) -> None:
    """Let go of a session that is no longer open. Its calls in flight end with `reason`."""
    abort_calls(service, id, problem_of(reason))
    service.cache.drop(id)
    service.unnoted_outages.discard(id)
    service.pool.forget(id)
    service.bell.ring()


def note_rollout(session: Session) -> None:
    """A harness's own error may quote the model, so only the router's reasons are logged."""
    metrics.rollouts.labels(session.state).inc()
    reported = session.outcome is not None and session.outcome.error is not None
    fields = {
        "session": short_id(session.id),
        "state": session.state,
        "reward": session.reward,
        "turns": session.turn_count,
        "seconds": round((session.finished_at or session.created_at) - session.created_at, 1),
        "group": session.group_id,
        "cause": "the harness reported an error" if reported else session.failure,
    }
    logger.info("rollout", extra={"fields": {name: value for name, value in fields.items() if value is not None}})
