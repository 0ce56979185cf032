from itertools import pairwise

import numpy as np
import pytest
from msgspec.structs import replace

from router.client import Batch
from router.client.answers import BatchReport
from router.client.converters import Unconvertible, to_miles, to_open_instruct, to_slime, to_trl, to_verl
from sessions.samples import Info
from tests.harness import user

# A prompt of two tokens, a reply that an update crossed, two tokens of a tool's, and a second reply.
TOKENS = [10, 11, 20, 21, 30, 31, 40]
LOSS = [0, 0, 1, 1, 0, 0, 1]
LOGPROBS = [0, 0, -0.5, -1.5, 0, 0, -2.5]
MASKS = {"mask_sizes": [0, 0, 2, 1, 0, 0, 3], "mask_ids": [20, 7, 21, 8, 40, 9]}
ROWS = np.arange(7 * 3 * 2, dtype=np.uint8).reshape(7, 3, 2)
TYPES = {"loss_mask": np.uint8, "logprobs": np.float32, "temperatures": np.float32}


class Digits:
    def decode(self, ids, *, skip_special_tokens):
        assert not skip_special_tokens
        return " ".join(map(str, ids))


def sample(session, group="a", **changes):
    arrays = {
        "tokens": TOKENS,
        "loss_mask": LOSS,
        "logprobs": LOGPROBS,
        "temperatures": [1] * 7,
        "versions": [-1, -1, 3, 4, -1, -1, 4],
        "mask_sizes": [0] * 7,
        "mask_ids": [],
    }
    info = Info(
        session_id=f"s{session}",
        group_id=group,
        prompt_id=f"prompt {group}",
        reward=session / 4,
        advantage=9.0,
        truncated=session == 1,
        finish_reason="tool_calls",
        metadata={"session": session},
    )
    return info, arrays | changes


def batch_of(*samples, metrics=None):
    arrays = {
        name: np.concatenate([np.asarray(each[name], TYPES.get(name, np.int32)) for _, each in samples])
        for name in samples[0][1]
    }
    report = metrics and BatchReport("step", "default", 4, False, metrics, [], [], [])
    return Batch(**arrays, offsets=7 * np.arange(len(samples) + 1), infos=[info for info, _ in samples], report=report)


def two_groups(**changes):
    return batch_of(*(sample(session, group, **changes) for session, group in enumerate("aabb")))


QUERIES = {"prompt a": [10, 11], "prompt b": [10, 11]}
CONVERTERS = {
    "Miles": lambda batch: to_miles(batch, Digits()),
    "slime": lambda batch: to_slime(batch, Digits(), group_size=2),
    "verl": to_verl,
    "open-instruct": lambda batch: to_open_instruct(batch, group_size=2, queries=QUERIES),
    "TRL": lambda batch: to_trl(batch, group_size=2),
}
SHARED = {
    "index": 1,
    "group_index": 0,
    "rollout_id": 1,
    "tokens": TOKENS,
    "response": "20 21 30 31 40",
    "response_length": 5,
    "loss_mask": LOSS[2:],
    "rollout_log_probs": LOGPROBS[2:],
    "rollout_routed_experts": None,
    "weight_versions": ["3", "4", "4"],
    "reward": 0.25,
    "status": "truncated",
    "metadata": {"session": 1},
}


def test_miles_gets_groups_of_samples_with_versions_as_spans_or_names():
    groups = to_miles(two_groups(), Digits())
    spans = [
        [{"version": "3", "abs_start": 2, "abs_end": 3}, {"version": "4", "abs_start": 3, "abs_end": 4}],
        [{"version": "4", "abs_start": 6, "abs_end": 7}],
    ]
    assert groups[0][1] == SHARED | {"rollout_indexer_topk": None, "weight_versions": spans}
    assert [[(each["group_index"], each["index"]) for each in group] for group in groups] == [
        [(0, 0), (0, 1)],
        [(1, 2), (1, 3)],
    ]
    assert to_miles(two_groups(), Digits(), spans=False)[0][1]["weight_versions"] == ["3", "4", "4"]


def test_miles_gives_the_samples_of_one_rollout_one_id():
    [group] = to_miles(batch_of(sample(0), sample(0), sample(1)), Digits())
    assert [(each["index"], each["rollout_id"]) for each in group] == [(0, 0), (1, 0), (2, 2)]


def test_a_tool_tokens_mask_is_itself_for_miles_and_empty_for_slime():
    mask = to_miles(two_groups(**MASKS), Digits(), mask_type=dict)[1][1]["rollout_sampling_mask"]
    assert (mask["ids"].tolist(), mask["offsets"].tolist()) == ([20, 7, 21, 30, 31, 8, 40, 9], [0, 2, 3, 4, 5, 8])
    assert (str(mask["ids"].dtype), str(mask["offsets"].dtype)) == ("torch.int32", "torch.int64")
    assert to_slime(two_groups(**MASKS), Digits(), group_size=2, rollout_top_p=0.9)[0][1] == SHARED | {
        "rollout_top_p_token_ids": MASKS["mask_ids"],
        "rollout_top_p_token_offsets": [0, 2, 3, 3, 3, 6],
    }


def test_slime_with_top_p_needs_masks():
    with pytest.raises(Unconvertible, match="they have none"):
        to_slime(two_groups(), Digits(), group_size=2, rollout_top_p=0.9)


