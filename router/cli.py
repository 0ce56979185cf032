"""The `rollout-router` command. Whatever keeps it from starting is said in one line."""

import argparse
import logging
import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, get_origin

from pydantic import ValidationError

from router.options import ModelOptions, Options, ServeOptions
from sessions.errors import Unusable

if TYPE_CHECKING:
    import socket

    from router.model import Model

logger = logging.getLogger(__name__)

# Commands import what they need when they run, so that --help and a wrong flag are answered at once.


def serve(options: ServeOptions) -> int:
    """Serve agents and trainers."""
    from importlib.util import find_spec

    import uvloop

    from router import serve
    from sessions.prompts.check import check_template

    if not options.engine and not find_spec("torch"):
        raise Unusable("The embedded engine needs the extra `local`. Install it, or give --engine with an SGLang URL.")
    with serve.listen(options) as listener:
        model = _load(options, weights=not options.engine)
        if not (report := check_template(model.renderer)).exact:
            logger.warning("%s", "\n".join(report.lines))
        if model.reply_format.warning:
            logger.warning("%s", model.reply_format.warning)
        uvloop.run(serve.serve(options, model, listener, lambda: print(_welcome(options, listener), flush=True)))
    return 0


def check(options: ModelOptions) -> int:
    """Check that a model's chat template gives exact tokens, turn by turn."""
    from sessions.prompts.check import check_template

    model = _load(options, weights=False)
    report = check_template(model.renderer)
    print(*report.lines, model.reply_format.warning or f"Reply format: {model.reply_format.name}.", sep="\n")
    return 0 if report.exact else 1


def _load(options: ModelOptions, *, weights: bool) -> "Model":
    from router.model import load_model

    return load_model(
        options.model, chat_template=options.chat_template, reply_format=options.reply_format, weights=weights
    )


def _welcome(options: ServeOptions, listener: "socket.socket") -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(options.host, options.host)
    url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    key = ' -H "Authorization: Bearer $ROLLOUT_ROUTER_ADMIN_KEY"' if options.admin_key else ""
    hello = '{"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 32}'
    return (
        f"rollout-router is serving {options.model} at {url}\n\n"
        f"  Chat:             curl {url}/v1/chat/completions{key} -d '{hello}'\n"
        f"  Open a session:   curl -X POST {url}/sessions{key}\n"
    )


_COMMANDS: dict[Callable[[Any], int], type[Options]] = {serve: ServeOptions, check: ModelOptions}


def _flag(name: object) -> str:
    return "--" + str(name).replace("_", "-")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("rollout-router", description="Record exact rollouts for reinforcement learning.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for run, options in _COMMANDS.items():
        command = commands.add_parser(
            run.__name__,
            help=run.__doc__,
            description=run.__doc__,
            epilog="Each flag is also an environment variable: --data-dir is ROLLOUT_ROUTER_DATA_DIR.",
            argument_default=argparse.SUPPRESS,
        )
        command.set_defaults(run=run)
        for name, field in options.model_fields.items():
            action = (
                "store_true"
                if field.annotation is bool
                else "append"
                if get_origin(field.annotation) is list
                else "store"
            )
            default = f" Default: {field.default}." if field.default and not field.is_required() else ""
            command.add_argument(_flag(name), action=action, help=f"{field.description}{default}")
    return parser


def _read_options(kind: type[Options], given: dict[str, Any]) -> Options:
    try:
        return kind(**given)
    except ValidationError as error:
        fault = error.errors()[0]
        cause = fault["msg"].removeprefix("Value error, ")
        raise Unusable(f"{_flag(fault['loc'][0])}: {cause}" if fault["loc"] else cause) from None


def main(arguments: Sequence[str] | None = None) -> int:
    given = vars(_parser().parse_args(arguments))
    run = given.pop("run")
    # Without torch, transformers says on import that it has no models; the router needs none of them.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    for package in ("engines", "router", "sessions"):
        logging.getLogger(package).setLevel(logging.INFO)
    try:
        return run(_read_options(_COMMANDS[run], given))  # type: ignore[no-any-return]
    except Unusable as error:
        print(f"rollout-router: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
