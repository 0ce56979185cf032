"""What the trainer's routes share of a URL: names that are users' text, and pages."""

from collections.abc import Sequence
from typing import Annotated, Protocol
from urllib.parse import unquote

from fastapi import Path, Query
from pydantic import AfterValidator, TypeAdapter, ValidationError

from sessions.session import Name

NAMED_ROUTES = ("/batches/", "/queues/", "/evals/")
"""These are routed before their path is decoded, so that a name may hold a slash, as %2F."""

_name: TypeAdapter[str] = TypeAdapter(Name)


def _decoded(text: str) -> str:
    try:
        return _name.validate_python(unquote(text, errors="strict"))
    except (UnicodeDecodeError, ValidationError):
        raise ValueError("must be 1 to 256 characters of UTF-8, with no control character") from None


PathName = Annotated[str, Path(), AfterValidator(_decoded)]
Cursor = Annotated[str, Query(pattern=r"^[0-9]{0,18}$")]
Limit = Annotated[int, Query(ge=1, le=1000)]


class Keyed(Protocol):
    @property
    def key(self) -> int: ...


def next_cursor(found: Sequence[Keyed], limit: int) -> str | None:
    """`found` was read with a limit that is higher by one."""
    return str(found[limit - 1].key) if len(found) > limit else None
