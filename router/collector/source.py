"""Which prompt is next. Those that an earlier run left unfinished come first, then those that failed, then new ones."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from router.client.errors import Invalid
from router.collector.journal import Entry, Journal
from router.collector.prompts import Prompt, prompt_id

_ATTEMPTS = 3
_MOST_SKIPPED = 1_000_000
"""An endless iterator shows no epochs, so only a long run of retired prompts can say that it has no others."""


@dataclass(slots=True)
class Draw:
    position: int
    id: str
    prompt: Prompt
    group_id: str | None = None
    attempts: int = 0


class Source:
    def __init__(self, epochs: Iterator[Iterable[Prompt]], journal: Journal, retire_after: int | None) -> None:
        self._journal = journal
        self._retire_after = retire_after
        self._streaks = journal.streaks()
        self._earlier = journal.entries()
        self._read_to = max(self._earlier, default=-1)
        self._new = self._draws(epochs)
        self._again: deque[Draw] = deque()
        self._ended = False
        self.retired = sum(map(self._is_retired, self._streaks))

    @property
    def exhausted(self) -> bool:
        return self._ended and not self._again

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
        if self._again:
            return self._again.popleft()
        if (draw := next(self._new, None)) is None:
            self._ended = True
        else:
            self.note(draw)
        return draw

    def note(self, draw: Draw, *, done: bool = False) -> None:
        self._journal.note(draw.position, Entry(draw.id, draw.group_id, done))

    def put_back(self, draw: Draw) -> None:
        self._again.append(draw)

    def failed(self, draw: Draw) -> None:
        """The fault may be an outage's and not the prompt's, so it gets a few tries."""
        draw.attempts += 1
        if draw.attempts < _ATTEMPTS:
            self.put_back(draw)
        else:
            self.note(draw, done=True)

    def scored(self, draw: Draw, *, solved: bool) -> None:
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
