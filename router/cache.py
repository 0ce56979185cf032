"""Open sessions in memory: a bounded cache over the store, which any process can fill."""

from collections import OrderedDict
from dataclasses import dataclass, field

from sessions.session import Session
from sessions.store import sessions, turns
from sessions.store.backend import Connection
from sessions.store.database import Database
from sessions.tree import Tree
from sessions.turns import Turn

_SESSION_OVERHEAD = 2000


@dataclass(slots=True)
class OpenSession:
    session: Session
    tree: Tree = field(default_factory=Tree)
    recorded: bool = True
    """False for the stand-in session of a call that names none."""
    unanswered: dict[str, int] = field(default_factory=dict)
    """For each body whose latest call here has no reply, how many turns came before it: a retry gets none of those."""
    counted: int = 0


class SessionCache:
    def __init__(self, database: Database, capacity: int) -> None:
        self._database = database
        self._capacity = capacity
        self._size = 0
        self._open: OrderedDict[str, OpenSession] = OrderedDict()

    def ids(self) -> list[str]:
        return list(self._open)

    def put(self, session: Session) -> OpenSession:
        opened = self._open.setdefault(session.id, OpenSession(session))
        self.account(opened)
        return opened

    async def get(self, id: str) -> OpenSession:
        if opened := self._open.get(id):
            self._open.move_to_end(id)
            return opened
        session, stored = await self._database.read(_load, id, 0)
        return self.grow(self.put(session), stored)

    async def refresh(self, opened: OpenSession) -> None:
        """Learn of what other processes have stored."""
        opened.session, stored = await self._database.read(_load, opened.session.id, opened.tree.first_missing())
        self.grow(opened, stored)

    def grow(self, opened: OpenSession, stored: list[Turn]) -> OpenSession:
        for turn in stored:
            opened.tree.add(turn)
        current = self._open.get(opened.session.id)
        if current is opened:
            self.account(opened)
        elif current is not None:
            # It was evicted and loaded again during a call, and that copy lacks these turns.
            self.drop(opened.session.id)
        return opened

    def account(self, opened: OpenSession) -> None:
        size = _SESSION_OVERHEAD + opened.tree.size
        self._size += size - opened.counted
        opened.counted = size
        while self._size > self._capacity:
            self.drop(next(iter(self._open)))

    def drop(self, id: str) -> None:
        if opened := self._open.pop(id, None):
            self._size -= opened.counted


def _load(db: Connection, id: str, first: int) -> tuple[Session, list[Turn]]:
    session = sessions.get(db, id)
    if session.state != "open":
        raise sessions.closed(session.state)
    return session, turns.load(db, session, first) if session.turn_count > first else []
