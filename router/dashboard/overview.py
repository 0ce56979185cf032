"""The state of a run at one moment. Its cost does not grow with the number of batches."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Self

from router.http.queues import QueueView
from router.http.views import View
from sessions.session import State
from sessions.store import batches, browsing, queues
from sessions.store.backend import Connection
from sessions.store.batches import Batch
from sessions.training.filters import CAUSES, Drops
from sessions.training.orders import BatchRules

RECENT_BATCHES = 5
_RECENT_SESSIONS = 200
_QUEUES = 32
_FAILURES = 5


class Recent(View):
    """A queue's latest batches and its waiting groups, taken together."""

    groups: int
    dropped: Drops
    versions: list[int]
    """The version at which each batch was cut."""
    reward: float | None
    solve_rate: float | None
    stop_rate: float | None

    @classmethod
    def of(cls, queue: QueueView, latest: Sequence[Batch]) -> Self:
        dropped = Counter(queue.unusable)
        # Until a batch is settled, some of its groups are still counted as waiting.
        settled = [batch for batch in latest if batch.settled]
        for batch in settled:
            dropped.update({cause: int(batch.metrics[f"groups/dropped/{cause}"] or 0) for cause in CAUSES})
        return cls(
            groups=dropped.total() + queue.usable + sum(batch.rules.groups for batch in settled),
            dropped=dropped,
            versions=[batch.version for batch in latest],
            reward=_mean(latest, "reward/mean"),
            solve_rate=_mean(latest, "solve_rate"),
            stop_rate=_mean(latest, "stop_rate"),
        )


def _mean(latest: Sequence[Batch], metric: str) -> float | None:
    values = [value for batch in latest if (value := batch.metrics[metric]) is not None]
    return fmean(values) if values else None


class QueueProgress(View):
    key: int
    counts: QueueView
    rules: BatchRules | None
    """Of its latest batch. Before the first, the store does not know what the trainer wants."""
    last_cut_at: float | None
    recent: Recent

    @classmethod
    def of(cls, db: Connection, name: str, version: int) -> Self:
        queue = queues.get(db, name)
        counts = QueueView.of(db, queue, version)
        latest = batches.page(db, queue.key, 0, RECENT_BATCHES, newest_first=True)
        rules, cut_at = (latest[0].rules, latest[0].created_at) if latest else (None, None)
        return cls(key=queue.key, counts=counts, rules=rules, last_cut_at=cut_at, recent=Recent.of(counts, latest))


class Endings(View):
    """How the latest sessions ended."""

    ended: int
    failed: int
    failures: list[tuple[str, int]]
    """The most common, with their counts."""

    @classmethod
    def of(cls, db: Connection) -> Self:
        counts = browsing.latest_endings(db, _RECENT_SESSIONS)
        failures = [(failure, count) for failure, count in counts.items() if failure is not None]
        ended = sum(counts.values())
        return cls(ended=ended, failed=ended - counts.get(None, 0), failures=failures[:_FAILURES])


class Stored(View):
    sessions: dict[State, int]
    endings: Endings
    queues: list[QueueProgress]
    more_queues: bool

    @classmethod
    def of(cls, db: Connection, version: int) -> Self:
        names = browsing.newest_queues(db, _QUEUES + 1)
        return cls(
            sessions=browsing.count_by_state(db),
            endings=Endings.of(db),
            queues=[QueueProgress.of(db, name, version) for name in names[:_QUEUES]],
            more_queues=len(names) > _QUEUES,
        )
