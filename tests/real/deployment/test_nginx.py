"""The shipped nginx configuration, before two replicas."""

import asyncio
import signal
import subprocess

import httpx
import pytest

from router.http.agents import MAX_BODY
from tests.fake_sglang import Reply
from tests.harness import SSL, BaseRouter, RouterProcess, ok, refused, user
from tests.servers import ROOT, Nginx, free_port
from tests.trainer import cut, played, samples

KEY = "admin-secret"
HI = [user("Hi")]


@pytest.fixture
async def replicas(start_router):
    return [await start_router(admin_key=KEY) for _ in range(2)]


@pytest.fixture
async def front(replicas):
    async with Front([replica.url for replica in replicas]) as front:
        yield front


class Front(BaseRouter):
    def __init__(self, urls):
        self.nginx = Nginx(urls)

    async def start(self):
        self.url = self.nginx.__enter__().url
        self.http = self._client(KEY)

    async def stop(self):
        await self.http.aclose()
        self.nginx.__exit__()


def test_nginx_takes_the_shipped_list_of_replicas():
    with Nginx([f"127.0.0.1:{free_port()}"]) as nginx:
        nginx.stop()
        (nginx.folder / "replicas.conf").write_text((ROOT / "docker/replicas.conf").read_text())
        subprocess.run([*nginx.process.args, "-t"], check=True, stdout=subprocess.DEVNULL)


async def test_a_session_stays_on_one_replica_however_it_is_named(front, replicas, fake):
    homes = set()
    async with httpx.AsyncClient(base_url=front.url, verify=SSL, trust_env=False) as agent:
        for _ in range(24):
            session, gate, arrived = await front.session(), asyncio.Event(), len(fake.requests)
            assert session.base_url.startswith(front.url)
            namings = [
                {"authorization": f"Bearer {session.id}"},
                {"x-api-key": session.id},
                {"x-session-id": session.id},
            ]
            fake.replies += [Reply(gate=gate) for _ in range(4)]
            calls = [agent.post("/v1/chat/completions", json={"messages": HI}, headers=each) for each in namings]
            turns = asyncio.gather(session.post(HI), *calls)
            await fake.wait_for(arrived + 4)
            homes.add(tuple(len(replica.service.running.get(session.id, ())) for replica in replicas))
            gate.set()
            assert all(answer.is_success for answer in await turns)
    assert homes == {(4, 0), (0, 4)}


async def test_a_stream_arrives_while_it_is_sampled(front, fake):
    session, gate = await front.session(), asyncio.Event()
    fake.replies.append(Reply("one two three", gate=gate, gate_after=1))
    body = {"messages": HI, "stream": True}
    async with (
        asyncio.timeout(20),
        front.http.stream("POST", f"{session.path}/v1/chat/completions", json=body) as answer,
    ):
        async for line in answer.aiter_lines():
            if '"one"' in line:
                gate.set()
    assert gate.is_set()


async def test_names_pass_as_they_were_sent(front):
    await played(front, [1, 0])
    assert (await cut(front, "run//7/../ü", 1))["name"] == "run//7/../ü"
    assert len(await samples(front, "run//7/../ü")) == 2


async def test_the_body_limit_is_the_routers(front):
    path, body = (
        f"{(await front.session()).path}/v1/chat/completions",
        b'{"messages": [{"role": "user", "content": "Hi"}]}',
    )
    ok(await front.http.post(path, content=body.ljust(MAX_BODY)))
    refused(await front.http.post(path, content=body.ljust(MAX_BODY + 1)), 413, "request_too_large")


async def test_a_turn_goes_elsewhere_only_if_it_was_never_sent_and_no_id_is_logged(replicas, serve_flags, fake):
    async with RouterProcess(*serve_flags, admin_key=KEY) as doomed, Front([doomed.url, replicas[0].url]) as front:
        sessions, gate = [await front.session() for _ in range(24)], asyncio.Event()
        fake.replies += [Reply(gate=gate) for _ in sessions]
        turns = asyncio.gather(*(session.post(HI) for session in sessions))
        await fake.wait_for(len(sessions))
        await doomed.stop(signal.SIGKILL)
        gate.set()
        lost = [answer for answer in await turns if not answer.is_success]
        assert lost
        assert len(fake.requests) == len(sessions)
        for answer in lost:
            refused(answer, 503, "no_replica")
            assert "retry-after" in answer.headers
        for session in sessions:
            await session.chat([user("Again")])
        assert front.nginx.log.count("POST 503") == len(lost)
        assert "rrs_" not in front.nginx.log
