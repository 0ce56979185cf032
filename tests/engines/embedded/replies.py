"""Asking the embedded engine, and holding its answers to the replay oracle."""

import asyncio
from functools import cache

import numpy as np
from transformers import AutoModelForCausalLM

from engines.protocol import Piece, Request
from tests.replay import replay

EOS = 2


@cache
def reference(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype="float32", attn_implementation="eager")


def prompt(length, seed=0):
    return np.random.default_rng([seed, length]).integers(20, 49000, length, dtype=np.int32)


def ask(tokens, **fields):
    """A request. Its reply has the full length, unless the bias against EOS is replaced."""
    defaults = {"max_new_tokens": 8, "temperature": 1.0, "top_p": 1.0, "top_k": -1, "logit_bias": {EOS: -100.0}}
    return Request(tokens=np.array(tokens, np.int32), **defaults | fields)


def join(pieces):
    assert [piece.finish is not None for piece in pieces] == [False] * (len(pieces) - 1) + [True]
    last = pieces[-1]
    arrays = {
        name: np.concatenate([getattr(piece, name) for piece in pieces])
        for name in ("tokens", "logprobs", "versions", "mask_sizes", "mask_ids")
        if getattr(last, name) is not None
    }
    return Piece(**arrays, experts=last.experts, cached_tokens=last.cached_tokens, finish=last.finish)


async def answer(engine, request):
    return join([piece async for piece in engine.generate(request)])


async def answer_together(engine, requests):
    """All the requests reach the engine before its next step."""
    await engine.pause()
    tasks = [asyncio.create_task(answer(engine, request)) for request in requests]
    await asyncio.sleep(0)
    await engine.resume()
    return await asyncio.gather(*tasks)


def gaps(model, request, reply):
    """How far each reported logprob is from the oracle's."""
    before, sampled = len(request.tokens), len(reply.tokens)
    sample = {
        "tokens": [*request.tokens, *reply.tokens],
        "loss_mask": [0] * before + [1] * sampled,
        "temperatures": [request.temperature or 1] * (before + sampled),
        "mask_sizes": [0] * before + (list(reply.mask_sizes) if request.masks else [0] * sampled),
        "mask_ids": reply.mask_ids if request.masks else [],
    }
    return np.abs(replay(model, sample)[before:] - reply.logprobs)


def assert_replays(folder, request, reply):
    assert gaps(reference(folder), request, reply).max() < 1e-3
