"""The whole router on the embedded engine, with small random models."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from sessions.errors import Unusable
from tests.harness import Router, ok, refused, user
from tests.replay import replay
from tests.tiny_models import save_tiny_model


async def converse(session):
    """Two branches from one first turn."""
    history = [user("Hi"), await session.chat([user("Hi")], max_tokens=5)]
    for question in ("Left", "Right"):
        await session.chat([*history, user(question)], max_tokens=5)
    return await session.samples()


def gap(model, sample):
    return np.abs(replay(model, sample) - sample["logprobs"]).max()


async def test_routed_experts_are_those_of_a_plain_pass_over_the_sample(model_dir, tmp_path):
    folder = save_tiny_model(tmp_path / "moe", model_dir, kind="moe")
    async with Router(model=folder, data_dir=tmp_path / "data", routed_experts=True) as router:
        samples = await converse(await router.session(temperature=0.8, top_p=0.9))
    model = AutoModelForCausalLM.from_pretrained(folder)
    assert len(samples) == 2
    for sample in samples:
        with torch.inference_mode():
            layers = model.model(torch.tensor([sample["tokens"]]), output_router_logits=True).router_logits
        chosen = torch.stack([logits.topk(2).indices for logits in layers], 1)
        assert np.array_equal(np.array(sample["routed_experts"])[:-1, 1:], chosen[:-1])
        assert gap(model, sample) < 1e-3


async def test_a_groups_adapter_samples_its_sessions(model_dir, tmp_path):
    folder = save_tiny_model(tmp_path / "base", model_dir)
    config = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(folder), config).eval()
    adapted.save_pretrained(tmp_path / "lora")
    async with Router(model=folder, data_dir=tmp_path / "data", adapter=[f"sql={tmp_path / 'lora'}"]) as router:
        [member] = ok(await router.http.post("/groups", json={"size": 1, "adapter": "sql"}))["sessions"]
        ok(
            await router.http.post(
                member["base_url"] + "/chat/completions", json={"messages": [user("Hi")], "max_tokens": 8}
            )
        )
        [sample] = ok(await router.http.get(f"/sessions/{member['session_id']}/samples?format=json"))["samples"]
        unknown = await router.session(adapter="other")
        assert "other" in refused(await unknown.post([user("Hi")]), 400)["message"]
    assert gap(adapted.merge_and_unload(), sample) < 1e-3 < gap(AutoModelForCausalLM.from_pretrained(folder), sample)


@pytest.mark.parametrize("version", [0, 7])
async def test_after_a_restart_the_pushed_weights_are_loaded_again(model_dir, tmp_path, version):
    first, second = (save_tiny_model(tmp_path / str(seed), model_dir, seed=seed) for seed in (0, 1))
    async with Router(model=first, data_dir=tmp_path / "data") as router:
        ok(await router.http.put("/weights", json={"version": version, "model_path": str(second)}))
        await router.restart()
        sample, _ = await converse(await router.session())
    assert set(sample["versions"]) == {-1, version}
    assert gap(AutoModelForCausalLM.from_pretrained(second), sample) < 1e-3


async def test_a_dense_model_has_no_experts_to_record(model_dir, tmp_path):
    router = Router(model=model_dir, data_dir=tmp_path, routed_experts=True)
    with pytest.raises(Unusable, match="dense"):
        await router.start()
    await router.stop()
