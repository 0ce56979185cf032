"""What keeps a run from learning, in plain words. Each finding gives its evidence, and what to do."""

from collections.abc import Iterator, Sequence
from typing import Literal

from engines.pool.member import EngineInfo
from router.dashboard.overview import RECENT_BATCHES, Endings, QueueProgress, Stored
from router.http.views import View
from sessions.training.filters import Cause

_ENOUGH_TO_JUDGE = 4
_NEARLY_ALL = 0.8
_BACKLOG_BATCHES = 4
_CAUSES: dict[Cause, str] = {
    "all_zero": "every rollout scored 0. Read a few replies: the tasks may be too hard, or the reward function may "
    "not find the answer.",
    "all_solved": "every rollout was solved. Use harder tasks, or check that the reward cannot be had for nothing.",
    "all_equal": "all rollouts had the same reward. Check that the reward depends on the reply, and that the "
    "temperature is above 0.",
    "failed": "too many of their rollouts failed. The failed sessions say why.",
    "stale": "their tokens were too many versions old. Open fewer groups ahead of the trainer, or raise max_staleness.",
    "truncated": "every rollout ran out of tokens. Raise max_tokens or max_seq_len, or look for replies that loop.",
}


class Finding(View):
    level: Literal["problem", "warning"]
    title: str
    advice: str
    queue: str | None = None
    sessions: dict[str, str] | None = None
    """The filter that lists the sessions to read, within the queue."""


def findings(engines: Sequence[EngineInfo], stored: Stored, *, paused: bool, disk_full: bool) -> list[Finding]:
    found = [*_of_engines(engines, paused), *_of_endings(stored.endings)]
    if disk_full:
        advice = "New sessions are refused. Acknowledge batches, or delete sessions, queues or evals."
        found.append(Finding(level="problem", title="The store's disk is nearly full", advice=advice))
    for queue in stored.queues:
        for finding in (*_of_drops(queue), *_of_batches(queue)):
            found.append(finding.model_copy(update={"queue": queue.counts.name}))
    return sorted(found, key=lambda finding: finding.level != "problem")


def _of_engines(engines: Sequence[EngineInfo], paused: bool) -> Iterator[Finding]:
    idle = [engine for engine in engines if engine.state not in ("healthy", "paused")]
    advice = "The table of engines says why."
    if len(idle) == len(engines):
        advice = advice if engines else "Add one with POST /engines."
        yield Finding(level="problem", title="No engine is usable", advice=f"No reply can be sampled. {advice}")
    elif idle:
        yield Finding(level="warning", title=f"No traffic goes to {len(idle)} of {len(engines)} engines", advice=advice)
    if paused:
        advice = "Turns wait. A pause never expires: if the trainer died during an update, push its weights again."
        yield Finding(level="warning", title="The engines are paused for a weight update", advice=advice)


def _of_endings(endings: Endings) -> Iterator[Finding]:
    if endings.ended >= _ENOUGH_TO_JUDGE and endings.failed >= endings.ended / 4:
        failure, count = endings.failures[0]
        yield Finding(
            level="problem" if endings.failed >= endings.ended * _NEARLY_ALL else "warning",
            title=f"{endings.failed} of the last {endings.ended} sessions failed",
            advice=f"They are not trained on. The most common cause, in {count}: {failure}",
            sessions={"state": "failed"},
        )


def _of_drops(queue: QueueProgress) -> Iterator[Finding]:
    groups, drops = queue.recent.groups, queue.recent.dropped
    if groups >= _ENOUGH_TO_JUDGE and (dropped := sum(drops.values())) >= groups * _NEARLY_ALL:
        cause = max(drops, key=drops.__getitem__)
        filters = {"failed": {"state": "failed"}, "all_zero": {"min_reward": "0", "max_reward": "0"}}
        yield Finding(
            level="problem",
            title=f"{dropped:,} of the last {groups:,} groups are dropped",
            advice=f"In {drops[cause]:,} of them {_CAUSES[cause]}",
            sessions=filters.get(cause, {"state": "finished"}),
        )


def _of_batches(queue: QueueProgress) -> Iterator[Finding]:
    recent, rules = queue.recent, queue.rules
    if rules is None:
        return
    if not rules.drop_zero_variance and (recent.reward == 0 or recent.solve_rate == 1):
        yield Finding(
            level="warning",
            title="The last batches have a mean reward of 0" if recent.reward == 0 else "Every rollout is solved",
            advice="drop_zero_variance is off, so a group whose rewards are equal is trained on with no advantage.",
            sessions={"state": "finished"},
        )
    if len(recent.versions) == RECENT_BATCHES and len(set(recent.versions)) == 1:
        yield Finding(
            level="warning",
            title=f"The last {RECENT_BATCHES} batches were all cut at version {recent.versions[0]}",
            advice="Reward cannot rise until the engines get new weights. Check that the trainer pushes them.",
        )
    if recent.stop_rate is not None and recent.stop_rate < 0.5:
        yield Finding(
            level="warning",
            title=f"{1 - recent.stop_rate:.0%} of recent rollouts ran out of tokens",
            advice="Raise max_tokens or max_seq_len, or look for replies that loop.",
            sessions={"state": "finished"},
        )
    if queue.counts.usable >= rules.groups * _BACKLOG_BATCHES:
        yield Finding(
            level="warning",
            title=f"Groups for {queue.counts.usable // rules.groups:,} batches are waiting",
            advice="The trainer has stopped, or is slower than the rollouts, which grow stale meanwhile.",
        )
