"""The policy that follows the template for earlier reasoning: a turn is reused only if it still shows the same."""

from collections.abc import Callable

from msgspec.structs import replace

from sessions.messages import Frame, Message
from sessions.tree import Draft, Tree
from sessions.turns import Turn

Dropped = Callable[[Frame, tuple[Message, ...]], frozenset[int]]


def match_as_template(tree: Tree, frame: Frame, messages: tuple[Message, ...], dropped_reasoning: Dropped) -> Draft:
    messages = _with_reasoning(tree, frame, messages)
    dropped = dropped_reasoning(frame, messages)

    def reusable(turn: Turn, start: int) -> bool:
        end = start + len(turn.exchange.messages)
        if turn.exchange.reply.reasoning and end in dropped:
            return False
        given = {index for index, message in enumerate(turn.exchange.messages, start) if message.reasoning}
        return not given or given & dropped == given & dropped_reasoning(frame, messages[:end])

    return tree.match(frame, messages, reusable)


def _with_reasoning(tree: Tree, frame: Frame, messages: tuple[Message, ...]) -> tuple[Message, ...]:
    """Put back the reasoning that the client left out, since it is the template that decides."""
    path = tree.match(frame, messages).path
    stored = tree.history(path[-1]) if path else []
    restored = [
        replace(sent, content=known.content, reasoning=known.reasoning) if known.reasoning else sent
        for sent, known in zip(messages, stored, strict=False)
    ]
    return (*restored, *messages[len(stored) :])
