from functools import cache

import pytest
from tokenizers import Tokenizer

from engines.embedded import EmbeddedEngine
from tests.tiny_models import save_tiny_model


@pytest.fixture(scope="session")
def tokenizer(model_dir):
    return Tokenizer.from_file(str(model_dir / "tokenizer.json"))


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory, model_dir):
    """Returns the folder of a tiny model, which tests share and must not change."""

    @cache
    def save(kind="llama", **options):
        return save_tiny_model(tmp_path_factory.mktemp(kind), model_dir, kind=kind, **options)

    return save


@pytest.fixture
async def start(tokenizer):
    engines = []

    def start(folder, **options):
        engines.append(EmbeddedEngine(folder, tokenizer, **options))
        return engines[-1]

    yield start
    for engine in engines:
        await engine.close()


@pytest.fixture
def engine(start, checkpoint):
    return start(checkpoint())
