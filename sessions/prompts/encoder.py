"""Text to IDs through fastokens, wherever it is shown to agree with the reference tokenizer."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import fastokens
import numpy as np
import orjson
from numpy.typing import NDArray
from tokenizers import Tokenizer

Tokens = NDArray[np.int32]

# StarCoder's way of splitting, which SmolLM and Granite share: each digit alone, then GPT-2's rule between the digits.
_DIGITS = {"type": "Digits", "individual_digits": True}
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
_TWO_PASSES = [_DIGITS, _BYTES | {"use_regex": True}]
# The same pieces from one rule, which fastokens runs three times as fast.
_RULE = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?![^\s\p{N}])|\s+"
_ONE_PASS = [
    {"type": "Split", "pattern": {"Regex": _RULE}, "behavior": "Isolated", "invert": False},
    _BYTES | {"use_regex": False},
]
# Where the libraries' Unicode tables differ: a former space, and the rare scripts that each version of Unicode adds to.
_DISPUTED = re.compile("[\u180e\U00010000-\U0001efff]")


class Encoder:
    def __init__(self, file: dict[str, Any], trials: Mapping[str, list[int]]) -> None:
        """`file` is a parsed tokenizer.json, and `trials` are texts with the IDs that they must give."""
        self._file = orjson.dumps(file)
        self._fast: Callable[[list[str]], tuple[bytes, bytes]] | None = None
        if (file.get("pre_tokenizer") or {}).get("pretokenizers") == _TWO_PASSES:
            file = file | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": _ONE_PASS}}
        with suppress(ValueError):
            self._fast = fastokens.Tokenizer.from_json_str(orjson.dumps(file).decode()).encode_batch_flat
        if self._fast and any(self.encode(text).tolist() != ids for text, ids in trials.items()):
            self._fast = None

    @property
    def is_fast(self) -> bool:
        return self._fast is not None

    def encode(self, text: str) -> Tokens:
        """The batch calls are the ones that let other threads run meanwhile."""
        if self._fast is not None and (text.isascii() or not _DISPUTED.search(text)):
            # It refuses a byte that the vocabulary lacks, where the reference leaves the byte out.
            with suppress(ValueError):
                return np.frombuffer(self._fast([text])[0], np.int32)
        return np.array(self._reference.encode_batch_fast([text], add_special_tokens=False)[0].ids, np.int32)

    @cached_property
    def _reference(self) -> Tokenizer:
        return Tokenizer.from_buffer(self._file)
