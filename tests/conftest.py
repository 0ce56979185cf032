from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from hypothesis import settings

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def model_dir():
    """The default model's tokenizer, template and config. Its weights are not needed."""
    return Path(snapshot_download(MODEL, allow_patterns=["*.json"], ignore_patterns=["*/*"]))
