"""Print a session: its state, its settings and its tree of turns."""

import shutil
import sys
from typing import Annotated

from pydantic import Field

from router.commands import terminal
from router.commands.answers import SessionDetail
from router.commands.remote import Remote, talk
from router.commands.selection import IdStart
from router.commands.transcript import Transcript
from router.options import POSITIONAL, RemoteOptions
from sessions.errors import Unusable


class Options(RemoteOptions):
    session: Annotated[IdStart, POSITIONAL]
    """A session's ID, or its beginning as the logs show it."""
    full: bool = False
    """Cut no text, and print the tools' schemas."""
    turn: int | None = Field(None, ge=0)
    """Print only this turn."""


def run(options: Options) -> int:
    session = talk(options, _read)
    if options.turn is not None and options.turn >= len(session.turns):
        count = terminal.counted(len(session.turns), "turn")
        raise Unusable(f"This session has no turn {options.turn}. It has {count}, numbered from 0.")
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    terminal.write(Transcript(session, options.full, width).lines(options.turn))
    return 0


async def _read(remote: Remote, options: Options) -> SessionDetail:
    return await remote.get(f"/sessions/{(await remote.session(options.session)).session_id}", SessionDetail)
