"""A fake engine that writes down every token before it sends it, with the context and version that it was sampled in.

python -m benchmarks.witness MODEL_DIR PORT LOG REPLY_LENGTH
"""

import asyncio
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import uvloop
import xxhash

from tests.fake_sglang import FakeSGLang

_REPLY_SECONDS = 0.02


def fingerprints(context: Sequence[int], tokens: Sequence[int], versions: Sequence[int]) -> Iterator[int]:
    """One for each token, which stands for all the tokens up to it and for its version."""
    digest = xxhash.xxh64(np.asarray(context, "<i4").tobytes())
    for token, version in zip(tokens, versions, strict=True):
        digest.update(int(token).to_bytes(4, "little"))
        yield digest.intdigest() ^ int(version)


def read_logs(logs: Sequence[Path]) -> Counter[int]:
    """How often each fingerprint was sampled."""
    return Counter(np.concatenate([np.fromfile(log, "<u8") for log in logs]).tolist())


class Witness(FakeSGLang):
    diary: int

    def _event(self, job, finish):
        versions = [int(label) if label.isdigit() else 0 for label in job.labels]
        sampled = list(fingerprints(job.body["input_ids"], job.tokens, versions))
        os.write(self.diary, np.array(sampled[job.sent :], "<u8").tobytes())
        return super()._event(job, finish)

    def _cached(self, body):
        return 0


async def _serve(model: str, port: str, log: str, reply_length: str) -> None:
    engine = Witness(
        Path(model),
        port=int(port),
        context_length=8192,
        incremental=True,
        reply_length=int(reply_length),
        delay=_REPLY_SECONDS,
        seed=os.getpid(),
        record=False,
    )
    engine.diary = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
    async with engine:
        print(engine.url, flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(_serve(*sys.argv[1:]))
