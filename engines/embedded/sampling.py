"""One token from one row of logits, by SGLang's rules. A mask is exactly the set that its token was drawn from."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from engines.errors import Faulty
from engines.protocol import Floats, Request

Indices = NDArray[np.intp]

GREEDY_BELOW = 1e-6
LOWEST = float(np.finfo(np.float32).min)
# Shares of the likeliest token's probability. Only the tokens above the first floor that is low enough get sorted.
FLOORS = (1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-8, 1e-12, 0.0)
BLOCK = 256
HUGE = 1e30
"""Extreme settings are held within this, so that float32 does not overflow on them."""


@dataclass(frozen=True, slots=True)
class Draw:
    token: int
    logprob: float
    mask: Indices | None
    top_logprobs: list[tuple[int, float]]


def penalize(logits: Floats, request: Request, counts: Counter[int]) -> None:
    """Apply the penalties, which count only the reply's tokens, and then the bias."""
    if counts and (request.frequency_penalty or request.presence_penalty or request.repetition_penalty != 1):
        seen = list(counts)
        lowered = logits[seen] - request.frequency_penalty * np.array(list(counts.values())) - request.presence_penalty
        factor = np.clip(request.repetition_penalty, 1 / HUGE, HUGE)
        logits[seen] = np.where(lowered < 0, lowered * factor, lowered / factor).clip(-HUGE, HUGE)
    if request.logit_bias:
        logits[list(request.logit_bias)] += np.clip(list(request.logit_bias.values()), -HUGE, HUGE)


def draw(logits: Floats, request: Request, random: np.random.Generator) -> Draw:
    best = int(logits.argmax())
    if not np.isfinite(logits[best]):
        raise Faulty("embedded: no token can be sampled: the logits hold NaN or infinity, or the grammar allows none")
    greedy = request.temperature < GREEDY_BELOW
    scaled = logits - logits[best]
    if not greedy:
        scaled /= np.float32(min(request.temperature, HUGE))
    weights = np.exp(scaled)
    total = float(weights.sum())
    support = np.array([best]) if greedy else _support(weights, total, request)
    token = _pick(weights, random) if support is None else int(support[_pick(weights[support], random)])
    mask = support if request.masks else None
    logprob = float(scaled[token] - np.log(total if mask is None else weights[mask].sum()))
    top = _likeliest(scaled, request.top_logprobs) if request.top_logprobs else ()
    return Draw(token, logprob, mask, [(int(i), max(float(scaled[i] - np.log(total)), LOWEST)) for i in top])


def _support(weights: Floats, total: float, request: Request) -> Indices | None:
    """The tokens that pass every filter, most probable first; None if there is no filter. The top weight is 1."""
    if request.top_k < 1 and request.top_p >= 1 and request.min_p <= 0:
        return None
    top_k = request.top_k if request.top_k >= 1 else len(weights)
    nucleus = request.top_p * total if request.top_p < 1 else np.inf
    for floor in FLOORS:
        tokens = np.flatnonzero(weights > floor)
        if len(tokens) >= top_k or floor < request.min_p or weights[tokens].sum(dtype=np.float64) > nucleus:
            break
    tokens = tokens[_likeliest(weights[tokens], top_k)]
    ranked = weights[tokens]
    before = ranked.cumsum(dtype=np.float64) - ranked
    kept: Indices = tokens[(before <= nucleus) & (ranked >= request.min_p)]
    return kept


def _likeliest(scores: Floats, count: int) -> Indices:
    top = np.argpartition(scores, -count)[-count:] if count < len(scores) else np.arange(len(scores))
    return top[np.argsort(-scores[top])]


def _pick(weights: Floats, random: np.random.Generator) -> int:
    """An index, in proportion to its weight. A block is picked first, as a running sum over all of them is slow."""
    if len(weights) > BLOCK:
        start = BLOCK * _pick(np.add.reduceat(weights, np.arange(0, len(weights), BLOCK)), random)
        return start + _pick(weights[start : start + BLOCK], random)
    bounds = weights.cumsum(dtype=np.float64)
    return int(bounds.searchsorted(random.random() * bounds[-1], side="right"))
