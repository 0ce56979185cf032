"""The workloads that the router and its peers all run, one system at a time, in an order that turns each round."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace
from functools import partial
from statistics import median
from typing import TypeVar

import aiohttp

from benchmarks.driver import Result, Round
from benchmarks.meter import Meter
from benchmarks.report import number, progress, ratios, spread, table, verdict
from benchmarks.rigs import Bench, Rig
from benchmarks.shapes import AGENT, REASONING, SHORT, Script, Shape
from benchmarks.systems import Failed, System

SHAPES = {
    "short": SHORT,
    "agent": AGENT,
    "masks": replace(AGENT, masks=True),
    "reasoning": REASONING,
    "wide": replace(AGENT, sessions=512, at_once=512, turns=5, delay=1),
    "alone": replace(AGENT, sessions=4, at_once=1),
}
NAMES = [*SHAPES, "pull", "memory"]
TARGETS = {"short": 3, "agent": 5, "masks": 6, "reasoning": 20, "wide": 5, "pull": 100, "memory": 10}

_DIRECT = "the stub"

T = TypeVar("T")

Results = dict[str, dict[str, list[Result]]]
"""By workload and system."""
Figures = dict[str, dict[str, list[float]]]


async def run(bench: Bench, names: Collection[str]) -> None:
    rig = await bench.rig()
    systems = [rig.router, *bench.peers]
    for peer in bench.peers:
        await _until_working(bench, rig, peer)
    # Memory comes first, because a process that has freed memory fills it again without growing.
    memory = {"memory": await _memory(bench, rig, systems)} if "memory" in names else {}
    results = {
        name: await _interleave(bench, rig, name, shape, systems)
        for name, shape in SHAPES.items()
        if name in names or (name == "agent" and "pull" in names)
    }
    pull = {"pull": _figures(results, lambda result: result.pull)["agent"]} if "pull" in names else {}
    pull = {name: {each.name: row[each.name] for each in systems if each.records} for name, row in pull.items()}
    title = "CPU ms for a turn (pull: for a session; memory: MB for an open agent session)"
    _against_peers(title, _figures(results, lambda result: result.turn) | pull | memory, systems)
    title = "CPU ms for a turn, with its share of creating, finishing and deleting the session"
    _against_peers(title, _figures(results, lambda result: result.all_in), systems)
    _details(results)


async def _until_working(bench: Bench, rig: Rig, peer: System) -> None:
    """A peer that started before the engine takes a while to find it."""
    deadline = time.monotonic() + 60
    while True:
        try:
            return await bench.warm_up(SHORT.with_sessions(1), rig, peer)
        except (Failed, aiohttp.ClientConnectionError):
            if time.monotonic() > deadline:
                raise
            await asyncio.sleep(1)


async def _persist(rig: Rig, system: System, work: Callable[[], Awaitable[T]]) -> T:
    """A round with a failure never counts. A peer gets two more tries, and the router none."""
    for _ in range(0 if system is rig.router else 2):
        try:
            return await work()
        except (Failed, aiohttp.ClientConnectionError) as error:
            print(f"A round of {system.name} was run again. {error}\n", flush=True)
            await system.meter.cost(asyncio.sleep(5))
    return await work()


async def _memory(bench: Bench, rig: Rig, systems: list[System]) -> dict[str, list[float]]:
    scripts, grown = [bench.script(AGENT, rig) for _ in range(2)], {}
    for system in systems:
        if system.records:
            grown[system.name] = [await _persist(rig, system, partial(_growth, rig, system, scripts))]
            progress(f"memory, {system.name}: {number(grown[system.name][0])} MB")
    return grown


async def _growth(rig: Rig, system: System, scripts: list[Script]) -> float:
    """From one wave of open sessions to two, which leaves out what serving them takes for a moment."""
    waves, sizes = [Round(system, script) for script in scripts], []
    for wave in waves:
        await wave.play(rig.engine)
        sizes.append(system.meter.megabytes())
    for wave in waves:
        await wave.close()
    return (sizes[1] - sizes[0]) / scripts[1].shape.sessions


async def _round(rig: Rig, system: System, script: Script) -> Result:
    return await _persist(rig, system, lambda: Round(system, script).run(rig.engine))


async def _interleave(bench: Bench, rig: Rig, name: str, shape: Shape, every: list[System]) -> dict[str, list[Result]]:
    systems = [system for system in every if system.has_masks or not shape.masks]
    systems.append(System(_DIRECT, rig.engine, Meter(), bench.http))
    await bench.warm_up(shape, rig, *systems)
    results: dict[str, list[Result]] = {system.name: [] for system in systems}
    for _ in range(bench.rounds):
        script = bench.script(shape, rig)
        for system in systems:
            results[system.name].append(result := await _round(rig, system, script))
            if system.name != _DIRECT:
                progress(f"{name}, {system.name}: {number(result.turn)} ms")
        systems.append(systems.pop(0))
    return results


def _figures(results: Results, figure: Callable[[Result], float]) -> Figures:
    return {name: {system: [*map(figure, rounds)] for system, rounds in row.items()} for name, row in results.items()}


def _against_peers(title: str, figures: Figures, systems: list[System]) -> None:
    router, *peers = systems
    rows = []
    for name, row in figures.items():
        cells = [spread(row[system.name]) if system.name in row else "" for system in systems]
        rivals = [row[peer.name] for peer in peers if peer.records and peer.name in row]
        if rivals and min(row[router.name]) > 0:
            better, target = ratios(min(rivals, key=median), row[router.name]), TARGETS.get(name)
            cells += [spread(better, "×"), verdict(f"{target}×", median(better) >= target) if target else ""]
        elif peers:
            cells += ["", ""]
        rows.append([name, *cells])
    versus = ["Times better than the best recording peer", "Target"] if peers else []
    table(title, ["Workload", *(system.name for system in systems), *versus], rows)


def _details(results: Results) -> None:
    rows = []
    for name, row in results.items():
        for system, rounds in row.items():
            if system == _DIRECT:
                continue
            pairs = list(zip(rounds, row[_DIRECT], strict=True))
            added = [median(ours.latency(p) - direct.latency(p) for ours, direct in pairs) for p in (50, 99)]
            rate = median(1000 / result.turn for result in rounds)
            phases = zip(*((each.create, each.finish, each.delete) for each in rounds), strict=True)
            costs = [f"{median(phase):.2f}" for phase in phases]
            rows.append([name, system, number(rate), *map(number, added), *costs])
    head = ["Turns a second for one core", "Added p50, ms", "Added p99, ms", "Create", "Finish", "Delete"]
    table(
        "Rate, latency over calling the engine directly, and CPU ms for a session", ["Workload", "System", *head], rows
    )
