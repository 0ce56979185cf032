"""Samples as a stream of JSON or safetensors. Memory is bounded by a part's size, not by the whole."""

import math
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import msgspec
import numpy as np
import orjson

from sessions.samples import ARRAYS, CAPTURES, Capture, Sample, build, build_capture, capture_shape
from sessions.store.backend import Connection
from sessions.store.database import Database
from sessions.store.samples import blobs

Format = Literal["safetensors", "json"]

_PART_BYTES = 4 * 2**20
_PART_TURNS = 2000
_SAFETENSORS_TYPES = {"int64": "I64", "int32": "I32", "float32": "F32", "int16": "I16", "uint8": "U8"}


@dataclass(frozen=True, slots=True)
class Export:
    media_type: str
    size: int | None
    chunks: AsyncIterator[bytes]


@dataclass(frozen=True, slots=True)
class _Array:
    name: str
    dtype: str
    capture: Capture | None = None

    def shape(self, samples: Sequence[Sample]) -> list[int]:
        if self.name == "mask_ids":
            return [sum(turn.mask_total for sample in samples for turn in sample.trained)]
        rows = sum(sample.size for sample in samples)
        return [rows, self.capture.layers, self.capture.k] if self.capture else [rows]

    def size(self, samples: Sequence[Sample]) -> int:
        return math.prod(self.shape(samples)) * np.dtype(self.dtype).itemsize

    def read(self, db: Connection, samples: Sequence[Sample]) -> list[np.ndarray]:
        stored = blobs(db, self.name, samples)
        if self.capture:
            return [build_capture(self.name, sample, stored, self.capture) for sample in samples]
        return [build(self.name, sample, stored) for sample in samples]


def export(database: Database, samples: Sequence[Sample], format: Format) -> Export:
    arrays = [_Array(name, dtype) for name, dtype in ARRAYS.items()]
    arrays += [_Array(name, shape.dtype, shape) for name in CAPTURES if (shape := capture_shape(name, samples))]
    if format == "json":
        return Export("application/json", None, _json(database, samples, arrays))
    return _safetensors(database, samples, arrays)


def _parts(samples: Sequence[Sample], arrays: Sequence[_Array]) -> Iterator[list[Sample]]:
    part: list[Sample] = []
    size = turns = 0
    for sample in samples:
        part.append(sample)
        size += sum(array.size([sample]) for array in arrays)
        turns += len(sample.turns)
        if size >= _PART_BYTES or turns >= _PART_TURNS:
            yield part
            part, size, turns = [], 0, 0
    if part:
        yield part


async def _json(database: Database, samples: Sequence[Sample], arrays: Sequence[_Array]) -> AsyncIterator[bytes]:
    yield b'{"samples":['
    for index, part in enumerate(_parts(samples, arrays)):
        yield (b"," if index else b"") + await database.read(_json_part, part, arrays)
    yield b"]}"


def _json_part(db: Connection, samples: Sequence[Sample], arrays: Sequence[_Array]) -> bytes:
    columns = {array.name: array.read(db, samples) for array in arrays}
    objects = []
    for index, sample in enumerate(samples):
        numbers = {
            name: msgspec.Raw(orjson.dumps(column[index], option=orjson.OPT_SERIALIZE_NUMPY))
            for name, column in columns.items()
        }
        objects.append(msgspec.json.encode(msgspec.structs.asdict(sample.info) | numbers))
    return b",".join(objects)


def _safetensors(database: Database, samples: Sequence[Sample], arrays: Sequence[_Array]) -> Export:
    """The library writes only tensors that are whole in memory, so the header is made here."""
    # Widest first, so that every array starts at a multiple of its item size.
    arrays = sorted(arrays, key=lambda array: -np.dtype(array.dtype).itemsize)
    offsets = np.cumsum([0, *(sample.size for sample in samples)], dtype=np.int64)
    info = msgspec.json.encode([sample.info for sample in samples])
    entries = [(array.name, array.dtype, array.shape(samples)) for array in arrays]
    header, size = _header([("offsets", "int64", [len(offsets)]), *entries, ("info", "uint8", [len(info)])])

    async def chunks() -> AsyncIterator[bytes]:
        yield header + offsets.tobytes()
        for together in [arrays] if size <= _PART_BYTES else [[array] for array in arrays]:
            for part in [samples] if size <= _PART_BYTES else _parts(samples, together):
                yield await database.read(_raw_part, part, together)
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


def _raw_part(db: Connection, samples: Sequence[Sample], arrays: Sequence[_Array]) -> bytes:
    return b"".join([values.data for array in arrays for values in array.read(db, samples)])
