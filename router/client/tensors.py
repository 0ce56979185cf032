"""A batch as torch tensors. Both layouts have the same fields, so one loss function serves both."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from router.client.batch import Batch


@dataclass(frozen=True, kw_only=True, eq=False)
class Tensors:
    """Unless it says otherwise, each is [rows, positions], and position i is about `input_ids[:, i]`."""

    input_ids: Tensor
    position_ids: Tensor
    attention_mask: Tensor | None
    """None when packed: transformers then keeps the samples apart by their `position_ids`."""
    loss_mask: Tensor
    logprobs: Tensor
    temperatures: Tensor
    versions: Tensor
    advantages: Tensor
    """Each sample's, at each of its tokens."""
    mask_sizes: Tensor
    mask_ids: Tensor
    """Flat: the masks end to end, row by row."""
    cu_seqlens: Tensor
    """[samples + 1]: where each sample begins when there is no padding."""
    routed_experts: Tensor | None = None
    indexer_topk: Tensor | None = None

    @property
    def inputs(self) -> dict[str, Tensor | bool | None]:
        """The arguments of a transformers model. With a cache, it would let packed samples see each other."""
        return {
            "input_ids": self.input_ids,
            "position_ids": self.position_ids,
            "attention_mask": self.attention_mask,
            "use_cache": False,
        }


def packed(batch: "Batch", device: torch.device | str) -> Tensors:
    return _tensors(batch, {name: column[None] for name, column in _columns(batch).items()}, device)


def padded(batch: "Batch", pad_token: int, side: Literal["left", "right"], device: torch.device | str) -> Tensors:
    if side not in ("left", "right"):
        raise ValueError(f"side must be 'left' or 'right', not {side!r}.")
    real = np.arange(batch.lengths.max(initial=0)) < batch.lengths[:, None]
    if side == "left":
        real = real[:, ::-1]
    fills = {"input_ids": pad_token, "temperatures": 1, "versions": -1}
    grids = {"attention_mask": real.astype(np.int64)}
    for name, column in _columns(batch).items():
        grids[name] = np.full(real.shape + column.shape[1:], fills.get(name, 0), column.dtype)
        grids[name][real] = column
    return _tensors(batch, grids, device)


def _columns(batch: "Batch") -> dict[str, np.ndarray]:
    columns = batch.arrays()
    del columns["mask_ids"]
    columns["input_ids"] = columns.pop("tokens").astype(np.int64)
    columns["loss_mask"] = batch.loss_mask.view(bool)
    columns["position_ids"] = np.arange(len(batch.tokens)) - batch.offsets[:-1].repeat(batch.lengths)
    columns["advantages"] = batch.advantages.astype(np.float32).repeat(batch.lengths)
    return columns


def _tensors(batch: "Batch", grids: dict[str, np.ndarray], device: torch.device | str) -> Tensors:
    arrays = grids | {"mask_ids": batch.mask_ids, "cu_seqlens": batch.offsets.astype(np.int32)}
    tensors = {name: torch.from_numpy(np.require(array, requirements="W")).to(device) for name, array in arrays.items()}
    return Tensors(attention_mask=tensors.pop("attention_mask", None), **tensors)
