"""A session's turns as an append-only tree. A request continues the deepest turn whose messages it repeats."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import get_args

import numpy as np

from sessions.meaning import same_frame, same_messages, same_reply, same_tools
from sessions.messages import Frame, Message
from sessions.turns import BranchReason, Ints, Turn

_TURN_OVERHEAD = 1500
_CLOSEST_FIRST = get_args(BranchReason)


@dataclass(slots=True, eq=False)
class Draft:
    """A turn that is being sampled: where it attaches, and the messages that it adds."""

    path: list[Turn]
    frame: Frame
    messages: tuple[Message, ...]
    answered: bool = False

    @property
    def parent(self) -> int | None:
        return self.path[-1].number if self.path else None

    def prompt(self, context: Ints) -> Ints:
        return np.concatenate([*(part for turn in self.path for part in (turn.context, turn.sampled)), context])


class Tree:
    __slots__ = ("_children", "_drafts", "size", "turns")

    def __init__(self) -> None:
        self.turns: dict[int, Turn] = {}
        self.size = 0
        """Roughly the bytes that it keeps in memory."""
        self._children: dict[int | None, list[Turn]] = {}
        self._drafts: list[Draft] = []

    def add(self, turn: Turn) -> None:
        if turn.number in self.turns:
            return
        self.turns[turn.number] = turn
        self._children.setdefault(turn.parent, []).append(turn)
        self.size += _weight(turn)

    def first_missing(self) -> int:
        """Other processes may have stored turns between the ones known here."""
        return next(number for number in range(len(self.turns) + 1) if number not in self.turns)

    def path(self, turn: Turn) -> list[Turn]:
        path = [turn]
        while (parent := path[-1].parent) is not None:
            path.append(self.turns[parent])
        return path[::-1]

    def history(self, turn: Turn) -> list[Message]:
        return [message for step in self.path(turn) for message in (*step.exchange.messages, step.exchange.reply)]

    def match(
        self, frame: Frame, messages: tuple[Message, ...], reusable: Callable[[Turn, int], bool] | None = None
    ) -> Draft:
        """`reusable` may rule out a turn, given the index of its first message."""
        best, best_rank = None, (0, 0, False, -1)
        frontier = [(root, 0, 0) for root in self._children.get(None, ())]
        while frontier:
            turn, start, likeness = frontier.pop()
            exchange = turn.exchange
            end = start + len(exchange.messages)
            if (
                end >= len(messages)
                or not same_reply(exchange.reply, messages[end], exchange.matched_stop)
                or not same_messages(exchange.messages, messages[start:end])
                or (exchange.frame is not None and not same_frame(exchange.frame, frame))
                or (reusable is not None and not reusable(turn, start))
            ):
                continue
            likeness += _likeness(exchange.reply, messages[end])
            children = self._children.get(turn.number, ())
            rank = (end + 1, likeness, not (children or self._is_being_continued(turn)), turn.number)
            if rank > best_rank:
                best, best_rank = turn, rank
            for child in children:
                frontier.append((child, end + 1, likeness))
        return Draft(self.path(best) if best else [], frame, messages[best_rank[0] :])

    def _is_being_continued(self, turn: Turn) -> bool:
        return any(draft.parent == turn.number for draft in self._drafts)

    @contextmanager
    def drafting(self, draft: Draft) -> Iterator[None]:
        """Let concurrent requests see a turn that is not stored yet."""
        self._drafts.append(draft)
        try:
            yield
        finally:
            self._drafts.remove(draft)

    def branch_reason(self, draft: Draft) -> BranchReason | None:
        """How a draft differs from its closest sibling. With no sibling it is no branch."""
        reasons = {
            _difference(draft, turn.exchange.frame, turn.exchange.messages, turn)
            for turn in self._children.get(draft.parent, ())
        }
        reasons.update(
            _difference(draft, other.frame, other.messages, None)
            for other in self._drafts
            if other.answered and other is not draft and other.parent == draft.parent
        )
        return min(reasons, key=_CLOSEST_FIRST.index, default=None)


def _likeness(reply: Message, echo: Message) -> int:
    """What speaks for this reply among those that the echo could mean."""
    if reply is echo:
        # The stored object itself: the request named this turn.
        return 2
    return not reply.tool_calls or reply.tool_calls[0].id == echo.tool_calls[0].id


def _difference(draft: Draft, frame: Frame | None, messages: Sequence[Message], turn: Turn | None) -> BranchReason:
    if not same_messages(messages, draft.messages[: len(messages)]):
        return "messages_changed" if draft.path else "new_conversation"
    if frame is not None and not same_frame(frame, draft.frame):
        return "template_kwargs_changed" if same_tools(frame, draft.frame) else "tools_changed"
    if len(messages) == len(draft.messages):
        return "repeated"
    echo = draft.messages[len(messages)]
    if echo.role != "assistant":
        return "reply_dropped"
    # The only thing that keeps a faithful echo from continuing its turn is the template's rule for reasoning.
    faithful = turn is not None and same_reply(turn.exchange.reply, echo, turn.exchange.matched_stop)
    return "reasoning_stripped" if faithful else "reply_changed"


def _weight(turn: Turn) -> int:
    """Text takes about as much room as its tokens do."""
    alternatives = sum(map(len, turn.exchange.top_logprobs or ()))
    return _TURN_OVERHEAD + 2 * turn.context.nbytes + 3 * turn.sampled.nbytes + 120 * alternatives
