"""Placement in a simulated fleet, beside round-robin and plain hashing.

    python benchmarks/placement.py [--seeds 101 102 103]

64 engines, each with a prefix cache, serve 4,000 sessions in groups of 8 that share a prompt. Turn counts, lengths
and tool times are heavy-tailed. A request pays for its uncached prompt, and decodes more slowly on a busier engine.
Hit rate is the share of prompt tokens found in a cache. Load spread is the standard deviation of the engines' requests
in flight over their mean, and peak is the busiest engine over that mean: both are averaged over time, weighted by load.
"""

import argparse
import heapq
import random
import statistics
import zlib
from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import count, cycle

from engines.pool.placement import Placement

ENGINES = [f"engine-{number}" for number in range(64)]
SESSIONS, GROUP_SIZE = 4000, 8
ARRIVAL_SECONDS = 300
CACHE_TOKENS = 1_000_000
CONTEXT_TOKENS = 128_000
PREFILL_TOKENS_PER_SECOND = 20_000


@dataclass
class Turn:
    added: int
    sampled: int
    tool_seconds: float


@dataclass
class Session:
    id: str
    group: str
    start: float
    shared: int
    turns: list[Turn]


@dataclass
class Cache:
    """The prefixes that an engine holds: each group's prompt, and what each session has added to it."""

    sizes: OrderedDict[str, int] = field(default_factory=OrderedDict)
    total: int = 0

    def find(self, session: Session) -> int:
        return self.sizes[session.group] + self.sizes.get(session.id, 0) if session.group in self.sizes else 0

    def keep(self, session: Session, length: int) -> None:
        for key, size in ((session.id, length - session.shared), (session.group, session.shared)):
            self.total += size - self.sizes.pop(key, 0)
            self.sizes[key] = size
        while self.total > CACHE_TOKENS:
            self.total -= self.sizes.popitem(last=False)[1]


@dataclass
class Result:
    hit_rate: float
    spread: float
    peak: float
    seconds_per_turn: float


class Blind:
    """A policy that ignores load."""

    def __init__(self, choose):
        self.acquire = choose

    def release(self, engine: str) -> None:
        pass


def policies() -> dict[str, Blind | Placement]:
    turns = cycle(ENGINES)
    ours = Placement()
    ours.use(ENGINES)
    return {
        "round-robin": Blind(lambda session, group: next(turns)),
        "hash of the session": Blind(lambda session, group: ENGINES[zlib.crc32(session.encode()) % len(ENGINES)]),
        "hash of the group": Blind(lambda session, group: ENGINES[zlib.crc32(group.encode()) % len(ENGINES)]),
        "rollout-router": ours,
    }


def workload(seed: int) -> list[Session]:
    draw = random.Random(seed)

    def around(median: float, sigma: float) -> float:
        return median * draw.lognormvariate(0, sigma)

    sessions = []
    for _ in range(SESSIONS // GROUP_SIZE):
        group, start = draw.randbytes(16).hex(), draw.uniform(0, ARRIVAL_SECONDS)
        shared, usual_turns = int(around(2000, 0.6)), around(10, 1)
        for _ in range(GROUP_SIZE):
            turns, length, wanted = [], shared, usual_turns * around(1, 0.5)
            while not turns or (len(turns) < wanted and length < CONTEXT_TOKENS):
                turns.append(Turn(int(around(500, 1)) if turns else 0, 1 + int(around(250, 1)), around(2, 1)))
                length += turns[-1].added + turns[-1].sampled
            sessions.append(Session(draw.randbytes(16).hex(), group, start, shared, turns))
    return sessions


def simulate(sessions: list[Session], policy: Blind | Placement) -> Result:
    caches, load = {engine: Cache() for engine in ENGINES}, dict.fromkeys(ENGINES, 0)
    order = count()
    # An event is a turn that starts, or one that ends on the engine named.
    events = sorted((session.start, next(order), session, 0, session.shared, "") for session in sessions)
    clock = asked = found = means = deviations = peaks = 0
    latencies = []
    while events:
        now, _, session, number, length, engine = heapq.heappop(events)
        while clock < now:
            clock += 1
            mean = sum(load.values()) / len(load)
            means, peaks = means + mean, peaks + max(load.values())
            deviations += (sum((each - mean) ** 2 for each in load.values()) / len(load)) ** 0.5
        turn = session.turns[number]
        if engine:
            policy.release(engine)
            load[engine] -= 1
            caches[engine].keep(session, length)
            if number + 1 < len(session.turns):
                heapq.heappush(events, (now + turn.tool_seconds, next(order), session, number + 1, length, ""))
            continue
        length += turn.added
        engine = policy.acquire(session.id, session.group)
        hit = caches[engine].find(session)
        caches[engine].keep(session, length)
        load[engine] += 1
        asked, found = asked + length, found + hit
        latencies.append((length - hit) / PREFILL_TOKENS_PER_SECOND + turn.sampled * (0.015 + 0.0004 * load[engine]))
        heapq.heappush(events, (now + latencies[-1], next(order), session, number, length + turn.sampled, engine))
    return Result(found / asked, deviations / means, peaks / means, statistics.fmean(latencies))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[101, 102, 103])
    results: dict[str, list[Result]] = {}
    for seed in parser.parse_args().seeds:
        sessions = workload(seed)
        for name, policy in policies().items():
            results.setdefault(name, []).append(simulate(sessions, policy))
    print("| Policy | Cache hit rate | Load spread | Peak load | Seconds a turn |\n|---|---|---|---|---|")
    for name, runs in results.items():
        mean = Result(*map(statistics.fmean, zip(*(vars(run).values() for run in runs), strict=True)))
        print(f"| {name} | {mean.hit_rate:.1%} | {mean.spread:.3f} | {mean.peak:.2f} | {mean.seconds_per_turn:.2f} |")


if __name__ == "__main__":
    main()
