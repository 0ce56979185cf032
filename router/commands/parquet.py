"""Rows as Parquet. Every export has the same columns, and only one row group is in memory."""

from typing import BinaryIO, get_args, get_type_hints

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]
from pyarrow.parquet import ParquetWriter  # type: ignore[import-untyped]

from router.commands.rows import TEXTS, Row
from sessions.arrays import arrays_of
from sessions.samples import CAPTURES, Info

_GROUP_BYTES = 32 * 2**20
_ROW_BYTES = 4096
"""What Python's objects take for a row, which bounds a group of very short samples."""


def _schema(text: bool) -> pa.Schema:
    fields = {name: _scalar(hint) for name, hint in get_type_hints(Info).items()}
    texts = dict.fromkeys(TEXTS if text else (), pa.string())
    arrays = {array.name: pa.list_(pa.from_numpy_dtype(array.dtype)) for array in arrays_of([])}
    # Which samples have captures, and in how narrow a type, is not known when the file is begun.
    return pa.schema(fields | texts | arrays | dict.fromkeys(CAPTURES, pa.list_(pa.list_(pa.list_(pa.int32())))))


def _scalar(hint: object) -> pa.DataType:
    kinds = {hint, *get_args(hint)}
    return pa.bool_() if bool in kinds else pa.float64() if float in kinds else pa.string()


class Parquet:
    def __init__(self, file: BinaryIO, *, text: bool) -> None:
        self._schema = _schema(text)
        self._writer = ParquetWriter(file, self._schema, compression="zstd")
        self._rows: list[Row] = []
        self._bytes = 0

    def add(self, row: Row) -> None:
        self._rows.append(row)
        self._bytes += _ROW_BYTES + sum(map(_size, row.values()))
        if self._bytes >= _GROUP_BYTES:
            self._write_group()

    def close(self) -> None:
        with self._writer:
            self._write_group()

    def _write_group(self) -> None:
        rows, self._rows, self._bytes = self._rows, [], 0
        if rows:
            columns = [_column([row.get(field.name) for row in rows], field) for field in self._schema]
            self._writer.write_table(pa.table(columns, schema=self._schema))


def _size(value: object) -> int:
    return 4 * value.size if isinstance(value, np.ndarray) else len(value) if isinstance(value, str) else 0


def _column(values: list[object], field: pa.Field) -> pa.Array:
    if field.name not in CAPTURES or all(value is None for value in values):
        return pa.array(values, field.type)
    cells = [_nested(value) if isinstance(value, np.ndarray) else pa.nulls(1, field.type) for value in values]
    return pa.concat_arrays(cells)


def _nested(capture: np.ndarray) -> pa.Array:
    """One cell. pyarrow converts only arrays of one dimension."""
    cell = pa.array(capture.ravel(), pa.int32())
    for size in reversed(capture.shape):
        cell = pa.ListArray.from_arrays(np.arange(0, len(cell) + 1, size, dtype=np.int32), cell)
    return cell
