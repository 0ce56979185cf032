"""Every call to a server but generation. The body of `/server_info` holds the server's key, and is never shown."""

import ssl
from collections.abc import Mapping
from functools import cache
from typing import TypeVar

import httpx
import msgspec

from engines.errors import Faulty, Unreachable
from engines.sglang import wire

T = TypeVar("T")

IDLE_SECONDS = 2
"""SGLang closes a connection after five idle seconds. Dropping it well before avoids sending into that close."""
CONNECT_SECONDS = 10


class ModelInfo(msgspec.Struct):
    weight_version: str


class Control:
    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        self.url = url
        limits = httpx.Limits(keepalive_expiry=IDLE_SECONDS)
        self._client = httpx.AsyncClient(headers=headers, limits=limits, trust_env=False, verify=_trust())

    async def send(self, path: str, body: object = None, *, timeout: float = 10) -> httpx.Response:
        """POST the body, or GET if there is none."""
        method = "GET" if body is None else "POST"
        timeouts = httpx.Timeout(timeout, connect=CONNECT_SECONDS)
        try:
            return await self._client.request(method, self.url + path, json=body, timeout=timeouts)
        except (httpx.RequestError, httpx.InvalidURL) as error:
            raise Unreachable(
                f"Engine {self.url} did not answer {path}: {str(error) or type(error).__name__}"
            ) from error
        except AttributeError as error:
            # On uvloop a connection that is reset just as it opens has no socket, and anyio asks that for its peer.
            if error.name != "getpeername":
                raise
            raise Unreachable(f"Engine {self.url} reset the connection for {path}") from error

    async def call(self, path: str, body: object = None, *, timeout: float = 10) -> bytes:
        response = await self.send(path, body, timeout=timeout)
        if response.status_code in (401, 403):
            raise Faulty(f"Engine {self.url} refused {path}: the engine key is missing or wrong")
        if response.status_code != 200:
            message = wire.complaint(response.content)
            raise Faulty(f"Engine {self.url} answered {path} with status {response.status_code}: {message}")
        return response.content

    async def read(self, shape: type[T], path: str, body: object = None, *, timeout: float = 10) -> T:
        try:
            return msgspec.json.decode(await self.call(path, body, timeout=timeout), type=shape)
        except ValueError as error:
            raise Faulty(f"Engine {self.url} does not answer {path} as SGLang does: {error}") from error

    async def version(self) -> tuple[int, bool]:
        """The version, and whether the server was ever given one."""
        label = (await self.read(ModelInfo, "/model_info")).weight_version
        try:
            return wire.version_of(label), label != wire.UNLABELLED
        except ValueError as error:
            raise Faulty(f"Engine {self.url} cannot be used: {error}. Start it without --weight-version") from error

    async def ready(self) -> bool:
        """Unlike `/health`, this answers during a pause."""
        return (await self.send("/ready")).status_code != 503

    async def close(self) -> None:
        await self._client.aclose()


@cache
def _trust() -> ssl.SSLContext:
    """Reading the certificates blocks for many milliseconds, so all engines share them."""
    return ssl.create_default_context()
