"""Which engine gets a request. Pure logic: a session stays where its prefix is cached, until that engine is crowded."""

from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable

TOLERANCE = 1.1
SLACK = 2
"""An engine is crowded with more than TOLERANCE times the mean load, plus SLACK requests."""
FEW = 8
"""Up to this many requests decode together at hardly any cost, however idle the other engines are."""


class Placement:
    def __init__(self, capacity: int = 200_000) -> None:
        """Only the latest `capacity` sessions, and as many groups, are remembered."""
        self.load: Counter[str] = Counter()
        """Requests in flight, by engine."""
        self._capacity = capacity
        self._engines: dict[str, None] = {}
        self._total = 0
        self._sessions: OrderedDict[str, str] = OrderedDict()
        self._groups: OrderedDict[str, str] = OrderedDict()

    def use(self, engines: Iterable[str]) -> None:
        """Name the engines that may get requests from now on."""
        self._engines = dict.fromkeys(engines)
        self._total = sum(self.load[engine] for engine in self._engines)

    def acquire(self, session: str, group: str | None = None, avoid: Collection[str] = ()) -> str | None:
        """Choose an engine, if there is one, and count the request against it until `release`."""
        engine = self._sessions.get(session)
        if not self._has_room(engine, avoid):
            engine = self._new_home(group, avoid)
        if engine is not None:
            self._remember(self._sessions, session, engine)
            self.load[engine] += 1
            self._total += 1
        return engine

    def release(self, engine: str) -> None:
        self.load[engine] -= 1
        self._total -= engine in self._engines
        if not self.load[engine]:
            del self.load[engine]

    def forget(self, session: str) -> None:
        self._sessions.pop(session, None)

    def _has_room(self, engine: str | None, avoid: Collection[str]) -> bool:
        if engine is None or engine not in self._engines or engine in avoid:
            return False
        load = self.load[engine]
        return load < FEW or load <= TOLERANCE * self._total / len(self._engines) + SLACK

    def _new_home(self, group: str | None, avoid: Collection[str]) -> str | None:
        if group is not None and self._has_room(shared := self._groups.get(group), avoid):
            return shared
        engine = min((each for each in self._engines if each not in avoid), key=self.load.__getitem__, default=None)
        if engine is not None:
            # It goes to the back, so that equally loaded engines take turns.
            self._engines[engine] = self._engines.pop(engine)
            if group is not None:
                self._remember(self._groups, group, engine)
        return engine

    def _remember(self, homes: OrderedDict[str, str], key: str, engine: str) -> None:
        homes[key] = engine
        homes.move_to_end(key)
        if len(homes) > self._capacity:
            homes.popitem(last=False)
