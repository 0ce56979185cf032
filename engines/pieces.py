"""Cutting and joining pieces, so that every field stays aligned with the tokens."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from engines.protocol import Ints, Piece


def head(piece: Piece, count: int) -> Piece:
    """The piece as it would be, had the reply ended after `count` of its tokens."""
    dropped = len(piece.tokens) - count
    kept = replace(piece, tokens=piece.tokens[:count], logprobs=piece.logprobs[:count], versions=piece.versions[:count])
    if piece.mask_sizes is not None and piece.mask_ids is not None:
        kept.mask_sizes = piece.mask_sizes[:count]
        kept.mask_ids = piece.mask_ids[: kept.mask_sizes.sum()]
    if piece.top_logprobs is not None:
        kept.top_logprobs = piece.top_logprobs[:count]
    kept.experts, kept.indexer = _shortened(piece.experts, dropped), _shortened(piece.indexer, dropped)
    return kept


def join(pieces: Sequence[Piece]) -> Piece:
    """One piece with the tokens of them all, which ends as the last one does."""
    if len(pieces) == 1:
        return pieces[0]
    tops = [piece.top_logprobs for piece in pieces if piece.top_logprobs is not None]
    return replace(
        pieces[-1],
        tokens=np.concatenate([piece.tokens for piece in pieces]),
        logprobs=np.concatenate([piece.logprobs for piece in pieces]),
        versions=np.concatenate([piece.versions for piece in pieces]),
        mask_sizes=end_to_end([piece.mask_sizes for piece in pieces]),
        mask_ids=end_to_end([piece.mask_ids for piece in pieces]),
        top_logprobs=[row for rows in tops for row in rows] if tops else None,
    )


def end_to_end(arrays: Sequence[Ints | None]) -> Ints | None:
    present = [array for array in arrays if array is not None]
    if len(present) > 1:
        return np.concatenate(present)
    return present[0] if present else None


def _shortened(rows: Ints | None, dropped: int) -> Ints | None:
    return None if rows is None else rows[: max(len(rows) - dropped, 0)]
