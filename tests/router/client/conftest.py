import pytest

from router.client import AsyncClient


@pytest.fixture
async def client(router):
    async with AsyncClient(router.url, patience=20) as client:
        yield client
