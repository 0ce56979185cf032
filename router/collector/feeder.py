"""Keeping a queue filled. It counts what the router says is usable, so a group dropped for any cause is replaced."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from router.client import AsyncClient, AsyncSession, Conflict, Group, NotFound
from router.client.answers import BatchSummary, QueueStatus
from router.collector.pacing import room
from router.collector.plan import Plan
from router.collector.progress import Progress, Reporter
from router.collector.rollouts import Runner
from router.collector.source import Draw, Source
from sessions.training.filters import survivors_needed
from sessions.training.orders import Filter

_POLL_SECONDS = 0.2
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.1, 30.0
_MOST_LISTED = 1000


class Feeder:
    def __init__(
        self,
        client: AsyncClient,
        plan: Plan,
        source: Source,
        runner: Runner,
        progress: Progress,
        create: Callable[[str], Awaitable[Group[AsyncSession]]],
    ) -> None:
        self._client = client
        self._plan = plan
        self._source = source
        self._runner = runner
        self._progress = progress
        self._create = create
        self._reporter = Reporter(progress, plan)
        self._running: dict[int, int] = {}
        """For the position of each draw in flight, the version at which it began."""
        self._wake = asyncio.Event()
        self._backoff = self._held_until = 0.0
        self._filters = plan.filters
        self._wanted_after: int | None = None
        self._latest: tuple[tuple[int, int], list[BatchSummary]] = (-1, -1), []

    async def recover(self) -> None:
        """Fail the rollouts that an earlier run left open, and draw their prompts again."""
        for draw in self._source.unfinished():
            sessions = []
            with suppress(NotFound, Conflict):
                group = await self._client.group(draw.group_id) if draw.group_id else None
                sessions = group.sessions if group else []
                for session in sessions:
                    if session.state == "open":
                        await self._client.fail_session(session.session_id, "its collector stopped")
            if sessions and all(session.state == "finished" for session in sessions):
                self._source.note(draw, done=True)
            else:
                self._source.put_back(draw)

    async def want_batch(self) -> None:
        """The trainer is waiting for the queue's next batch, which the plan's rules will cut."""
        self._filters = Filter(**self._plan.filters).model_dump()
        self._wanted_after = (await self._client.queue(self._plan.queue)).batches
        self._wake.set()

    async def run(self) -> None:
        """Returns once the prompts have run out and every group has ended."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._wake.clear()
                # Read before the queue is, so that a group that ends meanwhile is counted twice and not missed.
                running = list(self._running.values())
                queue = await self._client.queue(self._plan.queue, **self._filters)
                self._progress.retired, self._progress.skipped = self._source.retired, self._source.skipped
                self._reporter.look(queue)
                for _ in range(await self._room(queue, running)):
                    if (draw := self._source.take()) is None:
                        break
                    self._running[draw.position] = queue.version
                    tasks.create_task(self._group(draw))
                if self._source.exhausted and not running and not self._running:
                    return self._reporter.show()
                with suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_SECONDS):
                        await self._wake.wait()

    async def _room(self, queue: QueueStatus, running: list[int]) -> int:
        if time.monotonic() < self._held_until:
            return 0
        batches = await self._batches(queue)
        cuts = sum(batch.version == queue.version for batch in batches)
        if self._wanted_after is None:
            # All that a trainer in another process shows of having finished a step.
            starved = bool(batches) and batches[0].acknowledged
        else:
            starved = self._wanted_after == queue.batches
        paced = room(
            self._plan, version=queue.version, cuts=cuts, usable=queue.usable, running=running, starved=starved
        )
        # Groups that only waited for a place would hold a version that they may never sample from.
        return min(paced, self._plan.concurrency // self._plan.group_size + 1 - len(running))

    async def _batches(self, queue: QueueStatus) -> list[BatchSummary]:
        """The latest, newest first. They are read again only when the answer could change the pace."""
        if self._plan.max_staleness is None:
            return []
        seen, batches = self._latest
        awaits_acknowledgement = self._wanted_after is None and batches and not batches[0].acknowledged
        if seen != (queue.version, queue.batches) or (awaits_acknowledgement and batches[0].version == queue.version):
            limit = min((self._plan.max_staleness + 1) * self._plan.batches_per_version, _MOST_LISTED)
            self._latest = (queue.version, queue.batches), await self._client.latest_batches(queue.name, limit)
        return self._latest[1]

    async def _group(self, draw: Draw) -> None:
        await self._runner.reserve(self._plan.group_size)
        group = await self._create(draw.id)
        draw.group_id = group.id
        self._source.note(draw)
        rewards = await self._runner.run(draw.prompt, group.sessions)
        if len(rewards) >= survivors_needed(drop_zero_variance=Filter(**self._filters).drop_zero_variance):
            self._backoff = self._held_until = 0
            self._source.scored(
                draw, solved=len(rewards) == len(group.sessions) and min(rewards) >= self._plan.max_reward
            )
        else:
            self._source.failed(draw)
            self._back_off()
        del self._running[draw.position]
        self._wake.set()

    def _back_off(self) -> None:
        """An agent that is down fails at once, and would otherwise fill the store with failed sessions."""
        if time.monotonic() >= self._held_until:
            self._backoff = min(2 * self._backoff or _FIRST_BACKOFF, _LONGEST_BACKOFF)
            self._held_until = time.monotonic() + self._backoff
