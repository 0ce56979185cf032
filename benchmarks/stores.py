"""SQLite beside PostgreSQL: what a turn costs on each, and how many turns a second each can commit."""

import argparse
import asyncio
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack
from itertools import product
from pathlib import Path
from statistics import median
from threading import Barrier

import aiohttp
import uvloop
from tokenizers import Tokenizer

from benchmarks.comparison import SHAPES
from benchmarks.corpus import Corpus
from benchmarks.faults import default_model
from benchmarks.meter import Meter
from benchmarks.rigs import PLAIN, Bench, Setup
from sessions.session import Outcome, Session, Settings
from sessions.store import groups, sessions, turns
from sessions.store.database import Database
from sessions.store.postgres import PostgreSQL
from sessions.store.service import open_store
from sessions.store.sqlite import SQLite
from sessions.training.orders import GroupOrder
from tests.servers import Postgres

_WORKLOADS = ("agent", "masks", "alone")
_WRITERS = (1, 4)
_GROUP_SIZE = 8
_GROUPS_AT_ONCE = 8
_SECONDS = 3


async def costs(postgres: Postgres, rounds: int) -> None:
    model, server = default_model(), Meter(postgres.process.pid)
    corpus = Corpus(Tokenizer.from_file(str(model / "tokenizer.json")), 0)
    print(
        "| CPU ms for a turn | Router on SQLite | Router on PostgreSQL | Ratio | PostgreSQL itself |\n"
        + "|---" * 5
        + "|"
    )
    async with AsyncExitStack() as stack:
        http = await stack.enter_async_context(aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)))
        bench = Bench(model, corpus, http, stack, [sys.executable, "-m", "router", "serve"])
        rigs = [await bench.rig(setup) for setup in (PLAIN, Setup(flags=("--database", postgres.new_database())))]
        for name in _WORKLOADS:
            shape, figures = SHAPES[name], []
            for rig in rigs:
                await bench.warm_up(shape, rig)
            for _ in range(rounds):
                on_sqlite, before = (await bench.measure(shape, rigs[0])).all_in, server.cpu()
                on_postgres = (await bench.measure(shape, rigs[1])).all_in
                served = (server.cpu() - before) * 1000 / (shape.sessions * shape.turns)
                figures.append((on_sqlite, on_postgres, on_postgres / on_sqlite, served))
            print(f"| `{name}` |", *(f"{median(column):.2f} |" for column in zip(*figures, strict=True)), flush=True)


def _agent_turn() -> turns.Row:
    """As large as one of the `agent` workload, and no easier to compress."""
    shape = SHAPES["agent"]
    return turns.Row(
        *(None, shape.added, shape.sampled, 1.0, 0, 0, 0, 0, 0, None, None),
        logprobs=os.urandom(4 * shape.sampled),
        tokens=os.urandom(4 * (shape.added + shape.sampled)),
        mask_sizes=None,
        exchange=b'{"finish_reason": "stop", "text": "%s"}'
        % os.urandom(2 * (shape.added + shape.sampled)).hex().encode(),
        mask_ids=None,
        routed_experts=None,
        indexer_topk=None,
    )


async def _groups_until(database: Database, length: int, deadline: float) -> int:
    row, stored = _agent_turn(), 0

    async def play(session: Session) -> None:
        nonlocal stored
        for _ in range(length):
            await database.write_together(turns.add, (session, [row]))
            stored += time.time() < deadline
        await database.write(sessions.finish, session.id, Outcome(reward=1))

    while time.time() < deadline:
        group = await database.write(groups.create, GroupOrder(size=_GROUP_SIZE), Settings(), None)
        await asyncio.gather(*map(play, group.fresh))
    return stored


def _commit_turns(url: str | None, folder: Path, length: int, everyone_ready: Barrier) -> int:
    async def run() -> int:
        database = await open_store(PostgreSQL(url, folder) if url else SQLite(folder), tokenizer="", captures="")
        everyone_ready.wait()
        await database.join()
        deadline = time.time() + _SECONDS
        stored = await asyncio.gather(*(_groups_until(database, length, deadline) for _ in range(_GROUPS_AT_ONCE)))
        await database.close()
        return sum(stored)

    return uvloop.run(run())


def _rate(url: str | None, writers: int, length: int) -> float:
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        context.Manager() as manager,
        ProcessPoolExecutor(writers, context) as pool,
    ):
        if url is None:
            SQLite(Path(folder)).connect().close()
        barrier = manager.Barrier(writers)
        results = [pool.submit(_commit_turns, url, Path(folder), length, barrier) for _ in range(writers)]
        return sum(result.result() for result in results) / _SECONDS


def ceilings(postgres: Postgres) -> None:
    print("\n| Turns committed in a second | SQLite | PostgreSQL |\n|---|---|---|")
    for length, writers in product((SHAPES["agent"].turns, 1), _WRITERS):
        rates = (_rate(url, writers, length) for url in (None, postgres.new_database()))
        print(f"| {length} to a session, {writers} writing |", *(f"{rate:,.0f} |" for rate in rates), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.stores", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with Postgres(shared_buffers="1GB", max_wal_size="8GB") as postgres:
        if rounds:
            uvloop.run(costs(postgres, rounds))
        ceilings(postgres)


if __name__ == "__main__":
    main()
