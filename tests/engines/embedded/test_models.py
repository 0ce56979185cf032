import shutil

import pytest

from engines.embedded import EmbeddedEngine
from engines.errors import Misfit
from tests.engines.embedded.replies import answer_together, ask, assert_replays, prompt
from tests.tiny_models import save_tiny_model


@pytest.mark.parametrize("kind", ["llama", "moe", "sliding", "softcap", "sinks", "latent", "gpt2"])
async def test_a_batch_of_uneven_requests_replays(start, checkpoint, kind):
    requests = [
        ask(prompt(1), temperature=0.7),
        ask(prompt(20), max_new_tokens=3),
        ask(prompt(25), max_new_tokens=45, temperature=1.3, top_p=0.9, top_k=2048, masks=True),
        ask(prompt(70), temperature=0, masks=True, stream=True),
    ]
    for request, reply in zip(requests, await answer_together(start(checkpoint(kind)), requests), strict=True):
        assert (len(reply.tokens), reply.finish) == (request.max_new_tokens, "length")
        assert_replays(checkpoint(kind), request, reply)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"kind": "convolution"}, "it has conv layers"),
        ({"model_type": "bloom"}, "does not use transformers' attention interface"),
        ({"model_type": "bert"}, "would not replay"),
        ({"vocab_size": 100}, "the tokenizer has 49152 tokens"),
    ],
)
def test_a_model_that_cannot_be_served_exactly_is_refused(checkpoint, tokenizer, options, reason):
    with pytest.raises(Misfit, match=reason):
        EmbeddedEngine(checkpoint(**options), tokenizer)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
@pytest.mark.parametrize("damage", [lambda file: file.unlink(), lambda file: file.write_text("{")])
def test_a_folder_that_will_not_load_gives_one_line(checkpoint, tokenizer, tmp_path, name, damage):
    folder = shutil.copytree(checkpoint(), tmp_path / "model")
    damage(folder / name)
    with pytest.raises(Misfit, match=r"\Aembedded: cannot serve .*model: .+\Z"):
        EmbeddedEngine(folder, tokenizer)


def test_an_unknown_device_gives_one_line(checkpoint, tokenizer):
    with pytest.raises(Misfit, match=r"\A.*abacus.*\Z"):
        EmbeddedEngine(checkpoint(), tokenizer, device="abacus")


async def test_the_context_ends_where_longrope_would_change_earlier_positions(start, model_dir, tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    options = {"model_type": "phi3", "rope_parameters": rope, "original_max_position_embeddings": 32}
    folder = save_tiny_model(tmp_path, model_dir, **options)
    request = ask(prompt(20), max_new_tokens=50)
    [reply] = await answer_together(start(folder), [request])
    assert len(reply.tokens) == 12
    assert_replays(folder, request, reply)
