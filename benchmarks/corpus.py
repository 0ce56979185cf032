"""Real text, cut to token counts: this Python's library and packages in a seeded order, none twice before all."""

import random
import re
import sysconfig
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

Ints = NDArray[np.int32]

_LARGEST_FILE = 200_000
_REPETITIVE = re.compile(r"/(encodings|models|kernels)/")
_MARKUP = re.compile(r"<\||</?think>|</?tool_|<[a-z_]+>")


class Corpus:
    def __init__(self, tokenizer: Tokenizer, seed: int) -> None:
        self.tokenizer = tokenizer
        self._texts = _texts(seed)
        self._tokens = np.empty(0, np.int32)

    def tokens(self, count: int) -> Ints:
        while len(self._tokens) < count:
            batch = self.tokenizer.encode_batch_fast(list(islice(self._texts, 16)), add_special_tokens=False)
            self._tokens = np.concatenate([self._tokens, *(np.array(each.ids, np.int32) for each in batch)])
        taken, self._tokens = self._tokens[:count], self._tokens[count:]
        return taken

    def text(self, count: int) -> str:
        return self.decode(self.tokens(count))

    def decode(self, tokens: Ints) -> str:
        text: str = self.tokenizer.decode(tokens.tolist())
        return text


def _texts(seed: int) -> Iterator[str]:
    """Only ASCII, so that a cut between any two tokens is text, and nothing that a template could take for a tag."""
    folders = {sysconfig.get_path("stdlib"), sysconfig.get_path("purelib")}
    files = sorted({file for folder in folders for file in Path(folder).rglob("*.py")})
    random.Random(seed).shuffle(files)
    for file in cycle(files):
        if not _REPETITIVE.search(str(file)) and file.stat().st_size < _LARGEST_FILE:
            data = file.read_bytes()
            if data.isascii() and not _MARKUP.search(text := data.decode()):
                yield text
