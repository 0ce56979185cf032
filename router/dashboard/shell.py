"""The dashboard's files. They hold no data, so they need no key; the browser lets them reach only this origin."""

from pathlib import Path

from fastapi.responses import RedirectResponse, Response
from starlette.types import Scope

_STATIC = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{use} 'none'" for use in ("base-uri", "form-action", "frame-ancestors", "trusted-types")),
    # With no trusted type allowed, the browser refuses to parse any string as HTML.
    "require-trusted-types-for 'script'",
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}


def _responses() -> dict[str, Response]:
    files = {
        f"/ui/{path.relative_to(_STATIC).as_posix()}": Response(path.read_bytes(), 200, _HEADERS, media_type)
        for suffix, media_type in _TYPES.items()
        for path in _STATIC.rglob(f"*{suffix}")
    }
    # Every address is relative, so that a proxy may serve the router under a prefix.
    return files | {"/ui/": files["/ui/index.html"], "/ui": RedirectResponse("ui/")}


_RESPONSES = _responses()


def shell_file(scope: Scope) -> Response | None:
    return _RESPONSES.get(scope["path"]) if scope["method"] in ("GET", "HEAD") else None
