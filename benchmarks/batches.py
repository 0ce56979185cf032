"""How fast a large batch is cut, sent and freed, and what that does to chat.

    python -m benchmarks.batches MODEL_DIR [--turns 1 8 30] [--backlog]

The store is filled directly, with the turns of 256 sessions interleaved as live traffic leaves them. The router and
a fake engine that answers at once are processes of their own, and chat arrives at a steady rate throughout.
"""

import argparse
import asyncio
import http.client
import os
import statistics
import sys
import tempfile
import time
from contextlib import asynccontextmanager, closing, contextmanager
from itertools import count
from pathlib import Path

import aiohttp
import numpy as np
import psutil

from sessions.messages import Message
from sessions.sampling import Sampling
from sessions.session import Outcome
from sessions.store import groups, sessions, turns
from sessions.store.schema import migrate
from sessions.store.sqlite import SQLite
from sessions.training.orders import GroupOrder
from sessions.turns import CallKey, Exchange, Trace, Turn
from tests.harness import RouterProcess, ok
from tests.trainer import counts, delete, played, put

GROUPS, SIZE, TOKENS = 512, 8, 8000
CHATS_PER_SECOND = 100
ROUNDS = 15
CUTS = 9


def turn_row(tokens):
    sampled = tokens // 2
    exchange = Exchange(
        call=CallKey("call", "hash", 0),
        messages=(Message(role="user", content="word" * (tokens - sampled)),),
        reply=Message(role="assistant", content="word" * sampled),
        sampling=Sampling(temperature=1, top_p=1, top_k=-1),
        finish_reason="stop",
        prompt_tokens=tokens - sampled,
    )
    ids = np.arange(tokens, dtype=np.int32)
    turn = Turn(
        parent=None, exchange=exchange, context=ids[sampled:], sampled=ids[:sampled], logprobs=-np.ones(sampled, "f4")
    )
    return turns.to_row(turn, Trace(versions=np.zeros(sampled, np.int32)))


