"""The router's other paths, each as a ratio to its plain counterpart, which runs beside it in every round."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from statistics import median

from benchmarks.dialects import Messages, Responses, Streamed, Tools
from benchmarks.driver import Result
from benchmarks.report import number, progress, ratios, spread, table, verdict
from benchmarks.rigs import PLAIN, Bench, Setup
from benchmarks.shapes import AGENT, SHORT, Shape


@dataclass(frozen=True)
class Variant:
    shape: Shape
    setup: Setup = PLAIN
    counterpart: str = "agent"
    target: float | None = None

    def cost(self, result: Result) -> float:
        """Of a turn, or of a stream's token with its share of the turn."""
        return result.turn / (self.shape.sampled if isinstance(self.shape.dialect, Streamed) else 1)


_QWEN, _INCREMENTAL = Setup(qwen=True), Setup(incremental=True)
_LOW = Shape(sessions=1, at_once=1, prompt=200, sampled=256, delay=0.01, dialect=Streamed())
_HIGH = replace(_LOW, sessions=256, at_once=256)

_COUNTERPARTS = {"short": Variant(SHORT), "agent": Variant(AGENT), "qwen": Variant(AGENT, _QWEN)}
VARIANTS = {
    "stream-low": Variant(_LOW, _INCREMENTAL, "short", 0.1),
    "stream-high": Variant(_HIGH, _INCREMENTAL, "short", 0.1),
    "cumulative-low": Variant(_LOW, PLAIN, "short", 0.1),
    "cumulative-high": Variant(_HIGH, PLAIN, "short", 0.1),
    "responses": Variant(replace(AGENT, dialect=Responses()), target=1.3),
    "messages": Variant(replace(AGENT, dialect=Messages()), target=1.3),
    "tools": Variant(replace(AGENT, dialect=Tools()), _QWEN, "qwen", 1.3),
    "branches": Variant(replace(AGENT, branching="pairs")),
    "uncached": Variant(AGENT, Setup(flags=("--cache-mb=0",))),
    "experts": Variant(AGENT.with_sessions(8), Setup(experts=True)),
}
NAMES = list(VARIANTS)


async def run(bench: Bench, names: Collection[str]) -> None:
    chosen = {name: variant for name, variant in VARIANTS.items() if name in names}
    every = {variant.counterpart: _COUNTERPARTS[variant.counterpart] for variant in chosen.values()} | chosen
    costs: dict[str, list[float]] = {name: [] for name in every}
    for variant in every.values():
        await bench.warm_up(variant.shape, await bench.rig(variant.setup))
    for _ in range(bench.rounds):
        for name, variant in every.items():
            costs[name].append(variant.cost(await bench.measure(variant.shape, await bench.rig(variant.setup))))
            progress(f"{name}: {number(costs[name][-1])} ms")
    rows = []
    for name, variant in chosen.items():
        plain = costs[variant.counterpart]
        times = ratios(costs[name], plain)
        target = verdict(f"at most {variant.target}×", median(times) <= variant.target) if variant.target else ""
        rows.append([name, spread(costs[name]), f"{variant.counterpart}: {spread(plain)}", spread(times, "×"), target])
    head = ["Workload", "CPU ms", "Its counterpart", "Ratio", "Target"]
    table("Other paths: a turn, or a streamed token", head, rows)
