"""A session's turns as an append-only tree. A request continues the deepest turn whose messages it repeats."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain

import msgspec
import numpy as np

from sessions.branches import Siblings, closest, difference
from sessions.meaning import same_frame, same_messages, same_reply
from sessions.messages import Frame, Message
from sessions.turns import BranchReason, Ints, Turn

_TURN_OVERHEAD = 1500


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
        self._children: dict[int | None, Siblings] = {}
        self._drafts: dict[int | None, set[Draft]] = {}

    def add(self, turn: Turn) -> None:
        if turn.number in self.turns:
            return
        self.turns[turn.number] = turn
        if siblings := self._children.get(turn.parent):
            siblings.add(turn)
        else:
            self._children[turn.parent] = Siblings(turn)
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
        frontier = [(root, 0, 0) for root in self._children[None].like(messages)] if self.turns else []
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
            children = self._children.get(turn.number)
            rank = (end + 1, likeness, not (children or turn.number in self._drafts), turn.number)
            if rank > best_rank:
                best, best_rank = turn, rank
            for child in children.like(messages, end + 1) if children else ():
                frontier.append((child, end + 1, likeness))
        return Draft(self.path(best) if best else [], frame, messages[best_rank[0] :])

    @contextmanager
    def drafting(self, draft: Draft) -> Iterator[None]:
        """Let concurrent requests see a turn that is not stored yet."""
        drafts = self._drafts.setdefault(draft.parent, set())
        drafts.add(draft)
        try:
            yield
        finally:
            drafts.remove(draft)
            if not drafts:
                del self._drafts[draft.parent]

    def branch_reason(self, draft: Draft) -> BranchReason | None:
        """How a draft differs from its closest sibling. With no sibling it is no branch."""
        siblings, frame, messages = self._children.get(draft.parent), draft.frame, draft.messages
        others = [other for other in self._drafts.get(draft.parent, ()) if other.answered and other is not draft]
        if not siblings and not others:
            return None
        stored = (turn.exchange for turn in (siblings.like(messages) if siblings else ()))
        reasons = chain(
            (difference(frame, messages, each.frame, each.messages, each) for each in stored),
            (difference(frame, messages, other.frame, other.messages, None) for other in others),
        )
        return closest(reasons, "messages_changed" if draft.path else "new_conversation")


def _likeness(reply: Message, echo: Message) -> int:
    """What speaks for this reply among those that the echo could mean."""
    if reply is echo:
        # The stored object itself: the request named this turn.
        return 2
    return not reply.tool_calls or reply.tool_calls[0].id == echo.tool_calls[0].id


def _weight(turn: Turn) -> int:
    """Its text is measured apart from its tokens, since a template may leave out any amount of it."""
    exchange = turn.exchange
    text = len(msgspec.json.encode((exchange.frame, exchange.messages, exchange.reply)))
    alternatives = sum(map(len, exchange.top_logprobs or ()))
    return _TURN_OVERHEAD + text + turn.context.nbytes + 2 * turn.sampled.nbytes + 120 * alternatives
