"""A run's state in one screen, with what is wrong at the top."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta

from msgspec import Struct

from router.client.answers import BatchSummary, EvalReport, Metrics, tally
from router.commands.answers import Endings, Engine, Finding, Overview, Queue
from router.commands.terminal import counted, plain

_WIDTH, _LABEL = 120, 10
_ENGINES, _QUEUES, _FAILURES = 8, 4, 3
_HEADLINES = {"reward/mean": "reward", "solve_rate": "solve rate", "stop_rate": "stop rate", "length/mean": "length"}
_OF_BATCH = {"staleness/mean_trained": "staleness"}


class Status(Struct, kw_only=True):
    url: str
    healthy: bool
    fault: str | None
    run: Overview | None = None
    latest_batches: dict[str, BatchSummary] = {}
    """By queue."""
    latest_eval: EvalReport | None = None
    latest_complete_eval: EvalReport | None = None


def screen(status: Status) -> Iterator[str]:
    yield from _section("Router", f"{status.url} is " + ("healthy" if status.healthy else f"UNHEALTHY. {status.fault}"))
    if (run := status.run) is None:
        return
    yield from _section("Model", f"{run.model}, version {run.version}" + (", PAUSED" if run.paused else ""))
    yield ""
    for finding in run.findings:
        yield from _section(finding.level.upper(), _title(finding), finding.advice)
        yield ""
    yield from _section("Engines", *_engines(run.engines))
    yield from _section("Sessions", ", ".join(f"{count:,} {state}" for state, count in run.sessions.items()))
    yield from _section("Failures", *_failures(run.endings))
    for queue in run.queues[:_QUEUES]:
        yield from _section("Queue", *_queue(queue, status.latest_batches.get(queue.counts.name), run.now))
    if len(run.queues) > _QUEUES:
        yield from _section("", f"Older queues are left out. --json has the newest {len(run.queues)}.")
    for report in {each.name: each for each in (status.latest_complete_eval, status.latest_eval) if each}.values():
        yield from _section("Eval", *_eval(report))


def _section(label: str, *lines: str) -> Iterator[str]:
    for line in lines:
        for part in textwrap.wrap(plain(line), _WIDTH - _LABEL, subsequent_indent="  ", break_on_hyphens=False):
            yield f"{label:{_LABEL}}{part}"
            label = ""


def _title(finding: Finding) -> str:
    return finding.title + (f" (queue {finding.queue})" if finding.queue else "")


def _engines(engines: Sequence[Engine]) -> Iterator[str]:
    if not engines:
        yield "none"
    ailing_first = sorted(engines, key=lambda engine: engine.state in ("healthy", "paused"))
    for engine in ailing_first[:_ENGINES]:
        version = "" if engine.version is None else f", version {engine.version}"
        hits = "" if engine.cache_hit_rate is None else f", {engine.cache_hit_rate:.0%} cache hits"
        reason = f". {engine.reason}" if engine.reason else ""
        yield f"{engine.name}: {engine.state}{version}, {engine.load} in flight{hits}{reason}"
    if rest := Counter(engine.state for engine in ailing_first[_ENGINES:]):
        yield "and " + ", ".join(f"{count} more {state}" for state, count in rest.items())


def _failures(endings: Endings) -> Iterator[str]:
    if endings.failed:
        yield f"{endings.failed} of the last {counted(endings.ended, 'session')}"
        yield from (f"{count} x {failure}" for failure, count in endings.failures[:_FAILURES])


def _queue(queue: Queue, batch: BatchSummary | None, now: float) -> Iterator[str]:
    counts = queue.counts
    usable = f"{counts.usable:,} of {queue.rules.groups:,} groups" if queue.rules else counted(counts.usable, "group")
    unusable = f"; to be dropped: {tally(counts.unusable)}" if any(counts.unusable.values()) else ""
    yield f"{counts.name}: {usable} usable for the next batch, {counts.open:,} open{unusable}"
    if batch is None or queue.last_cut_at is None:
        yield "no batch yet"
        return
    trained = f"{counted(counts.trained, 'group')} trained in {counted(counts.batches, 'batch', 'batches')}"
    yield f"so far: {trained}; dropped: {tally(counts.dropped)}"
    age = timedelta(seconds=max(round(now - queue.last_cut_at), 0))
    waiting = "" if batch.acknowledged else ", not acknowledged"
    yield f"latest batch: {batch.name}, cut {age} ago at version {batch.version}{waiting}"
    yield _figures(batch.metrics, _HEADLINES | _OF_BATCH)


def _eval(report: EvalReport) -> Iterator[str]:
    state = "complete" if report.complete else "running"
    yield f"{report.name}: step {report.step}, {state}, {report.finished:,} of {counted(report.expected, 'group')}"
    rates = [name for name in report.metrics if name.startswith("pass@")]
    yield _figures(report.metrics, _HEADLINES | {name: name for name in rates[:1] + rates[-1:]})


def _figures(metrics: Metrics, labels: Mapping[str, str]) -> str:
    values = {label: value for name, label in labels.items() if (value := metrics.get(name)) is not None}
    return ", ".join(f"{label} {value:{',.0f' if abs(value) >= 100 else '.3g'}}" for label, value in values.items())
