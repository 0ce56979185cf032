"""How many groups to start. No more are outstanding than the batches can take before the oldest would go stale.

A batch takes the earliest created of the ready groups. So if a slow group's last batch cannot be filled without it,
the trainer waits for it; quick tasks cannot push the version on until every slow one is dropped.
"""

from collections.abc import Collection

from router.collector.plan import Plan


def room(plan: Plan, *, version: int, cuts: int, usable: int, running: Collection[int], starved: bool) -> int:
    """`cuts` batches were cut at this version, and `running` has the version at which each open group began.

    `starved` says that the trainer wants a batch now. It gets one, even if it has pushed less often than planned.
    """
    if plan.max_staleness is None:
        return max(2 * plan.batch_groups + plan.spare_groups - usable - len(running), 0)
    in_time = [start for start in running if version - start <= plan.max_staleness]
    versions_left = min(in_time, default=version) + plan.max_staleness - version + 1
    batches_left = max(versions_left * plan.batches_per_version - cuts, int(starved))
    if not batches_left:
        return 0
    return max(batches_left * plan.batch_groups + plan.spare_groups - usable - len(in_time), 0)
