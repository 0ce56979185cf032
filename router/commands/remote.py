"""Reads from a running router, for a person who waits: nothing is tried twice, and every failure is one line."""

import asyncio
import mmap
import tempfile
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, TypeVar

import httpx
from msgspec import Struct

from router.client import Batch, RouterError
from router.client.link import ANSWER_SECONDS, CONNECT_SECONDS, Answer, describe, open_http
from router.commands.answers import SessionPage, SessionSummary
from router.commands.terminal import plain
from router.options import RemoteOptions
from sessions.errors import Unusable

T = TypeVar("T")
Given = TypeVar("Given", bound=RemoteOptions)

_IN_MEMORY_BYTES = 16 * 2**20


class Failed(RouterError):
    """The router refused a read, or broke it off."""

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


class _Problem(Struct):
    message: str
    code: str


class _Refusal(Struct):
    error: _Problem


class Remote:
    def __init__(self, url: str, http: httpx.AsyncClient) -> None:
        self.url = url
        self._http = http

    async def get(self, path: str, shape: type[T], *, seconds: float = ANSWER_SECONDS, **query: str | int | None) -> T:
        given = {name: value for name, value in query.items() if value is not None}
        async with self._open(path, given, seconds) as response:
            return await _decode(response, shape)

    async def samples(self, path: str, scratch: Path | None = None) -> Batch:
        """A large answer goes to a nameless file in `scratch`, which the arrays then view."""
        async with self._open(f"{path}/samples", {}, ANSWER_SECONDS) as response:
            if int(response.headers.get("content-length", _IN_MEMORY_BYTES)) < _IN_MEMORY_BYTES:
                return Batch.decode(await response.aread())
            with tempfile.TemporaryFile(dir=scratch) as file:
                async for chunk in response.aiter_bytes():
                    file.write(chunk)
                file.flush()
                return Batch.decode(memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))

    async def session(self, prefix: str) -> SessionSummary:
        found = (await self.get("/sessions", SessionPage, id_prefix=prefix, limit=2)).sessions
        if not found:
            raise Unusable(f"No session's ID begins with {prefix}. A session is freed when its batch is acknowledged.")
        if len(found) > 1:
            raise Unusable(f"Several sessions' IDs begin with {prefix}. Give more of the ID.")
        return found[0]

    @asynccontextmanager
    async def _open(self, path: str, query: dict[str, str | int], seconds: float) -> AsyncIterator[httpx.Response]:
        timeout = httpx.Timeout(None, connect=CONNECT_SECONDS, read=seconds)
        try:
            async with self._http.stream("GET", self.url + path, params=query, timeout=timeout) as response:
                if response.status_code == 401:
                    raise RouterError(f"The router at {self.url} needs its admin key. Check --admin-key.")
                if response.status_code != 200:
                    problem = (await _decode(response, _Refusal)).error
                    raise Failed(problem.message, problem.code)
                yield response
        except httpx.ConnectError as error:
            raise RouterError(f"No router answers at {self.url}. Start one, or check --url. {error}") from None
        except httpx.TransportError as error:
            raise Failed(f"The router at {self.url} did not finish its answer. {describe(error)}") from None


async def _decode(response: httpx.Response, shape: type[T]) -> T:
    return Answer(response.status_code, memoryview(await response.aread())).read(shape)


def talk(options: Given, work: Callable[[Remote, Given], Coroutine[Any, Any, T]]) -> T:
    async def connected() -> T:
        async with open_http({"authorization": f"Bearer {options.admin_key}"} if options.admin_key else {}) as http:
            return await work(Remote(options.url, http), options)

    try:
        return asyncio.run(connected())
    except (RouterError, OSError) as error:
        raise Unusable(plain(str(error))) from None
