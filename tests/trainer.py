"""Groups and batches as a collector and a trainer see them."""

import asyncio
from urllib.parse import quote

from safetensors.numpy import load

from tests.harness import Session, ok, user

FAILED = "failed"
NO_DROPS = dict.fromkeys(("failed", "all_solved", "all_zero", "all_equal", "stale", "truncated"), 0)


class Group:
    def __init__(self, router, created):
        self.router = router
        self.created = created
        self.id = created["group_id"]
        self.sessions = [Session(router, member) for member in created["sessions"]]

    async def play(self, rewards, truncated=()):
        """One turn and a reward for each session. Those whose places are in `truncated` run out of tokens."""
        for place, (session, reward) in enumerate(zip(self.sessions, rewards, strict=True)):
            await session.chat([user("Go")], max_tokens=3 if place in truncated else None)
            await session.finish(**{"error": "crashed"} if reward == FAILED else {"reward": reward})
        return self

    async def inspect(self):
        return ok(await self.router.http.get(f"/groups/{self.id}"))


async def new_group(router, size, **fields):
    return Group(router, ok(await router.http.post("/groups", json={"size": size, **fields})))


async def played(router, rewards, truncated=(), **fields):
    return await (await new_group(router, len(rewards), **fields)).play(rewards, truncated)


def put(router, name, groups, timeout=0, **fields):
    return router.http.put(f"/batches/{quote(name, safe='')}", json={"groups": groups, "timeout": timeout, **fields})


async def cut(router, name, groups, **fields):
    response = await put(router, name, groups, **fields)
    assert response.status_code == 200, response.text
    return response.json()


async def samples(router, name, **params):
    path = f"/batches/{quote(name, safe='')}/samples"
    return ok(await router.http.get(path, params={"format": "json", **params}))["samples"]


async def tensors(router, name, **params):
    response = await router.http.get(f"/batches/{name}/samples", params=params)
    assert response.status_code == 200, response.text
    return load(response.content)


async def counts(router, queue="default", **params):
    return ok(await router.http.get(f"/queues/{quote(queue, safe='')}", params=params))


async def delete(router, path):
    response = await router.http.delete(path)
    assert response.status_code == 204, response.text


def rows(router, table):
    return router.service.database.read(lambda db: db.execute(f"SELECT COUNT(*) FROM {table}").fetchone()[0])


async def until_empty(router, *tables):
    async with asyncio.timeout(30):
        while any([await rows(router, table) for table in tables]):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
