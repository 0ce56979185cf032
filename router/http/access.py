"""Who may call what. A session's ID opens its own agent routes, and nothing else."""

import hmac
from functools import lru_cache
from urllib.parse import urlsplit

from router.http.asgi import Headers
from router.options import is_loopback
from sessions.errors import Forbidden, Unauthorized
from sessions.session import ID_PREFIX

_SESSION_KEY = ID_PREFIX.encode()


def check_origin(headers: Headers, admin_key: str | None) -> None:
    """With no key, a web page could reach loopback from its visitor's browser, directly or by rebinding its name."""
    if admin_key is not None:
        return
    host, origin = headers.get(b"host", b""), headers.get(b"origin")
    if not _is_local(host):
        raise Forbidden("With no --admin-key, the Host header must name loopback.", code="foreign_host")
    if origin is not None and origin.partition(b"://")[2] != host:
        raise Forbidden("With no --admin-key, requests from other origins are refused.", code="foreign_origin")


@lru_cache(maxsize=16)
def _is_local(host: bytes) -> bool:
    try:
        return is_loopback(urlsplit("//" + host.decode("latin-1")).hostname)
    except ValueError:
        return False


def check_admin(headers: Headers, admin_key: str | None) -> None:
    if admin_key is not None and not any(hmac.compare_digest(key, admin_key.encode()) for key in _keys(headers)):
        raise Unauthorized("This route needs the header `Authorization: Bearer <admin key>`.")


def named_session(headers: Headers) -> str | None:
    """The session that a call under /v1 names, whether it exists or not."""
    if (id := headers.get(b"x-session-id")) is None:
        id = next((key for key in _keys(headers) if key.startswith(_SESSION_KEY)), None)
    return None if id is None else id.decode("latin-1")


def _keys(headers: Headers) -> tuple[bytes, bytes]:
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    return token.strip() if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")
