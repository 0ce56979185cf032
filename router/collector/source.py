"""Which prompt is next. Those that an earlier run left unfinished come first, then those that failed, then new ones.

One that failed is held back until a group that began since has been scored, so an outage uses up none of its tries.
"""

import logging
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from router.client.errors import Invalid
from router.collector.journal import Entry, Journal
from router.collector.prompts import Prompt, prompt_id

logger = logging.getLogger(__name__)

_ATTEMPTS = 3
_PATIENCE = 120.0
"""Seconds for which a prompt is tried once no new one is left to tell its own fault from an outage."""
_MOST_SKIPPED = 1_000_000
"""An endless iterator shows no epochs, so only a long run of retired prompts can say that it has no others."""


@dataclass(slots=True)
class Draw:
    position: int
    id: str
    prompt: Prompt
    group_id: str | None = None
    taken_at: float = 0
    failed_at: list[float] = field(default_factory=list)


class Source:
    def __init__(self, epochs: Iterator[Iterable[Prompt]], journal: Journal, retire_after: int | None) -> None:
        self._journal = journal
        self._retire_after = retire_after
        self._streaks = journal.streaks()
        self._earlier = journal.entries()
        self._read_to = max(self._earlier, default=-1)
        self._new = self._draws(epochs)
        self._again: deque[Draw] = deque()
        self._held: deque[Draw] = deque()
        self._ended = False
        self.skipped = 0
        self.retired = sum(map(self._is_retired, self._streaks))

    @property
    def exhausted(self) -> bool:
        return self._ended and not self._again and not self._held

    def unfinished(self) -> list[Draw]:
        """Read as far as the earlier run did, and give what it had in flight. Call it once, before `take`."""
        draws = []
        for position, entry in self._earlier.items():
            draw = next(self._new, None)
            if draw is None or draw.id != entry.prompt_id:
                raise Invalid(
                    f"Prompt {position + 1} is not the one that the state file has there. Resuming needs the same "
                    "prompts in the same order; to start afresh, delete the state file.",
                    param="state",
                )
            if not entry.done:
                draw.group_id = entry.group_id
                draws.append(draw)
        return draws

    def take(self) -> Draw | None:
        draw: Draw | None
        if self._again:
            draw = self._again.popleft()
        elif draw := next(self._new, None):
            self.note(draw)
        else:
            self._ended = True
            if not self._held:
                return None
            draw = self._held.popleft()
        draw.taken_at = time.monotonic()
        return draw

    def note(self, draw: Draw, *, done: bool = False) -> None:
        self._journal.note(draw.position, Entry(draw.id, draw.group_id, done))

    def put_back(self, draw: Draw) -> None:
        self._again.append(draw)

    def failed(self, draw: Draw) -> None:
        draw.failed_at.append(now := time.monotonic())
        if len(draw.failed_at) < _ATTEMPTS or (self._ended and now - draw.failed_at[0] < _PATIENCE):
            self._held.append(draw)
            return
        self.skipped += 1
        logger.warning("The prompt %r is skipped, since %d of its groups failed.", draw.id, len(draw.failed_at))
        # At the end of the prompts the fault may still be an outage's, so a later run draws it again.
        self.note(draw, done=not self._ended)

    def scored(self, draw: Draw, *, solved: bool) -> None:
        while self._held and self._held[0].failed_at[-1] <= draw.taken_at:
            self.put_back(self._held.popleft())
        if self._retire_after and not self._is_retired(draw.id) and (solved or self._streaks.get(draw.id)):
            self._streaks[draw.id] = self._streaks.get(draw.id, 0) + 1 if solved else 0
            self._journal.note_streak(draw.id, self._streaks[draw.id])
            self.retired += self._is_retired(draw.id)
        self.note(draw, done=True)

    def _is_retired(self, id: str) -> bool:
        return self._retire_after is not None and self._streaks.get(id, 0) >= self._retire_after

    def _draws(self, epochs: Iterator[Iterable[Prompt]]) -> Iterator[Draw]:
        """A position counts retired prompts too, so it does not depend on when they were retired."""
        position = skipped = 0
        for epoch in epochs:
            start = position
            for prompt in epoch:
                if position > self._read_to or position in self._earlier:
                    id = prompt_id(prompt)
                    skipped = skipped + 1 if position > self._read_to and self._is_retired(id) else 0
                    if not skipped:
                        yield Draw(position, id, prompt)
                    elif skipped > _MOST_SKIPPED:
                        return
                position += 1
            if skipped >= position - start:
                return
