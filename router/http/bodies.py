"""A trainer's JSON, read straight from its bytes into a strict model, whatever its Content-Type says."""

from typing import Any, TypeVar

from fastapi import Request, Response
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from router.http.asgi import read_body
from router.service import Service
from sessions.errors import Invalid

MAX_BODY = 4 * 2**20

Body = TypeVar("Body", bound=BaseModel)


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def read(request: Request, model: type[Body]) -> Body:
    body = await read_body(request.receive, dict(request.scope["headers"]), MAX_BODY)
    try:
        return model.model_validate_json(body.strip() or b"{}")
    except ValidationError as error:
        raise refusal(error.errors(include_url=False, include_input=False)) from None


def refusal(errors: list[ErrorDetails]) -> Invalid:
    """Name the first few faults. Their input is not repeated, since it may be large or secret."""
    # pydantic names the members of a union, such as "literal['']", as if they were fields.
    places = [".".join(str(part) for part in error["loc"] if "[" not in str(part))[:100] for error in errors[:5]]
    causes = [error["msg"].removeprefix("Value error, ") for error in errors[:5]]
    message = "; ".join(f"{place or 'The body'}: {cause}" for place, cause in zip(places, causes, strict=True))
    code = "invalid_json" if errors[0]["type"] == "json_invalid" else None
    return Invalid(f"{message}.", code=code, param=places[0] or None)


def takes(model: type[BaseModel]) -> dict[str, Any]:
    """The `openapi_extra` of a route that calls `read`."""
    return {"requestBody": {"content": {"application/json": {"schema": model.model_json_schema()}}}}


def answer(model: BaseModel, status: int = 200) -> Response:
    return Response(model.model_dump_json(), status, media_type="application/json")
