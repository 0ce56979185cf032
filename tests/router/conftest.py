from contextlib import AsyncExitStack

import pytest

from tests.fake_sglang import FakeSGLang
from tests.harness import Router


@pytest.fixture
async def fake(model_dir):
    async with FakeSGLang(model_dir) as fake:
        yield fake


@pytest.fixture
async def start_router(model_dir, fake, tmp_path, database_url):
    """Starts a router on the fake engine. All the routers of a test share one store."""
    store = {"data_dir": tmp_path / "data", "database": database_url}
    if database_url:
        (tmp_path / "data").mkdir()
    async with AsyncExitStack() as stack:

        async def start(**options):
            options = {"model": model_dir, "engine": [fake.url], **store, **options}
            return await stack.enter_async_context(Router(**options))

        yield start


@pytest.fixture
def serve_flags(model_dir, fake, tmp_path, database_url):
    """Of a router that is a process of its own, on the same engine and store."""
    database = ["--database", database_url] if database_url else []
    return ["--model", model_dir, "--engine", fake.url, "--data-dir", tmp_path / "data", *database]


@pytest.fixture
async def router(start_router):
    return await start_router()


@pytest.fixture
async def session(router):
    return await router.session()
