import asyncio

import pytest
from aiohttp import web

from router.client import AsyncClient, NotFound, Refused, Unreachable
from tests.fake_sglang import assert_exact
from tests.harness import ok, until
from tests.router.client.rollouts import fill


class Proxy:
    """Passes calls on to the router. Each of `mishaps` befalls one call, after the router has acted on it."""

    def __init__(self, router):
        self.router = router
        self.mishaps = []
        self.calls = 0

    async def handle(self, request):
        self.calls += 1
        headers = {"idempotency-key": request.headers["idempotency-key"]}
        body = await request.read()
        answer = await self.router.http.request(request.method, request.raw_path, content=body, headers=headers)
        mishap = self.mishaps.pop(0) if self.mishaps else None
        if isinstance(mishap, int):
            return web.Response(status=mishap, text="<html>Bad gateway</html>")
        response = web.StreamResponse(status=answer.status_code, headers={"content-length": str(len(answer.content))})
        if mishap != "lost":
            await response.prepare(request)
            await response.write(answer.content[: -1 if mishap == "cut" else None])
        if mishap:
            request.transport.close()
        return response


@pytest.fixture
async def proxy(router):
    proxy = Proxy(router)
    runner = web.ServerRunner(web.Server(proxy.handle))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    proxy.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    yield proxy
    await runner.cleanup()


@pytest.fixture
async def client(proxy):
    async with AsyncClient(proxy.url, patience=20) as client:
        yield client


@pytest.mark.parametrize("mishap", ["lost", "cut", 504])
async def test_a_lost_answer_has_no_second_effect(client, proxy, router, fake, mishap):
    proxy.mishaps += [mishap, None] * 20
    await client.create_session()
    await fill(client, [1, 0])
    batch = await client.batch("b", 1)
    assert (await client.push_weights("new", 1)).version == 1
    assert proxy.calls == 2 * 10
    assert (len(ok(await router.http.get("/sessions"))["sessions"]), len(fake.requests), len(batch)) == (3, 3, 2)
    for sample in batch:
        assert_exact(sample.arrays())


async def test_a_deletion_whose_answer_was_lost_has_succeeded(client, proxy):
    session = await client.create_session()
    proxy.mishaps.append("lost")
    await session.delete()
    with pytest.raises(NotFound):
        await session.delete()


async def test_a_queue_is_never_reset_twice(client, proxy):
    await client.weights()
    proxy.mishaps.append("lost")
    with pytest.raises(Unreachable, match="may or may not"):
        await client.reset_queue()
    assert proxy.calls == 2


async def test_an_error_that_will_not_pass_is_not_retried(client, proxy):
    proxy.mishaps.append(500)
    with pytest.raises(Refused, match="500"):
        await client.weights()
    assert proxy.calls == 1


async def test_calls_wait_for_a_router_that_restarts(router, caplog):
    async with AsyncClient(router.url) as client:
        await fill(client, [1, 0])
        waiting = asyncio.create_task(client.batch("b", 2))
        await router.stop()
        reset = asyncio.create_task(client.reset_queue("other"))
        await until(lambda: "Waiting up to" in caplog.text)
        await router.start()
        await fill(client, [1, 0])
        assert len(await waiting) == 4
        await reset


async def test_patience_ends(router):
    async with AsyncClient(router.url, patience=0.1) as client:
        await router.stop()
        with pytest.raises(Unreachable, match=f"{router.url} after 0.1 s"):
            await client.weights()


async def test_a_full_disk_is_waited_out(router, monkeypatch):
    full = iter([True, True, False])
    monkeypatch.setattr(type(router.service.database.backend), "nearly_full", lambda _: next(full, False))
    async with AsyncClient(router.url) as client:
        assert (await (await client.create_session()).inspect())["state"] == "open"
    assert next(full, None) is None
