"""Miles' session protocol. The layout is written out here as its decoder demands it."""

import asyncio
import json
from itertools import pairwise

import numpy as np
import pytest
import safetensors.numpy

from tests.fake_sglang import FakeSGLang, Reply, expected_rows
from tests.families import family_checkpoint
from tests.harness import ok, refused, until, user

HI = [user("Hi")]
# What Miles hands to an agent, which puts it in every chat request.
REQUEST_KWARGS = {
    "temperature": 0.8,
    "top_p": 1.0,
    "top_k": -1,
    "max_tokens": 64,
    "skip_special_tokens": False,
    "no_stop_trim": True,
    "spaces_between_special_tokens": False,
    "seed": 7,
}


async def collect(session, **body):
    response = await session.router.http.post(f"{session.path}/samples", json={"max_seq_len": None, **body})
    assert response.status_code == 200, response.text
    tensors = safetensors.numpy.load(response.content)
    meta = tensors.pop("_samples_meta")
    assert (meta.dtype, meta.ndim) == (np.uint8, 1)
    return tensors, json.loads(meta.tobytes())


async def two_turns(session, **body):
    await session.chat([*HI, await session.chat(HI, **body), user("Go on")], **body)
    return (await session.inspect())["turns"]


def empty(reason):
    return {}, {"samples": [], "session_metadata": {}, "empty_reason": reason}


async def test_a_session_is_created_run_read_and_deleted_as_miles_does_it(router, session, fake):
    fake.replies += ["Hello", "Done"]
    first, second = await two_turns(session, **REQUEST_KWARGS)
    [ours], start = await session.samples(), first["prompt_tokens"]
    tensors, meta = await collect(session)
    assert {name: (array.dtype.name, array.tolist()) for name, array in tensors.items()} == {
        "tokens.0": ("int64", ours["tokens"]),
        "loss_mask.0": ("uint8", ours["loss_mask"][start:]),
        "rollout_log_probs.0": ("float64", np.float32(ours["logprobs"][start:]).tolist()),
    }
    cached = meta["samples"][0]["prefix_cache_info"]["cached_tokens"]
    sample = {
        "response": "Hello<|im_end|>\n<|im_start|>user\nGo on<|im_end|>\n<|im_start|>assistant\nDone<|im_end|>",
        "response_length": len(ours["tokens"]) - start,
        "status": "completed",
        "weight_versions": ["0", "0"],
        "prefix_cache_info": {"cached_tokens": cached, "total_prompt_tokens": start + second["prompt_tokens"]},
        "spec_info": {},
        "metadata": {},
        "reward": None,
        "nulls": ["rollout_routed_experts", "rollout_indexer_topk"],
    }
    assert meta == {"samples": [sample], "session_metadata": {}, "empty_reason": None}
    assert start <= cached < second["prompt_tokens"]
    assert (await router.http.delete(session.path)).status_code == 204
    refused(await router.http.post(f"{session.path}/samples"), 404)


@pytest.mark.parametrize("limit", [None, 60])
async def test_masks_have_a_row_for_each_response_token(router, limit):
    session = await router.session(temperature=0.8, top_p=0.9, top_k=20)
    start = (await two_turns(session))[0]["prompt_tokens"]
    [ours] = await session.samples()
    tensors, _ = await collect(session, max_seq_len=limit)
    ids, offsets = tensors["rollout_sampling_mask.ids.0"], tensors["rollout_sampling_mask.offsets.0"]
    masks = np.split(ours["mask_ids"], np.cumsum(ours["mask_sizes"])[:-1])
    expected = [mask.tolist() or [token] for mask, token in zip(masks, ours["tokens"], strict=True)]
    assert (ids.dtype, offsets.dtype, offsets[-1]) == (np.int32, np.int64, len(ids))
    assert [ids[a:b].tolist() for a, b in pairwise(offsets)] == expected[start:limit]
    assert set(np.diff(offsets)) == {1, 4}


async def test_a_session_created_with_top_k_has_its_versions_as_spans(router, fake):
    session = await router.session(evaluation=False, temperature=1.0, top_p=1.0, top_k=-1)
    fake.replies.append(Reply(abort_after=4, next_version=1))
    first, second = await two_turns(session)
    one, two, length = first["prompt_tokens"], second["prompt_tokens"], fake.reply_length
    _, meta = await collect(session)
    assert meta["samples"][0]["weight_versions"] == [
        [
            {"version": "0", "abs_start": one, "abs_end": one + 4},
            {"version": "1", "abs_start": one + 4, "abs_end": one + first["completion_tokens"]},
        ],
        [{"version": "1", "abs_start": two, "abs_end": two + length}],
    ]


