"""What a trainer does with a sample: one plain forward pass. It shares no code with the router or its engines."""

import numpy as np
import torch


def replay(model, sample):
    """The logprob that `model` gives each token with loss 1, at its temperature and over its mask; 0 elsewhere."""
    tokens = np.array(sample["tokens"], dtype=np.int64)
    masks = np.split(np.array(sample["mask_ids"], dtype=np.int64), np.cumsum(sample["mask_sizes"])[:-1])
    with torch.inference_mode():
        logits = model(input_ids=torch.tensor(tokens[None], device=model.device), use_cache=False).logits[0]
    logprobs = np.zeros(len(tokens), dtype=np.float32)
    for i in np.flatnonzero(sample["loss_mask"]):
        assert i > 0, "the first token has no context, so it cannot have been sampled"
        scaled = logits[i - 1].double().cpu() / float(sample["temperatures"][i])
        support = scaled
        if len(masks[i]):
            assert tokens[i] in masks[i], f"token {i} is outside its mask"
            support = scaled[masks[i]]
        logprobs[i] = scaled[tokens[i]] - support.logsumexp(0)
    return logprobs
