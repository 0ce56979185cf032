"""A trainer and tasks of one and thirty minutes, on a simulated clock."""

import itertools
import random

from hypothesis import given
from hypothesis import strategies as st

from router.collector.pacing import room
from router.collector.plan import Plan


def simulate(plan, seed, pace=room, batches=30, drop_rate=0.3):
    """The minutes of each task that was trained on, and of each that went stale."""
    chance, order = random.Random(seed), itertools.count()
    running, ready, trained, stale = [], [], [], []
    version = cuts = 0
    push_at = None
    for now in range(100_000):
        ready += [group for group in running if group["end"] == now and chance.random() > drop_rate]
        running = [group for group in running if group["end"] > now]
        if push_at == now:
            version, cuts, push_at = version + 1, 0, None
        stale += [group["minutes"] for group in ready if version - group["version"] > plan.max_staleness]
        ready = sorted((g for g in ready if version - g["version"] <= plan.max_staleness), key=lambda g: g["order"])
        if push_at is None and len(ready) >= plan.batch_groups:
            trained += [group["minutes"] for group in ready[: plan.batch_groups]]
            ready, cuts = ready[plan.batch_groups :], cuts + 1
            push_at = now + 2 if cuts == plan.batches_per_version else None
        if len(trained) == batches * plan.batch_groups:
            return trained, stale
        starts = [group["version"] for group in running]
        for _ in range(pace(plan, version=version, cuts=cuts, usable=len(ready), running=starts, starved=False)):
            minutes = 30 if chance.random() < 0.2 else 1
            running.append({"order": next(order), "version": version, "minutes": minutes, "end": now + minutes})
    raise AssertionError("the trainer was left waiting")


@given(st.integers(1, 8), st.integers(0, 4), st.integers(1, 3), st.integers(0, 999))
def test_nothing_goes_stale_and_the_trainer_is_never_stuck(groups, staleness, per_version, seed):
    plan = Plan(batch_groups=groups, max_staleness=staleness, batches_per_version=per_version)
    assert simulate(plan, seed)[1] == []


def test_long_tasks_keep_their_share_where_a_fixed_window_loses_them():
    def fixed(plan, *, usable, running, **_):
        return (plan.max_staleness + 1) * plan.batch_groups - usable - len(running)

    plan = Plan(batch_groups=8, max_staleness=2)
    paced, unpaced = (simulate(plan, 0, pace, batches=100)[0] for pace in (room, fixed))
    assert 0.17 < paced.count(30) / len(paced) < 0.23
    assert unpaced.count(30) / len(unpaced) < 0.1


def test_a_group_that_is_stale_already_holds_nothing_up():
    plan = Plan(batch_groups=4, max_staleness=1)
    assert room(plan, version=5, cuts=0, usable=0, running=[3], starved=False) == 8
    assert room(plan, version=5, cuts=0, usable=0, running=[4], starved=False) == 3


def test_spare_groups_are_added_only_while_a_batch_can_take_some():
    plan = Plan(batch_groups=4, max_staleness=0, spare_groups=2)
    assert [room(plan, version=0, cuts=cuts, usable=0, running=[], starved=False) for cuts in (0, 1)] == [6, 0]
