import os
from pathlib import Path

import pytest
import uvloop
from huggingface_hub import snapshot_download
from hypothesis import settings

from tests.servers import Postgres

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_asyncio_loop_factories():
    """The router's own loop. The standard one leaks a connection that it accepts just before the port closes."""
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture(scope="session")
def model_dir():
    """The default model's tokenizer, template and config. Its weights are not needed."""
    return Path(snapshot_download(MODEL, allow_patterns=["*.json"], ignore_patterns=["*/*"]))


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def database_url(request):
    """None, for SQLite. With TEST_DATABASE=postgresql, the URL of an empty database on a real server."""
    on_postgres = {"sqlite": False, "postgresql": True}[os.environ.get("TEST_DATABASE", "sqlite")]
    return request.getfixturevalue("postgres").new_database() if on_postgres else None


@pytest.fixture
def sqlite_only(database_url):
    if database_url:
        pytest.skip("It is about SQLite's files")
