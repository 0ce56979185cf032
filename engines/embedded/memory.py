"""The keys and values of running sequences, within a budget of tokens.

A sequence owns one row of a slab, and the rows of a slab are equally long. So attention reads a whole slab in place, in
one call, and a short sequence is never padded to a long one. A row holds zeros beyond its tokens, because a NaN left
there by an earlier owner would pass through any attention mask.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

Layout = list[tuple[int, int]]
"""The heads and head size of each plane: the first layer's keys, then its values, then the next layer's."""

SHORTEST_ROW = 64
SLAB_TOKENS = 2048


class Slab:
    def __init__(self, layout: Layout, rows: int, length: int, device: torch.device) -> None:
        self.planes = [torch.empty(rows, heads, length, size, device=device) for heads, size in layout]
        self.rows = rows
        self.length = length
        self.free = set(range(rows))


@dataclass(frozen=True, slots=True)
class Row:
    slab: Slab
    index: int

    def read(self, start: int, end: int) -> Tensor:
        """A copy of these positions, as [tokens, features of all planes]."""
        return torch.cat([plane[self.index, :, start:end].transpose(0, 1).flatten(1) for plane in self.slab.planes], 1)

    def fill(self, states: Tensor) -> None:
        """Make the row hold these tokens, as `read` gave them, and nothing else."""
        planes = [plane[self.index].transpose(0, 1) for plane in self.slab.planes]
        for plane, part in zip(planes, states.split([plane[0].numel() for plane in planes], 1), strict=True):
            plane[: len(states)] = part.unflatten(1, plane.shape[1:])
            plane[len(states) :] = 0


class Memory:
    def __init__(self, layout: Layout, budget: int, device: torch.device) -> None:
        self.longest_row = 1 << (budget.bit_length() - 1)
        self._layout = layout
        self._budget = budget
        self._device = device
        self._slabs: list[Slab] = []

    @property
    def used(self) -> int:
        return sum(slab.rows * slab.length for slab in self._slabs)

    def take(self, tokens: int) -> Row | None:
        """A row for at least so many tokens, which must be filled before use; None if the budget has no room."""
        length = min(max(SHORTEST_ROW, 1 << (tokens - 1).bit_length()), self.longest_row)
        slab = next((slab for slab in self._slabs if slab.length == length and slab.free), None)
        if slab is None:
            rows = max(1, min(SLAB_TOKENS, self._budget // 8) // length)
            if self.used + rows * length > self._budget:
                return None
            slab = Slab(self._layout, rows, length, self._device)
            self._slabs.append(slab)
        index = min(slab.free)
        slab.free.remove(index)
        return Row(slab, index)

    def release(self, row: Row) -> None:
        row.slab.free.add(row.index)
        if len(row.slab.free) == row.slab.rows:
            self._slabs.remove(row.slab)
