"""The children of one turn, and why a new one differs from them."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import get_args

from sessions.meaning import same_frame, same_messages, same_reply, same_tools
from sessions.messages import Frame, Message
from sessions.turns import BranchReason, Exchange, Turn

_CLOSEST_FIRST = get_args(BranchReason)
_FEW = 8


class Siblings:
    """Once they are many, they are indexed, so that a request is compared only with those that begin as it does."""

    __slots__ = ("_by_opening", "_turns")

    def __init__(self, first: Turn) -> None:
        self._turns = [first]
        self._by_opening: dict[str | None, list[Turn]] | None = None

    def add(self, turn: Turn) -> None:
        self._turns.append(turn)
        if self._by_opening is not None:
            self._by_opening.setdefault(_opening(turn.exchange.messages), []).append(turn)
        elif len(self._turns) > _FEW:
            turns, self._turns, self._by_opening = self._turns, [], {}
            for each in turns:
                self.add(each)

    def like(self, messages: Sequence[Message], start: int = 0) -> Sequence[Turn]:
        """All whose messages may be the ones from `start` on."""
        if self._by_opening is None:
            return self._turns
        opening = _opening(islice(messages, start, None))
        alike = self._by_opening.get(opening, ()) if opening is not None else ()
        return [*self._by_opening.get(None, ()), *alike]


def _opening(messages: Iterable[Message]) -> str | None:
    """Siblings tend to share a system prompt, and an assistant's text may differ and still match."""
    return next((message.content for message in messages if message.role in ("user", "tool")), None)


def difference(
    frame: Frame,
    messages: Sequence[Message],
    other_frame: Frame | None,
    others: Sequence[Message],
    other: Exchange | None,
) -> BranchReason | None:
    """How new messages differ from a sibling's, or None if they do not even begin with them."""
    if not same_messages(others, messages[: len(others)]):
        return None
    if other_frame is not None and not same_frame(other_frame, frame):
        return "template_kwargs_changed" if same_tools(other_frame, frame) else "tools_changed"
    if len(others) == len(messages):
        return "repeated"
    echo = messages[len(others)]
    if echo.role != "assistant":
        return "reply_dropped"
    # The only thing that keeps a faithful echo from continuing its turn is the template's rule for reasoning.
    faithful = other is not None and same_reply(other.reply, echo, other.matched_stop)
    return "reasoning_stripped" if faithful else "reply_changed"


def closest(reasons: Iterable[BranchReason | None], default: BranchReason) -> BranchReason:
    for reason in filter(None, reasons):
        default = min(default, reason, key=_CLOSEST_FIRST.index)
        if default == _CLOSEST_FIRST[0]:
            break
    return default
