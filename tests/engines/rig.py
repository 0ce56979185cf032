"""Requests, and a pool over fake engines."""

import asyncio
from contextlib import AsyncExitStack

import numpy as np

from engines.pieces import join
from engines.pool import Pool
from engines.protocol import Request
from engines.sglang import SGLangEngine
from tests.fake_sglang import FakeSGLang, assert_exact

PROMPT = [1, 4093, 198, 31530, 549]
EOS = 2


def ask(tokens=PROMPT, **fields):
    defaults = {"max_new_tokens": 50, "temperature": 0.7, "top_p": 1.0, "top_k": 20, "stop_tokens": (EOS,)}
    return Request(tokens=np.array(tokens, np.int32), **defaults | fields)


async def collect(pieces):
    return [piece async for piece in pieces]


def as_sample(request, reply):
    def padded(values, fill=0):
        return np.concatenate([np.full(len(request.tokens), fill), np.broadcast_to(values, len(reply.tokens))])

    return {
        "tokens": np.concatenate([request.tokens, reply.tokens]),
        "loss_mask": padded(1),
        "logprobs": padded(reply.logprobs),
        "temperatures": padded(request.temperature or 1.0, 1.0),
        "versions": padded(reply.versions, -1),
        "mask_sizes": padded(reply.mask_sizes if request.masks else 0),
        "mask_ids": reply.mask_ids if request.masks else [],
    }


async def until(condition, timeout=20):
    async with asyncio.timeout(timeout):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.003)


class Rig(AsyncExitStack):
    def __init__(self, model_dir):
        super().__init__()
        self.model_dir = model_dir

    async def fake(self, **options):
        return await self.enter_async_context(FakeSGLang(self.model_dir, **options))

    def engine(self, fake, **options):
        defaults = {"tokenizer": fake.tokenizer, "vocab_size": fake.vocab_size, "key": fake.key}
        engine = SGLangEngine(fake.url, **defaults | {"experts": fake.experts, "indexer": fake.indexer} | options)
        self.push_async_callback(engine.close)
        return engine

    async def pool(self, *fakes, remember=False, **options):
        """The engines get the IDs a, b, c and so on. With no health check due, a test sees only what it causes."""
        pool = Pool(tokenizer=fakes[0].tokenizer, vocab_size=fakes[0].vocab_size, **{"check_interval": 600} | options)
        for id, fake in zip("abcdefgh", fakes, strict=False):
            if remember:
                pool.remember(self.engine(fake), id=id)
            else:
                await pool.add(self.engine(fake), id=id)
        self.push_async_callback(pool.close)
        return pool


async def draw(pool, request=None, session="s", group=None):
    """One whole reply, which is checked against its context and against what a pool promises of its pieces."""
    request = request or ask()
    pieces = await collect(pool.generate(request, session=session, group=group))
    assert [piece.finish for piece in pieces[:-1]] == [None] * (len(pieces) - 1)
    assert pieces[-1].finish in ("stop", "length")
    assert request.stream or len(pieces) == 1
    reply = join(pieces)
    assert_exact(as_sample(request, reply))
    return reply


def states(pool):
    return [engine.state for engine in pool.describe()]
