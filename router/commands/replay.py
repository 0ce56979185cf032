"""A sample through a transformers model, a window at a time, so that only the model's cache grows with its length."""

from collections.abc import Iterator
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForCausalLM, Cache, PreTrainedConfig, PreTrainedModel
from transformers.utils import logging

from router.client import Batch, Sample, Tensors, token_logprobs
from router.client.link import describe
from router.commands.gaps import Flags
from sessions.errors import Unusable

_WINDOW_ELEMENTS = 2**25
"""Bounds a window's logits, and its attention scores in one layer."""
_SHORTEST_WINDOW = 16


def read_model(checkpoint: str, device: str | None, dtype: str) -> PreTrainedModel:
    """With plain attention, since the faster kinds leave out what some models do to their scores."""
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        loaded = AutoModelForCausalLM.from_pretrained(
            checkpoint,
            dtype=dtype,
            device_map=torch.device(device),
            attn_implementation="eager",
            trust_remote_code=False,
            output_loading_info=True,
        )
    except Exception as error:  # Libraries raise all kinds of error for a bad file or device.
        raise Unusable(f"Cannot load {checkpoint} on {device}. {describe(error)}") from None
    model, report = cast(tuple[PreTrainedModel, dict[str, set[str]]], loaded)
    if missing := report["missing_keys"]:
        raise Unusable(f"{checkpoint} lacks {len(missing)} of its tensors, such as {min(missing)}.")
    return model.requires_grad_(False)


def replay(
    model: PreTrainedModel, sample: Sample, chosen: Flags
) -> Iterator[tuple[NDArray[np.intp], NDArray[np.float32]]]:
    """The places of some of the chosen tokens and their logprobs, until all are done."""
    if not chosen.any():
        return
    config = model.config.get_text_config()
    if (highest := max(sample.tokens.max(), sample.mask_ids.max(initial=0))) >= config.vocab_size:
        raise Unusable(f"The checkpoint is another model's: it has {config.vocab_size} tokens, and no token {highest}.")
    last = int(np.flatnonzero(chosen)[-1])
    size = _window_size(config, last)
    cache: dict[str, Cache] = {}
    for start in range(0, last, size):
        # A window's last token is only predicted. The next window begins with it.
        part = slice(start, min(start + size, last) + 1)
        tensors = _window(sample, chosen, part, model.device)
        wanted = tensors.loss_mask[0]
        keep = 0 if wanted.any() else 1
        try:
            output = model(input_ids=tensors.input_ids[:, :-1], use_cache=True, logits_to_keep=keep, **cache)
        except (IndexError, RuntimeError) as error:  # Too few positions, or too little memory.
            raise Unusable(f"The checkpoint cannot replay {len(sample):,} tokens. {describe(error)}") from None
        # Its name differs between versions of transformers.
        cache = {name: value for name, value in output.items() if isinstance(value, Cache)}
        if not cache and part.stop <= last:
            raise Unusable(f"This model keeps no cache of keys and values, so only {size} tokens can be replayed.")
        if wanted.any():
            logprobs = token_logprobs(torch.nn.functional.pad(output.logits, (0, 0, 0, 1)), tensors)[0]
            yield start + np.flatnonzero(wanted.cpu().numpy()), logprobs[wanted].cpu().numpy()


def _window_size(config: PreTrainedConfig, length: int) -> int:
    heads: int = getattr(config, "num_attention_heads", 0)
    # In transformers, the layers of Mamba and Jamba do not carry their state into a window of several tokens.
    if not heads or hasattr(config, "mamba_dt_rank"):
        return length
    widest: int = max(config.vocab_size, heads * length)
    return max(_WINDOW_ELEMENTS // widest, _SHORTEST_WINDOW)


def _window(sample: Sample, chosen: Flags, part: slice, device: torch.device) -> Tensors:
    arrays = {name: array[part] for name, array in sample.arrays().items()}
    arrays["loss_mask"] = chosen[part].astype(np.uint8)
    arrays["loss_mask"][0] = 0
    arrays["mask_ids"] = sample.mask_ids[sample.mask_sizes[: part.start].sum() :][: arrays["mask_sizes"].sum()]
    offsets = np.array([0, len(arrays["tokens"])])
    return Batch(**arrays, offsets=offsets, infos=[sample.info], report=None).packed(device=device)