def test_verl_gets_the_output_of_an_agent_loop():
    assert to_verl(two_groups())[0][1] == {
        "prompt_ids": [10, 11],
        "response_ids": TOKENS[2:],
        "response_mask": LOSS[2:],
        "response_logprobs": LOGPROBS[2:],
        "routed_experts": None,
        "reward_score": 0.25,
        "num_turns": 4,
        "metrics": {},
        "extra_fields": {"min_global_steps": 3, "max_global_steps": 4},
    }


def test_open_instruct_gets_a_result_for_each_group():
    first, second = CONVERTERS["open-instruct"](two_groups())
    assert first == {
        "prompt_id": "prompt a",
        "responses": [TOKENS[2:]] * 2,
        "masks": [LOSS[2:]] * 2,
        "logprobs": [LOGPROBS[2:]] * 2,
        "finish_reasons": ["stop", "length"],
        "reward_scores": [0, 0.25],
        "model_step": 3,
    }
    assert second["reward_scores"] == [0.5, 0.75]


@pytest.mark.parametrize(("queries", "cause"), [({}, "no entry"), (QUERIES | {"prompt b": [10]}, "its own tokens")])
def test_open_instructs_own_prompt_must_be_the_one_that_was_sampled_from(queries, cause):
    with pytest.raises(Unconvertible, match=cause):
        to_open_instruct(two_groups(), group_size=2, queries=queries)


def test_trl_gets_columns():
    assert to_trl(two_groups(), group_size=2) == {
        "prompt_ids": [[10, 11]] * 4,
        "completion_ids": [TOKENS[2:]] * 4,
        "logprobs": [LOGPROBS[2:]] * 4,
        "env_mask": [LOSS[2:]] * 4,
        "reward": [0, 0.25, 0.5, 0.75],
    }


@pytest.mark.parametrize(
    ("trainer", "name", "field"),
    [
        ("Miles", "routed_experts", "rollout_routed_experts"),
        ("Miles", "indexer_topk", "rollout_indexer_topk"),
        ("slime", "routed_experts", "rollout_routed_experts"),
        ("verl", "routed_experts", "routed_experts"),
    ],
)
def test_captured_rows_come_without_the_padding_row(trainer, name, field):
    rows = CONVERTERS[trainer](two_groups(**{name: ROWS}))[1][0][field]
    np.testing.assert_array_equal(rows, ROWS[:-1].astype(np.int32), strict=True)


PADDING = replace(sample(0)[0], padding=True), sample(0, loss_mask=[0] * 7)[1]
LOSSES = [
    ("over sampling masks", two_groups(**MASKS), CONVERTERS),
    ("several temperatures", batch_of(sample(0), sample(1, temperatures=[0.5] * 7)), CONVERTERS),
    ("part of a batch", batch_of(sample(0), PADDING), CONVERTERS),
    ("part of a batch", batch_of(sample(0), sample(1), metrics={"rollouts/trained": 4}), CONVERTERS),
    ("mask_truncated", batch_of(sample(0), sample(1), metrics={"rollouts/masked_truncated": 1}), CONVERTERS),
    ("several samples", batch_of(sample(0), sample(0)), ["slime", "verl", "open-instruct", "TRL"]),
    ("a has 3 rollouts", batch_of(*map(sample, range(3)), sample(3, "b")), ["slime", "open-instruct", "TRL"]),
    ("--routed-experts", two_groups(routed_experts=ROWS), ["open-instruct", "TRL"]),
    ("--indexer-topk", two_groups(indexer_topk=ROWS), ["slime", "verl", "open-instruct", "TRL"]),
]


@pytest.mark.parametrize("trainer", CONVERTERS)
@pytest.mark.parametrize(("cause", "batch", "losers"), LOSSES, ids=[cause for cause, _, _ in LOSSES])
def test_what_a_trainer_would_lose_is_an_error_that_says_why(trainer, cause, batch, losers):
    if trainer not in losers:
        assert CONVERTERS[trainer](batch)
        return
    with pytest.raises(Unconvertible, match=f"^{trainer} cannot .*{cause}"):
        CONVERTERS[trainer](batch)


def test_masks_on_only_some_replies_are_refused_even_where_masks_replay():
    with pytest.raises(Unconvertible, match="some have none"):
        to_miles(batch_of(sample(0, **MASKS), sample(1)), Digits(), mask_type=dict)


def test_a_greedy_token_replays_at_any_temperature():
    batch = two_groups(**MASKS, temperatures=[1, 1, 0.5, 1, 1, 1, 0.5])
    assert len(to_miles(batch, Digits(), mask_type=dict)) == 2


async def test_a_routers_batch_converts_with_every_token_inside_its_mask(client, fake):
    for _ in range(2):
        for reward, session in enumerate((await client.create_group(2, top_k=3)).sessions):
            reply = (await session.chat([user("Hi")]))["choices"][0]["message"]
            await session.chat([user("Hi"), reply, user("Go on")])
            await session.finish(reward)
    batch = await client.batch("step", 2)
    groups = to_miles(batch, fake.tokenizer, mask_type=dict)
    assert [[each["reward"] for each in group] for group in groups] == [[0, 1], [0, 1]]
    for ours, theirs in zip(batch, [*groups[0], *groups[1]], strict=True):
        mask, response = theirs["rollout_sampling_mask"], ours.tokens[-theirs["response_length"] :]
        rows = [mask["ids"][a:b].tolist() for a, b in pairwise(mask["offsets"])]
        assert all(token in row for token, row in zip(response, rows, strict=True))
        assert [len(row) for row in rows] == [3 if loss else 1 for loss in theirs["loss_mask"]]
    with pytest.raises(Unconvertible, match="part of a batch"):
        to_miles(batch[1:], fake.tokenizer, mask_type=dict)
