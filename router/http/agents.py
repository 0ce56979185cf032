"""The routes that agents call, under a session's base_url and under /v1."""

import random
import re
import time

import msgspec
import xxhash
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from router import metrics
from router.attempts import call_for, note_departure, note_failure
from router.cache import OpenSession
from router.dialects.chat import CHAT
from router.dialects.messages import MESSAGES, request_to_count
from router.dialects.protocol import Dialect
from router.dialects.responses import RESPONSES
from router.http.access import check_admin, check_origin, named_session
from router.http.asgi import Headers, idempotency_key, read_body, send_json
from router.http.delivery import Delivery
from router.problems import Problem, problem_of
from router.prompting import render
from router.service import Service
from router.turn import find_parent
from sessions.session import Session, Settings
from sessions.turns import CallKey

MAX_BODY = 64 * 2**20

# Anthropic's clients add a /v1 of their own to base_url.
PATH = re.compile(r"(?:/sessions/(?P<session>[^/]+))?(?:/v1){1,2}/(?P<route>.+?)/?")

_DIALECTS = {"chat/completions": CHAT, "responses": RESPONSES, "messages": MESSAGES}
_METHODS = dict.fromkeys([*_DIALECTS, "messages/count_tokens"], "POST") | {"models": "GET"}
_UNRECORDED = Settings(evaluation=True)


async def serve_agent(service: Service, path: re.Match[str], scope: Scope, receive: Receive, send: Send) -> None:
    headers, route = dict(scope["headers"]), path["route"]
    dialect = _DIALECTS.get(route) or (MESSAGES if _is_anthropics(route, headers) else CHAT)
    session_id = path["session"] or named_session(headers)
    try:
        check_origin(headers, service.options.admin_key)
        opened = await _open(service, session_id, headers)
        if scope["method"] != _METHODS.get(route):
            problem: Problem | None = _no_route(scope["method"], route)
        elif route in _DIALECTS:
            problem = await _answer(service, opened, dialect, headers, receive, send)
        elif route == "models":
            return await send_json(send, 200, _models(service))
        else:
            return await send_json(send, 200, await _count(service, opened, headers, receive))
    except ClientDisconnect:
        return None
    except Exception as error:
        # Only a call to the model has a bearing on how its session ends.
        if session_id is not None and route in _DIALECTS:
            problem = await note_failure(service, session_id, error)
        else:
            problem = problem_of(error)
    if problem is not None:
        metrics.refusals.labels(problem.code).inc()
        await send_json(send, problem.status, dialect.error_body(problem), problem.headers)
    return None


def _is_anthropics(route: str, headers: Headers) -> bool:
    return route.startswith("messages/") or b"anthropic-version" in headers


def _is_codex(headers: Headers) -> bool:
    return b"codex" in (headers.get(b"originator", b"") + headers.get(b"user-agent", b"")).lower()


async def _open(service: Service, session_id: str | None, headers: Headers) -> OpenSession:
    if session_id is not None:
        return await service.cache.get(session_id)
    check_admin(headers, service.options.admin_key)
    return OpenSession(
        Session(key=0, id=random.randbytes(12).hex(), settings=_UNRECORDED, created_at=0), recorded=False
    )


async def _answer(
    service: Service, opened: OpenSession, dialect: Dialect, headers: Headers, receive: Receive, send: Send
) -> Problem | None:
    body = await read_body(receive, headers, MAX_BODY)
    translation = dialect.translate(body, service.model.checkpoint.name)
    key = CallKey(
        random.randbytes(12).hex(), xxhash.xxh3_128_hexdigest(body), int(time.time()), idempotency_key(headers)
    )
    del body
    retry = headers.get(b"x-stainless-retry-count", b"0") != b"0"
    call = call_for(service, opened, translation.request, key, retry=retry)
    problem = await Delivery(call, translation, send, service.options.heartbeat).run(receive)
    if call.result is None and not call.heard and opened.recorded:
        await note_departure(service, opened.session.id, call)
    if not (problem and problem.code in dialect.failed_streams and translation.request.stream and _is_codex(headers)):
        return problem
    metrics.refusals.labels(problem.code).inc()
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
    await send({"type": "http.response.body", "body": translation.begin(call.key, 0) + translation.fail(problem)})
    return None


async def _count(service: Service, opened: OpenSession, headers: Headers, receive: Receive) -> bytes:
    """The length of the prompt that this request would have as a turn, even if that is too long for the context."""
    request = request_to_count(await read_body(receive, headers, MAX_BODY))
    draft, messages = await find_parent(service, opened, request)
    context = await render(service.model, draft, messages, None)
    return msgspec.json.encode({"input_tokens": len(draft.prompt(context))})


def _models(service: Service) -> bytes:
    """One list, with the fields of both OpenAI's and Anthropic's."""
    name, length = service.model.checkpoint.name, service.limits.context_length
    model = {"id": name, "object": "model", "created": 0, "owned_by": "rollout-router", "max_model_len": length}
    model |= {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
    model |= {"lifecycle": "active", "max_input_tokens": length}
    page = {"object": "list", "data": [model], "has_more": False, "first_id": name, "last_id": name}
    return msgspec.json.encode(page)


def _no_route(method: str, route: str) -> Problem:
    if route in _METHODS:
        return Problem(405, "method_not_allowed", f"/{route} does not take {method}.")
    known = ", ".join(f"{verb} /{name}" for name, verb in _METHODS.items())
    return Problem(404, "unknown_route", f"No such route. An agent can call {known}.")
