"""What a collector has done, and saying so: a line now and then, and a warning when nearly all its work is wasted."""

import logging
import math
import time
from collections import Counter
from dataclasses import dataclass, field

from router.client.answers import QueueStatus, tally
from router.collector.plan import Plan
from sessions.training.filters import Cause

logger = logging.getLogger(__name__)

_NEARLY_ALL = 0.9
_FEWEST_TO_JUDGE = 20
_FAILURES_SHOWN = 3
_ADVICE: dict[Cause, str] = {
    "failed": "The rollouts fail.",
    "all_solved": "The prompts are too easy: use harder ones, or retire them.",
    "all_zero": "No rollout earns a reward: check the scoring, or use easier prompts.",
    "all_equal": "A group's rollouts all get the same reward: check the scoring, and the temperature.",
    "stale": "The weights change faster than planned: check max_staleness and batches_per_version.",
    "truncated": "The replies are cut short: raise max_tokens or max_seq_len.",
}


@dataclass(slots=True)
class Progress:
    """The counts are of this run, evals included."""

    rollouts: int = 0
    """How many have ended, failed ones too."""
    failed: int = 0
    reward_sum: float = 0
    retired: int = 0
    skipped: int = 0
    """Prompts given up for their epoch, since their groups kept failing."""
    last_failure: str | None = None
    queue: QueueStatus | None = field(default=None, repr=False)
    """As it was last seen."""

    def note_reward(self, reward: float) -> None:
        self.rollouts += 1
        self.reward_sum += reward

    def note_failure(self, cause: str) -> None:
        self.rollouts += 1
        self.failed += 1
        if self.failed <= _FAILURES_SHOWN and cause != self.last_failure:
            logger.warning("A rollout failed: %s", cause)
        self.last_failure = cause


class Reporter:
    def __init__(self, progress: Progress, plan: Plan) -> None:
        self._progress = progress
        self._interval = plan.progress_interval
        self._shown_at, self._warned_at = time.monotonic(), -math.inf
        self._shown = (0, 0, 0.0)
        self._judged: tuple[int, Counter[Cause]] | None = None

    def look(self, queue: QueueStatus) -> None:
        self._progress.queue = queue
        self._judge(queue)
        if time.monotonic() - self._shown_at >= self._interval:
            self.show()

    def show(self) -> None:
        """The rate, the reward and the failures are those since the line before."""
        progress, now = self._progress, time.monotonic()
        if (queue := progress.queue) is None:
            return
        totals = progress.rollouts, progress.failed, progress.reward_sum
        ended, failed, rewards = (total - shown for total, shown in zip(totals, self._shown, strict=True))
        parts = [
            f"version {queue.version}, {queue.batches} batches",
            f"groups: {queue.open} open, {queue.usable} usable, {queue.trained} trained",
            f"dropped: {tally(_drops(queue))}",
            f"{progress.rollouts} rollouts ({ended / (now - self._shown_at):.1f}/s)",
            f"reward {rewards / (ended - failed):.3f}" if ended > failed else "",
            "" if ended or queue.open or not queue.batches + queue.usable else "waiting for the trainer",
            f"{progress.retired} retired" if progress.retired else "",
            f"{progress.skipped} skipped" if progress.skipped else "",
            f"{failed} failed, the last: {progress.last_failure}" if failed else "",
        ]
        logger.info("%s", " | ".join(filter(None, parts)))
        self._shown_at, self._shown = now, totals

    def _judge(self, queue: QueueStatus) -> None:
        kept, drops = queue.trained + queue.usable, _drops(queue)
        if self._judged is None or kept + drops.total() < self._judged[0] + self._judged[1].total():
            self._judged = kept, drops
        recent = drops - self._judged[1]
        seen = max(kept - self._judged[0], 0) + recent.total()
        if seen < _FEWEST_TO_JUDGE or time.monotonic() - self._warned_at < self._interval:
            return
        self._judged = kept, drops
        if recent.total() >= _NEARLY_ALL * seen:
            self._warned_at = time.monotonic()
            [(cause, _)] = recent.most_common(1)
            advice = _ADVICE[cause] + (f" The last: {self._progress.last_failure}" if cause == "failed" else "")
            logger.warning(
                "NEARLY ALL DROPPED: %d of the last %d groups (%s). %s", recent.total(), seen, tally(recent), advice
            )


def _drops(queue: QueueStatus) -> Counter[Cause]:
    return Counter(queue.dropped) + Counter(queue.unusable)
