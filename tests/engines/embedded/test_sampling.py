from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engines.embedded.sampling import draw, penalize
from engines.errors import Faulty
from tests.engines.embedded.replies import ask


def draw_from(logits, seed=0, **fields):
    return draw(np.array(logits, np.float32), ask([0], **fields), np.random.default_rng(seed))


@given(
    seed=st.integers(0, 10**6),
    spread=st.sampled_from([0.5, 3, 8]),
    temperature=st.sampled_from([0.5, 1, 2]),
    top_k=st.sampled_from([1, 2, 40, 2048, 4096]),
    top_p=st.sampled_from([0.01, 0.5, 0.9, 0.99, 1]),
    min_p=st.sampled_from([0, 1e-4, 0.05, 1]),
)
def test_the_mask_is_what_a_full_sort_gives(seed, spread, temperature, top_k, top_p, min_p):
    logits = np.random.default_rng(seed).permutation(np.linspace(0, 1, 3000, dtype=np.float32) ** 4 * 4 * spread)
    logits += np.random.default_rng(seed).random(3000, np.float32)
    p = np.exp(logits.astype(float) / temperature)
    p /= p.sum()
    ranked = np.sort(p)[::-1]
    inside = (np.arange(len(p)) < top_k) & (ranked >= ranked[0] * min_p)
    if top_p < 1:
        inside &= ranked.cumsum() - ranked <= top_p
    drawn = draw_from(logits, seed, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, masks=True)
    np.testing.assert_allclose(p[drawn.mask], ranked[inside], rtol=1e-4)
    assert drawn.token in drawn.mask
    assert drawn.logprob == pytest.approx(np.log(p[drawn.token] / ranked[inside].sum()), abs=1e-4)


def test_top_p_is_measured_before_top_k_renormalises():
    assert list(draw_from(np.log([0.1, 0.4, 0.3, 0.2]), top_k=2, top_p=0.5, masks=True).mask) == [1, 2]


@pytest.mark.parametrize(("top_k", "expected"), [(-1, [0.5, 0.3, 0.15, 0.05]), (2, [0.625, 0.375, 0, 0])])
def test_tokens_are_drawn_as_often_as_they_are_probable(top_k, expected):
    tokens, logits = [700, 3, 255, 999], np.full(1000, -np.inf)
    logits[tokens] = np.log([0.5, 0.3, 0.15, 0.05]) * 2
    counts = Counter(draw_from(logits, seed, temperature=2, top_k=top_k).token for seed in range(3000))
    assert counts.keys() <= set(tokens)
    assert [counts[token] / 3000 for token in tokens] == pytest.approx(expected, abs=0.025)


def test_without_masks_logprobs_are_over_the_vocabulary_before_any_filter():
    drawn = draw_from(np.log([0.1, 0.6, 0.3]) / 2, temperature=0.5, top_k=1, top_logprobs=2)
    assert (drawn.token, drawn.mask) == (1, None)
    assert drawn.logprob == pytest.approx(np.log(0.6))
    np.testing.assert_allclose(drawn.top_logprobs, [(1, np.log(0.6)), (2, np.log(0.3))], rtol=1e-5)


def test_a_greedy_token_is_its_own_mask_and_otherwise_has_its_logprob_at_temperature_one():
    masked = draw_from(np.log([0.3, 0.7]), temperature=1e-7, masks=True)
    assert (masked.token, list(masked.mask), masked.logprob) == (1, [1], 0)
    assert draw_from(np.log([0.3, 0.7]), temperature=0).logprob == pytest.approx(np.log(0.7))


def test_forbidden_tokens_are_in_no_mask_and_have_finite_top_logprobs():
    drawn = draw_from([-np.inf, 0, -np.inf], top_k=3, masks=True, top_logprobs=5)
    assert list(drawn.mask) == [1]
    assert [logprob for _, logprob in drawn.top_logprobs] == [0, *[np.finfo(np.float32).min] * 2]


def test_penalties_come_before_the_bias():
    logits = np.array([4, -1, 3, 3], np.float32)
    fields = {"frequency_penalty": 0.5, "presence_penalty": 1, "repetition_penalty": 2, "logit_bias": {0: 10, 3: -1}}
    penalize(logits, ask([2], **fields), Counter([0, 0, 1]))
    assert list(logits) == [11, -5, 3, 2]


@pytest.mark.parametrize("temperature", [1e-6, 1e300])
def test_extreme_settings_do_not_overflow(temperature):
    logits = np.array([1, 2, 3, -np.inf], np.float32)
    request = ask([0], temperature=temperature, repetition_penalty=1e-300, logit_bias={1: -1e300})
    penalize(logits, request, Counter([0]))
    assert np.isfinite(draw(logits, request, np.random.default_rng(0)).logprob)


@pytest.mark.parametrize("logits", [[0, np.nan], [0, np.inf], [-np.inf, -np.inf]])
def test_broken_logits_give_no_token(logits):
    with pytest.raises(Faulty):
        draw_from(logits)
