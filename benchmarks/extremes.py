"""The router at its edges: groups, a crowd, ten times the usual size, one huge request, and start-up.

Whatever reads memory has a router of its own, since a process does not give back all that it frees.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace
from functools import partial
from statistics import median

import orjson

from benchmarks.driver import Round, for_each, load_engine
from benchmarks.report import number, progress, ratios, spread, table, verdict
from benchmarks.rigs import Bench
from benchmarks.shapes import AGENT, REASONING, SHORT, Shape
from benchmarks.systems import Failed, call

Rows = list[tuple[str, str, str]]
"""What was measured, its figure, and its target."""

_GROUP_SIZE = 8
_CROWD_MEGABYTES = 2000


async def _groups(bench: Bench) -> Rows:
    router, count = (await bench.rig()).router, 256 // bench.shrink
    order = orjson.dumps({"size": _GROUP_SIZE, "queue": "benchmark"})
    sessions: list[str] = []

    async def group(_: int) -> None:
        if len(orjson.loads(await call(bench.http, "POST", f"{router.url}/groups", order))["sessions"]) != _GROUP_SIZE:
            raise Failed("A group has the wrong size.")

    async def single(_: int) -> None:
        sessions.append(await router.create())

    grouped, alone = [], []
    for _ in range(1 + bench.rounds):
        grouped.append(await router.meter.cost(for_each(range(count), 32, group)) * 1000 / count)
        alone.append(await router.meter.cost(for_each(range(count), 32, single)) * 1000 / count)
    await call(bench.http, "DELETE", f"{router.url}/queues/benchmark")
    await router.meter.cost(for_each(sessions, 32, router.delete))
    return [
        (f"CPU ms to create a group of {_GROUP_SIZE}", spread(grouped[1:]), ""),
        ("As a ratio to creating one session", spread(ratios(grouped[1:], alone[1:]), "×"), ""),
    ]


async def _crowd(bench: Bench) -> Rows:
    idle = 100_000 // bench.shrink
    async with bench.fresh() as rig:
        meter = rig.router.meter
        start = meter.megabytes()
        await for_each(range(idle), 64, lambda _: rig.router.create())
        with_idle = meter.megabytes()
        script = bench.script(replace(AGENT, sessions=4096, at_once=4096, turns=1, gather=True), rig)
        crowd = Round(rig.router, script)
        await crowd.play(rig.engine)
        peak = meter.peak_megabytes()
        result = await crowd.close()
    target = verdict(f"{_CROWD_MEGABYTES:,}", peak <= _CROWD_MEGABYTES) if bench.shrink == 1 else ""
    return [
        (f"MB at the start, and with {idle:,} sessions that have no turn", f"{number(start)}, {number(with_idle)}", ""),
        (f"Peak MB with {script.shape.sessions:,} first turns of agents open as well", number(peak), target),
        ("CPU ms for one of those turns", number(result.turn), ""),
    ]


async def _tenfold(what: str, usual: Shape, large: Shape, bench: Bench) -> Rows:
    """One session at a time, in a fresh router for each size."""
    figures = []
    for shape in (usual, large):
        async with bench.fresh() as rig:
            await bench.warm_up(shape, rig)
            meter, first = rig.router.meter, Round(rig.router, bench.script(shape, rig))
            meter.forget_peak()
            start = meter.megabytes()
            await first.play(rig.engine)
            grown = meter.peak_megabytes() - start
            results = [await first.close()] + [await bench.measure(shape, rig) for _ in range(bench.rounds - 1)]
        turns, pull = median(each.turn for each in results), median(each.pull for each in results)
        figures.append((results[0].wire * shape.turns / 1e6, turns * shape.turns, grown, pull))
    wire, cpu, memory, pulled = zip(*figures, strict=True)

    def row(name: str, pair: tuple[float, ...], *, judged: bool) -> tuple[str, str, str]:
        times = f", {number(pair[1] / pair[0])}×" if pair[0] > 0 else ""
        target = verdict("grows no faster than the wire", pair[1] * wire[0] <= pair[0] * wire[1])
        return name, f"{number(pair[0])} to {number(pair[1])}{times}", target if judged and times else ""

    return [
        row(f"{what}: MB on the wire", wire, judged=False),
        row("CPU ms for the session's turns", cpu, judged=True),
        row("Peak MB above the warm router's", memory, judged=True),
        row("CPU ms to pull it", pulled, judged=False),
    ]


async def _stall(bench: Bench) -> Rows:
    """Short turns follow one another, while a request with 300,000 new tokens gets a reply of 80,000."""
    rig = await bench.rig()
    await bench.warm_up(SHORT, rig)
    usual, worst, taken = [], [], []
    for _ in range(bench.rounds):
        scripts = [
            bench.script(replace(SHORT, sessions=500 * bench.shrink, at_once=1), rig),
            bench.script(Shape(sessions=1, at_once=1, prompt=300_000, sampled=80_000), rig),
        ]
        small, huge = (Round(rig.router, script) for script in scripts)
        await load_engine(rig.engine, rig.router, *scripts)
        await small.create()
        await huge.create()
        await asyncio.gather(small.converse(), huge.converse())
        ((sent, answered),) = (await huge.close()).spans
        spans = (await small.close()).spans
        if spans[-1][1] < answered:
            raise Failed("The short turns ran out before the huge one was answered.")
        usual.append(median(end - start for start, end in spans if end > answered) * 1000)
        worst.append(max(end - start for start, end in spans if start < answered) * 1000)
        taken.append((answered - sent) * 1000)
    return [
        ("ms for a request with 300,000 new tokens and a reply of 80,000", spread(taken), ""),
        ("ms for the slowest short turn meanwhile", spread(worst), ""),
        ("ms for the median short turn afterwards", spread(usual), ""),
    ]


async def _start(bench: Bench) -> Rows:
    figures = []
    for _ in range(bench.rounds):
        async with bench.fresh() as rig:
            figures.append((rig.start_seconds, rig.router.meter.cpu(), rig.router.meter.megabytes()))
    names = ("Seconds until /health is 200", "CPU seconds until then", "MB by then")
    return [(name, spread(values), "") for name, values in zip(names, zip(*figures, strict=True), strict=True)]


_ONE_AGENT, _ONE_REPLY = AGENT.with_sessions(1), REASONING.with_sessions(1)
_FAN = replace(_ONE_AGENT, turns=101, branching="fan")

WORKLOADS: dict[str, Callable[[Bench], Awaitable[Rows]]] = {
    "groups": _groups,
    "crowd": _crowd,
    "long-session": partial(_tenfold, "30 turns to 300", _ONE_AGENT, replace(_ONE_AGENT, turns=300)),
    "long-reply": partial(_tenfold, "8,192 tokens to 80,000", _ONE_REPLY, replace(_ONE_REPLY, sampled=80_000)),
    "many-branches": partial(_tenfold, "100 branches to 1,000", _FAN, replace(_FAN, turns=1001)),
    "stall": _stall,
    "start": _start,
}
NAMES = list(WORKLOADS)


async def run(bench: Bench, names: Collection[str]) -> None:
    rows: list[tuple[str, ...]] = []
    for name in filter(names.__contains__, WORKLOADS):
        progress(name)
        rows += [(name, *row) for row in await WORKLOADS[name](bench)]
    table("At the edges", ["Workload", "What", "Figure", "Target"], rows)
