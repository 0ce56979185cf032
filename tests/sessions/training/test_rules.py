from itertools import combinations
from statistics import fmean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sessions.training.advantages import advantages
from sessions.training.filters import Standing, cause_of
from sessions.training.groups import Group, Rollout
from sessions.training.metrics import Seen, before_filters, pass_at, pass_rates
from sessions.training.orders import Filter
from sessions.training.shares import share


def group(rewards, truncated=0, version=5, lengths=None):
    """None is a failure."""
    lengths = lengths or [10] * len(rewards)
    rollouts = [
        Rollout(key, reward, int(key < truncated), lengths[key], 0, version + key, version + key, None)
        for key, reward in enumerate(rewards)
        if reward is not None
    ]
    return Group(len(rewards), rollouts)


@pytest.mark.parametrize(
    ("ready", "rules", "cause"),
    [
        (group([1, 0]), {}, None),
        (group([0.1, 0.1, 0.1]), {}, "all_equal"),
        (group([0.1, np.nextafter(0.1, 1)]), {}, None),
        (group([0.0, -0.0]), {}, "all_zero"),
        (group([-1, -1]), {}, "all_equal"),
        (group([2, 2]), {}, "all_solved"),
        (group([1, 1]), {"max_reward": 10}, "all_equal"),
        (group([0, 0]), {"max_reward": 0}, "all_solved"),
        (group([1, 1, None]), {}, "all_solved"),
        (group([1]), {}, "all_solved"),
        (group([1, None]), {}, "failed"),
        (group([1, None]), {"drop_zero_variance": False}, None),
        (group([None, None]), {"drop_zero_variance": False}, "failed"),
        (group([1, 0]), {"max_staleness": 2}, None),
        (group([1, 0]), {"max_staleness": 1}, "stale"),
        (group([1, 1]), {"max_staleness": 0}, "all_solved"),
        (group([1, 0], truncated=2), {}, None),
        (group([1, 0], truncated=1), {"mask_truncated": True}, None),
        (group([1, 0], truncated=2), {"mask_truncated": True}, "truncated"),
        (group([1, 0], truncated=2), {"mask_truncated": True, "max_staleness": 0}, "stale"),
    ],
)
def test_a_group_is_dropped_for_the_first_cause_that_applies(ready, rules, cause):
    assert cause_of(Standing.of(ready), Filter(**rules), 7) == cause


@given(st.lists(st.integers(-1000, 1000).map(lambda value: value / 8), min_size=1, max_size=20))
def test_advantages_follow_the_population_formula(rewards):
    centered = np.array(rewards) - np.mean(rewards)
    assert advantages(rewards, "centered") == pytest.approx(centered)
    assert advantages(rewards, "standard") == pytest.approx(centered / (np.std(rewards) + 1e-6))


def test_equal_rewards_have_no_advantage_and_the_largest_do_not_overflow():
    assert advantages([0.1] * 3, "standard") == [0, 0, 0]
    assert advantages([1e30, -1e30], "standard") == [1, -1]


@pytest.mark.parametrize("solved", range(7))
def test_pass_at_k_is_the_mean_over_every_choice_of_k(solved):
    for k in range(1, 7):
        assert pass_at(k, 6, solved) == pytest.approx(fmean(min(some) < solved for some in combinations(range(6), k)))


def test_pass_at_k_leaves_out_groups_with_fewer_rollouts():
    rates = pass_rates(Seen([group([1, 0, 0]), group([0, None, None]), group([None] * 4)], 1))
    assert rates == pytest.approx({"pass@1": 1 / 6, "pass@2": 2 / 3, "pass@3": 1, "pass@4": None})
    assert list(pass_rates(Seen([group([0] * 100)], 1)))[-4:] == ["pass@16", "pass@32", "pass@64", "pass@100"]


def test_lengths_are_split_by_whether_they_solved():
    metrics = before_filters(Seen([group([1, 1, 0.5, None], lengths=[8, 9, 100, 1000])], 1))
    assert {key: value for key, value in metrics.items() if key.startswith("length/")} == {
        "length/mean": 39,
        "length/min": 8,
        "length/max": 100,
        "length/solved_mean": 8.5,
        "length/unsolved_mean": 100,
        "length/solved_histogram/8": 1,
        "length/solved_histogram/16": 1,
        "length/unsolved_histogram/128": 1,
    }


@given(st.lists(st.integers(1, 10_000), min_size=1, max_size=60), st.integers(1, 9))
def test_shares_hold_each_sample_once_in_equal_counts_and_like_tokens(sizes, world_size):
    shares = [share(sizes, rank, world_size) for rank in range(world_size)]
    assert sorted(place for places, _ in shares for place in places) == list(range(len(sizes)))
    assert len({len(places) + padding for places, padding in shares}) == 1
    assert sum(padding for _, padding in shares) < world_size
    tokens = [sum(sizes[place] for place in places) for places, _ in shares]
    assert max(tokens) - min(tokens) <= max(sizes)
