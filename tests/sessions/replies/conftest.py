from functools import cache

import pytest

from sessions.prompts.checkpoint import read_checkpoint
from sessions.prompts.renderer import Renderer
from sessions.prompts.vocabulary import Vocabulary
from sessions.replies.formats import choose_format
from tests.families import family_checkpoint
from tests.sessions.replies.models import FORMAT_OF, Model


@pytest.fixture(scope="session")
def load(tmp_path_factory, model_dir):
    @cache
    def load(name):
        checkpoint = read_checkpoint(str(family_checkpoint(name, tmp_path_factory.mktemp(name), model_dir)))
        vocabulary = Vocabulary(checkpoint)
        renderer = Renderer(checkpoint, vocabulary)
        return Model(checkpoint, vocabulary, renderer, choose_format(checkpoint, renderer))

    yield load
    load.cache_clear()


@pytest.fixture(scope="session", params=FORMAT_OF)
def model(request, load):
    return load(request.param)
