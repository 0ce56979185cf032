"""One round of a workload on one system. Its phases do not overlap, so each has a CPU time of its own."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec
import numpy as np
import orjson

from benchmarks.dialects import Heard, Streamed
from benchmarks.shapes import Script
from benchmarks.stub import Load
from benchmarks.systems import Failed, System, call

T = TypeVar("T")


async def for_each(items: Iterable[T], at_once: int, work: Callable[[T], Awaitable[object]]) -> None:
    remaining = iter(items)

    async def worker() -> None:
        for item in remaining:
            await work(item)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(at_once):
                group.create_task(worker())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


@dataclass
class Result:
    """CPU milliseconds, for a turn or else for a session."""

    turns: int
    """Of a session."""
    turn: float = 0
    create: float = 0
    finish: float = 0
    pull: float = 0
    delete: float = 0
    wire: float = 0
    """Bytes for a turn, both ways, on the agent's side and the engine's."""
    spans: list[tuple[float, float]] = field(default_factory=list)
    """When each turn was sent and answered."""

    @property
    def all_in(self) -> float:
        """A turn with its share of creating, finishing and deleting its session."""
        return self.turn + (self.create + self.finish + self.delete) / self.turns

    def latency(self, percentile: float) -> float:
        return float(np.percentile([end - start for start, end in self.spans], percentile)) * 1000


async def load_engine(engine: str, system: System, *scripts: Script) -> None:
    """The first script says how the engine behaves."""
    shape = scripts[0].shape
    load = Load(
        form="stream" if isinstance(shape.dialect, Streamed) else system.form,
        replies={each.shape.limit: [tokens.tobytes() for tokens in each.replies.values()] for each in scripts},
        masks=shape.masks,
        delay=shape.delay,
        gather=shape.sessions if shape.gather else 0,
        first_prompt=shape.prompt,
        turn_tokens=shape.added + shape.sampled,
    )
    await call(system.http, "POST", f"{engine}/load", msgspec.msgpack.encode(load))


class Round:
    def __init__(self, system: System, script: Script) -> None:
        self._system, self._script, self._shape = system, script, script.shape
        self._numbers = range(script.shape.sessions)
        self._sessions: list[str] = []
        self._answers: list[list[bytes]] = [[] for _ in self._numbers]
        self._head = b'%b,"%b":[' % (orjson.dumps(script.shape.fields)[:-1], script.shape.dialect.history)
        self._bytes = 0
        self.result = Result(script.shape.turns)

    async def run(self, engine: str) -> Result:
        await self.play(engine)
        return await self.close()

    async def play(self, engine: str) -> None:
        await load_engine(engine, self._system, self._script)
        await self.create()
        await self.converse()
        self._bytes += int(await call(self._system.http, "GET", f"{engine}/traffic"))
        self.result.wire = self._bytes / len(self.result.spans)

    async def create(self) -> None:
        async def create(_: int) -> None:
            self._sessions.append(await self._system.create())

        self.result.create = await self._phase(self._numbers, create)

    async def converse(self) -> None:
        self.result.turn = await self._phase(self._numbers, self._converse) / self._shape.turns

    async def close(self) -> Result:
        """Finish, pull, check and delete."""
        system, records = self._system, {}

        async def pull(number: int) -> None:
            records[number] = await system.pull(self._sessions[number])

        self.result.finish = await self._phase(self._numbers, lambda number: system.finish(self._sessions[number]))
        step = max(len(self._numbers) // (system.most_pulls or len(self._numbers)), 1)
        self.result.pull = await self._phase(self._numbers[::step], pull, at_once=1)
        self._check(records)
        self.result.delete = await self._phase(self._numbers, lambda number: system.delete(self._sessions[number]))
        return self.result

    async def _phase(self, numbers: range, work: Callable[[int], Awaitable[object]], at_once: int = 0) -> float:
        seconds = await self._system.meter.cost(for_each(numbers, at_once or self._shape.at_once, work))
        return seconds * 1000 / len(numbers)

    async def _converse(self, number: int) -> None:
        dialect = self._shape.dialect
        url = f"{self._sessions[number]}/v1/{dialect.route}"
        done: list[tuple[list[bytes], Heard]] = []
        for turn, text in enumerate(self._script.prompts[number]):
            parent = self._shape.parent(turn)
            history, after = ([self._head], None) if parent is None else done[parent]
            history = [*history, dialect.ask(text, after)]
            body = b"".join([*history, b"]}"])
            start = time.perf_counter()
            answer = await call(self._system.http, "POST", url, body)
            self.result.spans.append((start, time.perf_counter()))
            self._bytes += len(body) + len(answer)
            self._answers[number].append(answer)
            heard = dialect.hear(answer)
            done.append(([*history, b",%b," % heard.echo], heard))

    def _check(self, records: dict[int, bytes]) -> None:
        """Every reply of the script reached exactly one agent, and each pulled session holds those that it got."""
        said = [[self._shape.dialect.said(answer).strip() for answer in answers] for answers in self._answers]
        if {text for texts in said for text in texts} != self._script.replies.keys():
            raise Failed(f"The agents of {self._system.name} did not get the engine's replies.")
        for number, record in records.items():
            replies = [self._script.replies[text] for text in said[number]]
            self._system.check(record, self._script, self._script.prompts[number], replies)
