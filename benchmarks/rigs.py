"""A stub engine and a router in front of it, each a process on loopback that ends with the benchmark."""

import asyncio
import json
import re
import shutil
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import psutil
from tokenizers import Tokenizer

from benchmarks import draws
from benchmarks.corpus import Corpus
from benchmarks.driver import Result, Round
from benchmarks.meter import Meter
from benchmarks.shapes import Script, Shape
from benchmarks.systems import Failed, Router, System, call

_ROOT = Path(__file__).parent.parent
_START_SECONDS = 120


@dataclass(frozen=True)
class Setup:
    """What is fixed when an engine and a router start."""

    qwen: bool = False
    """Qwen3's chat template, on the default model's vocabulary."""
    experts: bool = False
    incremental: bool = False
    flags: tuple[str, ...] = ()


PLAIN = Setup()


@dataclass
class Rig:
    engine: str
    router: Router
    tokenizer: Tokenizer
    start_seconds: float


@dataclass
class Bench:
    model: Path
    corpus: Corpus
    http: aiohttp.ClientSession
    stack: AsyncExitStack
    command: Sequence[str]
    """What starts a router."""
    rounds: int = 1
    shrink: int = 1
    """By how much the number of sessions is divided."""
    engine_port: int = 0
    attached: Router | None = None
    counted: Sequence[int] = ()
    """Further processes that work for the router."""
    peers: Sequence[System] = ()

    def __post_init__(self) -> None:
        self._rigs: dict[Setup, Rig] = {}

    async def rig(self, setup: Setup = PLAIN) -> Rig:
        """The one that all workloads share. Peers and an attached router call the plain one's engine."""
        if setup not in self._rigs:
            start = self.fresh(setup, self.engine_port, self.attached) if setup == PLAIN else self.fresh(setup)
            self._rigs[setup] = await self.stack.enter_async_context(start)
        return self._rigs[setup]

    @asynccontextmanager
    async def fresh(self, setup: Setup = PLAIN, port: int = 0, router: Router | None = None) -> AsyncIterator[Rig]:
        async with AsyncExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rollout-router-bench-")))
            model = _checkpoint(setup, self.model, folder / "model")
            stub = [sys.executable, "-m", "benchmarks.stub", f"--model={model}", f"--port={port}"]
            stub += ["--incremental"] * setup.incremental + ["--experts"] * setup.experts
            engine, _ = await stack.enter_async_context(_server(stub))
            start = time.monotonic()
            if router is None:
                flags = [f"--model={model}", f"--engine={engine}", f"--data-dir={folder / 'data'}", "--port=0"]
                flags += [*setup.flags, *["--routed-experts"] * setup.experts]
                url, pid = await stack.enter_async_context(_server([*self.command, *flags]))
                router = Router("rollout-router", url, Meter(pid, *self.counted), self.http, setup.experts)
            await until_answered(self.http, "GET", f"{router.url}/health")
            seconds = time.monotonic() - start
            yield Rig(engine, router, Tokenizer.from_file(str(model / "tokenizer.json")), seconds)

    def script(self, shape: Shape, rig: Rig) -> Script:
        return Script(shape.with_sessions(shape.sessions // self.shrink), self.corpus, rig.tokenizer)

    async def warm_up(self, shape: Shape, rig: Rig, *systems: System) -> None:
        script = Script(shape.warm_up(), self.corpus, rig.tokenizer)
        for system in systems or [rig.router]:
            await Round(system, script).run(rig.engine)

    async def measure(self, shape: Shape, rig: Rig) -> Result:
        return await Round(rig.router, self.script(shape, rig)).run(rig.engine)


async def until_answered(http: aiohttp.ClientSession, method: str, url: str) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while True:
        try:
            await call(http, method, url)
            return
        except (Failed, aiohttp.ClientConnectionError) as error:
            if time.monotonic() > deadline:
                raise Failed(f"{url} did not come up: {error}") from error
            await asyncio.sleep(0.02)


@asynccontextmanager
async def _server(command: Sequence[str]) -> AsyncIterator[tuple[str, int]]:
    """Its URL, which it prints, and its process ID."""
    with tempfile.TemporaryFile() as log:
        process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE, stderr=log, cwd=_ROOT)
        try:
            yield await _printed_url(process), process.pid
        except Exception:
            log.seek(0)
            sys.stderr.write(log.read()[-1500:].decode(errors="replace"))
            raise
        finally:
            await _stop(process)


async def _printed_url(process: asyncio.subprocess.Process) -> str:
    assert process.stdout
    async with asyncio.timeout(_START_SECONDS):
        async for line in process.stdout:
            if found := re.search(r"http://127\.0\.0\.1:\d+", line.decode()):
                return found[0]
    raise Failed("A server ended before it listened.")


async def _stop(process: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError, psutil.NoSuchProcess):
        family = Meter(process.pid).processes()
        process.terminate()
        with suppress(TimeoutError):
            await asyncio.wait_for(process.communicate(), 20)
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    await process.wait()


def _checkpoint(setup: Setup, model: Path, folder: Path) -> Path:
    if setup.qwen:
        from tests.families import family_checkpoint

        family_checkpoint("qwen3", folder, model)  # type: ignore[no-untyped-call]
        return folder
    if setup.experts:
        folder.mkdir()
        for file in model.glob("*.json"):
            shutil.copyfile(file, folder / file.name)
        layers, k = draws.EXPERTS
        changes = {"num_hidden_layers": layers, "num_experts_per_tok": k, "num_experts": draws.EXPERT_COUNT}
        (folder / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | changes))
        return folder
    return model
