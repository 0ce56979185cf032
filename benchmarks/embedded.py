"""The embedded engine's speed, beside a running SGLang server's on the same requests.

    OMP_NUM_THREADS=1 python -m benchmarks.embedded MODEL_DIR [--sglang URL --pid PID]

Give both the same thread count. The engines take turns, each round has prompts that neither has cached, and replies
have a fixed length because the EOS token is biased away.
"""

import argparse
import asyncio
import inspect
import json
import statistics
import time
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import aiohttp
import numpy as np
import psutil
from tokenizers import Tokenizer

from engines.embedded import EmbeddedEngine
from engines.protocol import Ints, Request


@dataclass(frozen=True)
class Workload:
    prompts: int
    siblings: int
    prompt_tokens: int
    reply_tokens: int
    masks: bool = False


WORKLOADS = {
    "single": Workload(prompts=1, siblings=1, prompt_tokens=200, reply_tokens=64),
    "eight": Workload(prompts=8, siblings=1, prompt_tokens=200, reply_tokens=64),
    "eight-masks": Workload(prompts=8, siblings=1, prompt_tokens=200, reply_tokens=64, masks=True),
    "groups": Workload(prompts=8, siblings=8, prompt_tokens=60, reply_tokens=16),
}


@dataclass(frozen=True)
class Contender:
    name: str
    processes: list[psutil.Process]
    sample: Callable[[Request], Awaitable[int]]
    """Returns the length of the reply."""

    def cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self.processes)


def make_requests(workload: Workload, text: Ints, eos: int, random: np.random.Generator) -> list[Request]:
    salt = uuid.uuid4().hex
    return [
        Request(
            tokens=text[start : start + workload.prompt_tokens],
            max_new_tokens=workload.reply_tokens,
            temperature=1.0,
            top_p=0.95 if workload.masks else 1.0,
            top_k=2048 if workload.masks else -1,
            masks=workload.masks,
            logit_bias={eos: -100.0},
            cache_salt=salt,
        )
        for start in random.integers(len(text) - workload.prompt_tokens, size=workload.prompts)
        for _ in range(workload.siblings)
    ]


async def sample_embedded(engine: EmbeddedEngine, request: Request) -> int:
    return sum([len(piece.tokens) async for piece in engine.generate(request)])


async def sample_sglang(client: aiohttp.ClientSession, request: Request) -> int:
    names = ("max_new_tokens", "temperature", "top_p", "top_k", "logit_bias")
    body = {
        "input_ids": request.tokens.tolist(),
        "sampling_params": {name: getattr(request, name) for name in names},
        "return_sampling_mask" if request.masks else "return_logprob": True,
        "cache_salt": request.cache_salt,
    }
    async with client.post("/generate", json=body, raise_for_status=True) as response:
        return len((await response.json())["output_ids"])


async def measure(contender: Contender, requests: list[Request]) -> tuple[float, float]:
    """Sampled tokens for each second of wall time, and for each second of CPU time."""
    wall, cpu = time.perf_counter(), contender.cpu_seconds()
    tokens = sum(await asyncio.gather(*map(contender.sample, requests)))
    wall, cpu = time.perf_counter() - wall, contender.cpu_seconds() - cpu
    if tokens != sum(request.max_new_tokens for request in requests):
        raise SystemExit(f"{contender.name} ended a reply early, so the work is not comparable")
    return tokens / wall, tokens / cpu


async def compare(contenders: list[Contender], name: str, rounds: list[list[Request]]) -> None:
    results = [[await measure(contender, requests) for contender in contenders] for requests in rounds]
    for contender, runs in zip(contenders, zip(*results, strict=True), strict=True):
        wall, cpu = map(statistics.median, zip(*runs, strict=True))
        print(f"{name:12} {contender.name:9} {wall:7.1f} tokens/s {cpu:7.1f} tokens/CPU-s", flush=True)


async def main(arguments: argparse.Namespace) -> None:
    tokenizer = Tokenizer.from_file(str(arguments.model / "tokenizer.json"))
    text = np.array(tokenizer.encode(inspect.getsource(argparse)).ids, np.int32)
    eos = json.loads((arguments.model / "config.json").read_text())["eos_token_id"]
    random = np.random.default_rng(arguments.seed)
    engine = EmbeddedEngine(arguments.model, tokenizer, device="cpu")
    async with aiohttp.ClientSession(arguments.sglang) as client:
        contenders = [Contender("embedded", [psutil.Process()], partial(sample_embedded, engine))]
        if arguments.sglang:
            server = psutil.Process(arguments.pid)
            processes = [server, *server.children(recursive=True)]
            contenders.append(Contender("sglang", processes, partial(sample_sglang, client)))
        for contender in contenders:
            await measure(contender, make_requests(Workload(2, 1, 32, 8, masks=True), text, eos, random))
        for name in arguments.workloads:
            rounds = [make_requests(WORKLOADS[name], text, eos, random) for _ in range(arguments.rounds)]
            await compare(contenders, name, rounds)
    await engine.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="the checkpoint folder that SGLang serves")
    parser.add_argument("--sglang", metavar="URL")
    parser.add_argument("--pid", type=int, help="the SGLang server's process ID")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parsed = parser.parse_args()
    if (parsed.sglang is None) != (parsed.pid is None):
        parser.error("--sglang and --pid go together")
    asyncio.run(main(parsed))
