"""Chooses a model's reply format by evidence: the one that reads back what its own template writes."""

import contextlib
from pathlib import Path

import msgspec

from sessions.errors import Unusable
from sessions.prompts.checkpoint import Checkpoint
from sessions.prompts.renderer import Renderer
from sessions.replies.evidence import Evidence
from sessions.replies.layout import FormatFile, ReplyFormat

__all__ = ["BUILT_IN", "ReplyFormat", "choose_format"]

_FOLDER = Path(__file__).with_name("builtin")
_OWN = "checkpoint"
_PLAIN = "hermes"

BUILT_IN = tuple(sorted((path.stem for path in _FOLDER.glob("*.json")), key=lambda name: (name != _PLAIN, name)))
"""In order of preference among equals. Hermes leads, as the convention of the tool prompt."""


def choose_format(checkpoint: Checkpoint, renderer: Renderer, name: str | None = None) -> ReplyFormat:
    """`name` is a built-in format, `checkpoint` for the checkpoint's own, or the path of a JSON file."""
    if name is not None:
        return _load(name, checkpoint)
    evidence = Evidence(renderer)
    candidates = []
    for each in (*BUILT_IN, _OWN):  # The checkpoint's own comes last, since it has no grammar.
        with contextlib.suppress(Unusable):  # It may have none, and a format may need a newer transformers.
            candidates.append(_load(each, checkpoint))
    score, best = max(((evidence.score(each), each) for each in candidates), key=lambda pair: pair[0])
    if not score.calls:
        best.warning = (
            "No known reply format reads the tool calls of this model's chat template, so requests with tools are "
            "refused. Start the router with a reply format file that does, or with another chat template."
        )
    return best


def _load(name: str, checkpoint: Checkpoint) -> ReplyFormat:
    try:
        file = _read(name, checkpoint)
        reasoning = file.grammar.reasoning if file.grammar else None
        # To a model whose template knows no reasoning, `<think>` is text, which a reward may well look for.
        known = not reasoning or any(tag.strip() in checkpoint.template for tag in (reasoning.open, reasoning.close))
        return ReplyFormat(name, file, reasons=known or name not in BUILT_IN)
    except OSError as error:
        raise Unusable(
            f"The reply format {name!r} is neither one of {', '.join(BUILT_IN)} nor a readable file: {error.strerror}."
        ) from error
    except (ValueError, msgspec.DecodeError) as error:
        raise Unusable(f"The reply format {name!r} is not valid: {error}") from error


def _read(name: str, checkpoint: Checkpoint) -> FormatFile:
    if name == _OWN:
        if not checkpoint.response_template:
            raise ValueError("the checkpoint has no response_template.")
        return FormatFile(checkpoint.response_template)
    path = _FOLDER / f"{name}.json" if name in BUILT_IN else Path(name)
    return msgspec.json.decode(path.read_bytes(), type=FormatFile)
