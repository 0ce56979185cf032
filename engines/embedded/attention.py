"""Attention for many sequences laid end to end in one forward pass, plugged into transformers' own models.

Each token sees only its own sequence's row. Which positions of it is decided by the mask function that the model asks
transformers for, so sliding windows and chunks need no code here.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from engines.embedded.memory import Layout, Row, Slab
from engines.protocol import Ints

IMPLEMENTATION = "rollout_router"

Visible = Callable[[int, int, Tensor, Tensor], Tensor]
"""Whether a query position sees a key position, after a batch index and a head index."""


@dataclass(frozen=True, slots=True, eq=False)
class Chunk:
    """Tokens to compute, which follow the `start` tokens that their row already holds."""

    row: Row
    start: int
    tokens: Ints
    wants_logits: bool


@dataclass(frozen=True, slots=True)
class Layer:
    """How one layer attends."""

    plane: int
    visible: Visible
    scale: float
    softcap: float | None
    sinks: Tensor | None

    def weigh(self, query: Tensor, keys: Tensor, values: Tensor, bias: Tensor, heads: tuple[int, ...]) -> Tensor:
        """`heads` is the shape in which one number for each head lines up with `query`."""
        if self.softcap is None and self.sinks is None:
            return torch.nn.functional.scaled_dot_product_attention(query, keys, values, bias, scale=self.scale)
        scores = query @ keys.mT * self.scale
        if self.softcap is not None:
            scores = torch.tanh(scores / self.softcap) * self.softcap
        scores += bias
        total = scores.logsumexp(-1, keepdim=True)
        if self.sinks is not None:
            total = torch.logaddexp(total, self.sinks.view(heads))
        return (scores - total).exp() @ values


class Biases(dict[Visible, Tensor]):
    """Additive masks of shape [queries, keys], made once for all the layers that see alike."""

    def __init__(self, positions: Iterable[int], length: int, device: torch.device) -> None:
        self._queries = torch.tensor(list(positions), device=device)[:, None]
        self._keys = torch.arange(length, device=device)[None]

    def __missing__(self, visible: Visible) -> Tensor:
        self[visible] = torch.where(visible(0, 0, self._queries, self._keys), 0.0, -torch.inf)
        return self[visible]


class Prefill:
    """Several tokens of one sequence."""

    def __init__(self, chunk: Chunk, device: torch.device) -> None:
        self.chunks = [chunk]
        self.size = len(chunk.tokens)
        self._row, self._start, self._end = chunk.row, chunk.start, chunk.start + self.size
        self._biases = Biases(range(self._start, self._end), self._end, device)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query = query.unflatten(1, (key.shape[1], -1)).permute(1, 2, 0, 3)
        keys, values = (
            self._extend(plane, new)[:, None].expand(-1, query.shape[1], -1, -1)
            for plane, new in ((layer.plane, key), (layer.plane + 1, value))
        )
        output = layer.weigh(query, keys, values, self._biases[layer.visible], (len(keys), -1, 1, 1))
        return output.flatten(0, 1).transpose(0, 1)

    def _extend(self, plane: int, new: Tensor) -> Tensor:
        states = self._row.slab.planes[plane][self._row.index, :, : self._end]
        states[:, self._start :] = new.transpose(0, 1)
        return states


class Decode:
    """One token each of several sequences in one slab. Rows between theirs are attended to as well, and ignored."""

    def __init__(self, chunks: list[Chunk], device: torch.device) -> None:
        self.chunks = sorted(chunks, key=lambda chunk: chunk.row.index)
        self.size = len(chunks)
        owners = {chunk.row.index: i for i, chunk in enumerate(self.chunks)}
        span = range(min(owners), max(owners) + 1)
        queries = [owners.get(row, 0) for row in span]
        length = max(chunk.start for chunk in chunks) + 1
        self._planes = [plane[span.start : span.stop, :, :length] for plane in chunks[0].row.slab.planes]
        self._rows = torch.tensor([row - span.start for row in owners], device=device)
        self._positions = torch.tensor([chunk.start for chunk in self.chunks], device=device)
        self._queries = torch.tensor(queries, device=device) if len(span) > self.size else None
        self._biases = Biases((self.chunks[i].start for i in queries), length, device)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = self._planes[layer.plane : layer.plane + 2]
        keys[self._rows, :, self._positions] = key
        values[self._rows, :, self._positions] = value
        if self._queries is not None:
            query = query[self._queries]
        # The heads that share a key head stand in for query positions, so the keys are read once.
        query = query.unflatten(1, (key.shape[1], -1))
        bias = self._biases[layer.visible][:, None, None]
        output = layer.weigh(query, keys, values, bias, (1, key.shape[1], -1, 1)).flatten(1, 2)
        return output if self._queries is None else output[self._rows]


class Pass(Protocol):
    """One forward pass, as attention sees it. Tensors are [tokens, heads, head size]."""

    layout: Layout
    """The planes of the layers that have attended so far."""

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor: ...


class Survey:
    """A pass that attends to nothing, made to learn the layout."""

    def __init__(self) -> None:
        self.layout: Layout = []

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return query.new_zeros(*query.shape[:2], value.shape[2])


class Batch:
    def __init__(self, chunks: list[Chunk], device: torch.device) -> None:
        self.layout: Layout = []
        self._parts: list[Prefill | Decode] = []
        decoding: defaultdict[Slab, list[Chunk]] = defaultdict(list)
        for chunk in chunks:
            if len(chunk.tokens) == 1:
                decoding[chunk.row.slab].append(chunk)
            else:
                self._parts.append(Prefill(chunk, device))
        self._parts += [Decode(together, device) for together in decoding.values()]
        self._sizes = [part.size for part in self._parts]
        self.chunks = [chunk for part in self._parts for chunk in part.chunks]
        """In the order in which their tokens must be given to the model."""

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        shares = zip(self._parts, *(states.split(self._sizes) for states in (query, key, value)), strict=True)
        return torch.cat([part.attend(layer, *states) for part, *states in shares])


# Not every model hands its keyword arguments down to its attention.
current_pass: ContextVar[Pass] = ContextVar("current_pass")


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Visible,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    running = current_pass.get()
    layer = Layer(len(running.layout), attention_mask, scaling or query.shape[3] ** -0.5, softcap, s_aux)
    running.layout += [(states.shape[1], states.shape[3]) for states in (key, value)]
    return running.attend(layer, *(states[0].transpose(0, 1) for states in (query, key, value)))[None], None


def _mask(*, mask_function: Visible, **_: object) -> Visible:
    return mask_function


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
