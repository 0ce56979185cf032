"""A store as large as a long run leaves it. Rows that the router wrote are copied, since playing them takes minutes."""

import json
import math
import random

from tests.fake_sglang import Reply
from tests.harness import user
from tests.trainer import cut, played


async def many_sessions(router, count):
    """One in ten has failed. The others have the rewards 0, 0.001 and so on, up to 0.999."""

    def insert(db):
        for n in range(count):
            ending = ("failed", f"sandbox {n % 3} timed out", None) if n % 10 == 9 else ("finished", None, n % 1000)
            db.execute(
                """INSERT INTO sessions (id, state, failure, outcome, active_at, created_at, finished_at, settings)
                   VALUES (?, ?, ?, ?, 0, ?, ?, '{}')""",
                (
                    f"rrs_{random.Random(n).getrandbits(128):032x}",
                    *ending[:2],
                    _outcome(ending[2]),
                    18e8 + n,
                    18e8 + n + 9,
                ),
            )

    await router.service.database.write(insert)


def _outcome(thousandths):
    return None if thousandths is None else f'{{"reward":{thousandths / 1000}}}'


async def many_batches(router, count):
    await played(router, [0, 1])
    first = await cut(router, "step-0", 1)

    def insert(db):
        noise = random.Random(0)
        for n in range(1, count):
            reward = 0.7 - 0.6 * math.exp(-3 * n / count) + noise.gauss(0, 0.04)
            metrics = first["metrics"] | {
                "reward/mean": reward,
                "reward/mean_trained": 0.5 + noise.gauss(0, 0.03),
                "solve_rate": min(max(reward, 0), 1),
                "length/mean": 300 + n / 4 + noise.gauss(0, 40),
                "groups/seen": 20,
                "groups/dropped/all_zero": round(10 * (1 - reward)),
                "groups/dropped/all_solved": round(6 * max(reward, 0)),
            }
            db.execute(
                """INSERT INTO batches (name, queue, version, created_at, last_group, last_arrival, settled,
                                        rules, metrics)
                   SELECT ?, queue, ?, created_at, 0, 0, 1, rules, ? FROM batches WHERE name = 'step-0'""",
                (f"step-{n}", n, json.dumps(metrics)),
            )
        db.execute("UPDATE queues SET cuts = ? WHERE name = 'default'", (count,))

    await router.service.database.write(insert)


async def wide_session(router, branches):
    """A first turn, and that many draws of a second."""
    session = await router.session()
    history = [user("Go"), await session.chat([user("Go")]), user("On")]
    for _ in range(2):
        await session.chat(history)

    def copy(db):
        (key,) = db.execute("SELECT key FROM sessions WHERE id = ?", (session.id,)).fetchone()
        _, _, *rest = db.execute("SELECT * FROM turns WHERE session = ? AND number = 2", (key,)).fetchone()
        for number in range(3, branches + 1):
            db.execute(f"INSERT INTO turns VALUES (?, ?{', ?' * len(rest)})", (key, number, *rest))
        db.execute("UPDATE sessions SET turn_count = ? WHERE key = ?", (branches + 1, key))

    await router.service.database.write(copy)
    await session.finish(reward=1)
    return session


async def long_session(router, fake, tokens):
    """One turn of a little more than that many tokens, a tenth of them sampled. The engine needs the context for it."""
    session = await router.session(top_k=20)
    draw = random.Random(0)
    fake.replies.append(Reply([*(draw.randrange(1000, 30_000) for _ in range(tokens // 10)), fake.eos[0]]))
    await session.chat([user(" word" * (tokens - tokens // 10))])
    await session.finish(reward=1)
    return session
