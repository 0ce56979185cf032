"""The ASGI application. Agent routes go straight to their handler, since FastAPI's layers cost as much as a turn."""

from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from engines.errors import EngineError
from router.calls import ABANDONED
from router.http import agents, sessions
from router.http.access import check_admin, check_origin
from router.http.bodies import refusal, service_of
from router.problems import Problem, openai_error, problem_of
from router.service import Service
from sessions.errors import Refusal


def create_app(service: Service) -> ASGIApp:
    api = _api(service)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if path := agents.PATH.fullmatch(scope["path"]):
            return await agents.serve_agent(service, path, scope, receive, send)
        try:
            headers = dict(scope["headers"])
            check_origin(headers, service.options.admin_key)
            if scope["path"] != "/health":
                check_admin(headers, service.options.admin_key)
        except Refusal as error:
            return await _error(problem_of(error))(scope, receive, send)
        return await api(scope, receive, send)

    return app


def _api(service: Service) -> FastAPI:
    # The interactive documentation pages are off because they load their scripts from other hosts.
    api = FastAPI(title="rollout-router", version=version("rollout-router"), docs_url=None, redoc_url=None)
    api.state.service = service
    api.include_router(sessions.routes)
    api.add_api_route("/health", health)
    for kind in (Refusal, EngineError, RequestValidationError, HTTPException, ClientDisconnect, Exception):
        api.add_exception_handler(kind, _on_error)
    return api


async def health(request: Request) -> Response:
    """200 while an engine is usable or paused."""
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
    headers = cause.headers if cause else problem.headers
    return Response(openai_error(problem), problem.status, headers, "application/json")
