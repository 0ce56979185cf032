"""Reading a request and writing an answer at the level of ASGI, where a turn costs least."""

from collections.abc import Mapping

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Send

from sessions.errors import Invalid, TooLarge

Headers = dict[bytes, bytes]


async def read_body(receive: Receive, headers: Headers, limit: int) -> bytes:
    if headers.get(b"content-encoding", b"identity") != b"identity":
        raise Invalid("Compressed bodies are not supported.", code="unsupported_feature")
    chunks, size, more = [], 0, True
    declared = int(headers.get(b"content-length", 0))
    while more and max(size, declared) <= limit:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        chunks.append(message.get("body", b""))
        size += len(chunks[-1])
        more = message.get("more_body", False)
    if max(size, declared) > limit:
        raise TooLarge(f"The body is larger than {limit // 2**20} MiB.")
    return b"".join(chunks).removeprefix(b"\xef\xbb\xbf")


def idempotency_key(headers: Headers) -> str | None:
    key = headers.get(b"idempotency-key")
    if key and len(key) > 255:
        raise Invalid("The Idempotency-Key is longer than 255 characters.")
    return key.decode("latin-1") if key else None


async def send_json(send: Send, status: int, body: bytes, extra: Mapping[str, str] | None = None) -> None:
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    if extra:
        headers += [(name.encode(), value.encode()) for name, value in extra.items()]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
