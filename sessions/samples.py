"""One sample for each leaf of a session's tree. A reply that several leaves share has loss 1 in the first only."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec import Struct

from sessions.messages import JsonObject
from sessions.session import Session

CAPTURES = ("routed_experts", "indexer_topk")
ARRAYS: Mapping[str, str] = {
    "tokens": "int32",
    "logprobs": "float32",
    "temperatures": "float32",
    "versions": "int32",
    "mask_sizes": "int32",
    "mask_ids": "int32",
    "loss_mask": "uint8",
}


class Capture(Struct, frozen=True):
    """The type and shape of one position's row of routed experts, or of the indexer's top-k."""

    dtype: str
    layers: int
    k: int


class Shape(NamedTuple):
    """All that is needed of a stored turn to lay samples out, without reading its arrays."""

    session: int
    number: int
    parent: int | None
    context_size: int
    sampled_size: int
    temperature: float
    truncated: int
    oldest_version: int
    newest_version: int
    mask_total: int
    captures: str | None

    def capture(self, name: str) -> Capture | None:
        return msgspec.json.decode(self.captures, type=dict[str, Capture]).get(name) if self.captures else None


class Info(Struct, kw_only=True):
    session_id: str
    group_id: str | None
    prompt_id: str | None
    reward: float | None
    advantage: float | None
    truncated: bool
    metadata: JsonObject


@dataclass(slots=True)
class Sample:
    info: Info
    turns: Sequence[Shape]
    shared: int
    """How many of its first turns have their loss in an earlier sample."""
    size: int

    @property
    def trained(self) -> Sequence[Shape]:
        return self.turns[self.shared :]


Blobs = Mapping[tuple[int, int], bytes]
"""One stored array of each turn that has it, by session key and turn number."""


def lay_out(session: Session, turns: Sequence[Shape], advantage: float | None = None) -> list[Sample]:
    """`turns` are all of the session's, in the order of their numbers."""
    parents = {turn.parent for turn in turns}
    seen: set[int] = set()
    samples = []
    for leaf in turns:
        if leaf.number in parents:
            continue
        path = [leaf]
        while (parent := path[-1].parent) is not None:
            path.append(turns[parent])
        info = Info(
            session_id=session.id,
            group_id=session.group_id,
            prompt_id=session.prompt_id,
            reward=session.reward,
            advantage=advantage,
            truncated=session.last_call == "overflow" or any(turn.truncated for turn in path),
            metadata=session.metadata,
        )
        shared = sum(turn.number in seen for turn in path)
        samples.append(Sample(info, path[::-1], shared, sum(turn.context_size + turn.sampled_size for turn in path)))
        seen.update(turn.number for turn in path)
    return samples


def stored_turns(name: str, sample: Sample) -> Sequence[Shape]:
    """The turns whose stored array `name` is needed to build that array of the sample."""
    match name:
        case "loss_mask" | "temperatures":
            return ()
        case "logprobs":
            return sample.trained
        case "versions":
            return [turn for turn in sample.trained if turn.oldest_version != turn.newest_version]
        case "mask_sizes" | "mask_ids":
            return [turn for turn in sample.trained if turn.mask_total]
    return sample.turns


def build(name: str, sample: Sample, blobs: Blobs) -> np.ndarray:
    """One of the sample's `ARRAYS`."""
    dtype = ARRAYS[name]
    if name in ("tokens", "mask_ids"):
        return np.frombuffer(b"".join([blobs[turn[:2]] for turn in stored_turns(name, sample)]), dtype)
    array = np.full(sample.size, {"temperatures": 1, "versions": -1}.get(name, 0), dtype)
    end = sample.size
    for turn in reversed(sample.trained):
        start = end - turn.sampled_size
        if (blob := blobs.get(turn[:2])) is not None:
            array[start:end] = np.frombuffer(blob, dtype)
        elif name != "mask_sizes":
            array[start:end] = {"loss_mask": 1, "temperatures": turn.temperature, "versions": turn.oldest_version}[name]
        end = start - turn.context_size
    return array


def build_capture(name: str, sample: Sample, blobs: Blobs, shape: Capture) -> np.ndarray:
    """One of the sample's `CAPTURES`. No model ran on the last token, so its row is padding."""
    rows = [np.frombuffer(blobs[turn[:2]], (turn.capture(name) or shape).dtype) for turn in sample.turns]
    padding = np.zeros(shape.layers * shape.k, shape.dtype)
    return np.concatenate([*rows, padding], dtype=shape.dtype).reshape(sample.size, shape.layers, shape.k)


def capture_shape(name: str, samples: Sequence[Sample]) -> Capture | None:
    """The narrowest row that holds this capture for all the samples, if it was recorded."""
    kinds = {turn.captures: turn for sample in samples for turn in sample.turns}
    shapes = [shape for turn in kinds.values() if (shape := turn.capture(name))]
    if not shapes:
        return None
    return Capture(np.result_type(*(shape.dtype for shape in shapes)).name, shapes[0].layers, shapes[0].k)
