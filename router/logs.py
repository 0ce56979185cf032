"""One line for each event, as logfmt or JSON. No line holds a key, a whole session ID or a message's text."""

import json
import logging
import re
import time
from contextlib import suppress
from typing import Literal

import msgspec

from sessions.session import ID_PREFIX

Format = Literal["text", "json"]

_SHOWN_DIGITS = 8
_SESSION_ID = re.compile(rf"({ID_PREFIX}[0-9a-f]{{{_SHOWN_DIGITS}}})[0-9a-f]+")
_BARE = re.compile(r"[\w.:/+-]+", re.ASCII)


def short_id(session_id: str) -> str:
    """Enough to find a session by. The whole ID would let a reader into it."""
    return session_id[: len(ID_PREFIX) + _SHOWN_DIGITS]


class _Formatter(logging.Formatter):
    def __init__(self, format: Format) -> None:
        super().__init__()
        self._json = format == "json"

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created)) + f".{int(record.msecs):03}Z",
            "level": record.levelname.lower(),
            "message": record.getMessage().strip(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        line = _json(fields) if self._json else " ".join([f"{name}={_quoted(value)}" for name, value in fields.items()])
        # Also in what a library logs, such as a path in an exception.
        return _SESSION_ID.sub(r"\1", line)


def _quoted(value: object) -> str:
    return value if isinstance(value, str) and _BARE.fullmatch(value) else _json(value)


def _json(value: object) -> str:
    """An error may quote anything, so whatever a terminal would act on is escaped."""
    with suppress(UnicodeEncodeError):
        if (text := msgspec.json.encode(value).decode()).isprintable():
            return text
    return json.dumps(value)


def configure(format: Format = "text", level: str = "info") -> None:
    # No line shows these, and looking them up is a good part of a line's cost.
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(format))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    for package in ("engines", "router", "sessions"):
        logging.getLogger(package).setLevel(level.upper())
