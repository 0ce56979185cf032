"""The trainer's side, as this process's CPU time: the collector fills a batch, and the client reads and converts it."""

import secrets
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count

import orjson

from benchmarks.driver import load_engine
from benchmarks.report import progress, spread, table
from benchmarks.rigs import Bench
from benchmarks.shapes import REASONING, SHORT, Shape
from benchmarks.systems import Failed
from router.client import AsyncClient
from router.collector import AsyncCollector

SHAPES = {
    "client-small": SHORT.with_sessions(64),
    "client-many": replace(SHORT, sessions=4096, at_once=512),
    "client-long": replace(REASONING, sessions=512, at_once=64),
}
NAMES = list(SHAPES)

_GROUP_SIZE = 8

Costs = dict[str, list[float]]


async def run(bench: Bench, names: Collection[str]) -> None:
    await _round(bench, SHORT.with_sessions(64), defaultdict(list))
    costs: dict[str, Costs] = {name: defaultdict(list) for name in names}
    for name in names:
        progress(name)
        for _ in range(bench.rounds):
            await _round(bench, SHAPES[name], costs[name])
    rows = [[step, *(spread(costs[name][step]) for name in names)] for step in next(iter(costs.values()))]
    table("The client's CPU µs for a rollout", ["Step", *names], rows)


async def _round(bench: Bench, shape: Shape, costs: Costs) -> None:
    rig = await bench.rig()
    script = bench.script(shape, rig)
    rollouts, rewards, name = script.shape.sessions, count(), secrets.token_hex(8)
    prompts = [{"text": orjson.loads(text)} for (text,) in script.prompts[::_GROUP_SIZE]]
    await load_engine(rig.engine, rig.router, script)

    @contextmanager
    def timed(step: str) -> Iterator[None]:
        start = time.process_time()
        yield
        costs[step].append((time.process_time() - start) * 1e6 / rollouts)

    async def agent(prompt, session) -> int:
        await session.chat([{"role": "user", "content": prompt["text"]}], max_tokens=shape.limit)
        return next(rewards)

    plan = {"queue": name, "batch_groups": len(prompts), "epochs": 1, "concurrency": shape.at_once}
    async with AsyncClient(rig.router.url) as client:
        with timed("Collect: create, chat, finish"):
            async with AsyncCollector(client, prompts, agent, group_size=_GROUP_SIZE, **plan) as collector:
                await collector.wait()
        with timed("Cut, read and decode"):
            batch = await client.batch(name, len(prompts), queue=name, timeout=10)
        if batch.loss_mask.sum() != rollouts * shape.sampled:
            raise Failed("The batch does not hold every sampled token.")
        with timed("Iterate over samples"):
            list(batch)
        with timed("padded"):
            batch.padded()
        with timed("packed"):
            batch.packed()
        with timed("texts"):
            batch.texts(rig.tokenizer)
        await client.acknowledge(name)
