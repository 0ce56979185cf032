"""One session in detail. Its tree carries little text, and its words and tokens are read a branch at a time."""

from collections.abc import Iterable
from dataclasses import replace

import msgspec
import numpy as np
import orjson
from msgspec import Raw, Struct

from sessions.arrays import Run, arrays_of
from sessions.errors import NotFound
from sessions.messages import Frame, Message
from sessions.prompts.vocabulary import Vocabulary
from sessions.samples import SHAPE
from sessions.sampling import Sampling
from sessions.session import Session
from sessions.store import browsing, samples
from sessions.store.backend import Connection
from sessions.turns import BranchReason, FinishReason

_PREVIEW = 160
_ARRAYS = ("tokens", "logprobs", "versions", "temperatures", "mask_sizes")


class _Ending(Struct, kw_only=True):
    reply: Message
    finish_reason: FinishReason
    branch: BranchReason | None = None

    @property
    def preview(self) -> str:
        calls = ", ".join(f"{call.name}()" for call in self.reply.tool_calls)
        return (self.reply.content.strip() or calls or self.reply.reasoning)[:_PREVIEW]


class _Words(_Ending, kw_only=True):
    frame: Frame | None = None
    messages: tuple[Message, ...]
    sampling: Sampling


_decode_ending = msgspec.json.Decoder(_Ending).decode
_decode_words = msgspec.json.Decoder(_Words).decode


class Node(Struct):
    turn: int
    parent: int | None
    branch_reason: BranchReason | None
    finish_reason: FinishReason
    sampled: int
    preview: str


class Step(Struct):
    turn: int
    context: int
    sampled: int
    trained: bool
    """Whether its reply has loss 1 in this sample."""
    words: _Words


class Branch(Struct):
    sample: int
    samples: int
    steps: list[Step]
    arrays: dict[str, Raw]
    """They hold what was recorded for each reply, also for one that has its loss in an earlier sample."""
    pieces: dict[int, str]
    special: list[int]


def tree(db: Connection, session: int) -> list[Node]:
    nodes = []
    for number, parent, sampled, exchange in browsing.outline(db, session):
        ending = _decode_ending(exchange)
        nodes.append(Node(number, parent, ending.branch, ending.finish_reason, sampled, ending.preview))
    return nodes


def last_reply(db: Connection, session: Session) -> str | None:
    last = [_decode_ending(exchange) for exchange in browsing.exchanges(db, session.key, [session.turn_count - 1])]
    return last[0].preview if last else None


def branch(db: Connection, vocabulary: Vocabulary, key: int, turn: int) -> Branch:
    """The sample in which this turn is trained, which is the first that holds it."""
    found = samples.of_session(db, browsing.with_key(db, key).id)
    holding = (place for place, each in enumerate(found) if turn in np.frombuffer(each.shapes, SHAPE)["number"])
    if (place := next(holding, None)) is None:
        raise NotFound(f"This session has no turn {turn}.", code="turn_not_found")
    sample = found[place]
    run = Run.of([replace(sample, shared=0)])
    arrays = {each.name: samples.read_array(db, each, run) for each in arrays_of([sample]) if each.name in _ARRAYS}
    sizes = run.shapes[["number", "context_size", "sampled_size"]].tolist()
    words = map(_decode_words, browsing.exchanges(db, key, run.shapes["number"].tolist()))
    steps = [
        Step(number, context, sampled, depth >= sample.shared, said)
        for depth, ((number, context, sampled), said) in enumerate(zip(sizes, words, strict=True))
    ]
    used = pieces(vocabulary, np.unique(arrays["tokens"]).tolist())
    encoded = {name: Raw(orjson.dumps(array, option=orjson.OPT_SERIALIZE_NUMPY)) for name, array in arrays.items()}
    return Branch(place, len(found), steps, encoded, used, sorted(vocabulary.special_ids.intersection(used)))


def pieces(vocabulary: Vocabulary, tokens: Iterable[int]) -> dict[int, str]:
    """Each token's bytes, one to a character, since a token may hold only part of a character."""
    return {token: vocabulary.token_bytes(token).decode("latin-1") for token in tokens}
