"""The `rollout-router` command. Whatever keeps it from running is said in one line."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Any, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from router import logs
from router.commands import check, collect, export, serve, show, status, verify
from router.options import POSITIONAL, Options
from sessions.errors import Unusable

_COMMANDS = (serve, collect, status, show, export, verify, check)


def main(arguments: Sequence[str] | None = None) -> int:
    given = vars(_parser().parse_args(arguments))
    command = given.pop("command")
    # Without torch, transformers says on import that it has no models; the router needs none of them.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    try:
        options = _read_options(command.Options, given)
        logs.configure(options.log_format, options.log_level)
        status: int = command.run(options)
    except Unusable as error:
        print(f"rollout-router: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("rollout-router", description="Record exact rollouts for reinforcement learning.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in _COMMANDS:
        subparser = commands.add_parser(
            command.__name__.rpartition(".")[2],
            help=command.__doc__,
            description=command.__doc__,
            epilog="Each flag is also an environment variable: --admin-key is ROLLOUT_ROUTER_ADMIN_KEY.",
            argument_default=argparse.SUPPRESS,
        )
        subparser.set_defaults(command=command)
        for name, field in command.Options.model_fields.items():
            _add_argument(subparser, field.alias or name, field)
    return parser


def _add_argument(parser: argparse.ArgumentParser, name: str, field: FieldInfo) -> None:
    if POSITIONAL in field.metadata:
        parser.add_argument(name, metavar=name.upper(), help=field.description)
        return
    action = "store_true" if field.annotation is bool else "append" if get_origin(field.annotation) is list else "store"
    default = f" Default: {field.default}." if field.default and not field.is_required() else ""
    parser.add_argument(_flag(name), action=action, help=f"{field.description}{default}")


def _read_options(kind: type[Options], given: dict[str, Any]) -> Options:
    try:
        return kind(**given)
    except ValidationError as error:
        fault = error.errors()[0]
        cause = fault["msg"].removeprefix("Value error, ")
        raise Unusable(f"{_flag(fault['loc'][0])}: {cause}" if fault["loc"] else cause) from None


def _flag(name: object) -> str:
    return "--" + str(name).replace("_", "-")
