"""A reply in the making. However often it is cut, its pieces add up to a reply that one engine could have given."""

from bisect import bisect_left
from dataclasses import replace

import numpy as np
from tokenizers import Tokenizer

from engines.errors import Faulty
from engines.pieces import end_to_end, head, join
from engines.protocol import Finish, Ints, Piece, Request


class Draft:
    __slots__ = ("_experts", "_indexer", "_pieces", "_request", "_tail", "_tokenizer", "cut", "length")

    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        self._request = request
        self._tokenizer = tokenizer
        self._pieces: list[Piece] = []
        self._tail: list[int] = []
        """The last tokens, as many as a stop string can span."""
        self._experts: Ints | None = None
        self._indexer: Ints | None = None
        self.length = 0
        self.cut = False
        """The engine's latest attempt is over, and the reply is not."""

    def rest(self) -> Request:
        """The request for what is still missing."""
        request = self._request
        # A grammar's state is lost in a cut, so nothing may be passed on before its reply is whole. And rows come
        # only with an engine's last piece, which a stream that is ended here at a stop string would never reach.
        whole = request.grammar is not None or (self.cut and bool(request.stop) and self._wants_rows())
        self.cut = False
        if not self.length:
            return replace(request, stream=False) if whole and request.stream else request
        return replace(
            request,
            tokens=np.concatenate([request.tokens, *(piece.tokens for piece in self._pieces)]),
            max_new_tokens=request.max_new_tokens - self.length,
            experts_from=_after(request.experts_from, self._experts),
            indexer_from=_after(request.indexer_from, self._indexer),
            stream=request.stream and not whole,
        )

    def take(self, piece: Piece) -> Piece | None:
        """Add an engine's piece. Returns what the caller is to get now, if anything."""
        request = self._request
        if piece.finish == "abort" and (request.grammar is not None or not len(piece.tokens)):
            self.cut = True
            return None
        if request.stop and (count := self._through_stop(piece.tokens)):
            piece = head(piece, count)
            piece.finish = "stop"
        elif piece.finish == "abort":
            piece.finish = self._ends_anyway(piece.tokens)
            self.cut = piece.finish is None
        if piece.finish and self._lacks_rows(piece):
            self.cut = True
            return None
        return self._keep(piece)

    def end_early(self) -> Piece:
        """End a reply that was cut so near the end of the context that no engine takes it as a prompt."""
        piece = head(self._pieces[-1], 0)
        piece.finish = "length"
        rest = self.rest()
        if any(start is not None and start < len(rest.tokens) - 1 for start in (rest.experts_from, rest.indexer_from)):
            raise Faulty("A reply was cut at the very end of the context, and its captured rows were lost")
        return self._keep(piece) or piece

    def _keep(self, piece: Piece) -> Piece | None:
        request = self._request
        if self._pieces:
            piece.cached_tokens = self._pieces[0].cached_tokens
        self._pieces.append(piece)
        self.length += len(piece.tokens)
        if request.stop:
            span = 1 + max(len(stop.encode()) for stop in request.stop)
            self._tail = (self._tail + piece.tokens[-span:].tolist())[-span:]
        if self._wants_rows():
            self._experts = end_to_end([self._experts, piece.experts])
            self._indexer = end_to_end([self._indexer, piece.indexer])
            piece.experts, piece.indexer = (self._experts, self._indexer) if piece.finish else (None, None)
        if request.stream:
            return piece
        return join(self._pieces) if piece.finish else None

    def _through_stop(self, tokens: Ints) -> int:
        """How many of the tokens it takes to complete a stop string, or 0.

        An engine sees no text from before a cut, and SGLang misses a string that is spelled in unusually many tokens.
        """
        ids = self._tail + tokens.tolist()

        def stops(count: int) -> bool:
            text = self._tokenizer.decode(ids[: len(self._tail) + count], skip_special_tokens=False)
            return any(stop in text for stop in self._request.stop)

        if not len(tokens) or not stops(len(tokens)):
            return 0
        if len(tokens) == 1 or not stops(len(tokens) - 1):
            return len(tokens)
        return bisect_left(range(len(tokens)), True, lo=1, key=stops)

    def _ends_anyway(self, tokens: Ints) -> Finish | None:
        """An abort can land on the very token that ends the reply."""
        if tokens[-1] in self._request.stop_tokens:
            return "stop"
        return "length" if self.length + len(tokens) >= self._request.max_new_tokens else None

    def _wants_rows(self) -> bool:
        return self._request.experts_from is not None or self._request.indexer_from is not None

    def _lacks_rows(self, piece: Piece) -> bool:
        request = self._request
        return (request.experts_from is not None and piece.experts is None) or (
            request.indexer_from is not None and piece.indexer is None
        )


def _after(start: int | None, rows: Ints | None) -> int | None:
    return start if start is None or rows is None else start + len(rows)
