"""Making the engines that the options describe."""

import asyncio

import xxhash

from engines.protocol import Engine
from engines.sglang import SGLangEngine
from router.model import Model
from router.options import ServeOptions
from sessions.errors import Unusable

EMBEDDED = "embedded"


def engine_id(url: str) -> str:
    return xxhash.xxh3_64_hexdigest(url.encode())[:12]


def check_captures(options: ServeOptions, model: Model) -> None:
    if options.routed_experts and model.checkpoint.experts is None:
        raise Unusable(f"--routed-experts needs a mixture of experts, and {options.model} is a dense model.")
    if options.indexer_topk and (model.checkpoint.indexer is None or not options.engine):
        raise Unusable("--indexer-topk needs a model with a sparse-attention indexer, served by SGLang.")


def sglang_engine(url: str, options: ServeOptions, model: Model) -> Engine:
    return SGLangEngine(
        url,
        tokenizer=model.vocabulary.tokenizer,
        vocab_size=model.checkpoint.vocab_size,
        key=options.engine_key,
        experts=model.checkpoint.experts if options.routed_experts else None,
        indexer=model.checkpoint.indexer if options.indexer_topk else None,
    )


async def embedded_engine(options: ServeOptions, model: Model) -> Engine:
    # Only this import needs torch.
    from engines.embedded import EmbeddedEngine

    adapters = dict(pair.split("=", 1) for pair in options.adapter)
    return await asyncio.to_thread(
        EmbeddedEngine, model.checkpoint.path, model.vocabulary.tokenizer, device=options.device, adapters=adapters
    )
