"""A sample as most trainers lay it out: a prompt, then one response that holds all later replies and context.

That layout has one temperature, and masks for all sampled tokens or for none. `misfit` says when samples have more.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self, TypedDict

import numpy as np


class Span(TypedDict):
    """Tokens that one version sampled. Positions count the prompt, and the end is not included."""

    version: str
    abs_start: int
    abs_end: int


@dataclass(frozen=True, slots=True)
class Split:
    arrays: Mapping[str, np.ndarray]
    start: int
    """Where the response begins."""

    @property
    def prompt(self) -> np.ndarray:
        return self.arrays["tokens"][: self.start]

    @property
    def masked(self) -> bool:
        return len(self.arrays["mask_ids"]) > 0

    def response(self, name: str) -> np.ndarray:
        return self.arrays[name][self.start :]

    def trained(self, name: str) -> np.ndarray:
        return self.arrays[name].compress(self.arrays["loss_mask"])

    def captured(self, name: str) -> np.ndarray | None:
        """Routed experts or the indexer's top-k, without the last token's row, which is padding."""
        return self.arrays[name][:-1].astype(np.int32) if name in self.arrays else None

    def cut(self, limit: int) -> Self | None:
        """Up to its last trained token among the first `limit`, if there is one."""
        trained = np.flatnonzero(self.arrays["loss_mask"][:limit])
        if not len(trained):
            return None
        end = trained[-1] + 1
        arrays = {name: array[:end] for name, array in self.arrays.items()}
        return type(self)(arrays | {"mask_ids": self.arrays["mask_ids"][: arrays["mask_sizes"].sum()]}, self.start)

    def masks(self) -> tuple[np.ndarray, np.ndarray]:
        """IDs, and the offsets that bound each response token's row. A token with no loss has an empty row."""
        return self.arrays["mask_ids"], offsets_of(self.response("mask_sizes"))

    def filled_masks(self) -> tuple[np.ndarray, np.ndarray]:
        """As `masks`, but the row of a token with no loss is that token alone."""
        (ids, offsets), sizes = self.masks(), self.response("mask_sizes")
        empty = np.flatnonzero(sizes == 0)
        return np.insert(ids, offsets[empty], self.response("tokens")[empty]), offsets_of(np.maximum(sizes, 1))

    def spans(self) -> list[list[Span]]:
        """For each trained reply, the versions that sampled it."""
        versions = self.arrays["versions"]
        replies: list[list[Span]] = []
        for start, end in pairwise([*np.flatnonzero(np.diff(versions, prepend=-1)).tolist(), len(versions)]):
            if versions[start] < 0:
                continue
            if versions[start - 1] < 0:
                replies.append([])
            replies[-1].append(Span(version=str(versions[start]), abs_start=start, abs_end=end))
        return replies

    def version_names(self) -> list[str]:
        return [span["version"] for reply in self.spans() for span in reply]


def offsets_of(sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], sizes.cumsum()], dtype=np.int64)


def misfit(splits: Sequence[Split]) -> str | None:
    """Why a trainer with one temperature and one switch for masks would compute other logprobs, if so."""
    if any(split.masked for split in splits) and not all(split.trained("mask_sizes").all() for split in splits):
        return (
            "some replies have sampling masks and some have none. Set top_p or top_k for every turn, "
            "or use neither, nor min_p, temperature 0, a forced tool call or a response format"
        )
    # Over a mask of one token the logprob is 0 at any temperature.
    used = [split.trained("temperatures")[split.trained("mask_sizes") != 1] for split in splits]
    if len({temperature for some in used for temperature in np.unique(some).tolist()}) > 1:
        return "the replies were sampled at several temperatures. Give the sessions one temperature"
    return None
