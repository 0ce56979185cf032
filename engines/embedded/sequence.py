"""One request as it is answered. Its tokens and their data outlive its KV cache, which can be dropped at any step."""

from collections import Counter, deque
from collections.abc import Callable

import numpy as np
from tokenizers import Tokenizer

from engines.embedded.grammar import Constraint
from engines.embedded.sampling import Draw, draw, penalize
from engines.errors import EngineError
from engines.protocol import Finish, Floats, Ints, Piece, Request


class Ending:
    """Watches a reply, token by token, for what stops it."""

    def __init__(self, request: Request, tokenizer: Tokenizer, eos_tokens: frozenset[int]) -> None:
        self._tokens = eos_tokens.union(request.stop_tokens)
        self._strings = request.stop
        self._tokenizer = tokenizer
        self._reply: list[int] = []
        # A token is at least one byte, so this many hold any stop string, and the token before it.
        self._window = max((len(string.encode()) for string in request.stop), default=0) + 1
        # Decoding from the middle of a character can spoil the characters after it too.
        self._character_starts = deque([0])

    def reached(self, token: int) -> bool:
        if token in self._tokens:
            return True
        if not self._strings:
            return False
        self._reply.append(token)
        starts = self._character_starts
        while len(starts) > 1 and starts[1] <= len(self._reply) - self._window:
            starts.popleft()
        tail = self._tokenizer.decode(self._reply[starts[0] :], skip_special_tokens=False)
        if not tail.endswith("\ufffd"):
            starts.append(len(self._reply))
        return any(string in tail for string in self._strings)


class Sequence:
    def __init__(
        self,
        request: Request,
        limit: int,
        ending: Ending,
        constraint: Constraint | None,
        deliver: Callable[[Piece | EngineError], None],
    ) -> None:
        self.request = request
        self.limit = limit
        """The length at which the reply is cut."""
        self.deliver = deliver
        self.scope = (request.cache_salt, request.adapter)
        self.tokens: Ints = request.tokens.astype(np.int32)
        self.computed = 0
        """While it runs: how many of its tokens its row holds."""
        self.experts: list[Ints] = []
        """The routing of the computed tokens, in parts."""
        self.cached_tokens: int | None = None
        self._ending = ending
        self._constraint = constraint
        self._counts: Counter[int] = Counter()
        self._draws: list[Draw] = []
        self._versions: list[int] = []

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    def sample(self, logits: Floats, version: int, random: np.random.Generator) -> Finish | None:
        penalize(logits, self.request, self._counts)
        if self._constraint:
            self._constraint.restrict(logits)
        drawn = draw(logits, self.request, random)
        if self._constraint:
            self._constraint.advance(drawn.token)
        self.tokens = np.append(self.tokens, np.int32(drawn.token))
        self._counts[drawn.token] += 1
        self._draws.append(drawn)
        self._versions.append(version)
        if self._ending.reached(drawn.token):
            return "stop"
        return "length" if len(self.tokens) >= self.limit else None

    def take_piece(self, finish: Finish | None) -> Piece:
        draws, request = self._draws, self.request
        piece = Piece(
            tokens=np.array([drawn.token for drawn in draws], np.int32),
            logprobs=np.array([drawn.logprob for drawn in draws], np.float32),
            versions=np.array(self._versions, np.int32),
            cached_tokens=self.cached_tokens or 0,
            finish=finish,
        )
        if request.masks:
            masks = [drawn.mask for drawn in draws if drawn.mask is not None]
            piece.mask_sizes = np.array([len(mask) for mask in masks], np.int32)
            piece.mask_ids = np.concatenate(masks, dtype=np.int32)
        if request.top_logprobs:
            piece.top_logprobs = [drawn.top_logprobs for drawn in draws]
        if finish and request.experts_from is not None:
            piece.experts = np.concatenate(self.experts)[request.experts_from :]
        self._draws, self._versions = [], []
        return piece
