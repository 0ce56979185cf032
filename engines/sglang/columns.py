"""The lists of a reply as arrays. Each function raises `ValueError` for data that must not be stored."""

from typing import Literal

import msgspec
import numpy as np
import pybase64
import simdjson
from numpy.typing import NDArray

from engines.protocol import Floats, Ints

_ROUNDING = 1e-5
"""How far above 0 a renormalised logprob can land in float32."""
_NULL_AS_NINE = bytes.maketrans(b"nul", b"9  ")
_LOWEST = float(np.finfo(np.float32).min)

_alternatives = msgspec.json.Decoder(list[list[tuple[float | None, int, str | None]]]).decode


class Growing:
    """A JSON list that every event repeats and extends. Only its new items need parsing."""

    def __init__(self) -> None:
        self._seen = b"["

    def news(self, whole: bytes) -> bytes:
        rest = whole[len(self._seen) :]
        if not whole.startswith(self._seen) or (self._seen != b"[" and rest[:1] not in b",]"):
            raise ValueError("an event does not repeat the one before it")
        self._seen = whole[:-1]
        return b"[" + rest.removeprefix(b",")


def tokens(text: bytes, vocab_size: int) -> Ints:
    return _ids(_array(text), vocab_size)


def logprobs(text: bytes, tokens: Ints) -> Floats:
    # An entry is [logprob, ID, null]. With each null as a 9, which no logprob can be, the list is read in one step.
    entries = np.frombuffer(_numbers(_array(text.translate(_NULL_AS_NINE)), "d", "a logprob"), np.float64)
    if len(entries) != 3 * len(tokens) or entries[1::3].tobytes() != tokens.astype(np.float64).tobytes():
        raise ValueError(f"its {len(entries) // 3} logprobs are not those of its {len(tokens)} tokens")
    return _logprobs(entries[::3])


def mask_logprobs(text: bytes, count: int) -> Floats:
    values = np.frombuffer(_numbers(_array(text), "d", "a logprob"), np.float64)
    if len(values) != count:
        raise ValueError(f"{count} tokens have {len(values)} logprobs over their masks")
    return _logprobs(values)


def masks(text: bytes, tokens: Ints, vocab_size: int) -> tuple[Ints, Ints]:
    """The size of each token's mask, and the masks end to end."""
    rows = _array(text)
    ids = _ids(rows, vocab_size)
    sizes = np.array([len(row) if type(row) is simdjson.Array else 0 for row in rows], np.int32)
    ends = sizes.cumsum()
    if len(sizes) != len(tokens) or (len(ends) and ends[-1] != len(ids)):
        raise ValueError(f"{len(tokens)} tokens have {len(sizes)} sampling masks")
    inside = np.zeros(len(tokens), np.bool_)
    inside[ends.searchsorted((ids == tokens.repeat(sizes)).nonzero()[0], "right")] = True
    if np.count_nonzero(inside) != len(tokens):
        raise ValueError("a token is outside its sampling mask")
    return sizes, ids


def top_logprobs(text: bytes, count: int, vocab_size: int) -> list[list[tuple[int, float]]]:
    # JSON has no -inf, so an alternative that cannot be drawn comes as null.
    rows = [[(token, logprob) for logprob, token, _ in row if logprob is not None] for row in _alternatives(text)]
    if len(rows) != count:
        raise ValueError(f"{count} tokens have {len(rows)} lists of top logprobs")
    if not all(0 <= token < vocab_size and logprob <= _ROUNDING for row in rows for token, logprob in row):
        raise ValueError("a top logprob is positive, or its token is outside the vocabulary")
    return rows


def captured(what: str, text: str | None, count: int, shape: tuple[int, int] | None) -> Ints:
    if text is None or shape is None:
        raise ValueError(f"the {what} are missing")
    data = pybase64.b64decode(text, validate=True)
    if len(data) != 4 * count * shape[0] * shape[1]:
        raise ValueError(f"the {what} are {len(data)} bytes, not int32 of shape {(count, *shape)}")
    return np.frombuffer(data, np.int32).reshape(count, *shape)


def _array(text: bytes) -> simdjson.Array:
    try:
        array = simdjson.Parser().parse(text)
    except RuntimeError as error:
        raise ValueError(str(error)) from error
    if not isinstance(array, simdjson.Array):
        raise ValueError("a list is missing")
    return array


def _numbers(array: simdjson.Array, kind: Literal["d", "u"], what: str) -> bytes:
    """Every number in the array, however nested, as 8 bytes each. No Python object is made for any."""
    try:
        return array.as_buffer(of_type=kind)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{what} is null or not a number of the right kind") from error


def _ids(array: simdjson.Array, vocab_size: int) -> Ints:
    ids = np.frombuffer(_numbers(array, "u", "a token"), np.uint64)
    # On the short arrays of a stream, argmax costs a fraction of max.
    if len(ids) and ids.item(ids.argmax()) >= vocab_size:
        raise ValueError("a token is outside the vocabulary")
    return ids.astype(np.int32)


def _logprobs(values: NDArray[np.float64]) -> Floats:
    if len(values) and not (values.item(values.argmin()) >= _LOWEST and values.item(values.argmax()) <= _ROUNDING):
        raise ValueError("a logprob is null, positive or not finite")
    return values.astype(np.float32)
