"""Running an eval beside training. Each prompt enters it once, and one that was cut short is never taken for whole."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from router.client import AsyncClient, AsyncSession, Conflict, Group, RouterError
from router.client.answers import EvalReport
from router.collector.prompts import Prompt, prompt_id
from router.collector.rollouts import Runner

logger = logging.getLogger(__name__)

_CLOSE_SECONDS = 5


async def open_afresh(client: AsyncClient, name: str, *, step: int, groups: int, max_reward: float) -> EvalReport:
    """A whole eval of this name is kept. What an earlier run left of one is deleted."""
    report = await client.open_eval(name, step=step, groups=groups, max_reward=max_reward)
    if report.finished == report.expected:
        logger.warning("The eval %r was complete already, so it is not run again.", name)
    elif report.finished or report.open or report.closed:
        await client.delete_eval(name)
        report = await client.open_eval(name, step=step, groups=groups, max_reward=max_reward)
    return report


async def run_eval(
    runner: Runner, prompts: Sequence[Prompt], size: int, create: Callable[[str], Awaitable[Group[AsyncSession]]]
) -> None:
    closed = False

    async def run_group(prompt: Prompt) -> None:
        nonlocal closed
        try:
            group = await create(prompt_id(prompt))
        except Conflict as error:
            runner.release(size)
            if error.code != "eval_closed":
                raise
            closed = True
        else:
            await runner.run(prompt, group.sessions)

    async with asyncio.TaskGroup() as tasks:
        for prompt in prompts:
            await runner.reserve(size)
            tasks.create_task(run_group(prompt))
            if closed:
                break


async def close_early(client: AsyncClient, name: str) -> None:
    """Before its rollouts are cancelled, so that they do not complete it as failures."""
    with suppress(RouterError, TimeoutError):
        async with asyncio.timeout(_CLOSE_SECONDS):
            await client.close_eval(name)


def summary(report: EvalReport) -> str:
    values = {key: report.metrics.get(key) for key in ("reward/mean", "pass@1", "rollouts/failed")}
    shown = ", ".join(f"{key} {'none' if value is None else round(value, 3)}" for key, value in values.items())
    return f"Eval {report.name!r} of step {report.step}, {report.finished} of {report.expected} groups: {shown}"
