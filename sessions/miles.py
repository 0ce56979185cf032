"""Samples as Miles' session server sends them. Its decoder refuses any other type, and any tensor it does not know."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import msgspec
import numpy as np
import safetensors.numpy

from sessions.messages import JsonObject
from sessions.prompts.vocabulary import Vocabulary
from sessions.samples import CAPTURES
from sessions.split import Split

EmptyReason = Literal["no_records", "all_truncated", "failed"]


@dataclass(frozen=True, slots=True)
class Branch:
    split: Split
    truncated: bool
    prompt_tokens: int
    """Summed over its turns, as is `cached_tokens`."""
    cached_tokens: int

    def within(self, limit: int | None) -> Self | None:
        if limit is None or len(self.split.arrays["tokens"]) <= limit:
            return self
        split = self.split.cut(limit)
        return None if split is None else replace(self, split=split, truncated=True)


def encode_empty(reason: EmptyReason) -> bytes:
    """Miles marks such a rollout as aborted."""
    return _save({}, [], reason)


def encode(
    branches: Sequence[Branch], vocabulary: Vocabulary, *, reward: object, metadata: JsonObject, spans: bool
) -> bytes:
    tensors: dict[str, np.ndarray] = {}
    samples = []
    for index, branch in enumerate(branches):
        split, arrays = branch.split, _tensors(branch.split)
        tensors |= {f"{name}.{index}": array for name, array in arrays.items() if array is not None}
        samples.append(
            {
                "response": vocabulary.decode(split.response("tokens")),
                "response_length": len(split.response("tokens")),
                "status": "truncated" if branch.truncated else "completed",
                "weight_versions": split.spans() if spans else split.version_names(),
                "prefix_cache_info": {
                    "cached_tokens": branch.cached_tokens,
                    "total_prompt_tokens": branch.prompt_tokens,
                },
                "spec_info": {},
                "metadata": metadata,
                "reward": reward,
                "nulls": [name for name, array in arrays.items() if array is None],
            }
        )
    return _save(tensors, samples, None)


def _tensors(split: Split) -> dict[str, np.ndarray | None]:
    tensors: dict[str, np.ndarray | None] = {
        "tokens": split.arrays["tokens"].astype(np.int64),
        "loss_mask": split.response("loss_mask"),
        "rollout_log_probs": split.response("logprobs").astype(np.float64),
        **{f"rollout_{name}": split.captured(name) for name in CAPTURES},
    }
    # Absent masks are not named among the nulls: a decoder from before masks would refuse the name.
    if split.masked:
        tensors["rollout_sampling_mask.ids"], tensors["rollout_sampling_mask.offsets"] = split.filled_masks()
    return tensors


def _save(tensors: dict[str, np.ndarray], samples: Sequence[object], empty_reason: EmptyReason | None) -> bytes:
    meta = msgspec.json.encode({"samples": samples, "session_metadata": {}, "empty_reason": empty_reason})
    return safetensors.numpy.save(tensors | {"_samples_meta": np.frombuffer(meta, np.uint8)})
