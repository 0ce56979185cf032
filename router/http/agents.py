"""The routes that agents call, under a session's base_url and under /v1."""

import re
import secrets
import time

import msgspec
import xxhash
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from router.attempts import call_for, note_failure
from router.cache import OpenSession
from router.dialects.chat import CHAT
from router.dialects.protocol import Dialect
from router.http.access import check_admin, check_origin, named_session
from router.http.asgi import Headers, idempotency_key, read_body, send_json
from router.http.delivery import Delivery
from router.problems import Problem, problem_of
from router.service import Service
from sessions.session import Session, Settings, new_session_id
from sessions.turns import CallKey

MAX_BODY = 64 * 2**20

# Anthropic's clients add a /v1 of their own to base_url.
PATH = re.compile(r"(?:/sessions/(?P<session>[^/]+))?(?:/v1){1,2}/(?P<route>.+?)/?")

_DIALECTS = {"chat/completions": CHAT}
_UNRECORDED = Settings(evaluation=True)


async def serve_agent(service: Service, path: re.Match[str], scope: Scope, receive: Receive, send: Send) -> None:
    headers, route = dict(scope["headers"]), path["route"]
    dialect = _DIALECTS.get(route, CHAT)
    session_id = path["session"] or named_session(headers)
    try:
        check_origin(headers, service.options.admin_key)
        opened = await _open(service, session_id, headers)
        if (scope["method"], route) == ("GET", "models"):
            return await send_json(send, 200, _models(service))
        if scope["method"] == "POST" and route in _DIALECTS:
            problem = await _answer(service, opened, dialect, headers, receive, send)
        else:
            problem = _no_route(scope["method"], route)
    except ClientDisconnect:
        return None
    except Exception as error:
        problem = problem_of(error) if session_id is None else await note_failure(service, session_id, error)
    if problem is not None:
        await send_json(send, problem.status, dialect.error_body(problem), problem.headers)
    return None


async def _open(service: Service, session_id: str | None, headers: Headers) -> OpenSession:
    if session_id is not None:
        return await service.cache.get(session_id)
    check_admin(headers, service.options.admin_key)
    return OpenSession(Session(key=0, id=new_session_id(), settings=_UNRECORDED, created_at=0), recorded=False)


async def _answer(
    service: Service, opened: OpenSession, dialect: Dialect, headers: Headers, receive: Receive, send: Send
) -> Problem | None:
    body = await read_body(receive, headers, MAX_BODY)
    translation = dialect.translate(body, service.model.checkpoint.name)
    key = CallKey(secrets.token_hex(12), xxhash.xxh3_128_hexdigest(body), int(time.time()), idempotency_key(headers))
    del body
    retry = headers.get(b"x-stainless-retry-count", b"0") != b"0"
    call = call_for(service, opened, translation.request, key, retry=retry)
    return await Delivery(call, translation, send, service.options.heartbeat).run(receive)


def _models(service: Service) -> bytes:
    model = {
        "id": service.model.checkpoint.name,
        "object": "model",
        "created": 0,
        "owned_by": "rollout-router",
        "max_model_len": service.limits.context_length,
    }
    return msgspec.json.encode({"object": "list", "data": [model]})


def _no_route(method: str, route: str) -> Problem:
    if route in _DIALECTS or route == "models":
        return Problem(405, "method_not_allowed", f"/{route} does not take {method}.")
    known = ", ".join(f"POST /{name}" for name in _DIALECTS)
    return Problem(404, "unknown_route", f"No such route. An agent can call {known} and GET /models.")
