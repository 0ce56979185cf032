"""A call is one generation, which outlives its HTTP request so that a retry can join it.

It is stored only while somebody is listening, so a reply that nobody received is never trained on.
"""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from router import metrics
from router.dialects.protocol import Completion, Step
from router.problems import Problem
from sessions.turns import CallKey


class Call:
    __slots__ = (
        "_grace",
        "_listeners",
        "_rejoined",
        "_start",
        "_timer",
        "key",
        "prompt_tokens",
        "result",
        "steps",
        "task",
    )

    def __init__(self, key: CallKey, grace: float) -> None:
        self.key = key
        self.prompt_tokens: int | None = None
        """Known once the request has been accepted."""
        self.steps: list[Step] = []
        self.result: Completion | Problem | None = None
        self.task: asyncio.Task[None] | None = None
        """What an abort cancels. None once the call is being stored, which nothing may interrupt."""
        self._grace = grace
        self._start = time.perf_counter()
        self._listeners: list[Callable[[], object]] = []
        self._timer: asyncio.TimerHandle | None = None
        self._rejoined: asyncio.Event | None = None

    @property
    def heard(self) -> bool:
        return bool(self._listeners)

    def publish(self, step: Step) -> None:
        if not self.steps:
            metrics.first_token_seconds.observe(time.perf_counter() - self._start)
        self.steps.append(step)
        self._notify()

    def settle(self, result: Completion | Problem) -> None:
        if self.result is None:
            self.result, self.task = result, None
            if isinstance(result, Completion):
                metrics.turn_seconds.observe(time.perf_counter() - self._start)
            self._notify()

    def abort(self, problem: Problem) -> None:
        if self.task is not None:
            self.task.cancel()
            self.settle(problem)

    @contextmanager
    def listening(self, notify: Callable[[], object]) -> Iterator[None]:
        self._listeners.append(notify)
        if self._timer is not None:
            self._timer.cancel()
        if self._rejoined is not None:
            self._rejoined.set()
        try:
            yield
        finally:
            self._listeners.remove(notify)
            if not self.heard and self.result is None:
                self._timer = asyncio.get_running_loop().call_later(self._grace, self.abort, ABANDONED)

    async def seal(self) -> None:
        """Wait until somebody is listening. From then on the call cannot be aborted."""
        while not self.heard:
            self._rejoined = asyncio.Event()
            await self._rejoined.wait()
        self.task = None

    def _notify(self) -> None:
        for notify in self._listeners:
            notify()


ABANDONED = Problem(499, "client_gone", "The client went away.")
