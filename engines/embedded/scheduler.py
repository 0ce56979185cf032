"""Continuous batching: each step computes one token of every running reply, and a bounded share of new prompts.

Sequences get memory in order of arrival. When one must grow and there is no room, the youngest waits again, so the
oldest always finishes. A sequence that fails takes no other with it. Only one thread may use a scheduler.
"""

import logging
from collections import defaultdict

import numpy as np
import torch

from engines.embedded.attention import Chunk
from engines.embedded.checkpoint import first_line
from engines.embedded.memory import Memory, Row
from engines.embedded.model import Model, Output
from engines.embedded.prefixes import PrefixCache, shared_length
from engines.embedded.sequence import Sequence
from engines.errors import EngineError, Faulty

logger = logging.getLogger(__name__)

MOST_RUNNING = 256
PREFILL_TOKENS = 512
"""In one step. It bounds the activations, and how long a pause or a running reply waits for a long prompt."""
HEADROOM = 32
"""Tokens that a new row has room for, so that a sequence does not move as soon as it starts."""
WORTH_WAITING = 8
"""A prompt waits for another's prefill if that saves it this many tokens."""


class Scheduler:
    def __init__(self, model: Model, kv_tokens: int) -> None:
        self.version = 0
        self.labelled = False
        self.paused = False
        self.memory = Memory(model.layout, kv_tokens, model.device)
        self.prefixes = PrefixCache(kv_tokens // 2)
        self.waiting: list[Sequence] = []
        self.running: dict[Sequence, Row] = {}
        """Oldest first."""
        self._model = model
        self._random = np.random.default_rng()

    @property
    def busy(self) -> bool:
        return not self.paused and bool(self.running or self.waiting)

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.memory.release(self.running.pop(sequence))
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def pause(self) -> None:
        self.paused = True
        self._forget()

    def resume(self) -> None:
        self.paused = False

    def label(self, version: int) -> None:
        self._forget()
        self.version, self.labelled = version, True

    def fail_all(self, error: EngineError) -> None:
        for sequence in [*self.running, *self.waiting]:
            self._fail(sequence, error)
        self.prefixes.clear()

    @torch.inference_mode()
    def step(self) -> None:
        for sequence in list(self.running):
            self._make_room(sequence)
        self._admit()
        by_adapter: defaultdict[str | None, dict[Sequence, Chunk]] = defaultdict(dict)
        allowance = PREFILL_TOKENS
        for sequence, row in self.running.items():
            size = max(1, min(sequence.pending, allowance))
            allowance -= size - 1
            tokens = sequence.tokens[sequence.computed :][:size]
            chunk = Chunk(row, sequence.computed, tokens, wants_logits=size == sequence.pending)
            by_adapter[sequence.request.adapter][sequence] = chunk
        for adapter, chunks in by_adapter.items():
            self._compute(chunks, adapter)

    def _make_room(self, sequence: Sequence) -> None:
        while (row := self.running.get(sequence)) and len(sequence.tokens) > row.slab.length:
            if longer := self.memory.take(len(sequence.tokens)):
                self.running[sequence] = longer
                self.memory.release(row)
                longer.fill(row.read(0, sequence.computed))
            else:
                youngest = next(reversed(self.running))
                self._remember(youngest)
                self._retract(youngest)

    def _admit(self) -> None:
        prefilling = [sequence for sequence in self.running if sequence.pending > 1]
        for sequence in list(self.waiting):
            if len(self.running) >= MOST_RUNNING or sum(other.pending for other in prefilling) >= PREFILL_TOKENS:
                return
            # The last token is always computed, for its logits.
            path = self.prefixes.find(sequence.scope, sequence.tokens[:-1])
            known = sum(length for _, length in path)
            if any(_in_common(sequence, other) >= known + WORTH_WAITING for other in prefilling):
                continue
            row = self.memory.take(min(len(sequence.tokens) + HEADROOM, sequence.limit))
            if row is None:
                return
            self.waiting.remove(sequence)
            self.running[sequence] = row
            row.fill(torch.cat([node.states[:length] for node, length in path]) if path else row.read(0, 0))
            sequence.computed = known
            sequence.experts = [node.experts[:length] for node, length in path]
            if sequence.cached_tokens is None:
                sequence.cached_tokens = known
            if sequence.pending > 1:
                prefilling.append(sequence)

    def _compute(self, chunks: dict[Sequence, Chunk], adapter: str | None) -> None:
        try:
            outputs = self._model.compute(list(chunks.values()), adapter)
        except Exception as error:
            if len(chunks) == 1:
                self._fail(next(iter(chunks)), error)
                return
        else:
            for sequence, chunk in chunks.items():
                try:
                    self._advance(sequence, chunk, outputs[chunk])
                except Exception as error:
                    self._fail(sequence, error)
            return
        # Computing a chunk again writes the same places, so the one at fault can be found by trying each alone.
        for sequence, chunk in chunks.items():
            self._compute({sequence: chunk}, adapter)

    def _advance(self, sequence: Sequence, chunk: Chunk, output: Output) -> None:
        sequence.computed += len(chunk.tokens)
        sequence.experts.append(output.experts)
        if output.logits is None:
            return
        finish = sequence.sample(output.logits, self.version, self._random)
        if finish or len(chunk.tokens) > 1 or sequence.computed == len(sequence.request.tokens):
            self._remember(sequence)
        if finish:
            self.remove(sequence)
        if finish or sequence.request.stream:
            sequence.deliver(sequence.take_piece(finish))

    def _remember(self, sequence: Sequence) -> None:
        if sequence.computed:
            tokens = sequence.tokens[: sequence.computed]
            self.prefixes.add(sequence.scope, tokens, self.running[sequence], np.concatenate(sequence.experts))

    def _retract(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.waiting.insert(0, sequence)

    def _forget(self) -> None:
        for sequence in reversed(list(self.running)):
            self._retract(sequence)
        self.prefixes.clear()

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        if not isinstance(error, EngineError):
            logger.error("A request failed in the embedded engine", exc_info=error)
            error = Faulty(f"embedded: {first_line(error)}")
        self.remove(sequence)
        sequence.deliver(error)


def _in_common(a: Sequence, b: Sequence) -> int:
    return shared_length(a.tokens[:-1], b.tokens) if a.scope == b.scope else 0
