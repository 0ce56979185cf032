"""Engines and weights, as a trainer and an agent see them."""

import asyncio
import json
import resource

import aiohttp
import numpy as np
import pytest
import safetensors.numpy

from engines.sglang import SGLangEngine
from sessions.errors import Unusable
from tests.fake_sglang import FakeSGLang, Reply, assert_exact, expected_rows
from tests.families import family_checkpoint
from tests.harness import RouterProcess, ok, refused, until, user

HI = [user("Hi")]


@pytest.fixture
async def second(model_dir):
    async with FakeSGLang(model_dir, seed=1) as fake:
        yield fake


@pytest.fixture
async def router(start_router):
    return await start_router(health_interval=0.05, heartbeat=0.05)


async def states(router):
    return {engine["url"]: engine["state"] for engine in ok(await router.http.get("/engines"))["engines"]}


async def reach(router, expected):
    async with asyncio.timeout(20):
        while await states(router) != expected:  # noqa: ASYNC110
            await asyncio.sleep(0.02)


async def add(router, engine):
    return await router.http.post("/engines", json={"url": engine.url})


async def push(router, version, path="/checkpoints/new"):
    return await router.http.put("/weights", json={"version": version, "model_path": path})


async def trained_versions(session):
    [sample] = await session.samples()
    assert_exact(sample)
    return [version for version in sample["versions"] if version >= 0]


async def test_an_added_engine_survives_a_restart_and_a_removed_one_does_not(router, fake, second):
    added = ok(await add(router, second))
    assert (added["url"], added["state"], added["load"], added["version"]) == (second.url, "healthy", 0, 0)
    assert ok(await add(router, second))["id"] == added["id"]
    await router.restart()
    await reach(router, {fake.url: "healthy", second.url: "healthy"})
    assert (await router.http.delete(f"/engines/{added['id']}")).status_code == 204
    refused(await router.http.delete(f"/engines/{added['id']}"), 404)
    await router.restart()
    assert await states(router) == {fake.url: "healthy"}


async def test_an_engine_of_the_command_line_stays_only_while_it_is_named(router, second):
    router.options["engine"] = [second.url]
    await router.restart()
    assert await states(router) == {second.url: "healthy"}


async def test_a_known_engine_that_is_down_does_not_keep_the_router_from_starting(router, fake):
    await fake.stop()
    await router.restart()
    refused(await router.http.get("/health"), 503)
    await fake.start()
    await (await router.session()).chat(HI)
    ok(await router.http.get("/health"))


async def test_removing_an_engine_waits_for_its_turns(router, session, fake):
    gate = asyncio.Event()
    fake.replies.append(Reply("Whole", gate=gate))
    turn = asyncio.create_task(session.chat(HI))
    await fake.wait_for(1)
    [engine] = ok(await router.http.get("/engines"))["engines"]
    removal = asyncio.create_task(router.http.delete(f"/engines/{engine['id']}"))
    await reach(router, {fake.url: "draining"})
    gate.set()
    assert ((await turn)["content"], (await removal).status_code) == ("Whole", 204)
    assert await states(router) == {}


