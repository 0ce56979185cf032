"""The pool, filled with the engines that the options name."""

import asyncio

from engines.errors import EngineError
from engines.pool import Pool
from engines.protocol import Engine
from engines.sglang import SGLangEngine
from router.model import Model
from router.options import ServeOptions
from sessions.errors import Unusable


async def start_pool(options: ServeOptions, model: Model) -> Pool:
    tokenizer, checkpoint = model.vocabulary.tokenizer, model.checkpoint
    pool = Pool(tokenizer=tokenizer, vocab_size=checkpoint.vocab_size)
    engines: list[Engine] = [
        SGLangEngine(
            url,
            tokenizer=tokenizer,
            vocab_size=checkpoint.vocab_size,
            key=options.engine_key,
            experts=checkpoint.experts if options.routed_experts else None,
            indexer=checkpoint.indexer if options.indexer_topk else None,
        )
        for url in options.engine
    ]
    try:
        if not engines:
            from engines.embedded import EmbeddedEngine

            adapters = dict(pair.split("=", 1) for pair in options.adapter)
            engines.append(EmbeddedEngine(checkpoint.path, tokenizer, device=options.device, adapters=adapters))
        for index, engine in enumerate(engines):
            await pool.add(engine, id=str(index))
    except EngineError as error:
        await asyncio.gather(pool.close(), *(engine.close() for engine in engines))
        raise Unusable(str(error)) from error
    return pool
