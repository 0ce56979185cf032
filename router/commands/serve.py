"""Serve agents and trainers."""

import logging
import socket
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

from router.listener import listen
from router.options import ServeOptions
from router.workers import supervise
from sessions.errors import Unusable

logger = logging.getLogger(__name__)

Options = ServeOptions


def run(options: ServeOptions) -> int:
    if not options.engine and not find_spec("torch"):
        raise Unusable("The embedded engine needs the extra `local`. Install it, or give --engine with an SGLang URL.")
    with listen(options) as listener:
        work, welcome = partial(_work, options, listener), partial(print, _welcome(options, listener), flush=True)
        if options.workers > 1:
            return supervise(options.workers, listener, work, welcome)
        work(welcome, True)
    return 0


def _work(options: ServeOptions, listener: socket.socket, ready: Callable[[], None], first: bool) -> None:
    import uvloop

    from router.model import load_model
    from router.serve import serve
    from sessions.prompts.check import check_template

    model = load_model(
        options.model,
        chat_template=options.chat_template,
        reply_format=options.reply_format,
        weights=not options.engine,
    )
    if first and not (report := check_template(model.renderer)).exact:
        logger.warning("%s", "\n".join(report.lines))
    if first and model.reply_format.warning:
        logger.warning("%s", model.reply_format.warning)
    uvloop.run(serve(options, model, listener, ready, first=first))


def _welcome(options: ServeOptions, listener: socket.socket) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(options.host, options.host)
    url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    key = ' -H "Authorization: Bearer $ROLLOUT_ROUTER_ADMIN_KEY"' if options.admin_key else ""
    hello = '{"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 32}'
    return (
        f"rollout-router is serving {options.model} at {url}\n\n"
        f"  Chat:             curl {url}/v1/chat/completions{key} -d '{hello}'\n"
        f"  Open a session:   curl -X POST {url}/sessions{key}\n"
    )
