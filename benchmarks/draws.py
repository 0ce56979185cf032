"""What the stub reports beside a reply's tokens. It follows from them alone, so a record can be checked against it."""

import zlib
from functools import cache

import numpy as np
from numpy.typing import NDArray

from benchmarks.corpus import Ints

EXPERTS = (48, 8)
EXPERT_COUNT = 128
_EXPERT_POSITIONS = 32_768
_MASK_STRIDE = 1237


def _random(tokens: Ints) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(tokens.tobytes()))


def logprobs(tokens: Ints, *, masked: bool = False) -> NDArray[np.float32]:
    """Over the vocabulary, or over each token's mask."""
    return (-_random(tokens).exponential(0.4 if masked else 0.5, len(tokens))).astype(np.float32)


def masks(tokens: Ints, vocab_size: int) -> tuple[Ints, Ints]:
    """The size of each token's mask, from 10 to 30, and the masks end to end."""
    sizes = _random(tokens).integers(10, 31, len(tokens), np.int32)
    ranks = np.arange(sizes.sum()) - (sizes.cumsum() - sizes).repeat(sizes)
    return sizes, ((tokens.repeat(sizes) + ranks * _MASK_STRIDE) % vocab_size).astype(np.int32)


@cache
def experts() -> Ints:
    """A row for each position of a context."""
    return np.random.default_rng(0).integers(0, EXPERT_COUNT, (_EXPERT_POSITIONS, *EXPERTS), np.int32)