async def test_max_seq_len_cuts_at_the_last_sampled_token_within_it(session, fake):
    first, second = await two_turns(session)
    start, again, length = first["prompt_tokens"], second["prompt_tokens"], fake.reply_length
    for limit, end, status in [
        (again + length, again + length, "completed"),
        (again + 1, again + 1, "truncated"),
        (again, start + length, "truncated"),
        (start + 1, start + 1, "truncated"),
    ]:
        tensors, meta = await collect(session, max_seq_len=limit)
        [sample] = meta["samples"]
        assert (len(tensors["tokens.0"]), sample["status"]) == (end, status)
        assert len(tensors["loss_mask.0"]) == sample["response_length"] == end - start
    assert await collect(session, max_seq_len=start) == empty("all_truncated")


async def test_a_reply_that_ran_out_of_tokens_is_truncated(session):
    await session.chat(HI, max_tokens=2)
    assert (await collect(session))[1]["samples"][0]["status"] == "truncated"


async def test_branches_train_a_shared_reply_once_and_all_get_the_agents_reward(router, fake):
    session = await router.session(metadata={"task": 1, "note": "old"})
    history = [*HI, await session.chat(HI)]
    await session.chat([*history, user("Left")])
    await session.chat([*history, user("Right")])
    tensors, meta = await collect(session, metadata={"reward": 0.5, "note": "new"})
    assert [tensors[f"loss_mask.{i}"].sum() for i in (0, 1)] == [2 * fake.reply_length, fake.reply_length]
    metadata = {"task": 1, "note": "new", "reward": 0.5}
    assert [(sample["reward"], sample["metadata"]) for sample in meta["samples"]] == [(0.5, metadata)] * 2


async def test_a_finished_session_has_its_own_reward(session):
    await session.chat(HI)
    await session.finish(reward=0.25)
    assert (await collect(session))[1]["samples"][0]["reward"] == 0.25


async def test_a_session_with_no_turn_has_no_records(session):
    assert await collect(session) == empty("no_records")


@pytest.mark.parametrize("outage", ["engine", "restart", "reported"])
async def test_a_rollout_that_an_outage_may_have_cut_short_is_not_handed_over(router, session, fake, outage):
    history = [*HI, await session.chat(HI), user("On")]
    if outage == "engine":
        fake.replies.append(Reply(null_logprob=1))
        refused(await session.post(history), 502)
    else:
        await (router.restart() if outage == "restart" else session.finish(error="the sandbox died"))
    assert await collect(session, metadata={"reward": 0}) == empty("failed")


async def test_a_rollout_that_gave_up_during_a_pause_is_not_handed_over(router, session):
    history = [*HI, await session.chat(HI), user("On")]
    ok(await router.http.post("/weights/pause"))
    held = asyncio.create_task(session.post(history))
    await until(lambda: session.id in router.service.running)
    assert await collect(session) == empty("failed")
    await router.http.delete(session.path)
    await held


@pytest.mark.parametrize(
    ("second", "cause"), [({"top_k": 5}, "some have none"), ({"temperature": 0.5}, "temperatures")]
)
async def test_turns_that_miles_cannot_replay_together_are_refused_in_training_only(router, second, cause):
    training, evaluation = await router.session(), await router.session(evaluation=True)
    for session in (training, evaluation):
        await session.chat([*HI, await session.chat(HI), user("On")], **second)
    assert cause in refused(await router.http.post(f"{training.path}/samples"), 409, "not_replayable")["message"]
    assert len((await collect(evaluation))[1]["samples"]) == 1


@pytest.mark.parametrize("body", [{"max_seq_len": 0}, {"max_seq_len": "9"}, {"metadata": []}, {"limit": 9}])
async def test_a_bad_body_names_its_field(router, session, body):
    assert [refused(await router.http.post(f"{session.path}/samples", json=body), 400)["param"]] == list(body)


async def test_experts_and_indexer_rows_are_int32_for_all_tokens_but_the_last(start_router, model_dir, tmp_path):
    folder = family_checkpoint("smollm2", tmp_path / "moe", model_dir)
    sparse = {"architectures": ["DeepseekV32ForCausalLM"], "num_experts_per_tok": 2, "index_topk": 4}
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | sparse | {"num_hidden_layers": 3}))
    async with FakeSGLang(folder, experts=(3, 2), indexer=(3, 4)) as fake:
        router = await start_router(model=folder, engine=[fake.url], routed_experts=True, indexer_topk=True)
        session = await router.session()
        await two_turns(session)
        for limit in (None, 60):
            tensors, meta = await collect(session, max_seq_len=limit)
            assert meta["samples"][0]["nulls"] == []
            for name, shape in [("rollout_routed_experts.0", (3, 2)), ("rollout_indexer_topk.0", (3, 4))]:
                np.testing.assert_array_equal(tensors[name], expected_rows(tensors["tokens.0"], shape), strict=True)
