"""Waiting for the store to change. This process rings at once; what others do is seen a moment later."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress

from starlette.requests import ClientDisconnect

RECHECK_SECONDS = 0.25

Gone = Callable[[], Awaitable[bool]]
"""Whether the client that waits has left."""


class Bell:
    def __init__(self) -> None:
        self._rung = asyncio.Event()
        self._closed = False

    def close(self) -> None:
        """The process is stopping, so every wait ends as at its timeout."""
        self._closed = True
        self.ring()

    def ring(self) -> None:
        self._rung.set()
        self._rung = asyncio.Event()

    async def chances(self, timeout: float, gone: Gone) -> AsyncIterator[None]:
        """Yield at once, then whenever a look may find something new, and last at the timeout."""
        deadline = time.monotonic() + timeout
        while True:
            # Taken before the look, so that a ring during it is not missed.
            rung = self._rung
            yield
            if (left := deadline - time.monotonic()) <= 0 or self._closed:
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(rung.wait(), min(left, RECHECK_SECONDS))
            if await gone():
                raise ClientDisconnect