def fill(folder, queue, total, *, size=SIZE, turn_count=1, tokens=2):
    backend, row, order = SQLite(folder), turn_row(tokens // turn_count), GroupOrder(size=size, queue=queue)
    with closing(backend.connect()) as db:
        migrate(db, backend.types)
        db.execute("UPDATE service SET captures = ''")
        for start in range(0, total, 256 // size):
            db.execute("BEGIN")
            created = [groups.create(db, order, order.settings, None) for _ in range(min(256 // size, total - start))]
            members = [session for group in created for session in group.fresh]
            for number in range(turn_count):
                rows = [row._replace(parent=number - 1 if number else None)]
                turns.add(db, [(session, rows) for session in members])
            for place, session in enumerate(members):
                sessions.finish(db, session.id, Outcome(reward=place % 2))
            db.execute("COMMIT")


class Load:
    """Chat at a steady rate, each call's latency, and the router's memory, filed under the phase in which they fell."""

    def __init__(self, router):
        self.router, self.process = router, psutil.Process(router.process.pid)
        self.latencies, self.memory, self.current = {}, {}, None

    @contextmanager
    def phase(self, name):
        self.current = name
        yield
        self.current = None

    async def run(self):
        paths = [(await self.router.session()).base_url + "/chat/completions" for _ in range(200)]
        async with aiohttp.ClientSession(raise_for_status=True) as client, asyncio.TaskGroup() as calls:
            for number in count():
                calls.create_task(self._chat(client, paths[number % len(paths)], number, self.current))
                self.memory[self.current] = max(self.memory.get(self.current, 0), self.process.memory_info().rss)
                await asyncio.sleep(1 / CHATS_PER_SECOND)

    async def _chat(self, client, path, number, phase):
        start = time.perf_counter()
        async with client.post(
            path, json={"model": "any", "messages": [{"role": "user", "content": f"{number}"}]}
        ) as r:
            await r.read()
        self.latencies.setdefault(phase, []).append(time.perf_counter() - start)

    def report(self):
        quiet = np.percentile(self.latencies["quiet"], 99)
        for name, seconds in self.latencies.items():
            if name:
                p50, p99 = np.percentile(seconds, [50, 99])
                print(
                    f"  chat while {name}: {len(seconds)} calls, p50 {p50 * 1e3:.1f} ms, p99 {p99 * 1e3:.1f} ms "
                    f"({p99 / quiet:.1f}x), memory {(self.memory[name] - self.memory['start']) / 1e6:+.0f} MB"
                )
        print(f"  load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


@asynccontextmanager
async def serving(model, folder):
    command = sys.executable, "-m", "tests.fake_sglang", "--model", str(model)
    engine = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        url = (await engine.stdout.readline()).decode().strip()
        async with RouterProcess("--model", model, "--engine", url, "--data-dir", folder) as router:
            load = Load(router)
            task = asyncio.create_task(load.run())
            await asyncio.sleep(2)
            load.memory["start"] = load.process.memory_info().rss
            yield router, load
            assert not task.done(), task.exception()
            task.cancel()
            await asyncio.wait([task])
            load.report()
    finally:
        engine.terminate()
        await engine.wait()


async def rest(load, seconds):
    with load.phase("quiet"):
        await asyncio.sleep(seconds)


async def timed_cut(router, name, queue, groups=GROUPS, **rules):
    start = time.perf_counter()
    response = await put(router, name, groups, queue=queue, **rules)
    seconds = time.perf_counter() - start
    assert response.status_code == 200, response.text
    return seconds


def download(url, path):
    size, buffer = 0, bytearray(2**20)
    with closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        while got := response.readinto(buffer):
            size += got
    assert size == int(response.headers["content-length"])
    return size


def folder_size(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


async def large_batch(model, folder, turn_count):
    print(f"{GROUPS} groups of {SIZE} rollouts of {TOKENS} tokens in {turn_count} turns")
    fill(folder, "large", GROUPS, turn_count=turn_count, tokens=TOKENS)
    async with serving(model, folder) as (router, load):
        print(f"  cut in {await timed_cut(router, 'large', 'large') * 1e3:.0f} ms")
        rates, costs = [], []
        for _ in range(ROUNDS):
            await rest(load, 1)
            start, cpu = time.perf_counter(), sum(load.process.cpu_times()[:2])
            with load.phase("sending"):
                size = await asyncio.to_thread(download, router.url, "/batches/large/samples")
            rates.append(size / 1e6 / (time.perf_counter() - start))
            costs.append(sum(load.process.cpu_times()[:2]) - cpu)
        print(
            f"  {size / 1e6:.0f} MB sent at {statistics.median(rates):.0f} MB/s (from {min(rates):.0f} to "
            f"{max(rates):.0f}), in {statistics.median(costs):.2f} s of the router's CPU, chat included"
        )
        before, start = folder_size(folder), time.perf_counter()
        with load.phase("freeing"):
            await delete(router, "/batches/large")
            answered = time.perf_counter() - start
            async with asyncio.timeout(300):
                while folder_size(folder) > before / 10:  # noqa: ASYNC110
                    await asyncio.sleep(0.1)
        print(
            f"  acknowledged in {answered * 1e3:.0f} ms; the folder went from {before / 1e6:.0f} MB to "
            f"{folder_size(folder) / 1e6:.0f} MB in {time.perf_counter() - start:.1f} s"
        )


async def backlog(model, folder):
    print(f"Cuts of {GROUPS} groups of 2 rollouts from a backlog")
    for total in (10_000, 100_000):
        fill(folder, str(total), total + CUTS * GROUPS, size=2)
    async with serving(model, folder) as (router, load):
        times = {"10000": [], "100000": []}
        for number in range(CUTS):
            await rest(load, 0.5)
            for queue, seconds in times.items():
                with load.phase("cutting"):
                    seconds.append(await timed_cut(router, f"{queue}-{number}", queue))
        for queue, seconds in times.items():
            print(f"  {queue} waiting: {statistics.median(seconds) * 1e3:.1f} ms (least {min(seconds) * 1e3:.1f})")
        ok(await router.http.put("/weights", json={"version": 1, "model_path": "next"}))
        await played(router, [1, 0], queue="100000")
        with load.phase("dropping"):
            seconds = await timed_cut(router, "drops", "100000", groups=1, max_staleness=0)
        assert (await counts(router, "100000"))["dropped"]["stale"] == 100_000
        print(f"  100000 drops ahead of one usable group: {seconds:.1f} s")
        with load.phase("resetting"):
            await delete(router, "/queues/100000")
            await asyncio.sleep(5)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", type=Path, help="a folder with a tokenizer, a chat template and a config")
    parser.add_argument("--turns", type=int, nargs="*", default=[1, 8, 30], help="turns in each rollout")
    parser.add_argument("--backlog", action="store_true", help="also cut from queues of 10,000 and 100,000 groups")
    options = parser.parse_args()
    for turn_count in options.turns:
        with tempfile.TemporaryDirectory() as folder:
            asyncio.run(large_batch(options.model, Path(folder), turn_count))
    if options.backlog:
        with tempfile.TemporaryDirectory() as folder:
            asyncio.run(backlog(options.model, Path(folder)))


if __name__ == "__main__":
    main()
