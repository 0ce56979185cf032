"""Run an agent on prompts, at the pace at which a trainer takes batches."""

import asyncio
import os
import pkgutil
import signal
import sys
from pathlib import Path
from typing import Annotated

from pydantic import Field, Json

from router.client import AsyncClient, RouterError
from router.client.asynchronous import PATIENCE
from router.client.link import describe
from router.collector import Agent, AsyncCollector, TaskApp, read_prompts
from router.collector.plan import Count, Plan
from router.collector.task_app import environment
from router.options import POSITIONAL, Key, RemoteOptions
from sessions.errors import Unusable
from sessions.messages import JsonObject

_VERSION_POLL_SECONDS = 0.25


class Options(Plan, RemoteOptions):
    prompts: Annotated[Path, POSITIONAL]
    """A JSON Lines file, with an object for each prompt."""
    agent: Annotated[str, POSITIONAL]
    """An async function as module:function, or a task app's URL."""
    task_app_key: Key | None = Field(None, repr=False)
    """The task app's API key."""
    sampling: Json[JsonObject] | None = None
    """The trainer's sampling parameters, as JSON."""
    settings: Json[JsonObject] | None = None
    """Each session's other settings, such as max_seq_len, as JSON."""
    eval_prompts: Path | None = None
    """A JSON Lines file of prompts to evaluate on."""
    eval_every: Count = 10
    """Versions between evals."""
    eval_group_size: Count = 1
    """Rollouts of each eval prompt."""
    eval_sampling: Json[JsonObject] | None = None
    """Where an eval's sampling differs, as JSON."""
    patience: float = Field(PATIENCE, ge=0)
    """Seconds to wait for a router that does not answer."""


def run(options: Options) -> int:
    import uvloop

    try:
        uvloop.run(_collect(options))
    except RouterError as error:
        raise Unusable(str(error)) from None
    except asyncio.CancelledError:
        return 128 + signal.SIGTERM
    return 0


async def _collect(options: Options) -> None:
    agent = _agent(options)
    check = environment if isinstance(agent, TaskApp) else None
    prompts = read_prompts(options.prompts, check)
    held_out = read_prompts(options.eval_prompts, check) if options.eval_prompts else []
    if task := asyncio.current_task():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    given = options.model_dump(include={*Plan.model_fields, "sampling", "settings"})
    async with (
        AsyncClient(options.url, admin_key=options.admin_key, patience=options.patience) as client,
        AsyncCollector(client, prompts, agent, **given) as collector,
    ):
        due = 0
        while True:
            if held_out and (version := (await client.weights()).version) >= due:
                name, size = f"{options.queue}-{version}", options.eval_group_size
                await collector.start_eval(
                    name, held_out, step=version, group_size=size, sampling=options.eval_sampling
                )
                due = version - version % options.eval_every + options.eval_every
            if await collector.wait(timeout=_VERSION_POLL_SECONDS):
                break
    if skipped := collector.progress.skipped:
        cause = collector.progress.last_failure
        raise Unusable(f"Prompts skipped because their groups kept failing: {skipped}. The last failure: {cause}")


def _agent(options: Options) -> Agent:
    if options.agent.startswith(("http://", "https://")):
        return TaskApp(options.agent, key=options.task_app_key)
    sys.path.insert(0, os.getcwd())
    try:
        agent: Agent = pkgutil.resolve_name(options.agent)
    except (ValueError, ImportError, AttributeError) as error:
        raise Unusable(f"The agent must be module:function, or a task app's URL. {describe(error)}") from None
    return agent
