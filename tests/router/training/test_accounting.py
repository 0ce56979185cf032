"""Whatever happens, each group is accounted for once: waiting, in one batch, or dropped for one cause."""

import asyncio
import random
from collections import Counter
from dataclasses import dataclass, field

import pytest

from sessions.store import cuts, freeing, queues
from sessions.training.orders import BatchRules
from tests.harness import Session, ok, user
from tests.trainer import NO_DROPS, counts, delete, new_group, put, samples, until_empty


@dataclass
class Known:
    """What the test knows of a group."""

    id: str
    size: int
    open: list
    scored: dict = field(default_factory=dict)
    """The reward, truncation and version of each session that finished."""
    batch: str | None = None
    cause: str | None = None

    def judge(self, rules, version):
        rewards, truncated, versions = zip(*self.scored.values(), strict=True) if self.scored else ((), (), ())
        if not rewards or (rules["drop_zero_variance"] and len(rewards) < min(2, self.size)):
            return "failed"
        if rules["drop_zero_variance"] and max(rewards) == min(rewards):
            return {1: "all_solved", 0: "all_zero"}.get(rewards[0], "all_equal")
        if rules["max_staleness"] is not None and version - min(versions) > rules["max_staleness"]:
            return "stale"
        return "truncated" if rules["mask_truncated"] and all(truncated) else None


