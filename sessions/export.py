"""Samples as a stream of JSON or safetensors. Memory is bounded by a part's size, not by the whole.

The samples are fixed before the first byte, so a stream is whole or ends in an error.
"""

import math
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import msgspec
import numpy as np
import orjson

from sessions.arrays import Array, Counts, Run, arrays_of
from sessions.samples import Sample
from sessions.store.backend import Connection
from sessions.store.database import Database
from sessions.store.samples import read_array

Format = Literal["safetensors", "json"]

_PART_BYTES = 384 * 2**10
_PARTS_IN_ONE_READ = 5
"""Up to this size, as most single sessions are, a read for each array would cost more than the arrays do."""
_SAFETENSORS_TYPES = {"int64": "I64", "int32": "I32", "float32": "F32", "int16": "I16", "uint8": "U8"}


@dataclass(frozen=True, slots=True)
class Export:
    media_type: str
    size: int | None
    chunks: AsyncIterator[bytes | memoryview]


def export(database: Database, samples: Sequence[Sample], format: Format) -> Export:
    arrays, run = arrays_of(samples), Run.of(samples)
    if format == "json":
        sizes = sum(np.diff(array.offsets(run)) * array.row_bytes for array in arrays)
        return Export("application/json", None, _json(database, samples, arrays, np.asarray(sizes)))
    return _safetensors(database, samples, arrays, run)


def _parts(sizes: Counts) -> Iterator[slice]:
    """Stretches of about a part's size, of things of these sizes."""
    ends, start = sizes.cumsum(), 0
    while start < len(ends):
        stop = int(ends.searchsorted(ends[start] - sizes[start] + _PART_BYTES)) + 1
        yield slice(start, stop)
        start = stop


async def _json(
    database: Database, samples: Sequence[Sample], arrays: Sequence[Array], sizes: Counts
) -> AsyncIterator[bytes]:
    yield b'{"samples":['
    for part in _parts(sizes):
        yield (b"," if part.start else b"") + await database.read(_json_part, samples[part], arrays)
    yield b"]}"


def _json_part(db: Connection, samples: Sequence[Sample], arrays: Sequence[Array]) -> bytes:
    run = Run.of(samples)
    columns = {array.name: np.split(read_array(db, array, run), array.offsets(run)[1:-1]) for array in arrays}
    objects = []
    for index, sample in enumerate(samples):
        numbers = {
            name: msgspec.Raw(orjson.dumps(column[index], option=orjson.OPT_SERIALIZE_NUMPY))
            for name, column in columns.items()
        }
        objects.append(msgspec.json.encode(msgspec.structs.asdict(sample.info) | numbers))
    return b",".join(objects)


def _safetensors(database: Database, samples: Sequence[Sample], arrays: Sequence[Array], run: Run) -> Export:
    """The library writes only tensors that are whole in memory, so the header is made here."""
    offsets = arrays[0].offsets(run)
    # Widest first, so that every array starts at a multiple of its item size.
    arrays = sorted(arrays, key=lambda array: -np.dtype(array.dtype).itemsize)
    info = msgspec.json.encode([sample.info for sample in samples])
    entries = [(array.name, array.dtype, [int(array.rows(run).sum()), *array.row]) for array in arrays]
    header, size = _header([("offsets", "int64", [len(offsets)]), *entries, ("info", "uint8", [len(info)])])

    async def chunks() -> AsyncIterator[bytes | memoryview]:
        yield header + offsets.tobytes()
        if size <= _PARTS_IN_ONE_READ * _PART_BYTES:
            yield await database.read(lambda db: b"".join([_raw_part(db, array, run) for array in arrays]))
        else:
            for array in arrays:
                for part in _parts(array.rows(run) * array.row_bytes):
                    yield await database.read(_raw_part, array, run[part])
        yield info

    return Export("application/octet-stream", len(header) + size, chunks())


def _header(entries: Sequence[tuple[str, str, list[int]]]) -> tuple[bytes, int]:
    tensors, end = {}, 0
    for name, dtype, shape in entries:
        start, end = end, end + math.prod(shape) * np.dtype(dtype).itemsize
        tensors[name] = {"dtype": _SAFETENSORS_TYPES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = msgspec.json.encode(tensors)
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, end


def _raw_part(db: Connection, array: Array, run: Run) -> memoryview:
    return read_array(db, array, run).reshape(-1).view(np.uint8).data
