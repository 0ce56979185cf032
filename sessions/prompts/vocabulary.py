"""Text to token IDs and back, always as the checkpoint's tokenizer.json would have it.

`encode` makes a control token only of its mark (see `marks`), never of its text. It runs on a copy of the tokenizer in
which the control tokens are renamed to their marks, so IDs, normalisation and whitespace rules are the original's.
"""

import hashlib
import re
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import orjson
from tokenizers import Tokenizer

from sessions.errors import Invalid, Unusable
from sessions.prompts import marks
from sessions.prompts.checkpoint import Checkpoint
from sessions.prompts.encoder import Encoder, Tokens

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + n): byte for n, byte in enumerate(_UNPRINTABLE)}
"""The alphabet in which byte-level tokenizers spell their tokens."""
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")

_TRIALS = (
    "Hello, world! It's 2024; they'LL pay $1,234,567.890 (or I'd've 007).",
    "def f(x):\r\n\tif x:\n        return {'a': [1, 22]}  \n\n\n  # camelCaseHTTPServer/path\n/ \t \n",
    " leading and trailing  ",
    "cafe\u0301 café ﬁn Å ²½ ١٢٣ ＡＢ１ 你好，世界。こんにちは 안녕 Привет हिन्दी ไทย 👩‍👩‍👧 ▁x",
    "a\u00a0b\u2003 c\u2028d\u0085e f\u200b\ufeff\ufffd",
    "x =   1\n\t\t2  ²  a1's 'x1 \n 3 ",
    "".join(map(chr, range(32))) + "\x7f\U0010ffff",
    "".join(map(chr, range(32, 127))) + " " * 300 + "=" * 300 + "9" * 40 + "\n" * 40,
)


class Vocabulary:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._file = checkpoint.path / "tokenizer.json"
        try:
            self.tokenizer = _whole(Tokenizer.from_file(str(self._file)))
        except Exception as error:  # tokenizers raises nothing narrower.
            raise Unusable(f"{self._file} is broken: {error}") from error
        added = self.tokenizer.get_added_tokens_decoder()
        ids = self.tokenizer.get_vocab()
        self.fingerprint = hashlib.sha256(orjson.dumps(ids, option=orjson.OPT_SORT_KEYS)).hexdigest()
        self.added: dict[int, str] = {token: entry.content for token, entry in added.items()}
        """The tokens that are matched whole, special or not."""
        self.special_ids = frozenset(token for token, entry in added.items() if entry.special)
        self._marks = {self.added[token]: marks.control(token) for token in self.special_ids}
        self._special_text = any_of(self._marks)
        self._embedded = checkpoint.vocab_size
        self._overhangs = max(ids.values(), default=0) >= checkpoint.vocab_size
        self._is_byte_level = type(self.tokenizer.decoder).__name__ == "ByteLevel"
        # In the order of their IDs, so that the commonest tokens lie together in memory.
        by_id = sorted(ids, key=ids.__getitem__) if self._is_byte_level else ()
        self._bytes = {ids[text]: _unspell(text) for text in by_id}
        # One token for each way of treating the whitespace around it.
        kinds = {(e.special, e.lstrip, e.rstrip, e.single_word, e.normalized): e.content for e in added.values()}
        texts = [*_TRIALS, *(f"{text}a{text} b {text}\n\n c\n{text}{text}  " for text in kinds.values())]
        trials = {self.mark(text): self.tokenizer.encode(text, add_special_tokens=False).ids for text in texts}
        self._encoder = Encoder(_renamed(orjson.loads(self._file.read_bytes()), self._marks), trials)

    @property
    def is_fast(self) -> bool:
        return self._encoder.is_fast

    def encode(self, text: str) -> Tokens:
        """Special-token text is encoded as ordinary text, unless `mark` has been over it."""
        if marks.STRAY.search(text):
            raise Invalid("The model's chat template alters its own control tokens, which the router cannot follow.")
        try:
            tokens = self._encoder.encode(text)
        except (UnicodeError, TypeError) as error:
            raise Invalid("The text holds a lone surrogate, which is not valid Unicode.") from error
        if self._overhangs and len(tokens) and tokens.max() >= self._embedded:
            raise Invalid(f"The model has no embedding for the token {self.decode([tokens.max()])!r}; leave it out.")
        return tokens

    def mark(self, trusted: str) -> str:
        """Makes control tokens of the special-token text in a string that no request had a hand in."""
        return self._special_text.sub(lambda match: self._marks[match[0]], trusted)

    def unmark(self, text: str) -> str:
        return marks.CONTROL.sub(lambda match: self.added[int(match[1])], text)

    def spell(self, token: int) -> str:
        """The text that `encode` turns into an added token."""
        return marks.control(token) if token in self.special_ids else self.added[token]

    def decode(self, ids: Sequence[int] | Tokens) -> str:
        """Special tokens are spelled out, and IDs past the tokenizer decode to nothing."""
        tokens: Sequence[int] = ids.tolist() if isinstance(ids, np.ndarray) else ids
        if self._is_byte_level:
            return self.bytes_of(tokens).decode(errors="replace")
        return str(self.tokenizer.decode(tokens, skip_special_tokens=False))

    def bytes_of(self, ids: Sequence[int]) -> bytes:
        """What tokens add in the middle of a text."""
        try:
            return b"".join(itemgetter(*ids)(self._bytes) if len(ids) > 1 else map(self._bytes.__getitem__, ids))
        except KeyError:
            return b"".join(map(self.token_bytes, ids))

    def token_bytes(self, token: int) -> bytes:
        """What a token adds in the middle of a text. It may be part of a character."""
        if token not in self._bytes:
            self._bytes[token] = b"" if self._is_byte_level else self._decode_alone(token)
        return self._bytes[token]

    def _decode_alone(self, token: int) -> bytes:
        if byte := _BYTE_TOKEN.fullmatch(self.tokenizer.id_to_token(token) or ""):
            return bytes.fromhex(byte[1])
        # Decoders drop the space that leads a text, so the token is read off its second copy.
        return self.decode([token, token]).removeprefix(self.decode([token])).encode()


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of `texts`, as a tokenizer does."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _whole(tokenizer: Tokenizer) -> Tokenizer:
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _unspell(text: str) -> bytes:
    try:
        return bytes(map(_BYTE_OF.__getitem__, text))
    except KeyError:
        return text.encode()


def _renamed(file: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    """A tokenizer.json with tokens renamed. They lose their old names in the model too, lest it make them of text."""
    model = file["model"]
    for entry in file["added_tokens"]:
        if entry["content"] in names:  # A mark must match wherever it stands, or its secret would reach the model.
            entry.update(content=names[entry["content"]], normalized=False, single_word=False)
    if isinstance(model["vocab"], dict):
        inside = names.keys() & model["vocab"].keys()
        model["vocab"].update({names[text]: model["vocab"].pop(text) for text in inside})
        if inside and "merges" in model:
            pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
            model["merges"] = [[a, b] for a, b in pairs if a not in inside and b not in inside and a + b not in inside]
    else:
        model["vocab"] = [[names.get(text, text), score] for text, score in model["vocab"]]
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    return file | {"truncation": None, "padding": None, "post_processor": None}
