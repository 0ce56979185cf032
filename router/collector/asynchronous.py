"""The collector. Inside its block it works in the background; whatever stops that work is raised where one waits."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import AsyncExitStack, closing
from typing import Any, Self, TypeVar

from router.client import AsyncClient, AsyncSession, Batch, Group, Invalid, RouterError, Shortfall
from router.client.answers import BatchReport, EvalReport
from router.client.link import checked
from router.client.sampling import SamplingParams, sort_sampling
from router.collector import evals
from router.collector.feeder import Feeder
from router.collector.journal import Journal
from router.collector.plan import Plan
from router.collector.progress import Progress
from router.collector.prompts import Prompt, in_epochs
from router.collector.rollouts import Agent, Runner, check_agent
from router.collector.source import Source
from router.collector.task_app import TaskApp
from sessions.messages import JsonObject
from sessions.session import Settings
from sessions.training.orders import Advantage, GroupOrder

logger = logging.getLogger(__name__)

T = TypeVar("T")


class AsyncCollector:
    """`agent` is an async function, a `TaskApp` or its URL. `settings` are each session's. `plan` is a `Plan`."""

    def __init__(
        self,
        client: AsyncClient,
        prompts: Iterable[Prompt],
        agent: Agent | str,
        *,
        sampling: SamplingParams | None = None,
        settings: JsonObject | None = None,
        **plan: Any,
    ) -> None:
        self.plan = checked(Plan, **plan)
        if self.plan.group_size == 1 and self.plan.drop_zero_variance is not False:
            raise Invalid("A group of one has no variance. Raise group_size, or turn drop_zero_variance off.")
        if checked(Settings, **settings or {}).evaluation:
            raise Invalid("Evaluation sessions enter no batch. Use start_eval.", param="settings")
        self.progress = Progress()
        self._client = client
        self._sampling, self._settings = sort_sampling(sampling).whole(), settings or {}
        self._epochs = in_epochs(prompts, self.plan.epochs, self.plan.shuffle)
        self._runner = Runner(TaskApp(agent) if isinstance(agent, str) else agent, self.plan, self.progress)
        check_agent(self._runner.agent)
        self._create = self._creator(self.plan.group_size, self._sampling, queue=self.plan.queue)
        self._evals: dict[str, asyncio.Task[None]] = {}
        self._tasks: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        self._failure: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()
        async with AsyncExitStack() as stack:
            journal = stack.enter_context(closing(Journal(self.plan.state)))
            if isinstance(self._runner.agent, TaskApp):
                await stack.enter_async_context(self._runner.agent)
            source = Source(self._epochs, journal, self.plan.retire_after)
            self._feeder = Feeder(self._client, self.plan, source, self._runner, self.progress, self._create)
            await self._feeder.recover()
            self._feeding = self._start(self._feeder.run())
            stack.push_async_callback(self._stop)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """A block that ends without an exception waits for its evals."""
        async with self._stack:
            self._feeding.cancel()
            if error is None:
                await self._guarded(asyncio.wait(self._tasks))

    async def wait(self, *, timeout: float | None = None) -> bool:
        """Until the prompts have run out and their groups have ended. False if `timeout` seconds pass first."""
        await self._guarded(asyncio.wait([self._feeding], timeout=timeout))
        return self._feeding.done()

    async def batch(
        self,
        name: str,
        *,
        rank: int = 0,
        world_size: int = 1,
        advantage: Advantage = "standard",
        timeout: float | None = None,
    ) -> Batch:
        """The batch of this name, by the plan's rules. Raises `Shortfall` if the prompts run out before it is full."""
        report = await self._guarded(self._cut(name, self.plan.rules(advantage), timeout))
        return await self._client.read(report, rank=rank, world_size=world_size)

    async def start_eval(
        self,
        name: str,
        prompts: Iterable[Prompt],
        *,
        step: int,
        group_size: int = 1,
        sampling: SamplingParams | None = None,
    ) -> None:
        """Open an eval and run it in the background. `sampling` is laid over that of training."""
        if name in self._evals and not self._evals[name].done():
            raise Invalid(f"The eval {name!r} is running already.", param="name")
        prompts = list(prompts)
        create = self._creator(group_size, self._sampling | sort_sampling(sampling).whole(), eval=name)
        opening = evals.open_afresh(self._client, name, step=step, groups=len(prompts), max_reward=self.plan.max_reward)
        todo = [] if (await self._guarded(opening)).complete else prompts

        async def run() -> None:
            await evals.run_eval(self._runner, todo, group_size, create)
            logger.info("%s", evals.summary(await self._client.eval(name)))

        self._evals[name] = self._start(run())

    async def wait_eval(self, name: str, *, timeout: float | None = None) -> EvalReport:
        """Its report once it is complete, or what has arrived after `timeout` seconds."""
        return await self._guarded(self._client.eval(name, timeout=timeout))

    def _creator(
        self, size: int, sampling: SamplingParams, **place: str
    ) -> Callable[[str], Awaitable[Group[AsyncSession]]]:
        """Makes a prompt's group. Its settings are checked now, before any work starts."""
        settings: dict[str, Any] = self._settings | place
        checked(GroupOrder, size=size, **sort_sampling(sampling).settings | settings)
        return lambda id: self._client.create_group(size, sampling=sampling, prompt_id=id, **settings)

    async def _cut(self, name: str, rules: dict[str, Any], timeout: float | None) -> BatchReport:
        try:
            return await self._client.cut(name, timeout=0, **rules)
        except Shortfall:
            await self._feeder.want_batch()
        cutting = asyncio.create_task(self._client.cut(name, timeout=timeout, **rules))
        if await _ends_first(cutting, self._feeding):
            return cutting.result()
        try:
            return await self._client.cut(name, timeout=0, **rules)
        except Shortfall as error:
            error.add_note("The collector has no prompts left.")
            raise

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        async def watched() -> None:
            try:
                await work
            except Exception as error:
                while isinstance(error, ExceptionGroup):
                    error = error.exceptions[0]
                if not self._failure.done():
                    self._failure.set_result(error)

        task = asyncio.create_task(watched())
        # A task that is cancelled before its first step never starts its work.
        task.add_done_callback(lambda _: work.close())
        self._tasks.append(task)
        return task

    async def _guarded(self, work: Coroutine[Any, Any, T]) -> T:
        task = asyncio.create_task(work)
        await _ends_first(task, self._failure)
        if self._failure.done():
            if not task.cancelled():
                task.exception()
            raise self._failure.result()
        return task.result()

    async def _stop(self) -> None:
        try:
            unfinished = [name for name, task in self._evals.items() if not task.done()]
            await asyncio.gather(*(evals.close_early(self._client, name) for name in unfinished))
        finally:
            if not self._failure.done():
                self._failure.set_result(RouterError("The collector has stopped."))
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)


async def _ends_first(task: asyncio.Task[T], other: asyncio.Future[Any]) -> bool:
    """If `other` ends first, `task` is cancelled."""
    try:
        await asyncio.wait([task, other], return_when=asyncio.FIRST_COMPLETED)
    finally:
        if task.cancel():
            await asyncio.wait([task])
    return not task.cancelled()
