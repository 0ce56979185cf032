"""A batch in the layouts of other trainers. What one of them would lose or misread is an error, never left out.

They all compute advantages themselves, so each gets rewards, and whole groups in the batch's order.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from router.client.batch import Batch, Tokenizer
from sessions.samples import CAPTURES, Info
from sessions.split import Split, misfit

Fields = dict[str, Any]
"""The keyword arguments of a trainer's own type."""


class Unconvertible(ValueError):
    def __init__(self, trainer: str, why: str) -> None:
        super().__init__(f"{trainer} cannot train on these samples: {why}.")


class _Row(NamedTuple):
    info: Info
    split: Split
    place: int
    group: int
    rollout: int
    """The place of its rollout's first sample."""


def to_miles(
    batch: Batch, tokenizer: Tokenizer, *, mask_type: Callable[..., object] | None = None, spans: bool = True
) -> list[list[Fields]]:
    """For `Sample.from_dict`. Masks need Miles' `RolloutSamplingMask` as `mask_type`."""
    if mask_type is None:
        _refuse_masks("Miles", batch, "pass its RolloutSamplingMask as mask_type")

    def convert(row: _Row) -> Fields:
        fields = _sample_fields(row, tokenizer) | {"rollout_indexer_topk": row.split.captured("indexer_topk")}
        if spans:
            fields["weight_versions"] = row.split.spans()
        if mask_type is not None and row.split.masked:
            import torch

            ids, offsets = map(torch.from_numpy, row.split.filled_masks())
            fields["rollout_sampling_mask"] = mask_type(ids=ids, offsets=offsets)
        return fields

    return [list(map(convert, group)) for group in _groups("Miles", batch, captures=CAPTURES, branches=True)]


def to_slime(batch: Batch, tokenizer: Tokenizer, *, group_size: int, rollout_top_p: float = 1) -> list[list[Fields]]:
    """For `Sample.from_dict`. slime replays masks only if its `rollout_top_p` is not 1."""
    if rollout_top_p == 1:
        _refuse_masks("slime", batch, "set its rollout_top_p below 1 and pass that")
    elif not len(batch.mask_ids):
        raise Unconvertible("slime", "its rollout_top_p needs masks, and they have none. Give the sessions that top_p")

    def convert(row: _Row) -> Fields:
        fields = _sample_fields(row, tokenizer)
        if row.split.masked:
            ids, offsets = row.split.masks()
            fields |= {"rollout_top_p_token_ids": ids.tolist(), "rollout_top_p_token_offsets": offsets.tolist()}
        return fields

    return [list(map(convert, group)) for group in _groups("slime", batch, group_size, captures=["routed_experts"])]


def to_verl(batch: Batch) -> list[list[Fields]]:
    """For `AgentLoopOutput`."""
    _refuse_masks("verl", batch)

    def convert(row: _Row) -> Fields:
        split, versions = row.split, row.split.trained("versions")
        return {
            "prompt_ids": split.prompt.tolist(),
            "response_ids": split.response("tokens").tolist(),
            "response_mask": split.response("loss_mask").tolist(),
            "response_logprobs": split.response("logprobs").tolist(),
            "routed_experts": split.captured("routed_experts"),
            "reward_score": row.info.reward,
            # verl counts each reply, and what stands before it.
            "num_turns": 2 * len(split.spans()),
            "metrics": {},
            "extra_fields": {"min_global_steps": int(versions.min()), "max_global_steps": int(versions.max())},
        }

    return [list(map(convert, group)) for group in _groups("verl", batch, captures=["routed_experts"])]


def to_open_instruct(batch: Batch, *, group_size: int, queries: Mapping[str, Sequence[int]]) -> list[Fields]:
    """For `GenerationResult`, one a group. `queries` are its dataset's prompt tokens, by `prompt_id`."""
    _refuse_masks("open-instruct", batch)

    def convert(group: list[_Row]) -> Fields:
        prompt_id = group[0].info.prompt_id
        if prompt_id is None or prompt_id not in queries:
            raise Unconvertible("open-instruct", f"queries has no entry for the prompt_id {prompt_id!r}")
        if not all(np.array_equal(row.split.prompt, queries[prompt_id]) for row in group):
            why = f"it would put its own tokens for {prompt_id!r} before replies that were sampled after others"
            raise Unconvertible("open-instruct", f"{why}. Use the same messages, tools and chat template in both")
        return {
            "prompt_id": prompt_id,
            "responses": _responses(group, "tokens"),
            "masks": _responses(group, "loss_mask"),
            "logprobs": _responses(group, "logprobs"),
            "finish_reasons": ["length" if row.info.truncated else "stop" for row in group],
            "reward_scores": [row.info.reward for row in group],
            "model_step": min(int(row.split.trained("versions").min()) for row in group),
        }

    return list(map(convert, _groups("open-instruct", batch, group_size)))


