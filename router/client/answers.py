"""What the router answers. A field that a newer router adds is ignored."""

from msgspec import Struct

from sessions.session import State
from sessions.training.filters import Cause, Drops

Metrics = dict[str, int | float | None]


def tally(drops: Drops) -> str:
    return ", ".join(f"{count} {cause}" for cause, count in drops.items() if count) or "none"


class Sampling(Struct, frozen=True):
    temperature: float
    top_p: float
    top_k: int


class Member(Struct, frozen=True):
    session_id: str
    base_url: str


class CreatedSession(Member, frozen=True):
    sampling: Sampling


class CreatedGroup(Struct, frozen=True):
    group_id: str
    sessions: list[Member]
    sampling: Sampling


class Ending(Struct, frozen=True):
    """A session that was given a reward is still `failed` if an outage may have caused that reward."""

    session_id: str
    state: State
    reward: float | None
    error: str | None


class GroupStatus(Struct, frozen=True):
    group_id: str
    prompt_id: str | None
    state: str
    batch: str | None
    cause: Cause | None
    size: int
    open: int
    sessions: list[Ending]


class QueueStatus(Struct, frozen=True):
    name: str
    open: int
    ready: int
    usable: int
    unusable: Drops
    trained: int
    dropped: Drops
    batches: int
    episodes: int
    version: int


class Waiting(Struct, frozen=True):
    ready: int
    needed: int
    open: int
    dropped: Drops

    def __str__(self) -> str:
        return f"{self.ready} of {self.needed} groups are usable, {self.open} open; dropped: {tally(self.dropped)}"


class BatchSummary(Struct, frozen=True):
    name: str
    queue: str
    version: int
    acknowledged: bool
    metrics: Metrics


class DroppedGroup(Struct, frozen=True):
    group_id: str
    prompt_id: str | None
    cause: Cause


class BatchReport(BatchSummary, frozen=True):
    group_ids: list[str]
    prompt_ids: list[str | None]
    dropped_groups: list[DroppedGroup]


class BatchPage(Struct, frozen=True):
    batches: list[BatchSummary]


class EvalReport(Struct, frozen=True):
    name: str
    complete: bool
    step: int
    finished: int
    expected: int
    open: int
    closed: bool
    metrics: Metrics


class Engine(Struct, frozen=True):
    id: str
    url: str
    state: str
    reason: str | None
    load: int
    version: int | None
    cache_hit_rate: float | None


class Engines(Struct, frozen=True):
    engines: list[Engine]


class Weights(Struct, frozen=True):
    version: int
    paused: bool


class Failure(Struct, frozen=True):
    id: str
    error: str


class Update(Weights, frozen=True):
    engines: list[str]
    failed: list[Failure]
