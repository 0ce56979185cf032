import dataclasses
import json
import shutil
from functools import cache

import pytest

from sessions.prompts.checkpoint import read_checkpoint
from sessions.prompts.renderer import Renderer
from sessions.prompts.vocabulary import Vocabulary
from tests.families import family_checkpoint

MERGES = 1500


@pytest.fixture(scope="session")
def small_model(model_dir, tmp_path_factory):
    """The default model with only its first merges, so that a hundred tokenizers load quickly."""
    folder = tmp_path_factory.mktemp("small")
    for name in ("config.json", "generation_config.json", "tokenizer_config.json"):
        shutil.copyfile(model_dir / name, folder / name)
    file = json.loads((model_dir / "tokenizer.json").read_text(encoding="utf-8"))
    model = file["model"]
    size = len(model["vocab"]) - len(model["merges"]) + MERGES
    model["vocab"] = {text: token for text, token in model["vocab"].items() if token < size}
    model["merges"] = model["merges"][:MERGES]
    (folder / "tokenizer.json").write_text(json.dumps(file))
    return folder


@pytest.fixture
def folder(small_model, tmp_path):
    """A checkpoint that a test may edit."""
    return shutil.copytree(small_model, tmp_path / "model")


@pytest.fixture(scope="session")
def family(small_model, tmp_path_factory):
    """Gives the renderer of a trl template, or of another template on that one's tokenizer."""

    @cache
    def load(name, template=None):
        checkpoint = read_checkpoint(str(family_checkpoint(name, tmp_path_factory.mktemp(name), small_model)))
        checkpoint = dataclasses.replace(checkpoint, template=template or checkpoint.template)
        return Renderer(checkpoint, Vocabulary(checkpoint))

    return load
