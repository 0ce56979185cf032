"""The port. It is taken before anything slow is done, and connections wait there until a process is ready."""

import socket

from router.options import ServeOptions
from sessions.errors import Unusable

BACKLOG = 8192


def listen(options: ServeOptions) -> socket.socket:
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        return socket.create_server((options.host, options.port), family=family, backlog=BACKLOG)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise Unusable(
            f"Cannot listen on {options.host}:{options.port}: {cause}. Use another --port or --host."
        ) from None