def to_trl(batch: Batch, *, group_size: int) -> Fields:
    """What a `rollout_func` returns. TRL hands `reward` on to its reward functions."""
    _refuse_masks("TRL", batch)
    rows = [row for group in _groups("TRL", batch, group_size) for row in group]
    return {
        "prompt_ids": [row.split.prompt.tolist() for row in rows],
        "completion_ids": _responses(rows, "tokens"),
        "logprobs": _responses(rows, "logprobs"),
        "env_mask": _responses(rows, "loss_mask"),
        "reward": [row.info.reward for row in rows],
    }


def _responses(rows: Sequence[_Row], name: str) -> list[list[Any]]:
    return [row.split.response(name).tolist() for row in rows]


def _sample_fields(row: _Row, tokenizer: Tokenizer) -> Fields:
    """What the `Sample` of Miles and that of slime share."""
    split, response = row.split, row.split.response("tokens").tolist()
    return {
        "index": row.place,
        "group_index": row.group,
        "rollout_id": row.rollout,
        "tokens": split.arrays["tokens"].tolist(),
        "response": tokenizer.decode(response, skip_special_tokens=False),
        "response_length": len(response),
        "loss_mask": split.response("loss_mask").tolist(),
        "rollout_log_probs": split.response("logprobs").tolist(),
        "rollout_routed_experts": split.captured("routed_experts"),
        "weight_versions": split.version_names(),
        "reward": row.info.reward,
        "status": "truncated" if row.info.truncated else "completed",
        "metadata": dict(row.info.metadata),
    }


def _refuse_masks(trainer: str, batch: Batch, way_out: str | None = None) -> None:
    if len(batch.mask_ids):
        raise Unconvertible(
            trainer,
            "their logprobs are over sampling masks, and it would compare them with logprobs over the whole "
            "vocabulary. Sample without top_p, top_k, min_p, temperature 0, forced tool calls and response formats"
            + (f", or {way_out}" if way_out else ""),
        )


def _groups(
    trainer: str, batch: Batch, size: int | None = None, *, captures: Sequence[str] = (), branches: bool = False
) -> list[list[_Row]]:
    groups: dict[str | None, list[_Row]] = {}
    rollouts: dict[str, int] = {}
    for place, sample in enumerate(batch):
        group = groups.setdefault(sample.info.group_id, [])
        number = group[0].group if group else len(groups) - 1
        split = Split(sample.arrays(), sample.prompt_length)
        group.append(_Row(sample.info, split, place, number, rollouts.setdefault(sample.info.session_id, place)))
    why = (
        _not_whole(batch, len(rollouts))
        or misfit([row.split for group in groups.values() for row in group])
        or _unused_capture(batch, captures)
        or (None if branches or len(rollouts) == len(batch) else _BRANCHED)
        or next((_other_size(group, size) for group in groups.values() if size not in (None, len(group))), None)
    )
    if why:
        raise Unconvertible(trainer, why)
    return list(groups.values())


_BRANCHED = (
    "a rollout has several samples, and it would count that reward several times. "
    "Each turn's branch_reason in GET /sessions/{id} says why the history branched"
)


def _not_whole(batch: Batch, rollouts: int) -> str | None:
    if any(info.padding for info in batch.infos) or batch.metrics.get("rollouts/trained", rollouts) != rollouts:
        return "they are part of a batch, and its baselines need whole groups. Convert the whole batch"
    if batch.metrics.get("rollouts/masked_truncated"):
        return "truncated rollouts were left out, and its baselines would miss them. Cut without mask_truncated"
    return None


def _unused_capture(batch: Batch, used: Sequence[str]) -> str | None:
    for name in CAPTURES:
        if name not in used and name in batch.arrays():
            return f"it cannot replay their {name}. Start the router without --{name.replace('_', '-')}"
    return None


def _other_size(group: Sequence[_Row], size: int | None) -> str:
    return (
        f"the group {group[0].info.group_id} has {len(group)} rollouts, and it takes every {size} in a row as a group. "
        "A rollout that fails leaves its group"
    )
