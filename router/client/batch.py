"""Samples as views of the router's answer. Whatever selects samples selects every field of them alike."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Literal, Protocol, Self, SupportsIndex, overload

import msgspec
import numpy as np
from numpy.typing import NDArray

from router.client.answers import BatchReport, Metrics
from sessions.samples import Info
from sessions.split import offsets_of
from sessions.turns import FinishReason

if TYPE_CHECKING:
    import torch

    from router.client.tensors import Tensors

Offsets = NDArray[np.int64]

_TYPES = {"I64": "<i8", "I32": "<i4", "F32": "<f4", "I16": "<i2", "U8": "u1"}


class Tokenizer(Protocol):
    """One of `tokenizers` or of `transformers`."""

    def decode(self, ids: list[int], /, *, skip_special_tokens: bool) -> object: ...


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Arrays:
    """Each has one row for each token, but for `mask_ids`, which has `mask_sizes[i]` for token i."""

    tokens: NDArray[np.int32]
    loss_mask: NDArray[np.uint8]
    logprobs: NDArray[np.float32]
    temperatures: NDArray[np.float32]
    versions: NDArray[np.int32]
    mask_sizes: NDArray[np.int32]
    mask_ids: NDArray[np.int32]
    routed_experts: np.ndarray | None = None
    indexer_topk: np.ndarray | None = None

    def arrays(self) -> dict[str, np.ndarray]:
        """Those that were recorded, by name."""
        return {name: array for name in _ARRAYS if (array := getattr(self, name)) is not None}


_ARRAYS = [field.name for field in fields(Arrays)]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Sample(Arrays):
    info: Info

    def __len__(self) -> int:
        return len(self.tokens)

    def __repr__(self) -> str:
        return f"<Sample of {len(self)} tokens, reward {self.info.reward}>"

    @property
    def prompt_length(self) -> int:
        """How many tokens stand before the first with loss."""
        return int(self.loss_mask.argmax()) if self.loss_mask.any() else len(self)

    def text(self, tokenizer: Tokenizer, *, prompt: bool = False, special_tokens: bool = False) -> str:
        """The response, which is all from the first token with loss on; with `prompt`, the whole sample."""
        tokens = self.tokens[0 if prompt else self.prompt_length :]
        return str(tokenizer.decode(tokens.tolist(), skip_special_tokens=not special_tokens))


class _Entry(msgspec.Struct):
    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Batch(Arrays):
    """Each array is all the samples end to end."""

    offsets: Offsets
    infos: list[Info]
    report: BatchReport | None = None
    """Of the whole batch that these samples came from. A session's samples have none."""

    @classmethod
    def decode(cls, data: bytes | bytearray | memoryview, report: BatchReport | None = None) -> Self:
        """View safetensors in place; that library's own reader copies every array."""
        view = memoryview(data)
        start = 8 + int.from_bytes(view[:8], "little")
        arrays = {
            name: np.frombuffer(view[start:][slice(*entry.data_offsets)], _TYPES[entry.dtype]).reshape(entry.shape)
            for name, entry in msgspec.json.decode(view[8:start], type=dict[str, _Entry]).items()
        }
        infos = msgspec.json.decode(arrays["info"].data, type=list[Info])
        known = {name: arrays[name] for name in _ARRAYS if name in arrays}
        return cls(**known, offsets=arrays["offsets"], infos=infos, report=report)

    def __len__(self) -> int:
        return len(self.infos)

    def __repr__(self) -> str:
        return f"<Batch of {len(self)} samples, {len(self.tokens)} tokens>"

    def __iter__(self) -> Iterator[Sample]:
        return map(self._sample, range(len(self)))

    @overload
    def __getitem__(self, index: slice | Sequence[int] | np.ndarray) -> "Batch": ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, index: SupportsIndex) -> Sample: ...
    def __getitem__(self, index: SupportsIndex | slice | Sequence[int] | np.ndarray) -> "Sample | Batch":
        """As numpy indexes. One sample, or a run of neighbours, is a view; any other choice is a copy."""
        chooser = index if isinstance(index, slice) else np.asarray(index)
        if isinstance(chooser, np.ndarray) and not chooser.size:
            chooser = slice(0)
        places = np.arange(len(self))[chooser]
        if places.ndim == 0:
            return self._sample(int(places))
        arrays = {name: _take(array, self._bounds(name), places) for name, array in self.arrays().items()}
        infos = [self.infos[place] for place in places.tolist()]
        return Batch(**arrays, offsets=offsets_of(self.lengths[places]), infos=infos, report=self.report)

    @property
    def lengths(self) -> Offsets:
        return np.diff(self.offsets)

    @property
    def rewards(self) -> NDArray[np.float64]:
        """NaN for a session that has none."""
        return np.array([info.reward for info in self.infos], np.float64)

    @property
    def advantages(self) -> NDArray[np.float64]:
        """NaN for samples that were read from a session, and not from a batch."""
        return np.array([info.advantage for info in self.infos], np.float64)

    @property
    def finish_reasons(self) -> list[FinishReason]:
        return [info.finish_reason for info in self.infos]

    @property
    def metrics(self) -> Metrics:
        return self.report.metrics if self.report else {}

    def texts(self, tokenizer: Tokenizer, *, prompt: bool = False, special_tokens: bool = False) -> list[str]:
        return [sample.text(tokenizer, prompt=prompt, special_tokens=special_tokens) for sample in self]

    def padded(
        self, pad_token: int = 0, *, side: Literal["left", "right"] = "right", device: "torch.device | str" = "cpu"
    ) -> "Tensors":
        """Tensors of [samples, longest]."""
        from router.client.tensors import padded

        return padded(self, pad_token, side, device)

    def packed(self, *, device: "torch.device | str" = "cpu") -> "Tensors":
        """Tensors of [1, tokens]."""
        from router.client.tensors import packed

        return packed(self, device)

    def _sample(self, place: int) -> Sample:
        arrays = {name: array[slice(*self._bounds(name)[place : place + 2])] for name, array in self.arrays().items()}
        return Sample(**arrays, info=self.infos[place])

    def _bounds(self, name: str) -> Offsets:
        return self._mask_offsets if name == "mask_ids" else self.offsets

    @cached_property
    def _mask_offsets(self) -> Offsets:
        # Sample by sample, since summing the whole array in int64 would copy it.
        sums = [self.mask_sizes[start:end].sum() for start, end in pairwise(self.offsets.tolist())]
        return offsets_of(np.array(sums, np.int64))


def _take(array: np.ndarray, bounds: Offsets, places: Offsets) -> np.ndarray:
    if not len(places):
        return array[:0]
    if (np.diff(places) == 1).all():
        return array[bounds[places[0]] : bounds[places[-1] + 1]]
    return np.concatenate([array[start:end] for start, end in zip(bounds[places], bounds[places + 1], strict=True)])