class Run:
    """Two routers on one store, and the model that they are held to."""

    def __init__(self, routers, seed):
        self.routers, self.random = routers, random.Random(seed)
        self.groups, self.batches, self.acknowledged = {}, {}, set()
        self.version = self.names = 0

    @property
    def router(self):
        return self.random.choice(self.routers)

    async def create(self):
        group = await new_group(self.router, self.random.randint(1, 3))
        self.groups[group.id] = Known(group.id, len(group.sessions), [each.created for each in group.sessions])

    async def end(self):
        if not (unfinished := [group for group in self.groups.values() if group.open]):
            return
        group = self.random.choice(unfinished[:3])
        session, how = Session(self.router, group.open.pop()), self.random.random()
        if how < 0.08:
            await delete(self.router, session.path)
        elif how < 0.16:
            await session.finish(error="crashed")
        else:
            reward, truncated = self.random.choice([0, 0.5, 1]), self.random.random() < 0.3
            await session.chat([user("Go")], max_tokens=2 if truncated else None)
            group.scored[session.id] = reward, truncated, self.version
            await session.finish(reward=reward)

    async def update(self):
        self.version += 1
        for router in self.routers:
            ok(await router.http.put("/weights", json={"version": self.version, "model_path": "next"}))

    def order(self):
        self.names += 1
        return str(self.names), {
            "groups": self.random.randint(1, 3),
            "drop_zero_variance": self.random.random() < 0.8,
            "mask_truncated": self.random.random() < 0.5,
            "max_staleness": self.random.choice([None, 0, 1]),
        }

    async def pull(self):
        """Alone, so that the model knows the exact answer."""
        name, rules = self.order()
        usable, dropped = [], {}
        for group in self.groups.values():
            if not group.open and group.batch is None and len(usable) < rules["groups"]:
                if cause := group.judge(rules, self.version):
                    dropped[group.id] = cause
                else:
                    usable.append(group.id)
        response = await put(self.router, name, **rules)
        answer = ok(response)
        if len(usable) < rules["groups"]:
            assert response.status_code == 202
            assert (answer["ready"], answer["dropped"]) == (len(usable), NO_DROPS | Counter(dropped.values()))
        else:
            assert answer["group_ids"] == usable
            assert {each["group_id"]: each["cause"] for each in answer["dropped_groups"]} == dropped
            await self.record(name, rules, answer)

    async def race(self):
        """Pulls, some of one name, while sessions end."""
        orders = [self.order() for _ in range(3)]
        pulls = [put(self.router, name, timeout=0.03, **rules) for name, rules in orders + orders[:1]]
        responses = await asyncio.gather(*pulls, *(self.end() for _ in range(4)))
        for (name, rules), response in zip(orders + orders[:1], responses, strict=False):
            assert response.status_code in (200, 202)
            if response.status_code == 200:
                await self.record(name, rules, response.json())

    async def crash_in_a_cut(self):
        """The router stops after a cut's first write, and the trainer asks again."""
        (name, rules), router = self.order(), self.router

        def begin(db):
            if plan := cuts.plan(db, queues.get(db, "default"), BatchRules(**rules), self.version):
                cuts.commit(db, name, plan, 0)

        await router.service.database.write(begin)
        await router.restart()
        await self.race()
        if (response := await put(self.router, name, **rules)).status_code == 200:
            await self.record(name, rules, response.json())

    async def record(self, name, rules, answer):
        if name in self.batches:
            assert self.batches[name] == (rules, answer)
            return
        self.batches[name] = rules, answer
        assert len(answer["group_ids"]) == rules["groups"]
        causes = dict.fromkeys(answer["group_ids"]) | {x["group_id"]: x["cause"] for x in answer["dropped_groups"]}
        assert answer["metrics"]["groups/seen"] == len(causes)
        for id, cause in causes.items():
            group = self.groups[id]
            assert (group.batch, group.open, group.judge(rules, self.version)) == (None, [], cause)
            group.batch, group.cause = name, cause
        assert sorted(sample["session_id"] for sample in await samples(self.router, name)) == sorted(
            session
            for id in answer["group_ids"]
            for session, (_, truncated, _) in self.groups[id].scored.items()
            if not (truncated and rules["mask_truncated"])
        )

    async def repeat(self):
        if self.batches:
            name, (rules, answer) = self.random.choice(list(self.batches.items()))
            response = await put(self.router, name, **rules)
            assert response.status_code == 409 if name in self.acknowledged else ok(response) == answer

    async def acknowledge(self):
        if self.batches:
            self.acknowledged.add(name := self.random.choice(list(self.batches)))
            await delete(self.router, f"/batches/{name}")

    async def restart(self):
        await self.router.restart()

    async def check_counts(self):
        queue, groups = await counts(self.router), self.groups.values()
        assert queue["open"] == sum(bool(group.open) for group in groups)
        assert queue["dropped"] == NO_DROPS | Counter(group.cause for group in groups if group.cause)
        assert queue["trained"] == sum(group.batch is not None and not group.cause for group in groups)
        assert queue["ready"] == queue["usable"] + sum(queue["unusable"].values())
        assert queue["open"] + queue["ready"] + queue["trained"] + sum(queue["dropped"].values()) == len(groups)
        assert queue["episodes"] == sum(answer["metrics"]["rollouts/trained"] for _, answer in self.batches.values())


@pytest.mark.parametrize("seed", range(2))
async def test_each_group_is_accounted_for_once(start_router, monkeypatch, seed):
    monkeypatch.setattr(cuts, "GROUPS_PER_STEP", 2)
    monkeypatch.setattr(freeing, "SESSIONS_PER_STEP", 2)
    run = Run([await start_router(), await start_router()], seed)
    steps = {run.create: 26, run.end: 44, run.pull: 7, run.race: 5, run.repeat: 3, run.acknowledge: 4}
    steps |= {run.update: 3, run.restart: 1, run.crash_in_a_cut: 2}
    for step in run.random.choices(list(steps), list(steps.values()), k=200):
        await step()
        await run.check_counts()

    assert len(run.batches) > 5
    assert len({group.cause for group in run.groups.values()}) > 3
    for group in run.groups.values():
        view = ok(await run.router.http.get(f"/groups/{group.id}"))
        assert (view["batch"], view["cause"], view["open"]) == (group.batch, group.cause, len(group.open))
    await delete(run.router, "/queues/default")
    await until_empty(run.router, "turns", "sessions", "rollouts", "rosters", "groups", "batches", "census", "queues")
