"""Flat metrics. `Seen` takes whole groups and knows of no filter; only `of_training` sees what a filter left."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from math import comb
from statistics import fmean

import msgspec

from sessions.training.advantages import trained
from sessions.training.filters import Drops
from sessions.training.groups import Group
from sessions.training.orders import BatchRules

Metrics = dict[str, int | float | None]

_EVERY_K_UP_TO = 16
_decode_components = msgspec.json.Decoder(dict[str, float]).decode


class Seen:
    """Groups before any filter. It keeps a number for each reward, and not the groups, which may be very many."""

    def __init__(self, groups: Iterable[Group], max_reward: float) -> None:
        self.rewards = array("d")
        self.components: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))
        self.solved: Counter[int] = Counter()
        """How many solved rollouts have each length."""
        self.unsolved: Counter[int] = Counter()
        self.scores: Counter[tuple[int, int]] = Counter()
        """How many groups have each number of rollouts, and of solved ones."""
        self.versions: set[int] = set()
        self.failed = self.truncated = self.mask_capped = self.largest = 0
        for group in groups:
            self._add(group, max_reward)

    def _add(self, group: Group, max_reward: float) -> None:
        solved = 0
        for rollout in group.rollouts:
            is_solved = rollout.reward >= max_reward
            solved += is_solved
            (self.solved if is_solved else self.unsolved)[rollout.length] += 1
            self.rewards.append(rollout.reward)
            self.truncated += rollout.truncated
            self.mask_capped += rollout.mask_capped
            self.versions.update((rollout.oldest_version, rollout.newest_version))
            if rollout.components:
                for name, value in _decode_components(rollout.components).items():
                    self.components[name].append(value)
        self.scores[len(group.rollouts), solved] += 1
        self.failed += group.failed
        self.largest = max(self.largest, group.size)


def before_filters(seen: Seen) -> Metrics:
    count, lengths = len(seen.rewards), seen.solved + seen.unsolved
    return {
        "reward/mean": _mean(seen.rewards),
        **{f"reward/components/{name}": _mean(values) for name, values in sorted(seen.components.items())},
        "solve_rate": _ratio(seen.solved.total(), count),
        "stop_rate": _ratio(count - seen.truncated, count),
        "length/mean": _mean_length(lengths),
        "length/min": min(lengths, default=None),
        "length/max": max(lengths, default=None),
        "length/solved_mean": _mean_length(seen.solved),
        "length/unsolved_mean": _mean_length(seen.unsolved),
        **_histogram("length/solved_histogram", seen.solved),
        **_histogram("length/unsolved_histogram", seen.unsolved),
        "groups/seen": seen.scores.total(),
        "rollouts/failed": seen.failed,
        "tokens/mask_capped": seen.mask_capped,
        "version/min": min(seen.versions, default=None),
        "version/max": max(seen.versions, default=None),
    }


def of_training(usable: Iterable[Group], drops: Drops, rules: BatchRules, version: int, episodes: int) -> Metrics:
    """`episodes` is how many rollouts earlier batches trained."""
    rewards, staleness, tokens, scored = [], [], 0, 0
    for group in usable:
        scored += len(group.rollouts)
        for rollout, _ in trained(group, rules):
            rewards.append(rollout.reward)
            staleness.append(max(version - rollout.oldest_version, 0))
            tokens += rollout.length
    return {
        "reward/mean_trained": _mean(rewards),
        **{f"groups/dropped/{cause}": count for cause, count in drops.items()},
        "rollouts/masked_truncated": scored - len(rewards),
        "rollouts/trained": len(rewards),
        "episodes": episodes + len(rewards),
        "tokens/trained": tokens,
        "staleness/mean_trained": _mean(staleness),
        "staleness/max_trained": max(staleness, default=None),
    }


def pass_rates(seen: Seen) -> Metrics:
    """A group that has fewer than k rollouts says nothing of pass@k, and is left out of it."""
    rates: Metrics = {}
    for k in range(1, max(seen.largest, 1) + 1):
        if k <= _EVERY_K_UP_TO or k.bit_count() == 1 or k == seen.largest:
            scores = [(pass_at(k, n, solved), count) for (n, solved), count in seen.scores.items() if n >= k]
            rates[f"pass@{k}"] = _ratio(sum(rate * count for rate, count in scores), sum(count for _, count in scores))
    return rates


def pass_at(k: int, rollouts: int, solved: int) -> float:
    """The chance that k of the rollouts, drawn without replacement, hold a solved one."""
    return 1 - comb(rollouts - solved, k) / comb(rollouts, k)


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None


def _ratio(part: float, whole: int) -> float | None:
    return part / whole if whole else None


def _mean_length(lengths: Counter[int]) -> float | None:
    return _ratio(sum(length * count for length, count in lengths.items()), lengths.total())


def _histogram(name: str, lengths: Counter[int]) -> Metrics:
    """A bucket is named for the power of two that it reaches up to."""
    buckets: Counter[int] = Counter()
    for length, count in lengths.items():
        buckets[1 << (length - 1).bit_length()] += count
    return {f"{name}/{bound}": count for bound, count in sorted(buckets.items())}
