import asyncio
import json
import shutil

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from engines.errors import Misfit, Rejected
from engines.protocol import Status
from tests.engines.embedded.replies import answer, answer_together, ask, assert_replays, gaps, join, prompt, reference


async def answer_across_an_update(engine, request, folder):
    stream = engine.generate(request)
    pieces = [await anext(stream)]
    await engine.pause()
    await engine.load(str(folder), 5)
    await engine.resume()
    reply = join(pieces + [piece async for piece in stream])
    assert set(reply.versions) == {0, 5}
    return reply


def edited(source, target, edit=lambda weights: None, **settings):
    shutil.copytree(source, target)
    weights = load_file(source / "model.safetensors")
    edit(weights)
    save_file(weights, target / "model.safetensors")
    (target / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | settings))
    return target


async def test_each_token_replays_under_the_weights_that_its_version_names(engine, checkpoint):
    request = ask(prompt(10), max_new_tokens=300, stream=True)
    reply = await answer_across_an_update(engine, request, checkpoint(seed=1))
    for version, folder in [(0, checkpoint()), (5, checkpoint(seed=1))]:
        gap = gaps(reference(folder), request, reply)
        assert gap[reply.versions == version].max() < 1e-3 < gap[reply.versions != version].max()


async def test_requests_wait_through_a_pause_and_no_cache_outlives_a_label(engine):
    await answer(engine, ask(prompt(10)))
    await engine.pause()
    await engine.pause()
    waiting = asyncio.create_task(answer(engine, ask(prompt(10))))
    assert await asyncio.wait([waiting], timeout=0.1) == (set(), {waiting})
    await engine.label(3)
    assert await engine.status() == Status(version=3, paused=True)
    await engine.resume()
    reply = await waiting
    assert (set(reply.versions), reply.cached_tokens) == ({3}, 0)
    assert await engine.status() == Status(version=3, paused=False)


async def test_a_bad_checkpoint_leaves_the_weights_and_the_version(engine, checkpoint, tmp_path):
    other, head = checkpoint(seed=1), "lm_head.weight"
    cut = edited(other, tmp_path / "cut")
    (cut / "model.safetensors").write_bytes((other / "model.safetensors").read_bytes()[:-100])
    cases = [
        (tmp_path / "absent", "not a folder"),
        (cut, "cannot load"),
        (checkpoint("moe"), "the served model's is"),
        (checkpoint(intermediate_size=32), "intermediate_size is 32"),
        (edited(other, tmp_path / "norm", rms_norm_eps=0.1), "rms_norm_eps is 0.1"),
        (edited(other, tmp_path / "short", lambda weights: weights.pop(head)), "lacks 1 of its tensors"),
        (edited(other, tmp_path / "shape", lambda weights: weights.update({head: torch.ones(3)})), "shape"),
        (edited(other, tmp_path / "nan", lambda weights: weights[head][9].fill_(torch.nan)), "NaN"),
    ]
    await engine.pause()
    for folder, cause in cases:
        with pytest.raises(Rejected, match=cause):
            await engine.load(str(folder), 1)
    assert await engine.status() == Status(version=0, paused=True, labelled=False)
    await engine.resume()
    assert_replays(checkpoint(), ask(prompt(5)), await answer(engine, ask(prompt(5))))


async def test_settings_that_trainers_change_are_accepted(engine, checkpoint, tmp_path):
    folder = edited(checkpoint(seed=1), tmp_path / "new", use_cache=False, pad_token_id=0, trainer_note="step 4")
    await engine.pause()
    await engine.load(str(folder), 1)
    await engine.resume()
    assert_replays(checkpoint(seed=1), ask(prompt(5)), await answer(engine, ask(prompt(5))))


async def test_overwriting_the_checkpoint_file_does_not_change_the_served_weights(start, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(), tmp_path / "model")
    engine = start(folder)
    with (folder / "model.safetensors").open("r+b") as file:
        file.write((checkpoint(seed=1) / "model.safetensors").read_bytes())
    assert_replays(checkpoint(), ask(prompt(5)), await answer(engine, ask(prompt(5))))


def routing(folder, request, reply):
    """From the router logits of one plain pass. The first layer is dense, and the last token is never computed."""
    tokens = torch.tensor([[*request.tokens, *reply.tokens[:-1]]])
    with torch.inference_mode():
        layers = reference(folder).model(tokens, output_router_logits=True).router_logits
    chosen = torch.stack([logits.topk(2).indices for logits in layers], 1).numpy()
    return np.pad(chosen, [(0, 0), (1, 0), (0, 0)])[request.experts_from :]


async def test_experts_line_up_with_positions_in_a_batch_and_from_the_prefix_cache(start, checkpoint):
    engine = start(checkpoint("moe"))
    requests = [ask(prompt(20)), *(ask(prompt(20), experts_from=n) for n in (0, 7, 20)), ask([5], experts_from=0)]
    replies = await answer_together(engine, requests)
    assert (replies[0].experts, replies[1].cached_tokens, replies[2].experts.shape) == (None, 19, (20, 3, 2))
    for request, reply in zip(requests[1:], replies[1:], strict=True):
        np.testing.assert_array_equal(reply.experts, routing(checkpoint("moe"), request, reply))
    with pytest.raises(Rejected, match="outside the prompt"):
        await answer(engine, ask([5], experts_from=2))


async def test_experts_across_an_update_are_those_of_the_new_weights(start, checkpoint):
    request = ask(prompt(10), max_new_tokens=200, stream=True, experts_from=3, temperature=0)
    reply = await answer_across_an_update(start(checkpoint("moe")), request, checkpoint("moe", seed=1))
    np.testing.assert_array_equal(reply.experts, routing(checkpoint("moe", seed=1), request, reply))


def save_adapter(base, folder, targets):
    config = LoraConfig(r=4, target_modules=targets, init_lora_weights=False, lora_dropout=0.5)
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(folder)
    return str(folder)


async def test_adapters_share_the_engine_but_not_a_cache_and_outlive_an_update(start, checkpoint, tmp_path):
    adapters = {
        "math.v1": save_adapter(checkpoint(), tmp_path / "math", ["q_proj", "v_proj"]),
        "code": save_adapter(checkpoint(), tmp_path / "code", ["v_proj", "down_proj"]),
    }
    engine = start(checkpoint(), adapters=adapters)
    requests = [ask(prompt(20), adapter=name) for name in (None, *adapters)]
    for base in (checkpoint(), checkpoint(seed=1)):
        await engine.pause()
        await engine.load(str(base), 1)
        for request, reply in zip(requests, await answer_together(engine, requests), strict=True):
            model = AutoModelForCausalLM.from_pretrained(base)
            if request.adapter:
                assert gaps(model, request, reply).max() > 1e-2
                model = PeftModel.from_pretrained(model, adapters[request.adapter])
            assert gaps(model, request, reply).max() < 1e-3
            assert reply.cached_tokens == 0


async def test_an_adapter_that_is_absent_or_made_for_another_model_is_refused(start, checkpoint, tmp_path):
    with pytest.raises(Misfit, match="no adapter_config"):
        start(checkpoint(), adapters={"a": str(tmp_path)})
    for layers in (1, 3):
        folder = save_adapter(checkpoint(num_hidden_layers=layers), tmp_path / str(layers), ["q_proj"])
        with pytest.raises(Misfit, match="does not fit the model"):
            start(checkpoint(), adapters={"a": folder})
