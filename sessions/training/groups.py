"""A ready group, as the rules see it. It never changes."""

from collections.abc import Sequence
from typing import NamedTuple


class Rollout(NamedTuple):
    """A session that finished with a reward, however many samples it has."""

    session: int
    reward: float
    truncated: int
    length: int
    """How many tokens it sampled."""
    mask_capped: int
    oldest_version: int
    newest_version: int
    components: str | None
    """As JSON."""


class Group(NamedTuple):
    size: int
    rollouts: Sequence[Rollout]
    """Those that failed or were deleted have left it."""

    @property
    def failed(self) -> int:
        return self.size - len(self.rollouts)
