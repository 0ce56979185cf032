"""One sample for each leaf of a session's tree. A reply that several leaves share has loss 1 in the first only."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec import Struct, structs

from sessions.messages import JsonObject
from sessions.session import Session
from sessions.turns import FinishReason

CAPTURES = ("routed_experts", "indexer_topk")
SHAPE = np.dtype(
    [
        ("session", "<i8"),
        ("number", "<i4"),
        ("context_size", "<i4"),
        ("sampled_size", "<i4"),
        ("temperature", "<f4"),
        ("oldest_version", "<i4"),
        ("newest_version", "<i4"),
        ("mask_total", "<i8"),
    ]
)
"""All that is needed of a stored turn to place its arrays, without reading them. Each field is a column of its row."""


class Capture(Struct, frozen=True):
    """The type and shape of one position's row of routed experts, or of the indexer's top-k."""

    dtype: str
    layers: int
    k: int


class Leaf(Struct, array_like=True, gc=False):
    number: int
    size: int
    truncated: bool
    finish_reason: FinishReason


class Layout(Struct, array_like=True):
    """A session's tree without its arrays."""

    shapes: bytes
    """A `SHAPE` for each turn."""
    parents: list[int | None]
    leaves: list[Leaf]
    captures: list[dict[str, Capture]]
    """Each kind that a turn of it has."""


class Info(Struct, kw_only=True):
    session_id: str
    group_id: str | None
    prompt_id: str | None
    reward: float | None
    advantage: float | None
    truncated: bool
    finish_reason: FinishReason
    """Of its last turn."""
    padding: bool = False
    metadata: JsonObject


@dataclass(frozen=True, slots=True)
class Sample:
    info: Info
    shapes: bytes
    """A `SHAPE` for each turn from the root to its leaf."""
    shared: int
    """How many of its first turns have their loss in an earlier sample."""
    captures: Sequence[dict[str, Capture]]


def lay_out(session: Session, layout: Layout, advantage: float | None = None) -> list[Sample]:
    shapes, metadata = np.frombuffer(layout.shapes, SHAPE), session.metadata
    seen: set[int] = set()
    samples = []
    for leaf in layout.leaves:
        path = [leaf.number]
        while (parent := layout.parents[path[-1]]) is not None:
            path.append(parent)
        info = Info(
            session_id=session.id,
            group_id=session.group_id,
            prompt_id=session.prompt_id,
            reward=session.reward,
            advantage=advantage,
            truncated=leaf.truncated or session.last_call == "overflow",
            finish_reason=leaf.finish_reason,
            metadata=metadata,
        )
        samples.append(Sample(info, shapes.take(path[::-1]).tobytes(), len(seen.intersection(path)), layout.captures))
        seen.update(path)
    return samples


def padding_from(sample: Sample) -> Sample:
    """Its first turn with no loss: real tokens, and real routed experts, so that a model can run on it."""
    info = structs.replace(sample.info, advantage=0.0, padding=True, metadata={})
    return Sample(info, sample.shapes[: SHAPE.itemsize], 1, sample.captures)
