"""Statements about many rows. Each stays within the number of parameters that a database takes."""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def slices(items: Sequence[Item], size: int) -> Iterator[Sequence[Item]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def placeholders(parameters: Sequence[object]) -> str:
    return ", ".join("?" * len(parameters))


def values(rows: Sequence[Sequence[object]]) -> tuple[str, list[object]]:
    """A VALUES clause of at least one row, and its parameters."""
    return "VALUES " + ", ".join([f"({placeholders(rows[0])})"] * len(rows)), [value for row in rows for value in row]


def unhurried(steps: Iterable[Item]) -> Iterator[Item]:
    """Rests as long as each step took. A thread that never lets go of the interpreter slows every turn severalfold."""
    for step in steps:
        start = time.thread_time()
        yield step
        time.sleep(time.thread_time() - start)
