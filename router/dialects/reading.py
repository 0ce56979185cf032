"""What the dialects share in reading a body. Every refusal names the field at fault."""

import re
from collections.abc import Iterable
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta

from sessions.errors import Invalid
from sessions.freeform import MAX_DEPTH

MAX_MESSAGES = 100_000
MAX_TOOLS = 4096

Count = Annotated[int, Meta(ge=1)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
StopString = Annotated[str, Meta(max_length=1024)]
StopStrings = Annotated[list[StopString], Meta(max_length=32)]

Body = TypeVar("Body")

_PLACE = re.compile(r" - at `\$\.?([^`]*)`$")


def decode(decoder: msgspec.json.Decoder[Body], body: bytes) -> Body:
    try:
        return decoder.decode(body)
    except msgspec.ValidationError as error:
        place = _PLACE.search(str(error))
        cause = _PLACE.sub("", str(error))[:300]
        raise Invalid(f"{place[1] if place else 'The body'}: {cause}.", param=place[1] if place else None) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Invalid(f"The body is not valid JSON in UTF-8: {error}.", code="invalid_json") from None
    except RecursionError:
        raise Invalid(f"The body is nested more than {MAX_DEPTH} levels deep.") from None


def unsupported(feature: str, param: str) -> Invalid:
    return Invalid(f"{feature} is not supported.", code="unsupported_feature", param=param)


def refuse_used(body: msgspec.Struct, fields: Iterable[str]) -> None:
    """Ignoring one of these fields would silently give another reply than the one asked for."""
    for name in fields:
        if getattr(body, name):
            raise unsupported(f"`{name}`", name)


def stop_strings(stop: str | list[str] | None) -> tuple[str, ...]:
    """An empty one would end the reply at its first token."""
    return tuple(filter(None, [stop] if isinstance(stop, str) else stop or ()))


def event(data: object, name: str | None = None) -> bytes:
    """A server-sent event."""
    head = b"event: %s\ndata: " % name.encode() if name else b"data: "
    return head + msgspec.json.encode(data) + b"\n\n"
