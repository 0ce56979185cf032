"""Running an agent on each session of a group. Whatever goes wrong in a rollout makes it fail, and gives no reward."""

import asyncio
import inspect
import logging
import traceback
from collections.abc import Awaitable, Callable, Iterable
from typing import SupportsFloat

from router.client.errors import Invalid
from router.client.link import describe, redact
from router.client.session import AsyncSession
from router.collector.plan import Plan
from router.collector.progress import Progress
from router.collector.prompts import Prompt

logger = logging.getLogger(__name__)

Agent = Callable[[Prompt, AsyncSession], Awaitable[SupportsFloat | None]]
"""It returns the reward, or calls `session.finish` itself."""
_SHAPE = "async def agent(prompt, session)"


def check_agent(agent: Agent) -> None:
    try:
        inspect.signature(agent).bind(None, None)
    except TypeError:
        raise Invalid(f"An agent is a function of two arguments: {_SHAPE}.", param="agent") from None


class Runner:
    def __init__(self, agent: Agent, plan: Plan, progress: Progress) -> None:
        self.agent = agent
        self._plan = plan
        self._progress = progress
        self._reserved = 0
        self._line = asyncio.Lock()
        self._freed = asyncio.Event()

    async def reserve(self, rollouts: int) -> None:
        """Wait in line for a whole group's places. `run` gives them back."""
        async with self._line:
            while self._reserved and self._reserved + rollouts > self._plan.concurrency:
                self._freed.clear()
                await self._freed.wait()
            self._reserved += rollouts

    def release(self, rollouts: int) -> None:
        self._reserved -= rollouts
        self._freed.set()

    async def run(self, prompt: Prompt, sessions: Iterable[AsyncSession]) -> list[float]:
        """The rewards of the rollouts that did not fail."""
        async with asyncio.TaskGroup() as tasks:
            rollouts = [tasks.create_task(self._rollout(prompt, session)) for session in sessions]
        return [reward for rollout in rollouts if (reward := rollout.result()) is not None]

    async def _rollout(self, prompt: Prompt, session: AsyncSession) -> float | None:
        cause = None
        try:
            async with session:
                reward = await self._play(prompt, session)
                if session.ending is None and reward is not None:
                    await session.finish(reward)
        except Exception as error:
            cause = describe(error)
            logger.debug("A rollout failed.\n%s", redact(traceback.format_exc()))
        finally:
            self.release(1)
        ending = session.ending
        if ending is not None and ending.reward is not None:
            self._progress.note_reward(ending.reward)
            return ending.reward
        self._progress.note_failure(cause or (ending and ending.error) or "its end could not be reported")
        return None

    async def _play(self, prompt: Prompt, session: AsyncSession) -> SupportsFloat | None:
        """An agent that catches its cancellation and returns a score has not earned it."""
        task, late = asyncio.current_task(), TimeoutError(f"it ran for more than {self._plan.rollout_timeout:g} s")
        assert task is not None
        timer = asyncio.timeout(self._plan.rollout_timeout)
        try:
            async with timer:
                if not inspect.isawaitable(playing := self.agent(prompt, session)):
                    raise TypeError(f"the agent is not async: {_SHAPE}")
                reward = await playing
        except (asyncio.CancelledError, SystemExit) as error:
            if task.cancelling():
                raise
            raise RuntimeError(f"the agent raised {describe(error)}") from error
        except TimeoutError:
            if not timer.expired():
                raise
        if task.cancelling():
            raise asyncio.CancelledError
        if timer.expired():
            raise late
        return reward
