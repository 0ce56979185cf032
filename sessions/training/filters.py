"""Why a group is dropped. Each has at most one cause: the first that applies."""

from collections.abc import Iterable
from typing import Literal, NamedTuple, Self, get_args

from sessions.training.groups import Group
from sessions.training.orders import Filter

Cause = Literal["failed", "all_solved", "all_zero", "all_equal", "stale", "truncated"]
CAUSES: tuple[Cause, ...] = get_args(Cause)
Drops = dict[Cause, int]

_ENOUGH = 2


class Standing(NamedTuple):
    """All that any filter asks of a group. Many groups share one, so a queue is counted without being read."""

    varied: int
    survivors: int
    """0 or 1 if failures left it with so few rollouts, else 2."""
    all_truncated: int
    oldest_version: int
    common_reward: float
    """0 if the rewards vary."""

    @classmethod
    def of(cls, group: Group) -> Self:
        rewards = {rollout.reward for rollout in group.rollouts}
        return cls(
            varied=int(len(rewards) > 1),
            survivors=min(len(group.rollouts), _ENOUGH) if group.failed else _ENOUGH,
            all_truncated=int(all(rollout.truncated for rollout in group.rollouts)),
            oldest_version=min((rollout.oldest_version for rollout in group.rollouts), default=0),
            common_reward=rewards.pop() if len(rewards) == 1 else 0.0,
        )


def survivors_needed(*, drop_zero_variance: bool) -> int:
    """A group that failures leave with fewer rollouts is dropped as `failed`."""
    return _ENOUGH if drop_zero_variance else 1


def cause_of(standing: Standing, rules: Filter, version: int) -> Cause | None:
    if standing.survivors < survivors_needed(drop_zero_variance=rules.drop_zero_variance):
        return "failed"
    if rules.drop_zero_variance and not standing.varied:
        if standing.common_reward >= rules.max_reward:
            return "all_solved"
        return "all_zero" if standing.common_reward == 0 else "all_equal"
    if rules.max_staleness is not None and version - standing.oldest_version > rules.max_staleness:
        return "stale"
    if rules.mask_truncated and standing.all_truncated:
        return "truncated"
    return None


def sort_out(census: Iterable[tuple[Standing, int]], rules: Filter, version: int) -> tuple[int, Drops]:
    """How many of the groups are usable, and how many are not, by cause."""
    usable, drops = 0, dict.fromkeys(CAUSES, 0)
    for standing, count in census:
        if cause := cause_of(standing, rules, version):
            drops[cause] += count
        else:
            usable += count
    return usable, drops
