"""Calls to one router. A call is repeated while the router is away, and only where that has no second effect."""

import asyncio
import logging
import random
import re
import secrets
import time
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

import httpx
import msgspec
import numpy as np
from pydantic import BaseModel, ValidationError

from router.client.errors import Conflict, Invalid, NotFound, Refused, RouterError, Unreachable
from sessions.session import ID_PREFIX

logger = logging.getLogger(__name__)

T = TypeVar("T")
Order = TypeVar("Order", bound=BaseModel)

ANSWER_SECONDS = 120.0
CONNECT_SECONDS = 10
_FIRST_DELAY, _LONGEST_DELAY = 0.05, 2.0
_REFUSALS: dict[int, type[Refused]] = {400: Invalid, 404: NotFound, 409: Conflict}
_SESSION_ID = re.compile(rf"({ID_PREFIX}[0-9a-f]{{8}})[0-9a-f]+")


def open_http(headers: Mapping[str, str]) -> httpx.AsyncClient:
    """aiohttp takes as long to import as all the rest, so it waits until it is needed."""
    from router.client.transport import Http

    return Http(headers)


def path_to(kind: str, name: str) -> str:
    if not name:
        raise Invalid("The name is empty.", param="name")
    # A bare "." or ".." would be resolved as a step in the path.
    return f"/{kind}/{quote(name, safe='').replace('.', '%2E')}"


def redact(text: str) -> str:
    return _SESSION_ID.sub(r"\1…", text)


def describe(error: BaseException) -> str:
    """An exception in one short line that opens no session."""
    text = redact(" ".join(str(error).split()))[:500]
    return f"{type(error).__name__}: {text}".removesuffix(": ").encode(errors="replace").decode()


def checked(model: type[Order], **fields: Any) -> Order:
    """The router's own rules, applied before anything is sent."""
    try:
        return model(**{name: _plain(value) for name, value in fields.items()})
    except ValidationError as error:
        faults = [f"{'.'.join(map(str, each['loc'])) or model.__name__}: {each['msg']}" for each in error.errors()]
        raise Invalid("; ".join(faults) + ".") from None


def _plain(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else value


def _encodable(value: object) -> object:
    if isinstance(value, BaseModel):
        return value.model_dump(exclude_unset=True)
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise Invalid(f"A value of type {type(value).__name__} cannot be sent as JSON.")


class Answer(NamedTuple):
    status: int
    body: memoryview

    def read(self, shape: type[T]) -> T:
        try:
            return msgspec.json.decode(self.body, type=shape)
        except msgspec.DecodeError as error:
            raise RouterError(f"The answer is not a rollout router's: {error}.") from None


class _Problem(msgspec.Struct):
    message: str
    code: str | None = None
    param: str | None = None


class _ErrorBody(msgspec.Struct):
    error: _Problem


class Link:
    def __init__(self, url: str, admin_key: str | None, patience: float) -> None:
        self.url = url
        self._patience = patience
        self._http = open_http({"authorization": f"Bearer {admin_key}"} if admin_key else {})
        self._away = False

    async def close(self) -> None:
        await self._http.aclose()

    async def call(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        query: Mapping[str, Any] | None = None,
        seconds: float | None = ANSWER_SECONDS,
        repeatable: bool = True,
    ) -> Answer:
        """`seconds` is the longest silence. A call that is not `repeatable` is sent again only if it did nothing."""
        request = self._http.build_request(
            method,
            self.url + path,
            params=query,
            content=None if body is None else msgspec.json.encode(body, enc_hook=_encodable),
            headers={"idempotency-key": secrets.token_hex(16), "content-type": "application/json"},
            timeout=httpx.Timeout(None, connect=CONNECT_SECONDS, read=seconds),
        )
        deadline, delay, may_have_acted = None, _FIRST_DELAY, False
        while True:
            try:
                answer = await self._send(request)
            except httpx.TransportError as error:
                cause = describe(error)
                may_have_acted |= not isinstance(error, httpx.ConnectError)
            else:
                if answer.status < 300 or (answer.status == 404 and method == "DELETE" and may_have_acted):
                    self._away = False
                    return answer
                refusal = _refusal(answer)
                from_proxy = refusal.code is None and answer.status in (502, 503, 504)
                if answer.status != 503 and not from_proxy:
                    raise refusal
                cause = str(refusal)
                may_have_acted |= from_proxy
            if may_have_acted and not repeatable:
                raise Unreachable(f"The router's answer was lost, so the call may or may not have acted. {cause}")
            deadline = deadline or time.monotonic() + self._patience
            await self._wait(min(delay, deadline - time.monotonic()), cause)
            delay = min(2 * delay, _LONGEST_DELAY)

    async def _send(self, request: httpx.Request) -> Answer:
        response = await self._http.send(request, stream=True)
        try:
            return Answer(response.status_code, await _read(response))
        finally:
            await response.aclose()

    async def _wait(self, seconds: float, cause: str) -> None:
        if seconds <= 0:
            raise Unreachable(f"Gave up on the router at {self.url} after {self._patience:g} s. {cause}")
        if not self._away:
            self._away = True
            logger.warning("Waiting up to %g s for the router at %s. %s", self._patience, self.url, cause)
        await asyncio.sleep(seconds * random.uniform(0.5, 1))


async def _read(response: httpx.Response) -> memoryview:
    """A body of known length goes straight into one aligned, writable buffer, which a batch's arrays then view."""
    if "content-length" not in response.headers or "content-encoding" in response.headers:
        return memoryview(bytearray(await response.aread()))
    buffer, end = np.empty(int(response.headers["content-length"]), np.uint8).data, 0
    async for chunk in response.aiter_raw():
        buffer[end : end + len(chunk)] = chunk
        end += len(chunk)
    return buffer


def _refusal(answer: Answer) -> Refused:
    try:
        problem = answer.read(_ErrorBody).error
    except RouterError:
        return Refused(f"Status {answer.status}, with an answer that is not a rollout router's.", answer.status)
    return _REFUSALS.get(answer.status, Refused)(problem.message, answer.status, problem.code, problem.param)
