"""aiohttp's connections under httpx, whose own pool looks at every connection on every call.

A request is sent once, and `httpx.ConnectError` means that none of it was. Ready-made adapters keep neither promise,
and repeating a call safely rests on both.
"""

from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import aclosing, contextmanager
from typing import Any

import aiohttp
import httpx
from yarl import URL

from router.client.errors import RouterError

# Less than the five seconds after which uvicorn, which serves most task apps, closes an idle connection.
_IDLE_SECONDS = 2


class Http(httpx.AsyncClient):
    def __init__(self, headers: Mapping[str, str]) -> None:
        self._direct = _Transport()
        super().__init__(transport=self._direct, headers=headers, trust_env=False)

    async def send(self, request: httpx.Request, *, stream: bool = False, **_: Any) -> httpx.Response:
        """httpx's own would log each URL, which may hold a session's ID. Its cookies and redirects are not needed."""
        if self.is_closed:
            raise RouterError("This client is closed.")
        response = await self._direct.handle_async_request(request)
        if not stream:
            async with aclosing(response):
                await response.aread()
        return response


class _Transport(httpx.AsyncBaseTransport):
    def __init__(self) -> None:
        self._session: aiohttp.ClientSession | None = None

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            middlewares=[_once],
            auto_decompress=False,
        )
        timeout = request.extensions["timeout"]
        with _as_httpx_errors():
            response = await self._session.request(
                request.method,
                URL(str(request.url), encoded=True),
                headers=request.headers.multi_items(),
                data=request.content or None,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(sock_connect=timeout["connect"], sock_read=timeout["read"]),
            )
        return httpx.Response(response.status, headers=response.raw_headers, stream=_Body(response), request=request)

    async def aclose(self) -> None:
        if self._session:
            await self._session.close()


class _Body(httpx.AsyncByteStream):
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with _as_httpx_errors():
            async for chunk in self._response.content.iter_any():
                yield chunk

    async def aclose(self) -> None:
        self._response.release()


async def _once(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
    """aiohttp would send a PUT or a DELETE again, unseen, if it caught its own error here."""
    with _as_httpx_errors():
        return await send(request)


@contextmanager
def _as_httpx_errors() -> Iterator[None]:
    try:
        yield
    except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
        raise httpx.ConnectError(str(error)) from error
    except aiohttp.ClientError as error:
        raise httpx.ReadError(str(error)) from error
