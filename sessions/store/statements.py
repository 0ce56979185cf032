"""Statements about many rows. Each stays within the number of parameters that a database takes."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def slices(items: Sequence[Item], size: int) -> Iterator[Sequence[Item]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def placeholders(parameters: Sequence[object]) -> str:
    return ", ".join("?" * len(parameters))


def values(rows: Sequence[Sequence[object]]) -> tuple[str, list[object]]:
    """A VALUES clause of at least one row, and its parameters."""
    return "VALUES " + ", ".join([f"({placeholders(rows[0])})"] * len(rows)), [value for row in rows for value in row]
