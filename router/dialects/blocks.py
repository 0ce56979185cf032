"""A reply as a series of blocks, which is how both Responses and Messages give it. One block is open at a time."""

from abc import ABC, abstractmethod
from typing import Literal

from msgspec import Struct

from router.dialects.protocol import Logprob, Step
from sessions.messages import Message, ToolCall

Kind = Literal["reasoning", "text", "call"]


class Block(Struct):
    kind: Kind
    pieces: list[str] = []
    """Its text so far. A call's text is its arguments."""
    call: ToolCall | None = None
    logprobs: list[Logprob] = []

    @property
    def text(self) -> str:
        return "".join(self.pieces)


def blocks_of(message: Message) -> list[Block]:
    blocks = [Block("reasoning", [message.reasoning]), Block("text", [message.content])]
    calls = [Block("call", [call.arguments], call) for call in message.tool_calls]
    return [block for block in blocks if block.text] + calls


class BlockStream(ABC):
    """Cuts steps into blocks, in the order in which they were sampled. A dialect words the events."""

    def __init__(self) -> None:
        self._blocks: list[Block] = []
        self._open_kind: Kind | None = None

    def step(self, step: Step) -> bytes:
        events = b""
        for delta in step.deltas:
            if call := delta.tool_call:
                events += self._open(Block("call", call=call)) + self._add(call.arguments) + self._close()
                continue
            kind: Kind = "reasoning" if delta.reasoning else "text"
            if kind != self._open_kind:
                events += self._open(Block(kind))
            events += self._add(delta.reasoning or delta.content)
        return events

    def _open(self, block: Block) -> bytes:
        closing = self._close()
        self._blocks.append(block)
        self._open_kind = block.kind
        return closing + self._opening(len(self._blocks) - 1, block)

    def _add(self, text: str) -> bytes:
        self._blocks[-1].pieces.append(text)
        return self._delta(text)

    def _close(self) -> bytes:
        if self._open_kind is None:
            return b""
        self._open_kind = None
        return self._closing(len(self._blocks) - 1, self._blocks[-1])

    @abstractmethod
    def _opening(self, index: int, block: Block) -> bytes: ...

    @abstractmethod
    def _delta(self, text: str) -> bytes: ...

    @abstractmethod
    def _closing(self, index: int, block: Block) -> bytes: ...
