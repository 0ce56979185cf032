"""Real weights that change under a reply, and real engines that die under load."""

import asyncio
import copy
from contextlib import suppress

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.harness import Router, RouterProcess, ok, until, user
from tests.real.sglang_server import SGLangServer
from tests.replay import replay

# The default model runs on for hundreds of tokens after this, so a push lands in mid-reply.
ESSAY = [user("Write a long essay about the history of Rome, in ten paragraphs.")]


@pytest.fixture(scope="module")
def trained(reference_model, tmp_path_factory):
    """Other weights: their folder and their model."""
    model, folder = copy.deepcopy(reference_model), tmp_path_factory.mktemp("trained")
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.03 * parameter.std() * torch.randn(parameter.shape, generator=generator)
    model.save_pretrained(folder)
    return folder, AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


@pytest.fixture(scope="module")
def server():
    with SGLangServer("--incremental-streaming-output") as server:
        yield server


def assert_replays_under_its_versions(sample, models):
    versions, recorded = np.array(sample["versions"]), np.array(sample["logprobs"])
    assert set(versions) - {-1} <= set(models)
    gaps = {version: np.abs(replay(model, sample) - recorded) for version, model in models.items()}
    for version in set(versions) - {-1}:
        own, other = (gaps[each][versions == version].max() for each in (version, (set(models) - {version}).pop()))
        print(f"version {version}: {(versions == version).sum()} tokens, gap {own:.1e}; under the other {other:.1e}")
        assert own < 1e-3


async def states(router):
    return {engine["url"]: engine["state"] for engine in ok(await router.http.get("/engines"))["engines"]}


@pytest.mark.parametrize("engine", ["embedded", "sglang"])
async def test_weights_that_change_in_mid_reply_give_one_reply_that_replays(
    request, engine, reference_model, trained, tmp_path
):
    flags = ["--engine", request.getfixturevalue("server").url] if engine == "sglang" else []
    async with RouterProcess("--data-dir", tmp_path, *flags) as router:
        streamed, whole = [await router.session(temperature=0.3, top_k=20) for _ in range(2)]
        reply = asyncio.create_task(whole.chat(ESSAY, max_tokens=60))
        body = {"messages": ESSAY, "max_tokens": 60, "stream": True}
        async with router.http.stream("POST", f"{streamed.path}/v1/chat/completions", json=body) as response:
            events = (line async for line in response.aiter_lines() if line)
            for _ in range(8):
                await anext(events)
            assert not ok(await router.http.put("/weights", json={"version": 1, "model_path": str(trained[0])}))[
                "failed"
            ]
            assert [event async for event in events][-1] == "data: [DONE]"
        await reply
        for session in (streamed, whole):
            [sample] = await session.samples()
            assert set(sample["versions"]) == {-1, 0, 1}
            assert_replays_under_its_versions(sample, {0: reference_model, 1: trained[1]})
            assert np.abs(replay(reference_model, sample) - sample["logprobs"]).max() > 0.05


async def test_a_checkpoint_pushed_as_version_0_is_loaded_again_after_a_restart(weights_dir, trained, tmp_path):
    with SGLangServer() as server:
        async with Router(model=weights_dir, engine=[server.url], data_dir=tmp_path) as router:
            ok(await router.http.put("/weights", json={"version": 0, "model_path": str(trained[0])}))
            await asyncio.to_thread(server.restart)
            session = await router.session(top_k=20)
            await session.chat(ESSAY, max_tokens=12)
            [sample] = await session.samples()
    assert set(sample["versions"]) == {-1, 0}
    assert np.abs(replay(trained[1], sample) - sample["logprobs"]).max() < 1e-3


async def test_killing_one_of_two_engines_fails_no_turn_and_its_old_weights_get_no_traffic(
    server, weights_dir, reference_model, trained, tmp_path
):
    async def talk(session, stream):
        for turn in range(3):
            response = await session.post([user(f"Tell story {turn}.")], max_tokens=12, stream=stream)
            assert response.is_success
            assert not stream or response.text.endswith("data: [DONE]\n\n")

    async def load():
        sessions = [await router.session(top_k=20) for _ in range(6)]
        await asyncio.gather(*(talk(session, index % 2 == 1) for index, session in enumerate(sessions)))
        return [sample for session in sessions for sample in await session.samples()]

    def victims_load():
        return next(engine.load for engine in router.service.pool.describe() if engine.name == victim.url)

    with SGLangServer() as victim:
        async with Router(model=weights_dir, engine=[server.url, victim.url], data_dir=tmp_path) as router:
            # A pause and resume leaves no checkpoint path, so the engine that returns cannot catch up by itself.
            ok(await router.http.put("/weights", json={"version": 1, "model_path": str(trained[0])}))
            ok(await router.http.post("/weights/pause"))
            ok(await router.http.post("/weights/resume", json={"version": 2}))

            running = asyncio.create_task(load())
            await until(victims_load, 60)
            await asyncio.sleep(1)
            assert victims_load()
            victim.kill()
            samples = await running

            await asyncio.to_thread(victim.start)
            await until(lambda: "behind" in [engine.state for engine in router.service.pool.describe()], 120)
            running = asyncio.create_task(load())
            while not running.done():
                assert not victims_load()
                with suppress(TimeoutError):
                    await asyncio.wait_for(asyncio.shield(running), 0.02)
            samples += running.result()
            assert await states(router) == {server.url: "healthy", victim.url: "behind"}

            ok(await router.http.put("/weights", json={"version": 3, "model_path": str(trained[0])}))
            await until(lambda: {engine.state for engine in router.service.pool.describe()} == {"healthy"}, 60)

    assert len(samples) == 36
    for sample in samples:
        assert set(sample["versions"]) == {-1, 2}
        assert np.abs(replay(trained[1], sample) - sample["logprobs"]).max() < 1e-3
