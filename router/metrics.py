"""What Prometheus is told. Under --workers, each process counts into a shared folder and any of them adds it up."""

import os
from collections import Counter as Tally
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector

from engines.pool import Pool
from sessions.store.queues import Queue
from sessions.turns import Turn

SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
"""The variable that a worker must find set when it starts."""

_PREFIX = "rollout_router_"
_TURN_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)
_STORE_SECONDS = (0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3)

disable_created_metrics()
_own = CollectorRegistry()


def _counter(name: str, help: str, *labels: str) -> Counter:
    return Counter(_PREFIX + name, help, labels, registry=_own)


def _gauge(name: str, help: str) -> Gauge:
    return Gauge(_PREFIX + name, help, registry=_own, multiprocess_mode="livesum")


def _histogram(name: str, help: str, buckets: Sequence[float], *labels: str) -> Histogram:
    return Histogram(_PREFIX + name, help, labels, registry=_own, buckets=buckets)


_turns = _counter("turns", "Turns stored.")
_tokens = _counter("tokens", "Tokens of stored turns: prompt, of which cached and new, and sampled.", "kind")
_prompt, _cached, _new, _sampled = map(_tokens.labels, ("prompt", "cached", "new", "sampled"))
_branches = _counter("branches", "Turns that started a branch.", "reason")
refusals = _counter("refusals", "Errors sent to clients.", "code")
rollouts = _counter("rollouts", "Sessions that ended.", "state")
unrecorded_calls = _counter("unrecorded_calls", "Calls that named no session.")
joined_retries = _counter("joined_retries", "Retries that got an earlier attempt's reply.")
continued_replies = _counter("continued_replies", "Replies that were cut, and then continued or drawn again.")
calls_in_flight = _gauge("calls_in_flight", "Calls that are being answered.")
calls_held = _gauge("calls_held", "Calls that wait for an engine or for the end of a pause.")
turn_seconds = _histogram("turn_seconds", "From a call's arrival until it is stored.", _TURN_SECONDS)
first_token_seconds = _histogram("first_token_seconds", "From a streamed call's arrival to a token.", _TURN_SECONDS)
_store_seconds = _histogram("store_seconds", "Transactions: a read, or a group of writes.", _STORE_SECONDS, "kind")
_store = {kind: _store_seconds.labels(kind) for kind in ("read", "write")}


def count_turn(turn: Turn) -> None:
    _turns.inc()
    _prompt.inc(turn.exchange.prompt_tokens)
    _cached.inc(turn.exchange.cached_tokens)
    _new.inc(len(turn.context))
    _sampled.inc(len(turn.sampled))
    if turn.exchange.branch:
        _branches.labels(turn.exchange.branch).inc()


def time_store(kind: str, seconds: float) -> None:
    _store[kind].observe(seconds)


@dataclass(frozen=True)
class _Shared:
    """What every process sees alike, so it is read when asked for and never added up."""

    pool: Pool
    queues: Sequence[Queue]

    def collect(self) -> Iterable[Metric]:
        groups = GaugeMetricFamily(_PREFIX + "queue_groups", "Groups in a queue.", labels=["queue", "state"])
        for queue in self.queues:
            groups.add_metric([queue.name, "open"], queue.open)
            groups.add_metric([queue.name, "ready"], queue.ready)
        engines = GaugeMetricFamily(_PREFIX + "engines", "Engines.", labels=["state"])
        for state, count in ({"healthy": 0} | Tally(engine.state for engine in self.pool.describe())).items():
            engines.add_metric([state], count)
        return [
            groups,
            engines,
            GaugeMetricFamily(_PREFIX + "weights_version", "The current version.", self.pool.version),
            GaugeMetricFamily(_PREFIX + "paused", "1 during a pause.", self.pool.paused),
        ]


def shared_page(pool: Pool, queues: Sequence[Queue]) -> bytes:
    return generate_latest(_Shared(pool, queues))


def counted_page() -> bytes:
    """It may read files, so it belongs on a thread."""
    return generate_latest(MultiProcessCollector(None) if SHARED_FOLDER in os.environ else _own)
