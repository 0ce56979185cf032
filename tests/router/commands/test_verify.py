import re
import sys

import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.harness import ok, user
from tests.replay import replay
from tests.tiny_models import save_tiny_model
from tests.trainer import cut, new_group


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory, model_dir):
    return [save_tiny_model(tmp_path_factory.mktemp("tiny"), model_dir, seed=seed) for seed in (0, 1)]


@pytest.fixture
async def embedded(start_router, checkpoints):
    return await start_router(model=checkpoints[0], engine=[])


async def converse(session, **body):
    history = [user("Hi"), await session.chat([user("Hi")], max_tokens=20, **body)]
    for question in ("Left", "Right"):
        await session.chat([*history, user(question)], max_tokens=20, **body)
    return session


def failed(result):
    assert (result.status, result.err) == (1, "")
    assert "FAILED" in result.out
    return result.out


async def test_a_batch_passes_on_its_checkpoint_and_fails_on_another(embedded, checkpoints, command):
    group = await new_group(embedded, 2, temperature=1.3)
    for reward, session in enumerate(group.sessions):
        await (await converse(session, top_k=[-1, 30][reward])).finish(reward=reward)
    await cut(embedded, "step", 1, mask_truncated=False)
    text = (await command(embedded, "verify", checkpoints[0], "--batch", "step")).text
    assert "Version 0: 120 tokens" in text
    assert "PASSED" in text

    text = failed(await command(embedded, "verify", checkpoints[1], "--batch", "step"))
    samples = [sample for session in group.sessions for sample in await session.samples()]
    other = AutoModelForCausalLM.from_pretrained(checkpoints[1])
    gaps = [np.abs(replay(other, sample) - sample["logprobs"]) for sample in samples]
    worst = int(np.argmax([gap.max() for gap in gaps]))
    assert f"max gap {gaps[worst].max():.2e}, mean gap {sum(map(sum, gaps)) / 120:.2e}" in text
    assert f"sample {worst} (session {samples[worst]['session_id'][:12]}), position {gaps[worst].argmax()}," in text

    coarse = "verify", checkpoints[0], "--batch", "step", "--dtype", "bfloat16", "--device", "cpu"
    failed(await command(embedded, *coarse))
    assert "PASSED" in (await command(embedded, *coarse, "--tolerance", 2)).text


@pytest.mark.parametrize("kind", ["llama", "softcap", "sinks"])
async def test_a_sample_in_many_windows_agrees(start_router, model_dir, tmp_path, command, kind, monkeypatch):
    monkeypatch.setattr("router.commands.replay._WINDOW_ELEMENTS", 1)
    folder = save_tiny_model(tmp_path / kind, model_dir, kind=kind)
    router = await start_router(model=folder, engine=[])
    session = await converse(await router.session(top_p=0.99))
    assert "PASSED" in (await command(router, "verify", folder, "--session", session.id[:12])).text


async def test_each_version_is_judged_alone(embedded, checkpoints, command):
    session = await embedded.session()
    history = [user("Hi"), await session.chat([user("Hi")], max_tokens=4), user("On")]
    ok(await embedded.http.put("/weights", json={"version": 3, "model_path": str(checkpoints[1])}))
    await session.chat(history, max_tokens=6)
    verify = "verify", checkpoints[1], "--session", session.id

    text = failed(await command(embedded, *verify))
    assert re.findall(r"Version (\d): (\d) tokens", text) == [("0", "4"), ("3", "6")]
    assert "for version 0." in text
    assert "--version" in text
    assert "Not checked: 4 tokens of version 0" in (await command(embedded, *verify, "--version", 3)).text
    failed(await command(embedded, *verify, "--version", 0))
    refusal = (await command(embedded, *verify, "--version", 1)).refusal
    assert "nothing to check" in refusal
    assert "6 tokens of version 3" in refusal


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 0.7, "top_p": 0.8}])
async def test_an_evaluation_without_penalties_is_checked(embedded, checkpoints, command, sampling):
    session = await converse(await embedded.session(evaluation=True, **sampling))
    assert "60 tokens" in (await command(embedded, "verify", checkpoints[0], "--session", session.id)).text
    assert "grammar" in failed(await command(embedded, "verify", checkpoints[1], "--session", session.id))


async def test_what_cannot_be_checked_does_not_pass(router, checkpoints, command):
    for settings, body, cause in (
        ({}, None, "No token has been sampled"),
        ({"temperature": 0}, {}, "greedy"),
        ({"adapter": "sql"}, {}, "adapter sql"),
        ({"evaluation": True}, {"presence_penalty": 1}, "presence_penalty"),
    ):
        session = await router.session(**settings)
        if body is not None:
            await session.chat([user("Hi")], **body)
        refusal = (await command(router, "verify", checkpoints[0], "--session", session.id)).refusal
        assert "nothing to check" in refusal
        assert cause in refusal


async def test_a_broken_checkpoint_does_not_pass(router, session, command, model_dir, tmp_path, monkeypatch):
    await session.chat([user("Hi")])
    folder = save_tiny_model(tmp_path / "broken", model_dir)
    small = save_tiny_model(tmp_path / "small", model_dir, vocab_size=100)

    def verify(checkpoint, *more):
        return command(router, "verify", checkpoint, "--session", session.id, "--tolerance", 1000, *more)

    assert "Cannot load" in (await verify(tmp_path / "absent")).refusal
    assert "Cannot load" in (await verify(folder, "--device", "abacus")).refusal
    assert "another model's" in (await verify(small)).refusal
    short = save_tiny_model(tmp_path / "short", model_dir, kind="gpt2", max_position_embeddings=8)
    assert "cannot replay" in (await verify(short)).refusal
    weights = load_file(folder / "model.safetensors")
    save_file(weights | {"lm_head.weight": weights.pop("lm_head.weight") * np.nan}, folder / "model.safetensors")
    assert "max gap inf" in failed(await verify(folder))
    save_file({"model.norm.weight": weights["model.norm.weight"].clone()}, folder / "model.safetensors")
    assert "lacks" in (await verify(folder)).refusal
    assert "--session or --batch" in (await command(router, "verify", folder)).refusal
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "extra `local`" in (await verify(folder)).refusal
