"""What the dialects share in reading a body. Every refusal names the field at fault."""

import re
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta

from sessions.errors import Invalid
from sessions.freeform import MAX_DEPTH
from sessions.messages import Frame, JsonObject, Tool
from sessions.sampling import Asked

MAX_MESSAGES = 100_000
MAX_TOOLS = 4096

Count = Annotated[int, Meta(ge=1)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
StopString = Annotated[str, Meta(max_length=1024)]
StopStrings = Annotated[list[StopString], Meta(max_length=32)]

Body = TypeVar("Body")

_REFUSED_EVEN_EMPTY = ("input_ids", "lora_path", "logprob_start_len")
_PLACE = re.compile(r" - at `\$\.?([^`]*)`$")
_TOO_DEEP = f"The body is nested more than {MAX_DEPTH} levels deep."


class Refused(Asked, kw_only=True):
    """Fields of SGLang's and vLLM's that would change the reply, and that only the router may set."""

    input_ids: object = None
    lora_path: object = None
    logprob_start_len: object = None
    chat_template: object = None
    continue_final_message: object = None
    echo: object = None
    ignore_eos: object = None
    min_tokens: object = None
    stop_regex: object = None
    regex: object = None
    ebnf: object = None
    structured_outputs: object = None
    guided_json: object = None
    guided_regex: object = None
    guided_choice: object = None
    guided_grammar: object = None
    custom_logit_processor: object = None


def refuse_used(body: Refused, refused: type[Refused]) -> None:
    """Ignoring one of the fields of `refused` would silently give another reply than the one asked for."""
    for name in refused.__struct_fields__[len(Asked.__struct_fields__) :]:
        value = getattr(body, name)
        if value is not None and (value or name in _REFUSED_EVEN_EMPTY):
            raise unsupported(f"`{name}`", name)


def decode(decoder: msgspec.json.Decoder[Body], body: bytes) -> Body:
    try:
        return decoder.decode(body)
    except msgspec.ValidationError as error:
        place = _PLACE.search(str(error))
        cause = _PLACE.sub("", str(error))[:300]
        raise Invalid(f"{place[1] if place else 'The body'}: {cause}.", param=place[1] if place else None) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Invalid(f"The body is not valid JSON in UTF-8: {error}.", code="invalid_json") from None
    except RecursionError:
        raise Invalid(_TOO_DEEP) from None


def unsupported(feature: str, param: str) -> Invalid:
    return Invalid(f"{feature} is not supported.", code="unsupported_feature", param=param)


def unsupported_type(what: str, type: str, param: str) -> Invalid:
    return unsupported(f"{what} of type `{type[:40]}`", param)


def missing(what: str, field: str, param: str) -> Invalid:
    return Invalid(f"{what} needs `{field}`.", param=param)


def stop_strings(stop: str | list[str] | None) -> tuple[str, ...]:
    """An empty one would end the reply at its first token."""
    return tuple(filter(None, [stop] if isinstance(stop, str) else stop or ()))


def frame_of(
    tools: tuple[Tool, ...], given: JsonObject | None, *, effort: str | None, thinking: bool | None = None
) -> Frame:
    """Templates know the two switches for reasoning by these names. Arguments that are `given` outright win."""
    switches = {"reasoning_effort": effort or None, "enable_thinking": False if effort == "none" else thinking}
    return Frame(tools, {name: value for name, value in switches.items() if value is not None} | (given or {}))


def arguments_text(arguments: str | JsonObject | None) -> str:
    """An object is spaced as a sampled call is, so that most echoes match without being parsed again."""
    if not isinstance(arguments, dict):
        return arguments or ""
    try:
        return msgspec.json.format(msgspec.json.encode(arguments), indent=0).decode()
    except RecursionError:
        raise Invalid(_TOO_DEEP) from None
