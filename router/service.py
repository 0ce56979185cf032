"""The parts of one router process."""

from dataclasses import dataclass, field

from engines.pool import Pool
from engines.protocol import Limits
from router.bell import Bell
from router.cache import SessionCache
from router.calls import Call
from router.fleet import Fleet
from router.model import Model
from router.options import ServeOptions
from sessions.store.database import Database

_SGLANG_MASK_SIZE = 4096


@dataclass(slots=True)
class Service:
    options: ServeOptions
    model: Model
    database: Database
    pool: Pool
    fleet: Fleet
    cache: SessionCache
    running: dict[str, list[Call]] = field(default_factory=dict)
    """The calls in flight, by session."""
    unnoted_outages: set[str] = field(default_factory=set)
    """The sessions whose last call failed in a way that the store has not been told of yet."""
    bell: Bell = field(default_factory=Bell)
    """Rings when a group may have become ready."""

    @property
    def limits(self) -> Limits:
        """The engines', or the model's own until an engine has answered."""
        length = self.model.checkpoint.context_length
        return self.pool.limits or Limits(length, length - 1, _SGLANG_MASK_SIZE)

    def in_outage(self, session_id: str) -> bool:
        """Whether the session's last call met an outage that the store does not know of, or is held by one now."""
        return session_id in self.unnoted_outages or (session_id in self.running and self.pool.holding)
