"""The lists of a reply as arrays. Each function raises `ValueError` for data that must not be stored."""

from itertools import chain

import msgspec
import numpy as np

from engines.protocol import Floats, Ints

Json = bytes | msgspec.Raw
_ROUNDING = 1e-5
"""How far above 0 a renormalised logprob can land in float32."""
_LOWEST = float(np.finfo(np.float32).min)


class _Entry(msgspec.Struct, array_like=True, gc=False):
    logprob: float
    token: int


_ints = msgspec.json.Decoder(list[int]).decode
_floats = msgspec.json.Decoder(list[float]).decode
_entries = msgspec.json.Decoder(list[_Entry]).decode
_rows = msgspec.json.Decoder(list[list[int]]).decode
_alternatives = msgspec.json.Decoder(list[list[tuple[float | None, int, str | None]]]).decode


class Growing:
    """A JSON list that every event repeats and extends. Only its new items need parsing."""

    def __init__(self) -> None:
        self._seen = b"["

    def news(self, whole: Json) -> bytes:
        text = bytes(whole)
        rest = text[len(self._seen) :]
        if not text.startswith(self._seen) or (self._seen != b"[" and rest[:1] not in b",]"):
            raise ValueError("an event does not repeat the one before it")
        self._seen = text[:-1]
        return b"[" + rest.removeprefix(b",")


def tokens_and_logprobs(ids: Json, entries: Json, vocab_size: int) -> tuple[Ints, Floats]:
    tokens = _ints(ids)
    try:
        pairs = _entries(entries)
    except msgspec.ValidationError as error:
        raise ValueError(f"a logprob is malformed ({error})") from error
    if [pair.token for pair in pairs] != tokens:
        raise ValueError(f"its {len(pairs)} logprobs are not those of its {len(tokens)} tokens")
    return _within(np.array(tokens, np.int64), vocab_size), _logprobs([pair.logprob for pair in pairs])


def mask_logprobs(values: Json, count: int) -> Floats:
    logprobs = _logprobs(_floats(values))
    if len(logprobs) != count:
        raise ValueError(f"{count} tokens have {len(logprobs)} logprobs over their masks")
    return logprobs


def masks(text: Json, tokens: Ints, vocab_size: int) -> tuple[Ints, Ints]:
    """The size of each token's mask, and the masks end to end."""
    rows = _rows(text)
    if len(rows) != len(tokens):
        raise ValueError(f"{len(tokens)} tokens have {len(rows)} sampling masks")
    if not all(map(list.__contains__, rows, tokens.tolist())):
        raise ValueError("a token is outside its sampling mask")
    sizes = np.fromiter(map(len, rows), np.int32, len(rows))
    return sizes, _within(np.fromiter(chain.from_iterable(rows), np.int64, sizes.sum()), vocab_size)


def top_logprobs(text: Json, count: int, vocab_size: int) -> list[list[tuple[int, float]]]:
    # JSON has no -inf, so an alternative that cannot be drawn comes as null.
    rows = [[(token, logprob) for logprob, token, _ in row if logprob is not None] for row in _alternatives(text)]
    if len(rows) != count:
        raise ValueError(f"{count} tokens have {len(rows)} lists of top logprobs")
    if not all(0 <= token < vocab_size and logprob <= _ROUNDING for row in rows for token, logprob in row):
        raise ValueError("a top logprob is positive, or its token is outside the vocabulary")
    return rows


def captured(what: str, data: bytes | None, count: int, shape: tuple[int, int] | None) -> Ints:
    if data is None or shape is None:
        raise ValueError(f"the {what} are missing")
    if len(data) != 4 * count * shape[0] * shape[1]:
        raise ValueError(f"the {what} are {len(data)} bytes, not int32 of shape {(count, *shape)}")
    return np.frombuffer(data, np.int32).reshape(count, *shape)


def _within(ids: np.typing.NDArray[np.int64], vocab_size: int) -> Ints:
    if len(ids) and ids.view(np.uint64).max() >= vocab_size:
        raise ValueError("a token is outside the vocabulary")
    return ids.astype(np.int32)


def _logprobs(values: list[float]) -> Floats:
    if values and not (min(values) >= _LOWEST and max(values) <= _ROUNDING):
        raise ValueError("a logprob is positive or not finite")
    return np.array(values, np.float32)
