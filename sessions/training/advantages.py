"""What is trained of a usable group. The baseline counts each rollout once, and is taken before any is masked."""

from collections.abc import Sequence
from math import sqrt
from statistics import fmean
from typing import NamedTuple

from sessions.training.groups import Group, Rollout
from sessions.training.orders import Advantage, BatchRules

_EPSILON = 1e-6


class Trained(NamedTuple):
    rollout: Rollout
    advantage: float


def advantages(rewards: Sequence[float], kind: Advantage) -> list[float]:
    if min(rewards) == max(rewards):
        # The mean of equal floats can differ from them.
        return [0.0] * len(rewards)
    baseline = fmean(rewards)
    centered = [reward - baseline for reward in rewards]
    if kind == "centered":
        return centered
    scale = sqrt(fmean([value * value for value in centered])) + _EPSILON
    return [value / scale for value in centered]


def trained(group: Group, rules: BatchRules) -> list[Trained]:
    values = advantages([rollout.reward for rollout in group.rollouts], rules.advantage)
    return [
        Trained(rollout, advantage)
        for rollout, advantage in zip(group.rollouts, values, strict=True)
        if not (rules.mask_truncated and rollout.truncated)
    ]
