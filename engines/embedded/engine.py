"""The embedded engine as the event loop sees it. Requests are checked here, and all slow work happens on threads."""

import asyncio
import math
from collections.abc import AsyncGenerator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from tokenizers import Tokenizer

from engines.embedded.checkpoint import first_line
from engines.embedded.grammar import Grammars
from engines.embedded.model import Model
from engines.embedded.sampling import GREEDY_BELOW
from engines.embedded.scheduler import Scheduler
from engines.embedded.sequence import Ending, Sequence
from engines.embedded.worker import Worker
from engines.errors import EngineError, Misfit, Rejected
from engines.protocol import Limits, Piece, Request, Status

MASK_SIZE = 4096
CPU_KV_BYTES = 4 << 30
MOST_KV_TOKENS = 1 << 18


class EmbeddedEngine:
    name = "embedded"

    def __init__(
        self,
        model_path: str | Path,
        tokenizer: Tokenizer,
        *,
        device: str | None = None,
        adapters: Mapping[str, str] = {},
        kv_tokens: int | None = None,
    ) -> None:
        """`kv_tokens` bounds the KV cache of running requests. The prefix cache holds half as many again."""
        if kv_tokens is not None and kv_tokens < 2:
            raise Misfit(f"embedded: kv_tokens must be at least 2, not {kv_tokens}")
        try:
            place = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
            self._model = model = Model(model_path, place, adapters)
        except Exception as error:
            raise Misfit(f"embedded: cannot serve {model_path}: {first_line(error)}") from error
        if (size := tokenizer.get_vocab_size()) > model.vocabulary:
            raise Misfit(f"embedded: the tokenizer has {size} tokens, and {model_path} only {model.vocabulary}")
        self._tokenizer = tokenizer
        self._adapters = frozenset(adapters)
        self._grammars = Grammars(tokenizer, model.vocabulary, model.eos_tokens)
        self._scheduler = Scheduler(model, kv_tokens or _affordable_tokens(model))
        context = min(model.context_length, self._scheduler.memory.longest_row)
        self._limits = Limits(context_length=context, prompt_length=context - 1, mask_size=MASK_SIZE)
        self._worker = Worker(self._scheduler)

    async def check(self) -> Limits:
        self._worker.ensure_open()
        return self._limits

    async def status(self) -> Status:
        self._worker.ensure_open()
        return Status(self._scheduler.version, self._scheduler.paused, self._scheduler.labelled)

    async def generate(self, request: Request) -> AsyncGenerator[Piece, None]:
        if fault := self._fault_in(request) or _fault_in_sampling(request):
            raise Rejected(f"embedded: {fault}")
        constraint = None if request.grammar is None else await asyncio.to_thread(self._grammars.start, request.grammar)
        answers: asyncio.Queue[Piece | EngineError] = asyncio.Queue()
        sequence = Sequence(
            request,
            min(len(request.tokens) + request.max_new_tokens, self._limits.context_length),
            Ending(request, self._tokenizer, self._model.eos_tokens),
            constraint,
            partial(_deliver, asyncio.get_running_loop(), answers),
        )
        self._worker.post(partial(self._scheduler.add, sequence))
        finish = None
        try:
            while finish is None:
                answer = await answers.get()
                if isinstance(answer, EngineError):
                    raise answer
                finish = answer.finish
                yield answer
        finally:
            if finish is None and not self._worker.closed:
                self._worker.post(partial(self._scheduler.remove, sequence))

    async def pause(self) -> None:
        await self._worker.call(self._scheduler.pause)

    async def load(self, model_path: str, version: int) -> None:
        await self._worker.call(partial(self._load, model_path, version))

    async def label(self, version: int) -> None:
        await self._worker.call(partial(self._scheduler.label, version))

    async def resume(self) -> None:
        await self._worker.call(self._scheduler.resume)

    async def close(self) -> None:
        await self._worker.close()

    def _load(self, model_path: str, version: int) -> None:
        try:
            checkpoint = self._model.read_replacement(model_path)
        except Exception as error:
            raise Rejected(f"embedded: cannot load {model_path}: {first_line(error)}") from error
        self._model.replace_weights(checkpoint)
        self._scheduler.label(version)

    def _fault_in(self, request: Request) -> str | None:
        prompt, vocabulary = request.tokens, self._model.vocabulary
        if not 1 <= len(prompt) <= self._limits.prompt_length:
            return f"a prompt must have 1 to {self._limits.prompt_length} tokens, and this one has {len(prompt)}"
        if not all(0 <= token < vocabulary for token in (prompt.min(), prompt.max(), *(request.logit_bias or ()))):
            return f"a token ID is outside the vocabulary of {vocabulary}"
        if request.adapter is not None and request.adapter not in self._adapters:
            return f"there is no adapter {request.adapter!r}; the loaded ones are {sorted(self._adapters)}"
        if request.indexer_from is not None:
            return "the indexer's top-k cannot be recorded; that needs SGLang"
        if request.experts_from is not None and not self._model.routes:
            return "this model has no routed experts that can be recorded"
        if not 0 <= (request.experts_from or 0) <= len(prompt):
            return f"experts_from is outside the prompt of {len(prompt)} tokens"
        return None


def _fault_in_sampling(request: Request) -> str | None:
    numbers = (request.frequency_penalty, request.presence_penalty, *(request.logit_bias or {}).values())
    rules = {
        "max_new_tokens must be at least 1": request.max_new_tokens >= 1,
        "temperature must be finite and at least 0": 0 <= request.temperature < math.inf,
        "top_p must be in (0, 1]": 0 < request.top_p <= 1,
        "top_k must be -1 or at least 1": request.top_k == -1 or request.top_k >= 1,
        "min_p must be in [0, 1]": 0 <= request.min_p <= 1,
        "repetition_penalty must be finite and above 0": 0 < request.repetition_penalty < math.inf,
        "penalties and biases must be finite": all(map(math.isfinite, numbers)),
        "top_logprobs must be at least 0": request.top_logprobs >= 0,
        f"masks need a top_k from 1 to {MASK_SIZE}": (
            not request.masks or request.temperature < GREEDY_BELOW or 1 <= request.top_k <= MASK_SIZE
        ),
    }
    return next((rule for rule, holds in rules.items() if not holds), None)


def _affordable_tokens(model: Model) -> int:
    room = torch.cuda.mem_get_info(model.device)[0] // 2 if model.device.type == "cuda" else CPU_KV_BYTES
    token_bytes = sum(heads * size for heads, size in model.layout) * torch.float32.itemsize
    return min(room // token_bytes, MOST_KV_TOKENS)


def _deliver(
    loop: asyncio.AbstractEventLoop, answers: asyncio.Queue[Piece | EngineError], answer: Piece | EngineError
) -> None:
    # The loop may have been closed with the request still open.
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(answers.put_nowait, answer)