async def test_a_misfit_is_refused_with_the_reason(router, fake, model_dir, tmp_path):
    other = family_checkpoint("llama3", tmp_path / "other", model_dir)
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["hello"], vocabulary["world"] = vocabulary["world"], vocabulary["hello"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    for engine, reason in [
        (FakeSGLang(other), "tokenizer"),
        (FakeSGLang(model_dir, original_logprobs=True), "temperature"),
    ]:
        async with engine:
            assert reason in refused(await add(router, engine), 400, "engine_misfit")["message"]
    refused(await add(router, engine), 400, "engine_unreachable")
    assert await states(router) == {fake.url: "healthy"}


async def test_the_engine_key_is_sent_and_never_shown(start_router, model_dir):
    async with FakeSGLang(model_dir, key="engine-secret") as engine:
        with pytest.raises(Unusable, match="key"):
            await start_router(engine=[engine.url])
        router = await start_router(engine=[engine.url], engine_key="engine-secret")
        await (await router.session()).chat(HI)
        assert "engine-secret" not in (await router.http.get("/engines")).text


@pytest.mark.parametrize("stream", [False, True])
async def test_a_push_in_mid_reply_gives_one_reply_with_a_version_for_each_token(router, session, fake, stream):
    gate = asyncio.Event()
    fake.replies.append(Reply("one two three four", gate=gate, gate_after=3))
    turn = asyncio.create_task(session.post(HI, stream=stream))
    await until(lambda: any(len(job.tokens) == 3 for job in fake.jobs.values()))
    assert ok(await push(router, 5))["failed"] == []
    gate.set()
    assert (await turn).is_success
    assert await trained_versions(session) == [0, 0, 0, 5, 5]


async def test_an_aborted_reply_is_continued_within_its_limit(router, session, fake):
    ok(await push(router, 4))
    fake.replies.append(Reply("one two three four five six", abort_after=3, next_version=5))
    choice = ok(await session.post(HI, max_tokens=5))["choices"][0]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("one two three four five", "length")
    assert await trained_versions(session) == [4, 4, 4, 5, 5]
    await router.restart()
    assert ok(await router.http.get("/weights")) == {"version": 5, "paused": False}


async def test_a_lower_version_is_refused_and_an_equal_one_is_allowed(router):
    ok(await push(router, 3))
    refused(await push(router, 2), 409, "version_outdated")
    refused(await router.http.post("/weights/resume", json={"version": 2}), 409)
    refused(await router.http.post("/weights/resume", json={"version": 4}), 409, "not_paused")
    refused(await push(router, "4"), 400)
    ok(await push(router, 3))
    assert ok(await router.http.get("/weights")) == {"version": 3, "paused": False}


async def test_a_checkpoint_that_no_engine_loads_changes_nothing(router, session):
    assert "missing" in refused(await push(router, 1, "/missing"), 400, "checkpoint_refused")["message"]
    assert ok(await router.http.get("/weights")) == {"version": 0, "paused": False}
    await session.chat(HI)


async def test_a_partly_failed_push_names_the_engine_and_keeps_traffic_from_it(router, fake, second):
    failing = ok(await add(router, second))["id"]
    second.load_error = "Out of memory"
    [failure] = ok(await push(router, 1))["failed"]
    assert failure["id"] == failing
    assert "Out of memory" in failure["error"]
    await asyncio.gather(*[(await router.session()).chat(HI) for _ in range(8)])
    assert (await states(router), second.requests) == ({fake.url: "healthy", second.url: "behind"}, [])


@pytest.mark.parametrize("version", [0, 2])
async def test_an_engine_back_on_its_launch_weights_catches_up_before_it_samples(router, session, fake, version):
    ok(await push(router, version))
    await router.restart()
    await fake.stop()
    await fake.start()
    await session.chat(HI)
    assert (set(await trained_versions(session)), fake.model_path) == ({version}, "/checkpoints/new")


async def test_a_catch_up_that_a_restart_cuts_short_is_made_again(router, session, fake, monkeypatch):
    async def load_and_hang(engine, *arguments):
        await load(engine, *arguments)
        await asyncio.Event().wait()

    ok(await push(router, 2))
    load = SGLangEngine.load
    with monkeypatch.context() as patch:
        patch.setattr(SGLangEngine, "load", load_and_hang)
        await fake.stop()
        await fake.start()
        await until(lambda: fake.version == 2)
        await router.stop()
    await router.start()
    await reach(router, {fake.url: "healthy"})
    await session.chat(HI)
    assert set(await trained_versions(session)) == {2}
    await until(lambda: router.service.pool.weights.held is None)


async def test_a_pause_outlasts_a_restart_and_agents_only_wait(router, session, fake):
    for _ in range(2):
        assert ok(await router.http.post("/weights/pause"))["paused"]
    await router.restart()
    assert ok(await router.http.get("/weights")) == {"version": 0, "paused": True}
    ok(await router.http.get("/health"))
    body = {"messages": HI, "stream": True}
    async with router.http.stream("POST", f"{session.path}/v1/chat/completions", json=body) as response:
        events = (line async for line in response.aiter_lines() if line)
        waiting = [json.loads((await anext(events))[6:])["choices"][0]["delta"] for _ in range(6)]
        assert (waiting[1:], fake.requests, await states(router)) == ([{}] * 5, [], {fake.url: "paused"})
        assert ok(await router.http.post("/weights/resume", json={"version": 1}))["failed"] == []
        assert [event async for event in events][-1] == "data: [DONE]"
    assert set(await trained_versions(session)) == {1}


async def test_with_no_usable_engine_a_turn_is_503_after_the_wait(start_router, fake):
    session = await (await start_router(engine_wait=0.1)).session()
    await fake.stop()
    response = await session.post(HI, stream=True)
    refused(response, 503)
    assert "retry-after" in response.headers


async def test_wrong_engine_data_is_tried_elsewhere(router, session, fake, second):
    ok(await add(router, second))
    await session.chat(HI)
    home, other = (fake, second) if fake.requests else (second, fake)
    home.replies.append(Reply(null_logprob=1))
    other.replies.append("From the other")
    assert (await session.chat(HI))["content"] == "From the other"


async def test_a_sessions_adapter_goes_to_the_engine(router, fake):
    await (await router.session(adapter="sql-expert")).chat(HI)
    assert fake.requests[0]["lora_path"] == "sql-expert"


@pytest.mark.parametrize(
    "message", ["Got LoRA adapter that has never been loaded: sql", "Sampling support exceeds the limit of 4096"]
)
async def test_a_400_that_is_the_engines_own_fault_is_an_outage(router, fake, second, message):
    def refuse(event):
        event["meta_info"]["finish_reason"] = {"type": "abort", "status_code": 400, "message": message}

    ok(await add(router, second))
    session = await router.session(adapter="sql")
    await session.chat(HI)
    home, other = (fake, second) if fake.requests else (second, fake)
    home.replies += [Reply(edit=refuse)] * 2
    other.replies += ["From the other", Reply(edit=refuse)]
    assert (await session.chat(HI))["content"] == "From the other"
    assert message in refused(await session.post(HI), 502)["message"]
    assert (await session.finish(reward=0))["state"] == "failed"


async def test_six_idle_seconds_break_neither_hop(start_router, fake):
    session = await (await start_router(health_interval=60)).session()
    body = json.dumps({"messages": HI}).encode()
    head = f"POST {session.path}/v1/chat/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n\r\n"
    reader, writer = await asyncio.open_connection("127.0.0.1", session.router.options["port"])
    for idle in (0, 6):
        await asyncio.sleep(idle)
        writer.write(head.encode() + body)
        assert (await reader.readuntil(b"}}}")).startswith(b"HTTP/1.1 200")
    writer.close()
    assert len(fake.requests) == 2


class TestCaptures:
    @pytest.fixture
    def model_dir(self, model_dir, tmp_path):
        folder = family_checkpoint("smollm2", tmp_path / "moe", model_dir)
        config = json.loads((folder / "config.json").read_text())
        config |= {"num_hidden_layers": 3, "num_experts_per_tok": 2, "index_topk": 4}
        (folder / "config.json").write_text(json.dumps(config | {"architectures": ["DeepseekV32ForCausalLM"]}))
        return folder

    @pytest.fixture
    async def fake(self, model_dir):
        async with FakeSGLang(model_dir, experts=(3, 2), indexer=(3, 4)) as fake:
            yield fake

    @pytest.fixture
    async def router(self, start_router):
        return await start_router(routed_experts=True, indexer_topk=True)

    async def test_rows_line_up_with_the_tokens_of_every_branch(self, router, session, fake):
        history = [*HI, await session.chat(HI)]
        fake.replies.append(Reply(abort_after=4))
        await session.chat([*history, user("Left")])
        ok(await session.post([*history, user("Right")], n=2))
        samples = await session.samples()
        tensors = safetensors.numpy.load((await router.http.get(f"{session.path}/samples")).content)
        for name, shape in [("routed_experts", (3, 2)), ("indexer_topk", (3, 4))]:
            for sample in samples:
                assert sample[name] == [*expected_rows(sample["tokens"], shape).tolist(), np.zeros(shape).tolist()]
            assert tensors[name].dtype == np.uint8
            assert tensors[name].tolist() == [row for sample in samples for row in sample[name]]
        first_turn = (await session.inspect())["turns"][0]
        assert fake.requests[-1]["routed_experts_start_len"] == first_turn["prompt_tokens"] + fake.reply_length - 1

    async def test_an_evaluation_session_records_none(self, router, fake):
        session = await router.session(evaluation=True)
        await session.chat(HI, return_routed_experts=True)
        assert not fake.requests[0].get("return_routed_experts")
        assert "routed_experts" not in (await session.samples())[0]

    async def test_a_data_folder_keeps_its_capture_flags(self, router, session):
        await session.chat(HI)
        router.options["indexer_topk"] = False
        with pytest.raises(Unusable, match="--indexer-topk"):
            await router.restart()


async def test_2000_slow_turns_are_2000_requests_at_the_engine(model_dir, fake, tmp_path):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    gate = asyncio.Event()
    fake.replies += [Reply("Done", gate=gate)] * 2000
    async with (
        RouterProcess("--model", model_dir, "--engine", fake.url, "--data-dir", tmp_path) as router,
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), raise_for_status=True) as agents,
    ):

        async def turn(member):
            async with agents.post(member["base_url"] + "/chat/completions", json={"messages": HI}) as response:
                return (await response.json())["choices"][0]["message"]["content"]

        groups = [ok(await router.http.post("/groups", json={"size": 250})) for _ in range(8)]
        turns = asyncio.gather(*(turn(member) for group in groups for member in group["sessions"]))
        await until(lambda: len(fake.jobs) == 2000, 60)
        gate.set()
        assert await turns == ["Done"] * 2000
