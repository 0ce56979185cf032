"""The Python client. Importing it loads neither torch nor the server; `token_logprobs` and `Tensors` load torch."""

from typing import TYPE_CHECKING

from router.client.asynchronous import AsyncClient
from router.client.batch import Batch, Sample
from router.client.errors import (
    Conflict,
    Invalid,
    NotFound,
    PartialUpdate,
    Refused,
    RouterError,
    Shortfall,
    Unreachable,
)
from router.client.session import AsyncSession, Group
from router.client.synchronous import Client, Session

if TYPE_CHECKING:
    from router.client.logprobs import token_logprobs as token_logprobs
    from router.client.tensors import Tensors as Tensors
else:

    def __getattr__(name: str) -> object:
        if name not in ("token_logprobs", "Tensors"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from router.client import logprobs

        return getattr(logprobs, name)


__all__ = [
    "AsyncClient",
    "AsyncSession",
    "Batch",
    "Client",
    "Conflict",
    "Group",
    "Invalid",
    "NotFound",
    "PartialUpdate",
    "Refused",
    "RouterError",
    "Sample",
    "Session",
    "Shortfall",
    "Unreachable",
]
