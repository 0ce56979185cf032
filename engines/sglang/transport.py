"""The client for generation: cheap at thousands of connections, never timing a reply out, and always cancellable."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import timedelta
from typing import TypeVar

from pyreqwest.client import Client, ClientBuilder
from pyreqwest.request import RequestBuilder
from pyreqwest.response import Response

from engines.sglang.control import CONNECT_SECONDS, IDLE_SECONDS

T = TypeVar("T")


def open_client(headers: Mapping[str, str]) -> Client:
    """A reply may be silent for hours, so there is no read timeout: TCP probes find a host that has vanished."""
    return (
        ClientBuilder()
        .default_headers({"content-type": "application/json", **headers})
        .no_proxy()
        .follow_redirects(False)
        .connect_timeout(timedelta(seconds=CONNECT_SECONDS))
        .pool_idle_timeout(timedelta(seconds=IDLE_SECONDS))
        .tcp_keepalive(timedelta(seconds=15))
        .tcp_keepalive_interval(timedelta(seconds=5))
        .tcp_keepalive_retries(3)
        .build()
    )


async def cancellable(step: Awaitable[T]) -> T:
    """pyreqwest swallows a cancellation that comes just as its result does. Every wait on it goes through here."""
    task = asyncio.current_task()
    assert task is not None
    before = task.cancelling()
    try:
        return await step
    finally:
        if task.cancelling() > before:
            raise asyncio.CancelledError


@asynccontextmanager
async def streamed(request: RequestBuilder) -> AsyncIterator[Response]:
    stack = AsyncExitStack()
    try:
        yield await cancellable(stack.enter_async_context(request.streamed_read_buffer_limit(0).build_streamed()))
    finally:
        await cancellable(stack.aclose())


async def events(response: Response) -> AsyncGenerator[bytes, None]:
    """The JSON of each server-sent event."""
    body, partial = response.body_reader, list[bytes]()
    while (chunk := await cancellable(body.read_chunk())) is not None:
        *lines, rest = bytes(chunk).split(b"\n")
        if lines:
            lines[0] = b"".join([*partial, lines[0]])
            partial.clear()
        partial.append(rest)
        for line in lines:
            if line.startswith(b"data: {"):
                yield line[6:]
