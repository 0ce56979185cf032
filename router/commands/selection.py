"""The options that name a session or a batch."""

import re
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import AfterValidator, model_validator

from router.client.link import path_to
from router.options import RemoteOptions
from sessions.session import ID_PREFIX, Name

if TYPE_CHECKING:
    from router.commands.remote import Remote


def _id_start(text: str) -> str:
    if not re.fullmatch(f"{ID_PREFIX}[0-9a-f]+", text):
        raise ValueError(f"must be a session's ID or its beginning, such as {ID_PREFIX}5c0e91ab")
    return text


IdStart = Annotated[str, AfterValidator(_id_start)]


class Selection(RemoteOptions):
    session: IdStart | None = None
    """A session's ID, or its beginning as the logs show it."""
    batch: Name | None = None
    """The name of a batch that is not yet acknowledged."""

    @model_validator(mode="after")
    def _not_both(self) -> Self:
        if self.session and self.batch:
            raise ValueError("give --session or --batch, not both")
        return self

    async def path(self, remote: "Remote") -> str | None:
        if self.session:
            return f"/sessions/{(await remote.session(self.session)).session_id}"
        return self.batch and path_to("batches", self.batch)
