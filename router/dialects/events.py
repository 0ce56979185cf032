"""Server-sent events. The event for a token is joined from bytes that were encoded once for the whole stream."""

from msgspec.json import encode

_END = b"\n\n"


def event(data: object) -> bytes:
    return b"data: " + encode(data) + _END


def named_event(name: str, **fields: object) -> bytes:
    return b"event: %b\n%b" % (name.encode(), event({"type": name, **fields}))


def left_open(whole: bytes) -> bytes:
    """An event without its closing brace, for more fields to follow."""
    return whole.removesuffix(b"}" + _END) + b","
