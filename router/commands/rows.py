"""A sample as a row of a table. Each column has one type, whatever users have put in their metadata."""

from pathlib import Path
from typing import BinaryIO, Protocol

import msgspec
import orjson
from tokenizers import Tokenizer

from router.client import Sample
from router.client.link import describe
from sessions.errors import Unusable

Row = dict[str, object]

TEXTS = ("prompt", "response")


class Writer(Protocol):
    def add(self, row: Row) -> None: ...

    def close(self) -> None: ...


class JsonLines:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def add(self, row: Row) -> None:
        self._file.write(orjson.dumps(row, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE))

    def close(self) -> None:
        self._file.flush()


def row_of(sample: Sample, tokenizer: Tokenizer | None) -> Row:
    row = msgspec.structs.asdict(sample.info) | {"metadata": msgspec.json.encode(sample.info.metadata).decode()}
    if tokenizer:
        parts = sample.tokens[: sample.prompt_length].tolist(), sample.tokens[sample.prompt_length :].tolist()
        row |= zip(TEXTS, (tokenizer.decode(part, skip_special_tokens=False) for part in parts), strict=True)
    return row | sample.arrays()


def read_tokenizer(model: str) -> Tokenizer:
    try:
        if Path(model).is_dir():
            return Tokenizer.from_file(str(Path(model, "tokenizer.json")))
        return Tokenizer.from_pretrained(model)
    except Exception as error:  # tokenizers raises nothing narrower.
        raise Unusable(f"Cannot read the tokenizer of {model}. Give --tokenizer. {describe(error)}") from None
