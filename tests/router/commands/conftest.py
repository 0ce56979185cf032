import asyncio
from typing import NamedTuple

import pytest

from router.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def text(self):
        """What a command printed that succeeded."""
        assert (self.status, self.err) == (0, "")
        return self.out

    @property
    def refusal(self):
        assert (self.status, self.out, self.err.count("\n")) == (1, "", 1)
        return self.err


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs a command on a thread, so that the router goes on serving."""
    # The router's log would share the command's stderr.
    monkeypatch.setattr("router.logs.configure", lambda *_: None)

    async def run(router, *arguments):
        capsys.readouterr()
        status = await asyncio.to_thread(main, [*map(str, arguments), "--url", router.url])
        return Result(status, *capsys.readouterr())

    return run
