"""Train through a deployment while its parts are killed, then audit the run against the engines' own logs."""

import argparse
import asyncio
import random
import signal
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from itertools import cycle
from pathlib import Path

import uvloop
from huggingface_hub import snapshot_download

from benchmarks.deployment import Deployment, deploy
from benchmarks.training import Training
from router.options import DEFAULT_MODEL

_random = random.Random(0)


async def router_killed(deployment: Deployment) -> None:
    """With workers, it is the supervisor, and they follow it."""
    router = _random.choice(deployment.routers)
    await router.restart()


async def router_stopped(deployment: Deployment) -> None:
    router = _random.choice(deployment.routers)
    await router.stop(signal.SIGTERM)
    await router.start()


async def worker_killed(deployment: Deployment) -> None:
    _random.choice(deployment.processes()).kill()
    await asyncio.sleep(3)


async def router_frozen(deployment: Deployment) -> None:
    process = _random.choice(deployment.processes())
    process.suspend()
    try:
        await asyncio.sleep(7)
    finally:
        process.resume()


async def engine_killed(deployment: Deployment) -> None:
    engine = _random.choice(deployment.engines)
    await engine.stop()
    await engine.start()


async def database_crashed(deployment: Deployment) -> None:
    await asyncio.to_thread(deployment.postgres.stop)
    await asyncio.to_thread(deployment.postgres.start)


_FAULTS: dict[str, list[Callable[[Deployment], Awaitable[None]]]] = {
    "postgresql": [router_killed, engine_killed, database_crashed, router_stopped, router_frozen],
    "sqlite": [worker_killed, engine_killed, router_stopped, router_killed],
}


async def run(
    model: Path, database: str, *, turns: int, session_turns: int, calm: float
) -> tuple[Counter[str], Counter[str], str]:
    """Gives what happened, what the audit found, and the routers' logs. Each fault comes at least once."""
    faults, struck = _FAULTS[database], Counter()
    async with deploy(model, database, reply_length=6) as deployment:
        training = Training(deployment, turns=session_turns, groups=8, share_dropped=0.02)

        def enough() -> bool:
            return training.counts["turns answered"] >= turns and len(struck) == len(faults)

        async def strike() -> None:
            for fault in cycle(faults):
                await asyncio.sleep(_random.uniform(0.5, 1.5) * calm)
                if enough():
                    return
                await fault(deployment)
                struck[fault.__name__.replace("_", " ")] += 1

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(training.run(enough))
            tasks.create_task(strike())
    happened = training.counts + struck + training.audit.counts
    return happened, training.audit.faults, "".join(router.log for router in deployment.routers)


def parser(name: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m benchmarks.{name}", description=description)
    parser.add_argument("--database", choices=list(_FAULTS), default="postgresql")
    return parser


def default_model() -> Path:
    return Path(snapshot_download(DEFAULT_MODEL, allow_patterns=["*.json"], ignore_patterns=["*/*"]))


def main() -> None:
    arguments = parser("faults", __doc__)
    arguments.add_argument("--turns", type=int, default=100_000)
    arguments.add_argument("--session-turns", type=int, default=40)
    arguments.add_argument("--calm", type=float, default=10, help="seconds between faults")
    options, start = arguments.parse_args(), time.monotonic()
    happened, found, log = uvloop.run(run(default_model(), **vars(options)))
    print(f"| In {time.monotonic() - start:.0f} s | |\n|---|---|")
    for name, count in (*happened.items(), *found.items()):
        print(f"| {name} | {count:,} |")
    if found.total() or "Traceback" in log:
        sys.exit(f"{log}\nThe run had faults.")


if __name__ == "__main__":
    main()
