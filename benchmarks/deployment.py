"""A whole deployment on loopback: nginx, two replicas and PostgreSQL, or two workers on SQLite. Two fake engines."""

import asyncio
import signal
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.harness import RouterProcess
from tests.servers import ROOT, Nginx, Postgres, free_port, query

ADMIN_KEY = "admin-secret"


class Engine:
    def __init__(self, model: Path, log: Path, reply_length: int) -> None:
        port = free_port()
        self.url, self.log = f"http://127.0.0.1:{port}", log
        self._command = [sys.executable, "-m", "benchmarks.witness", model, str(port), log, str(reply_length)]

    async def start(self) -> None:
        self._process = await asyncio.create_subprocess_exec(*self._command, stdout=subprocess.PIPE, cwd=ROOT)
        await self._process.stdout.readline()

    async def stop(self) -> None:
        if self._process.returncode is None:
            self._process.kill()
        await self._process.communicate()


@dataclass
class Deployment:
    url: str
    model: Path
    folder: Path
    engines: list[Engine]
    routers: list[RouterProcess]
    postgres: Postgres | None

    def processes(self) -> list[psutil.Process]:
        """Those that serve: the replicas, or the workers."""
        started = [psutil.Process(router.process.pid) for router in self.routers]
        return started if self.postgres else started[0].children()

    def stored_bytes(self) -> int:
        if self.postgres:
            return query(self.postgres.url(), "SELECT pg_database_size('postgres')")[0][0]
        return sum(file.stat().st_size for file in (self.folder / "data").glob("rollouts.db*"))


@asynccontextmanager
async def deploy(model: Path, database: str, *, reply_length: int) -> AsyncIterator[Deployment]:
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rollout-router-")))
        engines = [Engine(model, folder / f"engine-{index}.log", reply_length) for index in range(2)]
        for engine in engines:
            await engine.start()
            stack.push_async_callback(engine.stop)
        flags = ["--model", model, "--data-dir", folder / "data", "--drain-timeout", 2, "--log-level", "warning"]
        flags += [f"--engine={engine.url}" for engine in engines]
        postgres = stack.enter_context(Postgres(autovacuum_naptime="10s")) if database == "postgresql" else None
        variants = [["--database", postgres.url()]] * 2 if postgres else [["--workers", 2]]
        routers = [RouterProcess(*flags, *more, admin_key=ADMIN_KEY) for more in variants]
        for router in routers:
            await router.start()
            stack.push_async_callback(router.stop, signal.SIGTERM)
        url = stack.enter_context(Nginx([router.url for router in routers])).url if postgres else routers[0].url
        yield Deployment(url, model, folder, engines, routers, postgres)
