"""Each sample of a batch goes to exactly one rank. Every process that asks finds the same shares."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple


class Share(NamedTuple):
    places: list[int]
    """Its samples' places in the batch, in order."""
    padding: int
    """How many more it needs to have as many as the largest share."""


def share(sizes: Sequence[int], rank: int, world_size: int) -> Share:
    """The longest sample goes to the rank with the fewest tokens that still has room, and so on."""
    room = -(-len(sizes) // world_size)
    loads = [(0, each, 0) for each in range(world_size)]
    places = []
    for place in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        tokens, taker, count = heapq.heappop(loads)
        if taker == rank:
            places.append(place)
        if count + 1 < room:
            heapq.heappush(loads, (tokens + sizes[place], taker, count + 1))
    return Share(sorted(places), room - len(places))
