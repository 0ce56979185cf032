"""Replies held to an xgrammar structural tag. As on SGLang, a complete one ends with one of the model's EOS tokens."""

import re
from functools import cached_property, lru_cache

import numpy as np
import xgrammar
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from engines.embedded.checkpoint import first_line
from engines.errors import Faulty, Rejected
from engines.protocol import Floats

KEPT_GRAMMARS = 64
SOURCE_LOCATION = re.compile(r"^\[[\d:]+\] \S+:\d+: (Check failed: .*? is false: )?")


class Constraint:
    """One reply's place in its grammar."""

    def __init__(self, grammar: xgrammar.CompiledGrammar) -> None:
        self._matcher = xgrammar.GrammarMatcher(grammar)
        self._bits = xgrammar.allocate_token_bitmask(1, grammar.tokenizer_info.vocab_size)

    def restrict(self, logits: Floats) -> None:
        self._matcher.fill_next_token_bitmask(self._bits)
        allowed = np.unpackbits(self._bits.numpy().view(np.uint8), count=len(logits), bitorder="little")
        np.putmask(logits, allowed == 0, -np.inf)

    def advance(self, token: int) -> None:
        if not self._matcher.accept_token(token):
            raise Faulty("embedded: the grammar refused a token that it had allowed")


class Grammars:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int, eos_tokens: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._eos_tokens = eos_tokens
        self._compile = lru_cache(KEPT_GRAMMARS)(lambda tag: self._compiler.compile_structural_tag(tag))

    def start(self, tag: str) -> Constraint:
        """Slow for a new grammar, so call it off the event loop."""
        try:
            return Constraint(self._compile(tag))
        except (RuntimeError, ValueError) as error:
            cause = SOURCE_LOCATION.sub("", first_line(error))
            raise Rejected(f"embedded: the grammar does not compile: {cause}") from error

    @cached_property
    def _compiler(self) -> xgrammar.GrammarCompiler:
        info = xgrammar.TokenizerInfo.from_huggingface(
            PreTrainedTokenizerFast(tokenizer_object=self._tokenizer),
            vocab_size=self._vocabulary,
            stop_token_ids=sorted(self._eos_tokens),
        )
        # SGLang's source reports that xgrammar's own cache confuses tags that name tokens.
        return xgrammar.GrammarCompiler(info, cache_enabled=False)
