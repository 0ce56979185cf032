import anthropic
import openai
import pytest

from tests.families import family_checkpoint
from tests.router.dialects.wire import sdk


@pytest.fixture(scope="session")
def model_dir(model_dir, tmp_path_factory):
    """A template with reasoning and tools, for the fake engine and the router of these tests."""
    return family_checkpoint("qwen3", tmp_path_factory.mktemp("qwen3"), model_dir)


@pytest.fixture
async def openai_client(session):
    async with sdk(openai, session.base_url) as client:
        yield client


@pytest.fixture
async def anthropic_client(session):
    async with sdk(anthropic, session.base_url) as client:
        yield client
