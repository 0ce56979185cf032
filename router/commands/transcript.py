"""A session as lines of text. Each line of a message stands behind a bar, so that none can pass for the tree's own."""

import json
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from router.commands.answers import Message, SessionDetail, Turn
from router.commands.terminal import counted, plain
from router.logs import short_id
from sessions.messages import JsonObject

_END_CHARACTERS, _END_LINES = 200, 4
_LABEL, _NARROWEST = 10, 20
_STEP = "    "


@dataclass(frozen=True, slots=True)
class Transcript:
    session: SessionDetail
    full: bool
    width: int | None
    """Where text is wrapped, if anywhere."""

    def lines(self, only: int | None) -> Iterator[str]:
        yield from self._summary()
        turns, sampling = self.session.turns, None
        for turn, depth in _walk(turns) if only is None else [(turns[only], 0)]:
            indent = _STEP * depth
            yield ""
            yield indent + _heading(turn)
            for label, text in self._parts(turn, new_sampling=turn.sampling != sampling):
                yield from self._block(f"{indent}  ", label, text)
            sampling = turn.sampling

    def _summary(self) -> Iterator[str]:
        session = self.session
        reward = "" if session.reward is None else f", reward {session.reward:g}"
        leaves = len(session.turns) - len({turn.parent for turn in session.turns} - {None})
        sampled = counted(sum(turn.completion_tokens for turn in session.turns), "token")
        yield f"Session {short_id(session.session_id)}: {session.state}{reward}"
        yield f"{counted(len(session.turns), 'turn')}, {counted(leaves, 'sample')}, {sampled} sampled"
        ended = session.finished_at and timedelta(seconds=round(session.finished_at - session.created_at))
        created = f"{datetime.fromtimestamp(session.created_at, UTC):%Y-%m-%dT%H:%M:%SZ}"
        facts = {
            "error": session.error,
            "created": created + ("" if ended is None else f", ended after {ended}"),
            "group": session.group_id,
            "prompt": session.prompt_id,
            "settings": _pairs(session.settings | {"metadata": None}),
            "components": session.components and _json(session.components),
            "metadata": session.metadata and _json(session.metadata),
        }
        for label, text in facts.items():
            if text:
                yield from self._block("  ", label, text)

    def _parts(self, turn: Turn, *, new_sampling: bool) -> Iterator[tuple[str, str]]:
        if new_sampling:
            yield "sampling", _pairs(turn.sampling)
        if turn.chat_template_kwargs:
            yield "template", _pairs(turn.chat_template_kwargs)
        if tools := turn.tools:
            yield "tools", "\n".join(map(_json, tools)) if self.full else ", ".join(str(each["name"]) for each in tools)
        for message in turn.messages:
            yield from _message(message, message.role)
        yield from _message(turn.reply, "reply")

    def _block(self, indent: str, label: str, text: str) -> Iterator[str]:
        head, tail = (text, "") if self.full else _ends(text)
        left_out = len(text) - len(head) - len(tail)
        rows = [f"| {row}" for row in self._rows(head, indent)]
        if left_out:
            rows.append(f": {left_out:,} characters are left out; --full shows them")
            rows += [f"| {row}" for row in self._rows(tail, indent)]
        for row in rows:
            yield f"{indent}{label:{_LABEL}} {row}"
            label = ""

    def _rows(self, text: str, indent: str) -> Iterator[str]:
        room = self.width and max(self.width - len(indent) - _LABEL - len(" | "), _NARROWEST)
        for line in text.split("\n"):
            row = plain(line.expandtabs(4))
            yield from textwrap.wrap(row, room) if room and len(row) > room else [row]


def _walk(turns: Sequence[Turn]) -> Iterator[tuple[Turn, int]]:
    """Depth first. A turn's largest subtree comes last and is not indented, so no depth exceeds log2 of the turns."""
    sizes = [1] * len(turns)
    children: defaultdict[int | None, list[Turn]] = defaultdict(list)
    for turn in reversed(turns):
        children[turn.parent].append(turn)
        if turn.parent is not None:
            sizes[turn.parent] += sizes[turn.turn]
    stack = [(root, 0) for root in children[None]]
    while stack:
        turn, depth = stack.pop()
        yield turn, depth
        if following := children[turn.turn]:
            main = max(following, key=lambda child: sizes[child.turn])
            stack += [(main, depth), *((child, depth + 1) for child in following if child is not main)]


def _heading(turn: Turn) -> str:
    parent = "" if turn.parent is None else f", after {turn.parent}"
    branch = f", branch: {turn.branch_reason}" if turn.branch_reason else ""
    prompt = f"{counted(turn.prompt_tokens, 'prompt token')} ({turn.context_tokens:,} new)"
    return f"Turn {turn.turn}{parent}{branch} - {prompt}, {turn.completion_tokens:,} sampled, {turn.finish_reason}"


def _message(message: Message, label: str) -> Iterator[tuple[str, str]]:
    if message.reasoning_content:
        yield "reasoning", message.reasoning_content
    if message.content is not None:
        source = " ".join(filter(None, (message.name, message.tool_call_id)))
        yield label, f"[{source}] {message.content}" if source else message.content
    for call in message.tool_calls:
        yield "call", f"[{call.id}] {call.function.name}({call.function.arguments})"


def _ends(text: str) -> tuple[str, str]:
    """A long text's beginning and its end, where an answer tends to be."""
    head = "\n".join(text[:_END_CHARACTERS].split("\n")[:_END_LINES])
    tail = "\n".join(text[-_END_CHARACTERS:].split("\n")[-_END_LINES:])
    worth_it = len(text) > 3 * _END_CHARACTERS or text.count("\n") > 3 * _END_LINES
    return (head, tail) if worth_it and len(head) + len(tail) < len(text) else (text, "")


def _pairs(fields: JsonObject) -> str:
    return " ".join(f"{name}={_json(value)}" for name, value in fields.items() if value is not None)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
