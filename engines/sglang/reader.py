"""The events of one reply, as pieces. Nothing is patched: a token has complete data and a certain version, or goes."""

from itertools import pairwise

import numpy as np

from engines.errors import Faulty, Spoiled
from engines.pieces import head
from engines.protocol import Finish, Ints, Piece, Request
from engines.sglang import columns, wire

_FINISHES: dict[str, Finish] = {"stop": "stop", "length": "length", "abort": "abort"}
_ABORTED_COMPILING = "Aborted by AbortReq."
"""An ordinary abort of a request whose grammar is still compiling. It comes as a 400."""
_NO_LISTS = [b"[]"] * 5


class Reader:
    def __init__(self, name: str, model: wire.Model, request: Request, *, cumulative: bool, version: int) -> None:
        """`version` is the one that the engine last reported."""
        self._name = name
        self._model = model
        self._request = request
        self._growing = [columns.Growing() for _ in _NO_LISTS] if cumulative else None
        self._streamed: list[int] = []
        """The version given to each token so far."""
        self._retractions = 0
        self.version = version
        self.ended = False
        """The engine has no more work on this reply."""

    def read(self, data: bytes | memoryview) -> Piece:
        try:
            return self._read(wire.decode_event(data))
        except ValueError as error:
            raise Faulty(f"Engine {self._name} sent data that cannot be stored: {error}") from error

    def read_error(self, status: int, body: bytes) -> Piece:
        self.ended = True
        message = wire.complaint(body)
        if message == _ABORTED_COMPILING:
            return self._cut()
        raise wire.failure(self._name, status, message)

    def _read(self, event: wire.Event) -> Piece:
        meta = event.meta_info
        if meta is None:
            problem = event.error if isinstance(event.error, wire.Problem) else wire.Problem(event.error or "no reply")
            raise wire.failure(self._name, problem.code, problem.message)
        finish = self._finish(meta.finish_reason)
        if finish == "abort" and (meta.prompt_tokens is None or not meta.completion_tokens):
            return self._salvage(event, meta)
        if meta.prompt_tokens != len(self._request.tokens):
            raise ValueError(f"it read {meta.prompt_tokens} prompt tokens of the {len(self._request.tokens)} sent")
        piece = self._piece(event, meta)
        return self._last(piece, meta, finish) if finish else self._next(piece, meta)

    def _finish(self, reason: wire.FinishReason | None) -> Finish | None:
        if reason is None:
            if not self._request.stream:
                raise ValueError("the reply has no finish reason")
            return None
        self.ended = True
        if reason.status_code is not None and reason.status_code >= 400:
            raise wire.failure(self._name, reason.status_code, reason.message or "aborted")
        if reason.matched == "NaN happened" and reason.matched not in self._request.stop:
            raise ValueError("its logits were NaN")
        if reason.type not in _FINISHES:
            raise ValueError(f"the finish reason {reason.type[:40]!r} is unknown")
        return _FINISHES[reason.type]

    def _salvage(self, event: wire.Event, meta: wire.Meta) -> Piece:
        """A reply aborted in the queue has no masks, and in a stream it only repeats what came before."""
        if self._request.stream or self._request.masks or not meta.completion_tokens:
            if self._streamed:
                self._versions(meta, len(self._streamed))
            return self._cut()
        return self._last(self._piece(event, meta), meta, "abort")

    def _cut(self) -> Piece:
        piece = self._parse(*_NO_LISTS)
        piece.finish = "abort"
        return piece

    def _piece(self, event: wire.Event, meta: wire.Meta) -> Piece:
        raw = [
            event.output_ids,
            meta.output_token_logprobs,
            meta.output_token_sampling_mask,
            meta.output_token_sampling_logprobs,
            meta.output_top_logprobs,
        ]
        lists = [bytes(each) for each in raw]
        if self._growing:
            lists = [growing.news(whole) for growing, whole in zip(self._growing, lists, strict=True)]
        piece = self._parse(*lists)
        piece.cached_tokens = meta.cached_tokens
        first_label = meta.weight_versions[0].version if meta.weight_versions else meta.weight_version
        piece.labelled = first_label != wire.UNLABELLED
        total = len(self._streamed) + len(piece.tokens)
        if total != meta.completion_tokens:
            raise ValueError(f"it counted {meta.completion_tokens} tokens and sent {total}")
        if total > self._request.max_new_tokens:
            raise ValueError(f"it sent {total} tokens where {self._request.max_new_tokens} were allowed")
        return piece

    def _parse(self, *lists: bytes) -> Piece:
        ids, entries, masks, mask_logprobs, tops = lists
        vocab_size = self._model.vocab_size
        tokens = columns.tokens(ids, vocab_size)
        logprobs = columns.logprobs(entries, tokens)
        piece = Piece(tokens=tokens, logprobs=logprobs, versions=np.empty(len(tokens), np.int32))
        if self._request.masks:
            piece.mask_sizes, piece.mask_ids = columns.masks(masks, tokens, vocab_size)
            piece.logprobs = columns.mask_logprobs(mask_logprobs, len(tokens))
        if self._request.top_logprobs:
            piece.top_logprobs = columns.top_logprobs(tops, len(tokens), vocab_size)
        return piece

    def _next(self, piece: Piece, meta: wire.Meta) -> Piece:
        """An event's label is the engine's at the time of sending, which can be newer than the event's tokens.

        After a change it is certain only for a lone token that followed a retraction. Otherwise the reply is cut.
        """
        version = wire.version_of(meta.weight_version)
        if self._streamed and version != self.version:
            if version < self.version or len(piece.tokens) != 1 or meta.num_retractions == self._retractions:
                return self._cut()
        elif meta.num_retractions and version != self.version and len(piece.tokens) > 1:
            return self._cut()
        self.version, self._retractions = version, meta.num_retractions
        self._streamed += [version] * len(piece.tokens)
        piece.versions.fill(version)
        return piece

    def _last(self, piece: Piece, meta: wire.Meta, finish: Finish) -> Piece:
        if not meta.completion_tokens:
            raise ValueError("the reply has no tokens")
        versions = self._versions(meta, meta.completion_tokens)
        piece.versions, piece.finish = versions[len(self._streamed) :], finish
        self._add_rows(piece, meta)
        before = versions[-2] if len(versions) > 1 else self.version
        self.version = int(versions[-1])
        if finish == "abort" and len(piece.tokens) and self.version != before:
            # Relabelling aborts first, so the token that was being sampled gets a label that is not its own.
            return head(piece, len(piece.tokens) - 1)
        return piece

    def _versions(self, meta: wire.Meta, count: int) -> Ints:
        """The version of each of the first `count` tokens, by the scheduler's own record."""
        spans = meta.weight_versions or [wire.Span(meta.weight_version, 0, count)]
        if (
            spans[0].start
            or spans[-1].end < count
            or any(a.end != b.start or a.start > a.end for a, b in pairwise(spans))
        ):
            raise ValueError("its weight versions do not cover its tokens")
        labels = [wire.version_of(span.version) for span in spans]
        if labels != sorted(labels):
            raise ValueError("its weight version went down")
        versions = np.empty(count, np.int32)
        for span, label in zip(spans, labels, strict=True):
            versions[span.start : span.end] = label
        if self._streamed and versions[: len(self._streamed)].tolist() != self._streamed:
            raise Spoiled(f"Engine {self._name} streamed tokens under a weight version that did not sample them")
        return versions

    def _add_rows(self, piece: Piece, meta: wire.Meta) -> None:
        request, model = self._request, self._model
        end = len(request.tokens) + meta.completion_tokens - 1
        whole = piece.finish != "abort"
        if request.experts_from is not None and (whole or meta.routed_experts):
            count = end - request.experts_from
            piece.experts = columns.captured("routed experts", meta.routed_experts, count, model.experts)
        if request.indexer_from is not None and (whole or meta.indexer_topk):
            rows = columns.captured("indexer's top-k", meta.indexer_topk, end, model.indexer)
            piece.indexer = rows[request.indexer_from :].copy()
