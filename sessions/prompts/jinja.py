"""The Jinja that chat templates are written for: transformers' settings, filters and functions, in a sandbox."""

import json
from collections.abc import Callable, MutableMapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from sessions.errors import Unusable

_DICT_ATTRIBUTES = frozenset(dir(dict))


class _Generation(Extension):
    """`{% generation %}` tells trainers where the assistant speaks. It renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Namespace(Namespace):
    """Holds no private names, through which a template could hand Python's protocols an object of its making."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        Namespace.__init__(self)
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: object) -> None:
        if name.startswith("_"):
            raise SecurityError(f"a namespace cannot hold {name!r}")
        Namespace.__setitem__(self, name, value)


class _Dict:
    """`dict`, without the type's own methods."""

    def __call__(self, *args: Any, **kwargs: Any) -> dict[object, object]:
        return dict(*args, **kwargs)

    def fromkeys(self, keys: list[object], value: object = None) -> dict[object, object]:
        return dict.fromkeys(keys, value)


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # Templates mostly write `message.role`, which Jinja finds only after raising an AttributeError.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # Jinja's verdict on these types depends on the name alone, and takes a dozen `isinstance` calls to reach.
        if type(obj) in (str, LoopContext, _Namespace):
            return not attr.startswith("_")
        return (type(obj) is dict and attr in ("get", "items")) or super().is_safe_attribute(obj, attr, value)

    def make_globals(self, d: MutableMapping[str, Any] | None) -> MutableMapping[str, Any]:
        # Each render copies these, which is slow from Jinja's ChainMap.
        return {**self.globals, **(d or {})}


def _tojson(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


_SANDBOX = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
_SANDBOX.filters["tojson"] = _tojson
_SANDBOX.globals.update(
    raise_exception=_raise_exception,
    strftime_now=lambda form: datetime.now().strftime(form),
    namespace=_Namespace,
    dict=_Dict(),
)
FUNCTIONS = frozenset(_SANDBOX.globals)


def parse(source: str) -> nodes.Template:
    try:
        return _SANDBOX.parse(source)
    except TemplateSyntaxError as error:
        raise _broken(error) from error


def compile_template(source: str, rewrite: Callable[[str], str]) -> Template:
    """Compiles `source`, with `rewrite` applied to each of its string literals and runs of text."""
    tree = parse(source)
    for data in tree.find_all(nodes.TemplateData):
        data.data = rewrite(data.data)
    for constant in tree.find_all(nodes.Const):
        if isinstance(constant.value, str):
            constant.value = rewrite(constant.value)
    try:
        return _SANDBOX.from_string(tree)
    except TemplateSyntaxError as error:
        raise _broken(error) from error


def _broken(error: TemplateSyntaxError) -> Unusable:
    return Unusable(f"The chat template is broken at line {error.lineno}: {error.message}")
