import asyncio
from pathlib import Path

import pytest

from router.client import Client, Conflict, Invalid, PartialUpdate
from router.client.answers import Weights
from tests.fake_sglang import FakeSGLang


@pytest.fixture
async def second(client, model_dir):
    async with FakeSGLang(model_dir) as second:
        await client.add_engine(second.url)
        yield second


async def test_a_transfer_is_bracketed(client):
    async with client.paused(3):
        assert await client.weights() == Weights(0, paused=True)
    assert await client.weights() == Weights(3, paused=False)


async def test_half_written_weights_are_not_resumed(router):
    def train():
        with Client(router.url) as client:
            with pytest.raises(OSError, match="stay paused"), client.paused(1):
                raise OSError("the transfer broke")
            assert client.weights() == Weights(0, paused=True)
            client.push_weights(Path("whole"), 1)
            assert client.weights() == Weights(1, paused=False)

    await asyncio.to_thread(train)


async def test_an_old_version_is_refused_before_anything_is_paused(client):
    await client.push_weights("new", 2)
    with pytest.raises(Conflict, match="lower"):
        await client.paused(1).__aenter__()
    assert await client.weights() == Weights(2, paused=False)


async def test_a_push_that_fails_on_some_engines_is_not_silent(client, second, caplog):
    second.load_error = "out of memory"
    with pytest.raises(PartialUpdate, match=r"1 of 2 engines failed.*out of memory") as caught:
        await client.push_weights("new", 1)
    assert (caught.value.update.version, len(caught.value.update.engines)) == (1, 1)
    assert (await client.push_weights("new", 2, allow_partial=True)).failed
    assert any(record.name.startswith("router.client") and "1 of 2" in record.message for record in caplog.records)


async def test_a_push_that_fails_everywhere_is_refused(client):
    with pytest.raises(Invalid, match="No engine loaded"):
        await client.push_weights("missing", 1, allow_partial=True)


async def test_engines_are_listed_and_removed(client, fake, second):
    engines = {engine.url: engine.id for engine in await client.engines()}
    await client.remove_engine(engines[fake.url])
    assert [engine.url for engine in await client.engines()] == [second.url]
