"""The trainer's logprobs, under the temperatures and masks that the tokens were sampled with.

Autograd would keep several float32 copies of the logits. Here the forward pass keeps one number for each token with
loss, and the backward pass makes nothing of the vocabulary's size but the gradient and one chunk.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from router.client.tensors import Tensors

_CHUNK_ELEMENTS = 2**24


def token_logprobs(logits: Tensor, tensors: Tensors) -> Tensor:
    """From the model's unshifted logits for `tensors.input_ids`: what compares with `tensors.logprobs`.

    The result is differentiable, at least float32, and 0 where there is no loss. Where `loss_mask` has been narrowed
    since, only what is left of it is computed.
    """
    if logits.shape[:-1] != tensors.input_ids.shape:
        raise ValueError(
            f"The logits are {list(logits.shape)}, but input_ids are {list(tensors.input_ids.shape)}. "
            "Give the logits of every position, unshifted."
        )
    result: Tensor = _Logprobs.apply(logits, tensors)  # type: ignore[no-untyped-call]
    return result


class _Chunk(NamedTuple):
    """Tokens with loss that all have a mask, or all have none."""

    rows: Tensor
    positions: Tensor
    support: tuple[Tensor, ...]
    """Indexes the logits that each was drawn from, as [tokens, widest support]."""
    beyond: Tensor | None
    """The places that only fill a mask up to the widest."""

    def scaled(self, logits: Tensor, temperatures: Tensor) -> Tensor:
        scaled = logits[self.support] / temperatures[self.rows, self.positions, None]
        return scaled if self.beyond is None else scaled.masked_fill_(self.beyond, -torch.inf)


def _chunks(tensors: Tensors, vocab_size: int) -> Iterator[_Chunk]:
    sizes, trained = tensors.mask_sizes, tensors.loss_mask.bool()
    for rows, positions in _places(trained & (sizes == 0), vocab_size):
        yield _Chunk(rows, positions, (rows, positions - 1), None)
    if not len(tensors.mask_ids):
        return
    starts = sizes.flatten().cumsum(0).view_as(sizes) - sizes
    steps = torch.arange(int(sizes.max()), device=sizes.device)
    # Indexes are int64, and there are several for each logit.
    for rows, positions in _places(trained & (sizes > 0), 8 * len(steps)):
        beyond = steps >= sizes[rows, positions, None]
        ids = tensors.mask_ids[starts[rows, positions, None] + steps * ~beyond]
        yield _Chunk(rows, positions, (rows[:, None], positions[:, None] - 1, ids), beyond)


def _places(chosen: Tensor, width: int) -> Iterator[tuple[Tensor, ...]]:
    return (part.unbind(1) for part in chosen.nonzero().split(max(_CHUNK_ELEMENTS // width, 1)) if len(part))


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, tensors: Tensors) -> Tensor:
        temperatures = tensors.temperatures.to(torch.promote_types(logits.dtype, torch.float32))
        result, normalizers = torch.zeros_like(temperatures), torch.zeros_like(temperatures)
        for chunk in _chunks(tensors, logits.shape[-1]):
            at = chunk.rows, chunk.positions
            normalizers[at] = chunk.scaled(logits, temperatures).logsumexp(1)
            drawn = logits[chunk.rows, chunk.positions - 1, tensors.input_ids[at]]
            result[at] = drawn / temperatures[at] - normalizers[at]
        ctx.save_for_backward(logits, temperatures, normalizers)
        ctx.tensors = tensors
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        """A logprob's gradient is (1 at the token - the probabilities) / temperature."""
        logits, temperatures, normalizers = ctx.saved_tensors
        gradient = torch.zeros_like(logits)
        for chunk in _chunks(ctx.tensors, logits.shape[-1]):
            at = chunk.rows, chunk.positions
            tokens = ctx.tensors.input_ids[at][:, None]
            slopes = chunk.scaled(logits, temperatures).sub_(normalizers[at][:, None]).exp_().neg_()
            if chunk.beyond is None:
                slopes.scatter_add_(1, tokens, torch.ones_like(slopes[:, :1]))
            else:
                slopes += (chunk.support[2] == tokens) & ~chunk.beyond
            slopes *= (upstream[at] / temperatures[at])[:, None]
            gradient.index_put_(chunk.support, slopes.to(gradient.dtype), accumulate=chunk.beyond is not None)
        return gradient, None
