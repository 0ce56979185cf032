import dataclasses

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, LlamaConfig

from router.client import Batch, logprobs, token_logprobs
from sessions.samples import Info
from tests.replay import replay

VOCABULARY = 50
LAYOUTS = {"right": Batch.padded, "left": lambda batch: batch.padded(7, side="left"), "packed": Batch.packed}


def random_batch(seed, lengths=(9, 23, 2, 14), share=0.6):
    """Tokens with no loss, no mask, or a mask of one to six IDs, at several temperatures."""
    random, total = np.random.default_rng(seed), sum(lengths)
    offsets, loss = np.cumsum([0, *lengths]), random.random(total) < share
    loss[offsets[:-1]] = False
    sizes = random.integers(1, 7, total) * (random.random(total) < 0.5) * loss
    masks = [random.permutation(VOCABULARY)[:size] for size in sizes]
    ids = {"session_id": "", "group_id": None, "prompt_id": None, "truncated": False, "finish_reason": "stop"}
    return Batch(
        tokens=np.int32([random.choice(mask if len(mask) else VOCABULARY) for mask in masks]),
        loss_mask=np.uint8(loss),
        logprobs=np.float32(-random.random(total) * loss),
        temperatures=np.float32(np.where(loss, random.choice([0.5, 1, 1.3], total), 1)),
        versions=np.int32(np.where(loss, 3, -1)),
        mask_sizes=np.int32(sizes),
        mask_ids=np.int32(np.concatenate(masks)),
        routed_experts=random.integers(0, 8, (total, 2, 3), np.uint8),
        offsets=offsets,
        infos=[Info(**ids, reward=1, advantage=place - 1, metadata={}) for place in range(len(lengths))],
    )


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=VOCABULARY, initializer_range=0.3, **sizes)).eval()


@pytest.fixture(params=LAYOUTS)
def layout(request):
    return LAYOUTS[request.param]


def real(tensors, tensor):
    return tensor[0] if tensors.attention_mask is None else tensor[tensors.attention_mask.bool()]


def test_tensors_hold_every_array(layout):
    batch = random_batch(0)[[3, 0, 1]]
    tensors = layout(batch)
    for name, array in batch.arrays().items():
        tensor = getattr(tensors, "input_ids" if name == "tokens" else name)
        assert np.array_equal(tensor if name == "mask_ids" else real(tensors, tensor), array), name
    assert real(tensors, tensors.advantages).tolist() == [2] * 14 + [-1] * 9 + [0] * 23
    assert real(tensors, tensors.position_ids).tolist() == [*range(14), *range(9), *range(23)]
    assert tensors.cu_seqlens.tolist() == [0, 14, 23, 46]
    assert tensors.loss_mask.sum() == batch.loss_mask.sum()


@pytest.mark.parametrize("seed", range(3))
def test_logprobs_are_those_of_a_plain_replay(model, layout, seed, monkeypatch):
    monkeypatch.setattr(logprobs, "_CHUNK_ELEMENTS", 3 * VOCABULARY)
    batch = random_batch(seed)
    tensors = layout(batch)
    found = token_logprobs(model(**tensors.inputs).logits, tensors).detach()
    expected = np.concatenate([replay(model, sample.arrays()) for sample in batch])
    np.testing.assert_allclose(real(tensors, found), expected, atol=2e-5)
    assert not found[~tensors.loss_mask].any()


def test_the_gradient_is_right(layout):
    tensors = layout(random_batch(1, lengths=(7, 10)))
    logits = torch.randn(*tensors.input_ids.shape, VOCABULARY, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda logits: token_logprobs(logits, tensors), logits)


def test_half_precision_logits_are_summed_in_float32():
    tensors = random_batch(2).packed()
    logits = (10 * torch.randn(1, 48, VOCABULARY)).bfloat16().requires_grad_()
    found = token_logprobs(logits, tensors)
    found.sum().backward()
    assert torch.equal(found, token_logprobs(logits.float(), tensors))
    assert logits.grad.dtype == torch.bfloat16


def test_a_narrowed_loss_mask_keeps_each_token_with_its_own_mask():
    tensors = random_batch(3).padded()
    logits, kept = torch.randn(4, 23, VOCABULARY), tensors.loss_mask & (torch.arange(23) % 2 == 0)
    found = token_logprobs(logits, dataclasses.replace(tensors, loss_mask=kept))
    torch.testing.assert_close(found, token_logprobs(logits, tensors) * kept)


def test_a_share_of_padding_alone_still_reaches_every_weight(model):
    tensors = random_batch(0, share=0).padded()
    loss = token_logprobs(model(**tensors.inputs).logits, tensors).sum()
    assert not any(gradient.any() for gradient in torch.autograd.grad(loss, list(model.parameters())))


def test_positions_with_no_loss_are_not_copied():
    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.data_ptr() != logits.data_ptr():
                sizes.append(result.numel())
            return result

    sizes, tensors = [], random_batch(0, lengths=(100, 100), share=0.1).padded()
    logits = torch.randn(2, 100, VOCABULARY, requires_grad=True)
    with Sizes():
        token_logprobs(logits, tensors)
    assert max(sizes) <= tensors.loss_mask.sum() * VOCABULARY


def test_shifted_logits_are_refused():
    with pytest.raises(ValueError, match="unshifted"):
        token_logprobs(torch.zeros(1, 47, VOCABULARY), random_batch(0).packed())
