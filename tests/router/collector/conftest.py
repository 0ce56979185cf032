import pytest

from router.client import AsyncClient
from router.collector import feeder, source


@pytest.fixture(autouse=True)
def brisk(monkeypatch):
    monkeypatch.setattr(feeder, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(feeder, "_FIRST_BACKOFF", 0.001)
    monkeypatch.setattr(source, "_PATIENCE", 0)


@pytest.fixture
async def client(router):
    async with AsyncClient(router.url, patience=20) as client:
        yield client
