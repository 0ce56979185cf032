"""Samples as arrays. Their turns stand end to end, and any run of turns gives that stretch of any array."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sessions.samples import CAPTURES, SHAPE, Capture, Sample

Counts = NDArray[np.int64]
Flags = NDArray[np.bool_]

_TYPES = {
    "tokens": "int32",
    "logprobs": "float32",
    "temperatures": "float32",
    "versions": "int32",
    "mask_sizes": "int32",
    "mask_ids": "int32",
    "loss_mask": "uint8",
}


@dataclass(frozen=True, slots=True)
class Run:
    """Turns that follow each other in the samples."""

    shapes: np.ndarray
    trained: Flags
    first: Flags
    last: Flags
    """Whether each ends its sample."""

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> Self:
        counts = np.array([len(sample.shapes) // SHAPE.itemsize for sample in samples], np.int64)
        shapes = np.frombuffer(b"".join([sample.shapes for sample in samples]), SHAPE)
        depths = np.arange(len(shapes)) - (counts.cumsum() - counts).repeat(counts)
        shared = np.array([sample.shared for sample in samples], np.int64)
        return cls(shapes, depths >= shared.repeat(counts), depths == 0, depths == counts.repeat(counts) - 1)

    def __len__(self) -> int:
        return len(self.shapes)

    def __getitem__(self, part: slice) -> "Run":
        return Run(self.shapes[part], self.trained[part], self.first[part], self.last[part])

    @property
    def sizes(self) -> Counts:
        sizes: Counts = np.add(self.shapes["context_size"], self.shapes["sampled_size"], dtype=np.int64)
        return sizes


@dataclass(frozen=True, slots=True)
class Array:
    name: str
    dtype: str
    row: tuple[int, ...] = ()
    """The shape of one position of a capture."""

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row) * np.dtype(self.dtype).itemsize

    def rows(self, run: Run) -> Counts:
        """How many rows each turn gives."""
        rows: Counts = run.shapes["mask_total"] * run.trained if self.name == "mask_ids" else run.sizes
        return rows

    def offsets(self, run: Run) -> Counts:
        """The rows at which whole samples begin and end."""
        return np.concatenate([[0], self.rows(run).cumsum()[run.last]])

    def stored(self, run: Run) -> Flags:
        """The turns whose stored array of this name is needed."""
        needed: Flags = run.trained
        match self.name:
            case "loss_mask" | "temperatures":
                needed = np.zeros(len(run), bool)
            case "versions":
                needed = needed & (run.shapes["oldest_version"] != run.shapes["newest_version"])
            case "mask_sizes" | "mask_ids":
                needed = needed & (run.shapes["mask_total"] > 0)
            case name if name != "logprobs":
                needed = np.ones(len(run), bool)
        return needed

    def build(self, run: Run, blobs: Sequence[bytes]) -> np.ndarray:
        """`blobs` are those of the `stored` turns, in order."""
        if self.name in ("tokens", "mask_ids"):
            return np.frombuffer(b"".join(blobs), self.dtype)
        if self.row:
            return self._capture(run, blobs)
        array = self._uniform(run)
        if blobs:
            view, ends = array.data.cast("B"), run.sizes.cumsum()[self.stored(run)] * array.itemsize
            for end, blob in zip(ends.tolist(), blobs, strict=True):
                view[end - len(blob) : end] = blob
        return array

    def _uniform(self, run: Run) -> np.ndarray:
        """One value for what is not trained, and one for each trained reply."""
        values = np.empty((len(run), 2), self.dtype)
        match self.name:
            case "loss_mask":
                values[:, 0], values[:, 1] = 0, 1
            case "temperatures":
                values[:, 0], values[:, 1] = 1, run.shapes["temperature"]
            case "versions":
                values[:, 0], values[:, 1] = -1, run.shapes["oldest_version"]
            case _:
                return np.zeros(run.sizes.sum(), self.dtype)
        lengths = np.empty((len(run), 2), np.int64)
        lengths[:, 1] = run.shapes["sampled_size"] * run.trained
        lengths[:, 0] = run.sizes - lengths[:, 1]
        return values.repeat(lengths.ravel())

    def _capture(self, run: Run, blobs: Sequence[bytes]) -> np.ndarray:
        """A turn's rows lag its tokens by one. No model ran on a sample's last token, so its row is padding."""
        width, pieces = math.prod(self.row), []
        for blob, rows, last in zip(blobs, (run.sizes - run.first).tolist(), run.last.tolist(), strict=True):
            # Each turn was stored in the narrowest type that holds it.
            pieces.append(np.frombuffer(blob, {1: "uint8", 2: "int16", 4: "int32"}[len(blob) // (rows * width)]))
            if last:
                pieces.append(np.zeros(width, self.dtype))
        return np.concatenate(pieces, dtype=self.dtype).reshape(-1, *self.row)


def arrays_of(samples: Sequence[Sample]) -> list[Array]:
    """Those that every sample has, and each capture that was recorded, in the narrowest type that holds it."""
    arrays = [Array(name, dtype) for name, dtype in _TYPES.items()]
    for name in CAPTURES:
        kinds: set[Capture] = {kind[name] for sample in samples for kind in sample.captures if name in kind}
        if kinds:
            dtype, some = np.result_type(*(kind.dtype for kind in kinds)), kinds.pop()
            arrays.append(Array(name, dtype.name, (some.layers, some.k)))
    return arrays
