"""The ASGI application. Agent routes go straight to their handler, since FastAPI's layers cost as much as a turn."""

import asyncio
import logging
from functools import cache, partial
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from engines.errors import EngineError
from router import metrics
from router.calls import ABANDONED
from router.dashboard import routes as dashboard
from router.dashboard.shell import shell_file
from router.http import agents, batches, evals, fleet, groups, miles, queues, sessions
from router.http.access import check_admin, check_origin
from router.http.bodies import refusal, service_of
from router.http.metrics import routes as metrics_routes
from router.http.openapi import describe
from router.http.parameters import NAMED_ROUTES
from router.problems import STOPPING, Problem, openai_error, problem_of
from router.service import Service
from sessions.errors import Refusal

logger = logging.getLogger(__name__)


def create_app(service: Service) -> ASGIApp:
    api = _api(service)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if path := agents.PATH.fullmatch(scope["path"]):
            return await agents.serve_agent(service, path, scope, receive, send)
        try:
            headers = dict(scope["headers"])
            check_origin(headers, service.options.admin_key)
            if file := shell_file(scope):
                return await file(scope, receive, send)
            if scope["path"] != "/health":
                check_admin(headers, service.options.admin_key)
        except Refusal as error:
            return await _error(problem_of(error))(scope, receive, send)
        if scope["path"].startswith(NAMED_ROUTES):
            scope["path"] = scope["raw_path"].decode()
        return await api(scope, receive, send)

    return app


def _api(service: Service) -> FastAPI:
    # The interactive documentation pages are off because they load their scripts from other hosts.
    # Telemetry is off because it would export paths, which hold session IDs.
    api = FastAPI(
        title="rollout-router",
        version=version("rollout-router"),
        docs_url=None,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    api.state.service = service
    api.add_middleware(_quiet_cut_off)
    for module in (sessions, miles, groups, batches, queues, evals, fleet, dashboard):
        api.include_router(module.routes)
    api.include_router(metrics_routes)
    api.add_api_route("/health", health)
    for kind in (Refusal, EngineError, RequestValidationError, HTTPException, ClientDisconnect, Exception):
        api.add_exception_handler(kind, _on_error)
    api.openapi = cache(partial(describe, api))  # type: ignore[method-assign]
    return api


def _quiet_cut_off(app: ASGIApp) -> ASGIApp:
    """A refusal in mid-answer is no fault of the router. The server drops a connection whose answer is unfinished."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        begun = False

        async def send_and_note(message: Message) -> None:
            nonlocal begun
            begun = True
            await send(message)

        try:
            await app(scope, receive, send_and_note)
        except asyncio.CancelledError:
            # This is how the server ends a request that has outlasted the drain.
            if not begun:
                await _error(STOPPING)(scope, receive, send)
        except RuntimeError as error:
            # This is how Starlette reports an error that has a handler once the answer has begun.
            if not isinstance(error.__cause__, Refusal):
                raise
            logger.warning("An answer was cut off. %s", error.__cause__)

    return guarded


async def health(request: Request) -> Response:
    """200 while the store takes writes and an engine is usable or paused."""
    if service_of(request).database.failure:
        return _error(Problem(503, "store_unavailable", "The store is not available. The log says why."))
    if service_of(request).pool.usable:
        return JSONResponse({"status": "ok"})
    return _error(Problem(503, "no_engine", "No engine is usable. GET /engines says why."))


async def _on_error(request: Request, error: Exception) -> Response:
    match error:
        case HTTPException(status_code=405):
            return _error(Problem(405, "method_not_allowed", f"This route does not take {request.method}."), error)
        case HTTPException():
            return _error(Problem(error.status_code, "unknown_route", "No such route. /openapi.json lists them."))
        case RequestValidationError():
            return _error(problem_of(refusal([detail | {"loc": detail["loc"][1:]} for detail in error.errors()])))
        case ClientDisconnect():
            return _error(ABANDONED)
    return _error(problem_of(error))


def _error(problem: Problem, cause: HTTPException | None = None) -> Response:
    metrics.refusals.labels(problem.code).inc()
    headers = cause.headers if cause else problem.headers
    return Response(openai_error(problem), problem.status, headers, "application/json")
