import pytest

from tests.real.sglang_server import SGLangServer


@pytest.fixture(scope="session")
def sglang_url():
    """One real server for every test that leaves its weights alone."""
    with SGLangServer() as server:
        yield server.url


@pytest.fixture(scope="session")
def weights_dir():
    from router.options import DEFAULT_MODEL
    from sessions.prompts.checkpoint import read_checkpoint

    return read_checkpoint(DEFAULT_MODEL, weights=True).path


@pytest.fixture(scope="session")
def reference_model(weights_dir):
    """The default model in plain transformers, for recomputing logprobs."""
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(weights_dir, dtype=torch.float32).eval()
