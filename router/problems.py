"""Every error as a client sees it."""

import logging
from dataclasses import dataclass

import msgspec

from engines.errors import EngineError, Misfit, Outdated, Overloaded, Rejected
from sessions.errors import Conflict, Forbidden, Invalid, NotFound, Refusal, TooLarge, Unauthorized, Unavailable

logger = logging.getLogger(__name__)

_REFUSALS = (
    (TooLarge, 413),
    (Invalid, 400),
    (Unauthorized, 401),
    (Forbidden, 403),
    (NotFound, 404),
    (Conflict, 409),
    (Unavailable, 503),
)
_ENGINE_ERRORS = (
    (Rejected, 400, "engine_rejected"),
    (Misfit, 400, "engine_misfit"),
    (Outdated, 409, "version_outdated"),
    (Overloaded, 503, "overloaded"),
    (EngineError, 502, "engine_error"),
)
_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}


@dataclass(frozen=True, slots=True)
class Problem:
    status: int
    code: str
    message: str
    param: str | None = None

    @property
    def type(self) -> str:
        return "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")

    @property
    def headers(self) -> dict[str, str]:
        return {503: {"retry-after": "5"}, 401: {"www-authenticate": "Bearer"}}.get(self.status, {})


STOPPING = Problem(503, "shutting_down", "This router process is stopping. Send the request again.")


def problem_of(error: Exception) -> Problem:
    if isinstance(error, Refusal):
        status = next(status for kind, status in _REFUSALS if isinstance(error, kind))
        return Problem(status, error.code, str(error), error.param)
    for kind, status, code in _ENGINE_ERRORS:
        if isinstance(error, kind):
            return Problem(status, code, str(error))
    logger.error("Unexpected error", exc_info=error)
    return Problem(500, "internal_error", "The router failed unexpectedly. Its log has the cause.")


def openai_error(problem: Problem) -> bytes:
    error = {"message": problem.message, "type": problem.type, "code": problem.code, "param": problem.param}
    return msgspec.json.encode({"error": error})
